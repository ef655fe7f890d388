"""Optimize many small, flat Gaussians against renders of a scan whose pixels are smaller than the Gaussians.

Autograd, full images and a dense optimizer would each cost more than the blending itself, so a step runs in Numba on
the CPU, and touches only the Gaussians that its view shows.
"""

from typing import NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.rendering.fused_loss import LossWeights, TiledImage, compute_loss_gradients
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.projection import (
    BLUR_VARIANCE,
    OPACITY,
    Vector,
    compile_inline,
    compute_dot,
    compute_rotation_columns,
    f32,
    project_gaussians,
    project_gaussians_backward,
)
from splatwear.rendering.tiles import TILE_SIZE
from splatwear.utils.numba_threads import compile_parallel
from splatwear.utils.progress import track_progress

_VIEW_COUNT = 27  # The steps cycle through the views, each of which is rendered once.
_GOLDEN_ANGLE_DEGREES = 137.508
_VIEW_PITCHES_DEGREES = (0, 25, -20, 10, 50, -10, -40)
_LOSS_WEIGHTS = LossWeights(mean=0.3, color=20, alpha=100)
# Training uses the blur of a render with this pixel size. With the larger blur of its own pixels, the Gaussians would
# shrink until they rely on it, and a closer camera would see holes.
_BLUR_PIXEL_SIZE_METERS = 0.00035

# The columns of a Gaussian's constants: its initial mean, quaternion and scales, and the units of its offset along and
# across the surface, in meters.
_MEAN, _QUAT, _SCALES, _TANGENT_UNIT, _NORMAL_UNIT = 0, 3, 7, 10, 11
# The columns of its parameters. The offset is along its initial axes, and the widths are factors of the initial ones.
# The rotation is the vector part of a quaternion whose scalar part is 1, which follows the initial rotation.
_OFFSET, _ROTATION, _WIDTHS, _OPACITY, _COLOR, _PARAMETER_COUNT = 0, 3, 6, 8, 9, 12
_LEARNING_RATES, _MINIMA, _MAXIMA = np.array(
    [
        *[(0.16, -1.5, 1.5)] * 2,  # The offset along the surface.
        # The offset along the normal. From far away, the blur lets the highest Gaussians cover their neighbors, so a
        # wider range would turn a fine pattern into blotches.
        (0.1, -1.05, -0.55),
        *[(0.01, -0.15, 0.15)] * 2,  # The tilt.
        (0.08, -1, 1),  # The rotation about the normal.
        *[(0.08, 0.5, 2)] * 2,
        (0.02, 0.75, 0.99),
        *[(0.02, 0, 1)] * 3,
    ],
    f32,
).T.copy()
_ADAM_BETAS = (f32(0.7), f32(0.9))
_ADAM_EPSILON = f32(0.5)
_DECAY_FRACTION = 0.65  # The learning rates decay linearly during this last fraction of the steps.
# The tangential unit is the Gaussian's smaller width, and the normal unit is the pixel size, up to these limits.
_MAX_TANGENT_UNIT_METERS = 0.0015
_MAX_NORMAL_UNIT_METERS = 0.00075
# In an oblique view, the nearer of two overlapping Gaussians is drawn on top, which shifts the texture. The parallax of
# Gaussians below the surface cancels that shift, and they also dilate the silhouette less.
_INITIAL_NORMAL_OFFSET = -0.8
# A Gaussian is updated if its center is at most this far behind the visible surface, along its normal.
_OCCLUSION_TOLERANCE_METERS = 0.001
# A Gaussian is drawn if its center is at most this far behind the visible surface around it, along the ray.
_DEPTH_MARGIN_METERS = 0.004


class _TrainingView(NamedTuple):
    """A `camera`, the scan's `image`, the `indices` of the Gaussians to draw, and which of those to update."""

    camera: Camera
    image: TiledImage
    indices: Int[np.ndarray, " drawn"]
    is_trainable: Bool[np.ndarray, " drawn"]


