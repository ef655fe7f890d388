"""Removing collisions and flipped faces from a deformation by smoothing its displacement field locally."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import subsample_points

_INITIAL_RADIUS_METERS = 0.012
_RADIUS_GROWTH_FACTOR = 1.25


def smooth_displacements(
    start: Float[Tensor, "v 3"],
    end: Float[Tensor, "v 3"],
    find_invalid_vertices: Callable[[Float[Tensor, "v 3"]], Bool[Tensor, " v"]],
    max_iterations: int,
) -> Float[Tensor, "v 3"]:
    """Average the displacements around invalid vertices over a growing radius, until no vertex is invalid.

    A constant displacement preserves all distances, so with a valid `start` enough iterations give a valid result.

    Args:
        start: Vertex positions before the deformation, in meters.
        end: Vertex positions after the deformation, in meters.
        find_invalid_vertices: Returns a mask of the vertices that are invalid, such as colliding, at given positions.
        max_iterations: The result can still be invalid after this many iterations.

    Returns:
        The corrected `end`.
    """
    displacements = end - start
    for iteration in range(max_iterations):
        is_invalid = find_invalid_vertices(start + displacements)
        if not is_invalid.any():
            break
        radius = _INITIAL_RADIUS_METERS * _RADIUS_GROWTH_FACTOR**iteration
        distances = compute_nearest_distance(start[is_invalid], start, 2 * radius)
        affected = distances.isfinite().nonzero()[:, 0]
        anchors = affected[subsample_points(start[affected], radius / 2)]
        averages = [
            (-(torch.cdist(chunk, start[anchors]) / radius).square()).softmax(1) @ displacements[anchors]
            for chunk in start[affected].split(4096)
        ]
        blend_weights = (2 - distances[affected, None] / radius).clamp(0, 1)
        displacements[affected] = displacements[affected].lerp(torch.cat(averages), blend_weights)
    return start + displacements


def find_flipped_faces(before: Mesh, after: Mesh) -> Bool[Tensor, " f"]:
    """Return a mask of the faces whose normal rotates by more than 90 degrees from `before` to `after`."""
    return (before.compute_area_vectors() * after.compute_area_vectors()).sum(1) < 0
