"""Partition a scan's surface into cells of nearly uniform color, and cover each with a flat Gaussian.

The surface is represented by dense colored points. Each sample's Voronoi cell is the root of a binary tree, whose nodes
are halved across the direction in which their color varies most. Cells thus become narrow along edges and stripes.
Points are reordered so that every node is a contiguous range, and a split is identified by the index at which it falls.
"""

import numba
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians, convert_rotations_to_quats
from splatwear.reconstruction.appearance.texture_points import (
    BLUE,
    GREEN,
    HEIGHT,
    NORMAL_U,
    NORMAL_V,
    RED,
    U,
    V,
    compute_tangent_frames,
    group_surface_points,
)
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.projection import f32
from splatwear.utils.numba_threads import compile_parallel

_MIN_POINTS_PER_SPACING = 2.6  # Each sample has about the square of this many points, or more.
_MIN_SPLIT_POINTS = 5
_MIN_SPLIT_DEVIATION = f32(0.4)  # The standard deviation of a node along a split, in distances between points.
# The unit vectors in the tangent frame along which a node can be split. The last separates layers.
_DIRECTIONS = np.array([*((np.cos(angle), np.sin(angle), 0) for angle in np.arange(6) * np.pi / 6), (0, 0, 1)], f32)
_BIN_COUNT = 4
# The color difference that is equivalent to a height difference of a meter. It subdivides curved surfaces.
_COLOR_PER_METER = f32(100)
# A split's priority is the node's squared color error, divided by the standard deviation of its whole cell's color: as
# in SSIM, an error is less visible where the contrast is high. This summed RGB variance is added to the cell's.
_NOISE_VARIANCE = f32(3 * 0.02**2)
# A split with a lower priority has no visible effect, so plain cloth leaves part of the budget unused.
_MIN_PRIORITY = f32(0.1)

# A Gaussian's scale, relative to the standard deviation of its cell. Neighbors overlap enough to be opaque.
_OVERLAP = 2.0
_THICKNESS_RATIO = 0.25  # Relative to the smaller width.
_OPACITY = 0.95


def subdivide_samples(
    renderer: MeshRenderer,
    samples: SurfaceSamples,
    importances: Float[Tensor, " samples"],
    max_count: int,
    resolution: float,
) -> tuple[Gaussians, Int[Tensor, " n"]]:
    """Cover the surface around `samples` with Gaussians whose density and orientation follow the texture.

    Args:
        renderer: Renders the scan, in meters.
        samples: Samples of the whole scan.
        importances: The weight of the color error around each sample. Where it is 0, the surface gets no Gaussians.
        max_count: The number of Gaussians at which subdivision stops. It never merges samples.
        resolution: The largest distance between the points at which the texture is read, in meters.

    Returns:
        Flat Gaussians whose third axis is the normal, and the index of the sample that each came from.
    """
    frames = compute_tangent_frames(samples.normals)
    resolutions = (samples.spacings / _MIN_POINTS_PER_SPACING).clamp_max(resolution)
    points, cell_offsets = group_surface_points(renderer, samples, frames, importances > 0, resolutions)
    point_weights = importances * (resolutions / resolution) ** 2
    priorities = _split_cells(points, cell_offsets, point_weights.numpy(), resolutions.numpy())
    is_boundary = np.zeros(len(points) + 1, np.bool_)
    is_boundary[cell_offsets] = True
    splits = np.flatnonzero(priorities)
    skipped_count = len(splits) - max(max_count - (int(is_boundary.sum()) - 1), 0)
    if skipped_count > 0:
        splits = splits[np.argpartition(priorities[splits], skipped_count - 1)[skipped_count:]]
    is_boundary[splits] = True
    leaf_offsets = np.flatnonzero(is_boundary)
    sample_indices = torch.from_numpy(np.searchsorted(cell_offsets, leaf_offsets[:-1], "right") - 1)

    means, local_axes, variances = map(torch.from_numpy, _compute_leaf_moments(points, leaf_offsets))
    frames = frames[sample_indices]
    # Each point stands for a square of the surface.
    widths = _OVERLAP * (variances + resolutions[sample_indices, None] ** 2 / 12).sqrt()
    gaussians = Gaussians(
        samples.points[sample_indices] + (frames * means[:, None, :RED]).sum(2),
        convert_rotations_to_quats(frames @ local_axes).contiguous(),
        torch.cat([widths, _THICKNESS_RATIO * widths[:, 1:]], 1),
        torch.full((len(means),), _OPACITY),
        means[:, RED:].clamp(0, 1),
    )
    return gaussians, sample_indices