def fit_to_close_views(
    initial: Gaussians, renderer: MeshRenderer, pixel_size: float, steps: int, is_protected: Bool[Tensor, " n"]
) -> Gaussians:
    """Optimize Gaussians with Adam against one whole view of the scan per step, keeping them flat and near it.

    A Gaussian is updated only by views in which its center is visible or on the silhouette.

    Args:
        initial: Gaussians on the scan's surface, with unit quaternions. Their third axes are the outward normals.
        renderer: Renders the scan, in the world frame.
        pixel_size: The size of a pixel at the center of the scan, in meters.
        steps: Number of optimization steps.
        is_protected: Gaussians that a view updates only if nothing occludes any part of them, so that they cannot take
            an occluder's color.
    """
    units = initial.scales[:, 1:2].clamp_max(_MAX_TANGENT_UNIT_METERS)
    units = F.pad(units, (0, 1), value=min(pixel_size, _MAX_NORMAL_UNIT_METERS))
    constants = torch.cat([initial.means, initial.quats, initial.scales, units], 1).numpy()
    parameters = np.zeros((len(initial), _PARAMETER_COUNT), f32)
    parameters[:, _WIDTHS:_OPACITY] = 1
    parameters[:, _OFFSET + 2] = _INITIAL_NORMAL_OFFSET
    parameters[:, _OPACITY], parameters[:, _COLOR:] = initial.opacities.numpy(), initial.colors.numpy()
    # Each row has Adam's two moments for all parameters, and the weights that correct their bias.
    moments = np.zeros((len(initial), 2, _PARAMETER_COUNT + 1), f32)
    views: list[_TrainingView] = []
    blur_variance = f32(BLUR_VARIANCE * min(_BLUR_PIXEL_SIZE_METERS / pixel_size, 1) ** 2)
    for step in track_progress(range(steps), "Fitting Gaussians"):
        if step < _VIEW_COUNT:
            camera = _create_camera(renderer.mesh.vertices, step, pixel_size)
            views.append(_render_training_view(renderer, camera, constants, is_protected.numpy()))
        camera, image, indices, is_trainable = views[step % _VIEW_COUNT]
        means, quats, scales, opacities, colors = _decode_parameters(constants, parameters, indices)
        projection = camera.world_to_camera.numpy(), camera.intrinsics.numpy(), camera.width, camera.height
        splats, depths = project_gaussians(means, quats, scales, opacities, *projection, blur_variance)
        d_splats, d_colors = compute_loss_gradients(splats, depths, colors, image, _LOSS_WEIGHTS)
        d_geometry = project_gaussians_backward(means, quats, scales, *projection, splats, d_splats)
        rate_factor = f32(min(1, (1 - step / steps) / _DECAY_FRACTION))
        gradients = *d_geometry, d_splats[:, OPACITY], d_colors
        _update_parameters(constants, parameters, moments, indices, is_trainable, *gradients, rate_factor)
    all_indices = np.arange(len(initial), dtype=np.int32)
    means, quats, *others = map(torch.from_numpy, _decode_parameters(constants, parameters, all_indices))
    return Gaussians(means, F.normalize(quats), *others)


def _create_camera(vertices: Float[Tensor, "v 3"], index: int, pixel_size: float) -> Camera:
    """Return the training camera number `index`, cropped to whole tiles around `vertices`."""
    pitch = _VIEW_PITCHES_DEGREES[index % len(_VIEW_PITCHES_DEGREES)]
    camera = fit_camera_to_points(vertices, index * _GOLDEN_ANGLE_DEGREES, pitch)
    distance = float(camera.to_camera(vertices.mean(0, keepdim=True))[0, 2])
    size = round(camera.width * distance / (float(camera.intrinsics[0, 0]) * pixel_size))
    camera = camera.resized(size, size)
    low, high = camera.project(vertices)[:, :2].aminmax(dim=0)
    sizes = ((high - low) / TILE_SIZE + 0.5).ceil().int() * TILE_SIZE
    return camera.cropped(*((low + high - sizes) / 2).int().tolist(), *sizes.tolist())


