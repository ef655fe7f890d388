"""Time 36 views rendered in batches against a loop over the reference rasterizer on a CPU, or over gsplat on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.render import CASES, RELATIVE_TOLERANCE, render_with_gsplat
from benchmarks.timing import compare_with_baseline, summarize_cases
from splatwear.editing.portrait import list_view_angles
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import batch_views, render_views
from tests.fixtures.avatars import create_body_gaussians
from tests.fixtures.tensors import compute_relative_difference
from tests.reference import splatting

_VIEW_COUNT = 36


def run() -> dict[str, Any]:
    """Time each case of the `render` benchmark twice: images alone, and with the gradients of all five fields."""
    cases = {
        f"{count // 1000}k at {size} px{suffix}": _compare_case(create_body_gaussians(count), size, with_gradients)
        for with_gradients, suffix in ((False, ""), (True, " with gradients"))
        for count, size in CASES
    }
    return summarize_cases(cases)


def _compare_case(gaussians: Gaussians, size: int, with_gradients: bool) -> dict[str, Any]:
    device = get_render_device()
    cameras = [fit_camera_to_points(gaussians.means, yaw, pitch, size) for yaw, pitch in list_view_angles(_VIEW_COUNT)]
    camera_matrices = [(camera.world_to_camera.to(device), camera.intrinsics.to(device)) for camera in cameras]
    fields = [tensor.to(device).requires_grad_(with_gradients) for tensor in gaussians.tensors().values()]
    gaussians = Gaussians(*fields)
    image_gradient = torch.rand(size, size, 3, device=device)
    render_baseline: Callable[..., Tensor] = render_with_gsplat if device.type == "cuda" else splatting.render

    def run_jobs(jobs: list[Callable[[], Tensor]]) -> list[Tensor]:
        """Return the last view, with channels last, and any gradients, summed over all views."""
        for field in fields:
            field.grad = None
        for job in jobs:
            images = job()
            if with_gradients:
                images.backward(image_gradient.expand_as(images))
        last_image = images.detach().reshape(-1, size, size, 3)[-1]
        return [last_image, *(field.grad for field in fields if field.grad is not None)]

    def render_batch(batch: slice) -> Tensor:
        return render_views(gaussians, cameras[batch]).rgb.movedim(1, 3)

    return compare_with_baseline(
        partial(run_jobs, [partial(render_baseline, *fields, *matrices, size, size) for matrices in camera_matrices]),
        partial(run_jobs, [partial(render_batch, batch) for batch in batch_views(gaussians, cameras)]),
        repeat_count=3,
        compute_difference=compute_relative_difference,
        tolerance=RELATIVE_TOLERANCE,
    )
