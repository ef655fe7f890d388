"""Helpers for converting frozen weights to half precision once, instead of in every call under autocast."""

import torch
from torch import Tensor, nn


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 instructions: AVX-512 BF16 on a CPU. Emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu.get_capabilities().get("avx512_bf16", False)


def get_autocast_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that autocast converts, by name: those of `network`'s convolutions and linear layers."""
    layers = ((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    return {name: weight for prefix, layer in layers for name, weight in layer.named_parameters(prefix)}


def convert_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `weight` detached and in `dtype`, in channels-last memory format if it is a convolution's."""
    memory_format = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
    return weight.detach().to(dtype, memory_format=memory_format)