def _render_training_view(
    renderer: MeshRenderer, camera: Camera, constants: Float[np.ndarray, "n 12"], is_protected: Bool[np.ndarray, " n"]
) -> _TrainingView:
    rgba, depth_map = renderer.render_bytes(camera)
    arrays = camera.world_to_camera.numpy(), camera.intrinsics.numpy(), camera.position().numpy()
    is_drawn, is_trainable = _test_visibility(constants, is_protected, depth_map, *arrays)
    indices = np.flatnonzero(is_drawn).astype(np.int32)
    return _TrainingView(camera, TiledImage.from_rgba(rgba), indices, is_trainable[indices])


@compile_inline
def _get_quat(constants: Float[np.ndarray, "n 12"], i: int) -> tuple[float, float, float, float]:
    return constants[i, _QUAT], constants[i, _QUAT + 1], constants[i, _QUAT + 2], constants[i, _QUAT + 3]


@compile_inline
def _compute_axes(constants: Float[np.ndarray, "n 12"], i: int) -> tuple[Vector, Vector, Vector]:
    """Return the initial unit axes of Gaussian `i`."""
    w, x, y, z = _get_quat(constants, i)
    return compute_rotation_columns(w, x, y, z)


@compile_parallel(error_model="numpy")
def _test_visibility(
    constants: Float[np.ndarray, "n 12"],
    is_protected: Bool[np.ndarray, " n"],
    depth_map: Float[np.ndarray, "h w"],
    world_to_camera: Float[np.ndarray, "4 4"],
    intrinsics: Float[np.ndarray, "3 3"],
    camera_position: Float[np.ndarray, "3"],
) -> tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Return which Gaussians can affect the image, and which to update, from the scan's `depth_map` around each."""
    is_drawn, is_trainable = np.zeros(len(constants), np.bool_), np.zeros(len(constants), np.bool_)
    height, width = depth_map.shape
    for i in numba.prange(len(constants)):
        x, y, depth = world_to_camera[0, 3], world_to_camera[1, 3], world_to_camera[2, 3]
        normal, normal_distance = _compute_axes(constants, i)[2], f32(0)
        for k in range(3):
            x, y = (
                x + world_to_camera[0, k] * constants[i, _MEAN + k],
                y + world_to_camera[1, k] * constants[i, _MEAN + k],
            )
            depth += world_to_camera[2, k] * constants[i, _MEAN + k]
            normal_distance += normal[k] * (constants[i, _MEAN + k] - camera_position[k])
        pixels_per_meter = intrinsics[0, 0] / depth
        x, y = x * pixels_per_meter + intrinsics[0, 2], y * pixels_per_meter + intrinsics[1, 2]
        radius = 2 * constants[i, _SCALES] * pixels_per_meter + 2
        # A distance along the normal corresponds to a longer one along an oblique ray.
        secant = depth / max(abs(normal_distance), 0.2 * depth)
        min_depth, max_depth, center_depth = np.inf, 0.0, 0.0
        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1), (0, 0)):
            column, row = int(min(max(x + dx * radius, 0), width - 1)), int(min(max(y + dy * radius, 0), height - 1))
            center_depth = depth_map[row, column]
            min_depth, max_depth = min(min_depth, center_depth), max(max_depth, center_depth)
        is_drawn[i] = depth < max_depth + _DEPTH_MARGIN_METERS
        tolerance = _OCCLUSION_TOLERANCE_METERS * secant
        if is_protected[i]:
            own_depth_range = radius / pixels_per_meter * np.sqrt(max(secant**2 - 1, 0))
            is_trainable[i] = depth < min(center_depth, min_depth + own_depth_range) + tolerance
        else:
            is_trainable[i] = depth < center_depth + tolerance or max_depth == np.inf
    return is_drawn, is_trainable


