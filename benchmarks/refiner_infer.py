"""Time refining views against the loop in AvatarMix's published code, on Difix's architecture with random weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.roofline import measure_flop_utilization
from benchmarks.timing import compare_with_baseline, time_jobs
from splatwear.model_zoo.adapter import Adapter
from splatwear.model_zoo.merged import MergedRefiner
from splatwear.ops.precision import has_bf16
from splatwear.utils.compilation import is_compile_supported
from splatwear.utils.device import get_compute_device
from tests.fixtures.random_difix import BF16_RELATIVE_TOLERANCE, DIFIX_SETTINGS, create_random_difix, create_refiner
from tests.fixtures.tensors import compute_relative_difference
from tests.reference.published_difix import PublishedDifix

_REPEAT_COUNT = 3

type _InferenceLoop = Callable[[], list[Tensor]]


def run() -> dict[str, Any]:
    """Time both loops, in bf16 if the device supports it. Splatwear's time includes merging the adapter.

    Neither loop reuses work between views, so a few views suffice on a CPU.

    Returns:
        The measurements of `compare_with_baseline`, the FLOP utilization `share_of_ceiling`, and the workload. If
        Splatwear's loop is compiled, `eager_ratio` is its speedup without compilation.
    """
    device = get_compute_device()
    view_count, size = (36, 512) if device.type == "cuda" else (3, 256)
    bf16 = has_bf16(device)
    tolerance = BF16_RELATIVE_TOLERANCE if bf16 else 1e-4
    baseline, optimized = create_loops(view_count, size, DIFIX_SETTINGS, bf16)
    measurements = compare_with_baseline(baseline, optimized, _REPEAT_COUNT, compute_relative_difference, tolerance)
    if is_compile_supported(device):
        with torch.compiler.set_stance("force_eager"):
            (eager_timing,) = time_jobs([optimized], _REPEAT_COUNT)
        measurements["eager_ratio"] = measurements["baseline_seconds"] / eager_timing.seconds
    utilization = measure_flop_utilization(optimized, measurements["seconds"], bf16)
    return measurements | {"share_of_ceiling": utilization, "size": size, "views": view_count, "bf16": bf16}


def create_loops(
    view_count: int, size: int, backbone_settings: dict[str, Any], bf16: bool
) -> tuple[_InferenceLoop, _InferenceLoop]:
    """Return the published loop and Splatwear's. Each refines the same random images and returns the results.

    Args:
        view_count: The number of images.
        size: Their width and height, in pixels.
        backbone_settings: The arguments of `Backbone`.
        bf16: Whether both loops compute in bf16 instead of fp32.
    """
    device = get_compute_device()
    adapter = _create_random_adapter(backbone_settings)
    pretrained = create_random_difix(backbone_settings)
    published = PublishedDifix(pretrained.backbone).eval().to(device)
    published.load_adapter(adapter)
    merged = MergedRefiner(pretrained, bf16, compile=is_compile_supported(device))
    views = torch.rand(view_count, 1, 3, size, size, device=device)

    def run_baseline() -> list[Tensor]:
        refined = []
        for view in views:
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                refined.append(published(view))
        return refined

    def run_optimized() -> list[Tensor]:
        merged.use(adapter)
        return list(merged(views))

    return run_baseline, run_optimized


def _create_random_adapter(backbone_settings: dict[str, Any]) -> Adapter:
    with torch.device("meta"):
        meta_refiner = create_refiner(create_random_difix(backbone_settings, torch.device("meta")))
        meta_weights = meta_refiner.get_adapter_weights()
    tensors = {name: 0.03 * torch.randn(weight.shape) for name, weight in meta_weights.items()}
    return Adapter(
        tensors, "seamfix", (512, 512), backbone={}, unet_rank=8, decoder_rank=4, source="random weights", licence=""
    )
