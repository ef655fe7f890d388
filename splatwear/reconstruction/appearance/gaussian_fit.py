"""Optimize Gaussians on a scan's surface against photos or renders of the scan."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.geometry.views import View
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.splats import render
from splatwear.utils.progress import track_progress

_HEAD_VIEW_SPAN_METERS = 0.42
# A view's size in pixels is its constant divided by the Gaussian spacing in meters. Rasterizers dilate every splat by
# half a pixel, so at lower resolutions the Gaussians move inward to compensate, and fingers become too thin.
_HEAD_VIEW_RESOLUTION_FACTOR = 4 * _HEAD_VIEW_SPAN_METERS
_BODY_VIEW_RESOLUTION_FACTOR = 5.2
_GOLDEN_ANGLE_DEGREES = 137.508
_VIEW_PITCHES_DEGREES = (0, 25, -20, 10, 45, -10, -35)

# Unconstrained Gaussians become long and thin to overfit the training views, and then leave holes when the mesh is
# stretched or the camera is closer.
_MIN_LOG_SCALE_OFFSET = -0.1
_MAX_LOG_SCALE_OFFSET = 0.35
# More transparent Gaussians would reveal the layers under them.
_MIN_OPACITY = 0.75

# The positions' learning rate is this total divided by the step count, so that a longer fit moves them no farther.
_POSITION_LEARNING_RATE_TOTAL = 2.4
_MIN_POSITION_SCHEDULE_STEPS = 40
# For the remaining fields of `_Parameters`, in order.
_LEARNING_RATES = (0.02, 0.03, 0.03, 0.012)


class _Parameters(NamedTuple):
    """The optimized tensors. `position_offsets` are in units of each Gaussian's largest initial scale."""

    position_offsets: Float[Tensor, "n 3"]
    quats: Float[Tensor, "n 4"]
    log_scale_offsets: Float[Tensor, "n 3"]
    opacities: Float[Tensor, " n"]
    colors: Float[Tensor, "n 3"]


def optimize_gaussians(
    initial: Gaussians,
    get_target_view: Callable[[int], View],
    steps: int,
    is_trainable: Bool[Tensor, " n"] | None = None,
) -> Gaussians:
    """Optimize Gaussians against one view per step, keeping them near their initial positions and scales.

    The loss is AvatarMix's L1 + 10 x MSE. It also covers alpha, so that dark clothes stay opaque.

    Args:
        initial: The Gaussians to start from.
        get_target_view: Returns the view for a step index, with its camera in the frame of `initial`.
        steps: Number of Adam steps.
        is_trainable: The Gaussians that receive gradients. None selects all.

    Returns:
        The optimized Gaussians, on the CPU.
    """
    device = get_render_device()
    with torch.inference_mode(False), torch.enable_grad():
        initial = Gaussians(*(tensor.clone() for tensor in initial.to(device).tensors().values()))
        widths = initial.scales.amax(1, keepdim=True)
        is_frozen = None if is_trainable is None else ~is_trainable.to(device)
        zeros = torch.zeros_like(initial.means)
        initial_values = (zeros, initial.quats, zeros, initial.opacities, initial.colors)
        parameters = _Parameters(*(tensor.clone().requires_grad_() for tensor in initial_values))
        learning_rates = (_POSITION_LEARNING_RATE_TOTAL / max(steps, _MIN_POSITION_SCHEDULE_STEPS), *_LEARNING_RATES)
        groups = [{"params": [tensor], "lr": lr} for tensor, lr in zip(parameters, learning_rates, strict=True)]
        optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=0.02, fused=True)

        def create_gaussians(values: _Parameters) -> Gaussians:
            means = initial.means + values.position_offsets * widths
            scales = initial.scales * values.log_scale_offsets.exp()
            return Gaussians(means, values.quats, scales, values.opacities, values.colors)

        for step in track_progress(range(steps), "Fitting Gaussians"):
            # Constant for the first 55% of the steps, then a linear decay to 10%.
            for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
                group["lr"] = learning_rate * min(1, 2.1 - 2 * step / steps)
            target = get_target_view(step).to(device)
            prediction = render(create_gaussians(parameters), target.camera)
            errors = torch.cat([prediction.rgb - target.rgb, prediction.alpha - target.alpha])
            optimizer.zero_grad()
            (errors.abs() + 10 * errors.square()).sum().backward()
            for tensor in parameters:
                if is_frozen is not None and tensor.grad is not None:
                    tensor.grad[is_frozen] = 0
            optimizer.step()
            with torch.no_grad():
                parameters.position_offsets.clamp_(-1, 1)
                parameters.log_scale_offsets.clamp_(_MIN_LOG_SCALE_OFFSET, _MAX_LOG_SCALE_OFFSET)
                parameters.opacities.clamp_(_MIN_OPACITY, 1)
                parameters.colors.clamp_(0, 1)
        result = _Parameters(*(tensor.detach() for tensor in parameters))
        return create_gaussians(result._replace(quats=F.normalize(result.quats))).to("cpu")


def render_scan_view(renderer: MeshRenderer, head_center: Float[Tensor, "3"], spacing: float, step: int) -> View:
    """Render a training view of a scan, with pixels smaller than the Gaussians.

    Args:
        renderer: Renders the scan, in the world frame.
        head_center: The look-at point of the head views.
        spacing: Distance between Gaussians on the body, in meters.
        step: Selects the viewpoint. Even steps show the full body, and odd steps show the head.
    """
    camera = _create_training_camera(step, renderer.mesh.vertices, head_center, spacing)
    return View(camera, *renderer.render(camera)[:2])


def _create_training_camera(
    step: int, vertices: Float[Tensor, "v 3"], head_center: Float[Tensor, "3"], spacing: float
) -> Camera:
    direction_index, is_head_view = divmod(step, 2)
    yaw = direction_index * _GOLDEN_ANGLE_DEGREES
    pitch = _VIEW_PITCHES_DEGREES[direction_index % len(_VIEW_PITCHES_DEGREES)]
    if is_head_view:
        size = round(_HEAD_VIEW_RESOLUTION_FACTOR / spacing)
        return Camera.orbit(head_center, 2.0, yaw, pitch, size, _HEAD_VIEW_SPAN_METERS)
    camera = fit_camera_to_points(vertices, yaw, pitch, round(_BODY_VIEW_RESOLUTION_FACTOR / spacing))
    low, high = camera.project(vertices)[:, :2].aminmax(dim=0)
    return camera.cropped(*(low - 2).int().tolist(), *(high - low + 6).int().tolist())