@compile_parallel(fastmath=True, error_model="numpy")
def _decode_parameters(
    constants: Float[np.ndarray, "n 12"], parameters: Float[np.ndarray, "n 12"], indices: Int[np.ndarray, " m"]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of the `Gaussians` in `indices`."""
    count = len(indices)
    means, quats, scales = np.empty((count, 3), f32), np.empty((count, 4), f32), np.empty((count, 3), f32)
    opacities, colors = np.empty(count, f32), np.empty((count, 3), f32)
    for row in numba.prange(count):
        i = np.uint32(indices[row])
        u, v, normal = _compute_axes(constants, i)
        unit, normal_unit = constants[i, _TANGENT_UNIT], constants[i, _NORMAL_UNIT]
        offset = (
            unit * parameters[i, _OFFSET],
            unit * parameters[i, _OFFSET + 1],
            normal_unit * parameters[i, _OFFSET + 2],
        )
        for k in range(3):
            means[row, k] = constants[i, _MEAN + k] + compute_dot(offset, (u[k], v[k], normal[k]))
            colors[row, k] = parameters[i, _COLOR + k]
        w, x, y, z = _get_quat(constants, i)
        a, b, c = parameters[i, _ROTATION], parameters[i, _ROTATION + 1], parameters[i, _ROTATION + 2]
        quats[row, 0], quats[row, 1] = w - x * a - y * b - z * c, x + w * a + y * c - z * b
        quats[row, 2], quats[row, 3] = y + w * b + z * a - x * c, z + w * c + x * b - y * a
        scales[row, 0] = constants[i, _SCALES] * parameters[i, _WIDTHS]
        scales[row, 1] = constants[i, _SCALES + 1] * parameters[i, _WIDTHS + 1]
        scales[row, 2], opacities[row] = constants[i, _SCALES + 2], parameters[i, _OPACITY]
    return means, quats, scales, opacities, colors


@compile_parallel(fastmath=True, error_model="numpy")
def _update_parameters(
    constants: Float[np.ndarray, "n 12"],
    parameters: Float[np.ndarray, "n 12"],
    moments: Float[np.ndarray, "n 2 13"],
    indices: Int[np.ndarray, " m"],
    is_trainable: Bool[np.ndarray, " m"],
    d_means: Float[np.ndarray, "m 3"],
    d_quats: Float[np.ndarray, "m 4"],
    d_scales: Float[np.ndarray, "m 3"],
    d_opacities: Float[np.ndarray, " m"],
    d_colors: Float[np.ndarray, "m 3"],
    rate_factor: float,
) -> None:
    """Backpropagate through `_decode_parameters`, and take a projected Adam step for each trainable Gaussian."""
    beta1, beta2 = _ADAM_BETAS
    one = f32(1)
    for row in numba.prange(len(indices)):
        if not is_trainable[row]:
            continue
        i = np.uint32(indices[row])
        u, v, normal = _compute_axes(constants, i)
        d_mean, unit = (d_means[row, 0], d_means[row, 1], d_means[row, 2]), constants[i, _TANGENT_UNIT]
        w, x, y, z = _get_quat(constants, i)
        dw, dx, dy, dz = d_quats[row, 0], d_quats[row, 1], d_quats[row, 2], d_quats[row, 3]
        gradients = (
            unit * compute_dot(d_mean, u),
            unit * compute_dot(d_mean, v),
            constants[i, _NORMAL_UNIT] * compute_dot(d_mean, normal),
            w * dx - x * dw + z * dy - y * dz,
            w * dy - y * dw + x * dz - z * dx,
            w * dz - z * dw + y * dx - x * dy,
            constants[i, _SCALES] * d_scales[row, 0],
            constants[i, _SCALES + 1] * d_scales[row, 1],
            d_opacities[row],
            d_colors[row, 0],
            d_colors[row, 1],
            d_colors[row, 2],
        )
        moments[i, 0, _PARAMETER_COUNT] = beta1 * moments[i, 0, _PARAMETER_COUNT] + (one - beta1)
        moments[i, 1, _PARAMETER_COUNT] = beta2 * moments[i, 1, _PARAMETER_COUNT] + (one - beta2)
        rate, correction = rate_factor / moments[i, 0, _PARAMETER_COUNT], one / moments[i, 1, _PARAMETER_COUNT]
        for column in range(_PARAMETER_COUNT):
            gradient = gradients[column]
            first = moments[i, 0, column] = beta1 * moments[i, 0, column] + (one - beta1) * gradient
            second = moments[i, 1, column] = beta2 * moments[i, 1, column] + (one - beta2) * gradient * gradient
            change = rate * _LEARNING_RATES[column] * first / (np.sqrt(second * correction) + _ADAM_EPSILON)
            parameters[i, column] = min(max(parameters[i, column] - change, _MINIMA[column]), _MAXIMA[column])
