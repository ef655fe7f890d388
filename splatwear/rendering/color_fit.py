"""Least-squares fitting of the colors of Gaussians to target images, such as refined renders."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import batch_views, render_views
from splatwear.utils.progress import track_progress

# Damps the update of a Gaussian whose blending weight, summed over all views, is not much larger than this.
_DAMPING_PIXELS = 0.3


def fit_gaussian_colors(
    gaussians: Gaussians,
    views: Sequence[tuple[Camera, Float[Tensor, "3 h w"]]],
    trainable_mask: Bool[Tensor, " n"],
    iteration_count: int,
) -> Gaussians:
    """Return the Gaussians, on the CPU, with their colors fitted to all views at once.

    Each iteration adds to a color the weighted mean residual of the pixels that the Gaussian contributes to. Images are
    linear in the colors, so this converges to the least-squares fit: inconsistencies between views cancel, and regions
    without a residual stay unchanged. Updating on one view at a time would add noise in both cases.

    Args:
        gaussians: The initial Gaussians.
        views: Each camera with its target RGB image in [0, 1], over black. All have the same size.
        trainable_mask: The Gaussians whose colors may change.
        iteration_count: The number of passes over all views.
    """
    device = get_render_device()
    with torch.inference_mode(False), torch.enable_grad():
        gaussians = Gaussians(*(tensor.clone() for tensor in gaussians.to(device).tensors().values()))
        cameras = [camera for camera, _ in views]
        targets = torch.stack([rgb for _, rgb in views]).to(device)
        for _ in track_progress(range(iteration_count), "Updating Gaussians"):
            # The gradients accumulate each Gaussian's weighted residuals (`colors`) and blending weights (`ones`).
            colors = gaussians.colors.clone().requires_grad_()
            ones = torch.ones(len(colors), 1, device=device, requires_grad=True)
            for batch in batch_views(gaussians, cameras):
                images = render_views(replace(gaussians, colors=colors), cameras[batch], labels=ones)
                ((images.rgb * (targets[batch] - images.rgb.detach())).sum() + images.labels.sum()).backward()
            assert colors.grad is not None and ones.grad is not None
            updated = (gaussians.colors + colors.grad / (ones.grad + _DAMPING_PIXELS)).clamp(0, 1)
            gaussians = replace(gaussians, colors=updated.where(trainable_mask.to(device)[:, None], gaussians.colors))
    return gaussians.to("cpu")
