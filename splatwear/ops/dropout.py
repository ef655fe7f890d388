"""Single-pass dropout. On a CPU, PyTorch's dropout takes longer to sample its mask than a rank-4 LoRA takes to run."""

from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.utils.numba_threads import compile_parallel

_u32: Any = np.uint32
_INTEGER_DTYPES_BY_BYTE_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def apply_dropout(
    features: Float[Tensor, "batch c h w"], probability: float
) -> tuple[Float[Tensor, "batch c h w"], float]:
    """Set each element of `features` to zero with `probability`, seeded by PyTorch's global generator.

    Returns:
        The masked features, and the gain that the caller must still apply to preserve their mean. The gain is 1 where
        `F.dropout` is used instead: on a GPU, under `torch.compile`, and for a `probability` of 1.
    """
    if features.device.type != "cpu" or probability == 1 or torch.compiler.is_compiling():
        return F.dropout(features, probability), 1.0
    threshold = int(probability * 2**32)
    seed = int(torch.randint(2**32, ()))
    return _HashDropout.apply(features, threshold, seed), 1 / (1 - probability)


class _HashDropout(torch.autograd.Function):
    """Dropout whose mask is a hash of each element's index, so the backward pass recomputes it instead of saving it."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, threshold: int, seed: int) -> Tensor:
        ctx.threshold = threshold
        ctx.seed = seed
        pixels = features.detach().movedim(1, -1).contiguous()
        output = torch.empty_like(pixels)
        _mask_elements(_view_as_integers(pixels), _view_as_integers(output), threshold, seed)
        return output.movedim(-1, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _HashDropout.apply(grad_output, ctx.threshold, ctx.seed), None, None


def _view_as_integers(tensor: Tensor) -> np.ndarray:
    """Reinterpret a contiguous tensor as a flat integer array, since Numba does not support bf16."""
    return tensor.view(-1).view(_INTEGER_DTYPES_BY_BYTE_SIZE[tensor.element_size()]).numpy()


@compile_parallel()
def _mask_elements(values: np.ndarray, output: np.ndarray, threshold: int, seed: int) -> None:
    """Copy `values` to `output`, with zero wherever the 32-bit hash of the index and `seed` is below `threshold`."""
    for index in numba.prange(len(values)):
        # MurmurHash3's finalizer. The seed is mixed in twice; otherwise masks would be shifted copies of each other.
        bits = _u32(_u32(index) + _u32(seed))
        bits = _u32(_u32(bits ^ bits >> _u32(16)) * _u32(0x85EBCA6B)) ^ _u32(seed)
        bits = _u32(_u32(bits ^ bits >> _u32(13)) * _u32(0xC2B2AE35))
        output[index] = values[index] * (_u32(bits ^ bits >> _u32(16)) >= _u32(threshold))
