"""The displacement field that a change of body shape induces in the space around the body."""

from functools import cache

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import SIDES, get_subtree
from splatwear.geometry.knn import PointIndex, average_neighbors
from splatwear.geometry.sampling import subsample_points

_ANCHOR_SPACING_METERS = 0.025
_NEIGHBOR_COUNT = 40
_KERNEL_WIDTH_METERS = 0.02
# Cloth's distance from the body scales with the body's girth, but saturates at this distance.
_MAX_SCALED_CLEARANCE_METERS = 0.04
HAND_JOINTS = tuple(get_subtree(f"{side}_wrist") for side in SIDES)


class BodyOffsets:
    """The displacement field from the body `before` to the body `after`, which must have the same body model.

    The field is interpolated from anchor vertices on the body. It is evaluated halfway between the two bodies (the
    midpoint rule), so that the field from `after` to `before` inverts it.
    """

    def __init__(self, before: BodyParameters, after: BodyParameters) -> None:
        body_model = load_body_model(before.model)
        anchor_indices = _select_anchor_vertices(body_model)
        start, end = (body_model(body).mesh.vertices for body in (before, after))
        self._hand_scalings = [
            _UniformScaling(start, end, body_model.weights[:, joints].sum(1) > 0.9) for joints in HAND_JOINTS
        ]
        start, end = start[anchor_indices], end[anchor_indices]
        self._anchor_weights = body_model.weights[anchor_indices]
        self._anchor_starts = start
        self._anchor_offsets = end - start
        midpoints = self._interpolate_anchors(0.5)
        neighbors, weights = find_similar_neighbors(midpoints, self._anchor_weights, midpoints, self._anchor_weights)
        old_radii, new_radii = (_compute_neighborhood_radii(points, neighbors, weights) for points in (start, end))
        self._anchor_growth = 2 * (new_radii - old_radii) / (new_radii + old_radii).clamp_min(1e-9)

    def sample(self, points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"]) -> Float[Tensor, "n 3"]:
        """Return the world displacements in meters of `points` around the first body, given their skinning weights."""
        midpoints = points + self._evaluate_field(points, weights, 0.0, _NEIGHBOR_COUNT // 3) / 2
        return self._evaluate_field(midpoints, weights, 0.5, _NEIGHBOR_COUNT)

    def _interpolate_anchors(self, fraction: float) -> Float[Tensor, "anchors 3"]:
        return self._anchor_starts + fraction * self._anchor_offsets

    def _evaluate_field(
        self, points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"], fraction: float, neighbor_count: int
    ) -> Float[Tensor, "n 3"]:
        """Return the displacements at `points`, with the anchors at `fraction` of the way to the second body."""
        anchors = self._interpolate_anchors(fraction)
        neighbors, kernel = find_similar_neighbors(points, weights, anchors, self._anchor_weights, neighbor_count)
        anchor_values = torch.cat([anchors, self._anchor_offsets, self._anchor_growth], 1)
        body_points, offsets, growth = average_neighbors(anchor_values, neighbors, kernel).split(3, 1)
        # A larger garment size also has more clearance. This term restores the girth lost by averaging around a limb.
        clearance = points - body_points
        saturation = (1 + clearance.square().sum(1, keepdim=True) / _MAX_SCALED_CLEARANCE_METERS**2).sqrt()
        offsets = offsets + growth * clearance / saturation
        for joints, scaling in zip(HAND_JOINTS, self._hand_scalings, strict=True):
            hand_weights = weights[:, joints].sum(1, keepdim=True).clamp_max(1)
            offsets = offsets.lerp(scaling.compute_offsets(points, fraction), hand_weights)
        return offsets


class _UniformScaling:
    """The translation and uniform scale of the vertices in `mask`, from `start` to `end`.

    Fingers are too thin to be fitted accurately, and per-vertex offsets would bend them.
    """

    def __init__(self, start: Float[Tensor, "v 3"], end: Float[Tensor, "v 3"], mask: Bool[Tensor, " v"]) -> None:
        self._center = start[mask].mean(0)
        self._translation = (end - start)[mask].mean(0)
        self._growth = (end[mask].var(0).sum() / start[mask].var(0).sum()).sqrt() - 1

    def compute_offsets(self, points: Float[Tensor, "n 3"], fraction: float) -> Float[Tensor, "n 3"]:
        """Return the total displacements of `points` that have already moved by `fraction` of them."""
        from_center = points - self._center - fraction * self._translation
        return self._translation + from_center * self._growth / (1 + fraction * self._growth)


def compute_skinning_similarity(
    weights: Float[Tensor, "*n joints"], other_weights: Float[Tensor, "*n joints"]
) -> Float[Tensor, "*n"]:
    """Return the Bhattacharyya coefficient of `weights` and `other_weights`: 0 for disjoint joints, and 1 if equal."""
    return (weights * other_weights).sqrt().sum(-1)


def find_similar_neighbors(
    points: Float[Tensor, "n 3"],
    point_weights: Float[Tensor, "n joints"],
    anchors: Float[Tensor, "a 3"],
    anchor_weights: Float[Tensor, "a joints"],
    neighbor_count: int = _NEIGHBOR_COUNT,
    kernel_width: float = _KERNEL_WIDTH_METERS,
) -> tuple[Int[Tensor, "n k"], Float[Tensor, "n k"]]:
    """Find each point's nearest anchors, and weight them by distance and by similarity of skinning weights.

    Args:
        points: Query positions in meters.
        point_weights: Skinning weights of `points`.
        anchors: Anchor positions, in the same frame as `points`.
        anchor_weights: Skinning weights of `anchors`.
        neighbor_count: Number of anchors for each point.
        kernel_width: Width in meters of the Gaussian kernel, for a point that coincides with an anchor.

    Returns:
        Anchor indices and unnormalized weights. Anchors on another body part get almost no weight.
    """
    distances, neighbors = PointIndex(anchors).query_knn(points, neighbor_count)
    # The kernel widens with distance from the anchors, so a skirt between the legs follows both and does not tear.
    squared_excess = distances.square() - distances[:, :1].square()
    kernel = (-squared_excess / (kernel_width + distances[:, :1]).square()).exp()
    # A hand on a hip is near the hip's anchors, but has no joints in common with them.
    top_weights, top_joints = point_weights.topk(4)
    neighbor_weights = anchor_weights[neighbors[..., None], top_joints[:, None]]
    return neighbors, kernel * (compute_skinning_similarity(neighbor_weights, top_weights[:, None]) + 0.01)


@cache
def _select_anchor_vertices(body_model: BodyModel) -> Int[Tensor, " anchors"]:
    exterior = body_model.exterior_mask.nonzero()[:, 0]
    return exterior[subsample_points(body_model.template.vertices[exterior], _ANCHOR_SPACING_METERS)]


def _compute_neighborhood_radii(
    points: Float[Tensor, "n 3"], neighbors: Int[Tensor, "n k"], weights: Float[Tensor, "n k"]
) -> Float[Tensor, "n 1"]:
    """Return the weighted root mean square distance of each point's neighbors from their centroid."""
    squared_distances = (points[neighbors] - average_neighbors(points, neighbors, weights)[:, None]).square().sum(2)
    return ((squared_distances * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)).sqrt()