@compile_parallel(fastmath=True, error_model="numpy")
def _split_cells(
    points: Float[np.ndarray, "m 8"],
    cell_offsets: Int[np.ndarray, " samples+1"],
    point_weights: Float[np.ndarray, " samples"],
    resolutions: Float[np.ndarray, " samples"],
) -> Float[np.ndarray, " m"]:
    """Build each cell's tree by reordering `points`, and return the priority of the split before each point.

    A priority is 0 where there is no split, and is lower than that of the parent's split.
    """
    priorities = np.zeros(len(points), f32)
    for cell in numba.prange(len(cell_offsets) - 1):
        start, end = cell_offsets[cell], cell_offsets[cell + 1]
        if end - start >= _MIN_SPLIT_POINTS:
            _split_cell(points[start:end], priorities[start:end], point_weights[cell], resolutions[cell])
    return priorities


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _split_cell(
    points: Float[np.ndarray, "m 8"], priorities: Float[np.ndarray, " m"], point_weight: float, resolution: float
) -> None:
    """Split one cell's `points` recursively, and write the `priorities` of its splits."""
    means, covariance = np.empty(6, f32), np.empty((3, 3), f32)
    bins = np.empty((_BIN_COUNT, 5), f32)
    weight = f32(-1)
    stack = [(0, len(points), f32(1e30))]
    while stack:
        start, end, parent_priority = stack.pop()
        node = points[start:end]
        variance = _compute_moments(node, means, covariance) + _COLOR_PER_METER**2 * covariance[HEIGHT, HEIGHT]
        if weight < 0:
            weight = point_weight / np.sqrt(variance + _NOISE_VARIANCE)
        priority = min(f32(weight * (end - start) * variance), f32(0.999) * parent_priority)
        if priority < _MIN_PRIORITY:
            continue
        direction = _select_direction(node, means, covariance, variance, resolution, bins)
        if direction < 0:
            continue
        middle = start + _partition_points(node, means, _DIRECTIONS[direction])
        if start < middle < end:
            priorities[middle] = priority
            for child_start, child_end in ((start, middle), (middle, end)):
                if child_end - child_start >= _MIN_SPLIT_POINTS:
                    stack.append((child_start, child_end, priority))


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _compute_moments(
    points: Float[np.ndarray, "m 8"], means: Float[np.ndarray, "6"], covariance: Float[np.ndarray, "3 3"]
) -> float:
    """Write the `means` of the coordinates and colors and the coordinates' `covariance`. Return the color variance."""
    u = v = h = red = green = blue = f32(0)
    for i in range(len(points)):
        u, v, h = u + points[i, U], v + points[i, V], h + points[i, HEIGHT]
        red, green, blue = red + points[i, RED], green + points[i, GREEN], blue + points[i, BLUE]
    inverse_count = f32(1) / f32(len(points))
    for column, total in enumerate((u, v, h, red, green, blue)):
        means[column] = total * inverse_count
    uu = uv = uh = vv = vh = hh = variance = f32(0)
    for i in range(len(points)):
        u, v, h = points[i, U] - means[U], points[i, V] - means[V], points[i, HEIGHT] - means[HEIGHT]
        uu, uv, uh, vv, vh, hh = uu + u * u, uv + u * v, uh + u * h, vv + v * v, vh + v * h, hh + h * h
        for column in range(RED, RED + 3):
            variance += (points[i, column] - means[column]) ** 2
    for index, total in enumerate((uu, uv, uh, uv, vv, vh, uh, vh, hh)):
        covariance[index // 3, index % 3] = total * inverse_count
    return variance * inverse_count


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _select_direction(
    points: Float[np.ndarray, "m 8"],
    means: Float[np.ndarray, "6"],
    covariance: Float[np.ndarray, "3 3"],
    variance: float,
    resolution: float,
    bins: Float[np.ndarray, "bins 5"],
) -> int:
    """Return the index of the direction whose bins explain most of `variance`, or -1 if the node is too small.

    Longer extents are preferred, which keeps cells compact unless the texture is oriented. `bins` is scratch memory.
    """
    best_score, best = f32(0), -1
    for index in range(len(_DIRECTIONS)):
        du, dv, dh = _DIRECTIONS[index, 0], _DIRECTIONS[index, 1], _DIRECTIONS[index, 2]
        deviation = np.sqrt(
            du * du * covariance[U, U]
            + f32(2) * du * dv * covariance[U, V]
            + dv * dv * covariance[V, V]
            + dh * covariance[HEIGHT, HEIGHT]
        )
        if not deviation > _MIN_SPLIT_DEVIATION * resolution:
            continue
        # A uniform distribution is 3.46 standard deviations wide.
        bins_per_meter = f32(_BIN_COUNT / 3.46) / deviation
        bins[:] = 0
        for i in range(len(points)):
            height = points[i, HEIGHT] - means[HEIGHT]
            coordinate = du * (points[i, U] - means[U]) + dv * (points[i, V] - means[V]) + dh * height
            row = np.uint32(min(max(coordinate * bins_per_meter + f32(_BIN_COUNT / 2), f32(0)), f32(_BIN_COUNT - 1)))
            for channel in range(3):
                bins[row, channel] += points[i, RED + channel] - means[RED + channel]
            bins[row, 3] += _COLOR_PER_METER * height
            bins[row, 4] += f32(1)
        explained = f32(0)
        for k in range(_BIN_COUNT):
            squared_sum = bins[k, 0] ** 2 + bins[k, 1] ** 2 + bins[k, 2] ** 2 + bins[k, 3] ** 2
            explained += squared_sum / max(bins[k, 4], f32(1))
        score = (explained / f32(len(points)) + f32(0.1) * variance + f32(1e-5)) * np.sqrt(deviation)
        if score > best_score:
            best_score, best = score, index
    return best


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _partition_points(
    points: Float[np.ndarray, "m 8"], means: Float[np.ndarray, "6"], direction: Float[np.ndarray, "3"]
) -> int:
    """Move the `points` that lie before their mean along `direction` to the front, and return their count."""
    count = 0
    for i in range(len(points)):
        coordinate = f32(0)
        for axis in range(3):
            coordinate += (points[i, axis] - means[axis]) * direction[axis]
        for column in range(8):
            points[i, column], points[count, column] = points[count, column], points[i, column]
        count += coordinate < 0
    return count


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _compute_leaf_moments(
    points: Float[np.ndarray, "m 8"], leaf_offsets: Int[np.ndarray, " n+1"]
) -> tuple[Float[np.ndarray, "n 6"], Float[np.ndarray, "n 3 3"], Float[np.ndarray, "n 2"]]:
    """Return each leaf's mean coordinates and color, its principal axes as columns, and their two largest variances.

    The third axis is the mean normal, because a few points do not determine a plane.
    """
    leaf_count = len(leaf_offsets) - 1
    means, axes = np.empty((leaf_count, 6), f32), np.empty((leaf_count, 3, 3), f32)
    variances = np.empty((leaf_count, 2), f32)
    covariance = np.empty((3, 3), f32)
    for leaf in range(leaf_count):
        node = points[leaf_offsets[leaf] : leaf_offsets[leaf + 1]]
        _compute_moments(node, means[leaf], covariance)
        x = y = z = 0.0
        for i in range(len(node)):
            x, y = x + node[i, NORMAL_U], y + node[i, NORMAL_V]
            z += np.sqrt(max(1 - node[i, NORMAL_U] ** 2 - node[i, NORMAL_V] ** 2, 1e-6))
        length = np.sqrt(x * x + y * y + z * z)
        x, y, z = x / length, y / length, z / length
        # The shortest rotation from the sample's normal to the leaf's maps the U and V axes to `a` and `b`.
        a = (1 - x * x / (1 + z), -x * y / (1 + z), -x)
        b = (-x * y / (1 + z), 1 - y * y / (1 + z), -y)
        aa = ab = bb = 0.0
        for j in range(3):
            for k in range(3):
                aa, ab = aa + a[j] * covariance[j, k] * a[k], ab + a[j] * covariance[j, k] * b[k]
                bb += b[j] * covariance[j, k] * b[k]
        angle, radius = 0.5 * np.arctan2(2 * ab, aa - bb), np.sqrt(0.25 * (aa - bb) ** 2 + ab * ab)
        cosine, sine = np.cos(angle), np.sin(angle)
        for j, normal in enumerate((x, y, z)):
            axes[leaf, j, 0], axes[leaf, j, 1] = cosine * a[j] + sine * b[j], cosine * b[j] - sine * a[j]
            axes[leaf, j, 2] = normal
        variances[leaf, 0], variances[leaf, 1] = 0.5 * (aa + bb) + radius, max(0.5 * (aa + bb) - radius, 0)
    return means, axes, variances
