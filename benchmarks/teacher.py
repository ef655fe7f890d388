"""Time IDM-VTON on several frames of one garment against a full reference pass for each frame, on random weights."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.roofline import measure_flop_utilization
from benchmarks.timing import compare_with_baseline
from splatwear.model_zoo.idm.pipeline import IdmVton
from splatwear.utils.compilation import is_compile_supported
from splatwear.utils.device import get_compute_device
from tests.fixtures.random_idm import SDXL_CONFIG, write_random_idm
from tests.reference.idm import ReferenceIdm

_CAPTION = "short sleeve t-shirt"
# The real VAE accounts for 3% of the work at 30 steps. With so few steps, only a narrow VAE stays near that fraction.
_VAE_WIDTHS = [8, 8, 16, 16]


def run() -> dict[str, Any]:
    """Compare the pipelines with full-size UNets on a GPU, and with a fifth of their width on a CPU.

    The token count shrinks by the same factor as the width, so attention remains the same fraction of the work.
    """
    is_cuda = get_compute_device().type == "cuda"
    width_divisor, frame_count, step_count = (1, 12, 4) if is_cuda else (5, 8, 2)
    unet_config = SDXL_CONFIG | {
        "block_out_channels": [width // width_divisor for width in SDXL_CONFIG["block_out_channels"]],
        "attention_head_dim": [head_count // width_divisor for head_count in SDXL_CONFIG["attention_head_dim"]],
        "cross_attention_dim": 2048 // width_divisor // 8 * 8,
    }
    height = 32 * round(32 / width_divisor**0.5)
    return compare_pipelines(unet_config, height, frame_count, step_count)


def compare_pipelines(unet_config: dict[str, Any], height: int, frame_count: int, step_count: int) -> dict[str, Any]:
    """Time both pipelines on random images. Splatwear's time includes its pass over the garment.

    Args:
        unet_config: The arguments of both UNets, such as `SDXL_CONFIG`.
        height: The frames' height in pixels. Their width is 3/4 of it.
        frame_count: The number of frames to dress.
        step_count: The number of denoising steps.

    Returns:
        The measurements of `compare_with_baseline`, the FLOP utilization `share_of_ceiling`, and the workload.
    """
    device = get_compute_device()
    is_half_precision = device.type == "cuda"
    torch.manual_seed(0)
    images = torch.rand(2 * frame_count + 1, 3, height, height * 3 // 4)
    garment = 0.25 + images[0] / 2
    people, denseposes = images[1:].chunk(2)
    masks = torch.ones_like(people[:, :1])
    with tempfile.TemporaryDirectory() as directory:
        with torch.device(device.type):
            write_random_idm(Path(directory), unet_config, _VAE_WIDTHS)
        reference = ReferenceIdm(Path(directory), step_count, device.type)
        pipeline = IdmVton(directory, step_count, compile=is_compile_supported(device))

        def run_baseline() -> Tensor:
            frames = zip(people, masks, denseposes, strict=True)
            return torch.stack([reference(*frame, garment, _CAPTION) for frame in frames])

        def run_optimized() -> Tensor:
            pipeline.wear(garment, _CAPTION)
            return pipeline(people, masks, denseposes)

        measurements = compare_with_baseline(
            run_baseline,
            run_optimized,
            repeat_count=3,
            compute_difference=lambda expected, actual: float((expected - actual).abs().max()),
            tolerance=0.05 if is_half_precision else 1e-3,
        )
        utilization = measure_flop_utilization(run_optimized, measurements["seconds"], bf16=is_half_precision)
    return measurements | {
        "share_of_ceiling": utilization,
        "frames": frame_count,
        "steps": step_count,
        "height": height,
    }
