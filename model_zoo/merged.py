"""A refiner for inference, with its adapter merged into the backbone's weights."""

import torch

from splatwear.model_zoo.adapter import Adapter, compute_lora_update, find_lora_layers, get_lora_names
from splatwear.model_zoo.inference import InferenceRefiner
from splatwear.model_zoo.pretrained import Pretrained
from splatwear.ops.precision import convert_weight, get_autocast_weights, has_bf16
from splatwear.utils.compilation import compile_function
from splatwear.utils.device import get_compute_device

_MIN_CPU_BF16_PARAMETERS = 10**8


class MergedRefiner(InferenceRefiner):
    """Takes ownership of a backbone, into which adapters of any rank can be merged at no cost per image.

    Args:
        pretrained: The backbone, whose weights are modified in place.
        bf16: Whether to compute in bf16. By default it does on a GPU, and on a CPU for a backbone as large as Difix,
            if the device has the instructions.
        compile: Whether to run under `torch.compile`. It takes a minute or more, which pays for thousands of images.
    """

    def __init__(self, pretrained: Pretrained, bf16: bool | None = None, compile: bool = False) -> None:
        backbone, device = pretrained.backbone.requires_grad_(False).eval(), get_compute_device()
        if bf16 is None:
            is_large = sum(weight.numel() for weight in backbone.parameters()) > _MIN_CPU_BF16_PARAMETERS
            bf16 = (device.type == "cuda" or is_large) and has_bf16(device)
        self._lora_scales = find_lora_layers(backbone)
        # Kept in fp32, because subtracting an update would not restore the same bits.
        self._original_weights = {
            layer: backbone.get_parameter(f"{layer}.weight").to(device, copy=True)
            for layer in (*self._lora_scales, *(f"skips.{index}" for index in range(len(backbone.skips))))
        }
        for weight in get_autocast_weights(backbone).values() if bf16 else ():
            weight.data = convert_weight(weight, torch.bfloat16)
        self._backbone = backbone.to(device)
        self.inpaints = backbone.inpainting
        super().__init__(compile_function(backbone, device, cuda_graphs=True) if compile else backbone, device, bf16)

    def use(self, adapter: Adapter | None) -> None:
        """Merge an `adapter` that `load_adapter` returned for this backbone, or with None, restore the backbone."""
        super().use(adapter)
        for layer, weight in self._original_weights.items():
            if adapter is not None and layer in self._lora_scales:
                factors = (adapter.tensors[name].to(weight, non_blocking=True) for name in get_lora_names(layer))
                weight = weight + self._lora_scales[layer] * compute_lora_update(*factors)
            elif adapter is not None:
                weight = adapter.tensors[f"{layer}.weight"]
            self._backbone.get_parameter(f"{layer}.weight").copy_(weight)
