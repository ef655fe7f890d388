"""Time a render and its gradients against the reference rasterizer on a CPU, or a direct gsplat call on a GPU.

python -m benchmarks.render FILE uses another baseline: the `render` function of the Python file FILE, which must have
the signature of `tests.reference.splatting.render`.
"""

import json
import runpy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from benchmarks.roofline import measure_peak_bandwidth, measure_peak_flops
from benchmarks.timing import compare_with_baseline, summarize_cases
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import render
from tests.fixtures.avatars import create_body_gaussians
from tests.fixtures.tensors import compute_relative_difference
from tests.reference import splatting

# The number of Gaussians, and the image's width and height in pixels.
CASES = ((50_000, 256), (50_000, 1024), (200_000, 512), (400_000, 256), (400_000, 1024))
# The baseline's depth sort is not stable, and a few overlapping splats have equal depths.
RELATIVE_TOLERANCE = 0.02
# The reference rasterizer's approximate costs, for the forward and backward passes together.
_FLOPS_PER_SPLAT_PIXEL = 100
_FLOPS_PER_PROJECTION = 500
_BYTES_PER_PIXEL = 12  # RGB in fp32.


def run(baseline: Callable[..., Tensor] | None = None) -> dict[str, Any]:
    """Return the measurements of every case, with its roofline utilization `share_of_ceiling`, and their summary.

    Args:
        baseline: A replacement for the default baseline, with the signature of `tests.reference.splatting.render`.
    """
    device = get_render_device()
    baseline = baseline or (render_with_gsplat if device.type == "cuda" else splatting.render)
    # A small case compiles the kernels first, which keeps the compiler out of the time and memory measurements.
    _compare_case(baseline, create_body_gaussians(100).to(device), 32)
    cases = {
        f"{count // 1000}k at {size} px": _compare_case(baseline, create_body_gaussians(count).to(device), size)
        for count, size in CASES
    }
    return summarize_cases(cases)


def render_with_gradients(
    render_image: Callable[..., Tensor], gaussians: Gaussians, image_gradient: Tensor
) -> list[Tensor]:
    """Return the image, followed by the gradient of each field of `gaussians`.

    Args:
        render_image: Renders the fields, which it receives as positional arguments.
        gaussians: The scene.
        image_gradient: The gradient to backpropagate, in the shape of the image.
    """
    fields = [tensor.detach().requires_grad_() for tensor in gaussians.tensors().values()]
    image = render_image(*fields)
    return [image.detach(), *torch.autograd.grad(image, fields, image_gradient)]


def render_rgb(camera: Camera, *fields: Tensor) -> Float[Tensor, "3 h w"]:
    """Render `Gaussians(*fields)` from `camera` with Splatwear's renderer."""
    return render(Gaussians(*fields), camera).rgb


def render_with_gsplat(*arguments: Any) -> Float[Tensor, "h w 3"]:
    """Call gsplat directly, with the `arguments` of `tests.reference.splatting.render`."""
    import gsplat

    *fields, world_to_camera, intrinsics, width, height = arguments
    return gsplat.rasterization(*fields, world_to_camera[None], intrinsics[None], width, height, packed=False)[0][0]


def _compare_case(baseline: Callable[..., Tensor], gaussians: Gaussians, size: int) -> dict[str, Any]:
    device = gaussians.means.device
    camera = fit_camera_to_points(gaussians.means.cpu(), yaw=30, size=size)
    world_to_camera, intrinsics = camera.world_to_camera.to(device), camera.intrinsics.to(device)

    def render_baseline(*fields: Tensor) -> Float[Tensor, "h w 3"]:
        return baseline(*fields, world_to_camera, intrinsics, size, size)

    # Each implementation receives the image gradient in its own memory layout.
    image_gradient = torch.rand(3, size, size, device=device)
    measurements = compare_with_baseline(
        partial(render_with_gradients, render_baseline, gaussians, image_gradient.permute(1, 2, 0).contiguous()),
        partial(render_with_gradients, partial(render_rgb, camera), gaussians, image_gradient),
        repeat_count=7,
        compute_difference=_compute_difference,
        tolerance=RELATIVE_TOLERANCE,
    )
    min_seconds = _estimate_min_seconds(gaussians, world_to_camera, intrinsics, size)
    return measurements | {"share_of_ceiling": min_seconds / measurements["seconds"]}


def _compute_difference(expected: list[Tensor], actual: list[Tensor]) -> float:
    """Compare two results of `render_with_gradients`, of which `expected` has a channels-last image."""
    image, *gradients = expected
    return compute_relative_difference([image.permute(2, 0, 1), *gradients], actual)


def _estimate_min_seconds(
    gaussians: Gaussians, world_to_camera: Float[Tensor, "4 4"], intrinsics: Float[Tensor, "3 3"], size: int
) -> float:
    """Return the time to blend every pixel of every splat at the peak FLOP/s, plus the minimum data transfer time."""
    _, (xx, xy, yy), _ = splatting.project_gaussians(
        gaussians.means, gaussians.quats, gaussians.scales, world_to_camera, intrinsics
    )
    # The area of the ellipse in which a splat's alpha is at least 1/255.
    areas = 2 * torch.pi * (255 * gaussians.opacities).log() * (xx * yy - xy * xy).sqrt()
    flop_count = _FLOPS_PER_SPLAT_PIXEL * float(areas.sum()) + _FLOPS_PER_PROJECTION * len(gaussians)
    # Both passes read the fields, and the backward pass writes their gradients. The image and its gradient move once.
    field_bytes = sum(tensor.nbytes for tensor in gaussians.tensors().values())
    byte_count = 3 * field_bytes + 2 * _BYTES_PER_PIXEL * size**2
    return flop_count / measure_peak_flops(torch.float32) + byte_count / measure_peak_bandwidth()


if __name__ == "__main__":
    print(json.dumps(run(runpy.run_path(sys.argv[1])["render"]), indent=2))
