"""Project per-view maps, such as features or class probabilities, onto a scan's surface."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.camera import Camera
from splatwear.geometry.knn import average_neighbors
from splatwear.geometry.views import sample_image
from splatwear.reconstruction.surface_samples import SurfaceSamples

_DEPTH_TOLERANCE_METERS = 0.01


class ViewMap(NamedTuple):
    """Values that a network computed from one render of a scan.

    Args:
        camera: The render's camera.
        depth: The render's depth in meters, at the camera's resolution.
        values: A map with the camera's field of view, at any resolution.
    """

    camera: Camera
    depth: Float[Tensor, "1 h w"]
    values: Float[Tensor, "map_h map_w c"]


def project_view_maps(view_maps: Sequence[ViewMap], samples: SurfaceSamples) -> Float[Tensor, "n c"]:
    """Sum the bilinearly interpolated values of the views that see each of `samples`, weighted by the viewing cosine.

    The sum is zero for a sample that no view sees.
    """
    sums = torch.zeros(len(samples.points), view_maps[0].values.shape[2])
    for camera, depth, values in view_maps:
        projected = camera.project(samples.points)
        depth_errors = (sample_image(depth, projected[:, :2], "nearest")[:, 0] - projected[:, 2]).abs()
        cosines = (samples.normals @ camera.world_to_camera[2, :3]).abs()
        is_seen = camera.holds(projected) & (depth_errors < _DEPTH_TOLERANCE_METERS)
        seen = is_seen.nonzero()[:, 0]
        positions = projected[seen, :2] / torch.tensor([camera.width, camera.height])
        sums.index_add_(0, seen, cosines[seen, None] * _interpolate_map(values, positions))
    return sums


def _interpolate_map(values: Float[Tensor, "h w c"], positions: Float[Tensor, "n 2"]) -> Float[Tensor, "n c"]:
    """Interpolate `values` at (x, y) `positions` in [0, 1]. With many channels, this is faster than `grid_sample`."""
    size = torch.tensor([values.shape[1], values.shape[0]])
    pixels = (positions * size - 0.5)[:, None]
    corners = pixels.floor() + torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]])
    weights = (1 - (pixels - corners).abs()).prod(2)
    columns, rows = corners.long().clamp_min(0).minimum(size - 1).unbind(2)
    return average_neighbors(values.flatten(0, 1), rows * size[0] + columns, weights)
