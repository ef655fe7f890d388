"""Measure this machine's peak compute throughput and memory bandwidth, which bound the speed of any stage."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import time_jobs
from splatwear.utils.device import get_compute_device

_REPEAT_COUNT = 5


@cache
def measure_peak_flops(dtype: torch.dtype) -> float:
    """Return the FLOP/s in `dtype` of a large matrix product or of a convolution, whichever is higher.

    Both are measured because they run in different libraries.
    """
    device = get_compute_device()
    matrix_size = 8192 if device.type == "cuda" else 2048
    channel_count = matrix_size // 8
    matrix = torch.rand(matrix_size, matrix_size, dtype=dtype, device=device)
    # Both are in the channels-last memory format.
    features = matrix.new_ones(4, 64, 64, channel_count).movedim(3, 1)
    filters = matrix.new_ones(channel_count, 3, 3, channel_count).movedim(3, 1)
    jobs = (lambda: matrix @ matrix, lambda: F.conv2d(features, filters))
    return max(_count_flops(job) / time_jobs([job], _REPEAT_COUNT)[0].seconds for job in jobs)


@cache
def measure_peak_bandwidth() -> float:
    """Return the bytes read plus written per second when copying a tensor that exceeds the processor's caches."""
    source, destination = torch.zeros(2, 2**26, device=get_compute_device())
    return 2 * source.nbytes / time_jobs([lambda: destination.copy_(source)], _REPEAT_COUNT)[0].seconds


def measure_flop_utilization(job: Callable[[], object], seconds: float, bf16: bool) -> float:
    """Return the fraction of a job's time that its matrix products and convolutions would take at the peak FLOP/s.

    Args:
        job: Runs once more, eagerly, to count its operations.
        seconds: The measured duration of `job`.
        bf16: Whether to use the peak of bf16 instead of fp32.
    """
    return _count_flops(job) / measure_peak_flops(torch.bfloat16 if bf16 else torch.float32) / seconds


def _count_flops(job: Callable[[], object]) -> int:
    # `FlopCounterMode` has no formulas for these CPU operators. It calls a formula with the operands' shapes.
    formulas: dict[object, Callable[..., int]] = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _count_attention_backward_flops,
    }
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = _count_linear_flops
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        job()
    return counter.get_total_flops()


def _count_attention_flops(query_shape: torch.Size, key_shape: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * prod(query_shape) * key_shape[2]


def _count_attention_backward_flops(
    _gradient_shape: torch.Size, query_shape: torch.Size, key_shape: torch.Size, *_: Any, **__: Any
) -> int:
    return 10 * prod(query_shape) * key_shape[2]


def _count_linear_flops(input_shape: torch.Size, weight_shape: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(input_shape) * weight_shape[0]
