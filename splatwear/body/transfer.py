"""Transfer of skinning weights and normals from a body to the clothed surface around it."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.model import BodyModel, PosedBody
from splatwear.geometry.knn import PointIndex, append_scaled_normals, average_neighbors

# The weight of the normals in the neighbor search. It separates the inside of an arm from the ribs that it touches.
_NORMAL_WEIGHT_METERS = 0.02
_NEIGHBOR_COUNT = 4


class BodyProjection(NamedTuple):
    """Properties of the body surface, interpolated under each query point.

    Args:
        weights: The skinning weights.
        normals: The mean of the neighbors' unit normals, which is not normalized again.
        heights: The point's signed distance from the skin along the normal, in meters. It is positive outside.
        distances: The point's Euclidean distance from the interpolated skin position, in meters.
    """

    weights: Float[Tensor, "n joints"]
    normals: Float[Tensor, "n 3"]
    heights: Float[Tensor, " n"]
    distances: Float[Tensor, " n"]


def project_to_body(
    model: BodyModel,
    body: PosedBody,
    points: Float[Tensor, "n 3"],
    normals: Float[Tensor, "n 3"],
    vertex_mask: Bool[Tensor, " v"] | None = None,
) -> BodyProjection:
    """Interpolate the nearest exterior body vertices, preferring those with a similar normal (AvatarMix, Sec. 3.2).

    Args:
        model: The body model.
        body: The posed body.
        points: The query points in world coordinates, in meters.
        normals: The unit normals at `points`.
        vertex_mask: The body vertices to search. The default is all of them.
    """
    is_candidate = model.exterior_mask if vertex_mask is None else model.exterior_mask & vertex_mask
    vertices = body.mesh.vertices[is_candidate]
    body_normals = body.mesh.compute_vertex_normals()[is_candidate]
    index = PointIndex(append_scaled_normals(vertices, body_normals, _NORMAL_WEIGHT_METERS))
    queries = append_scaled_normals(points, normals, _NORMAL_WEIGHT_METERS)
    distances, neighbors = index.query_knn(queries, _NEIGHBOR_COUNT)
    neighbor_weights = 1 / (distances.square() + 1e-6)
    tangent_planes = torch.cat([body_normals, -(vertices * body_normals).sum(1, keepdim=True)], 1)
    planes = average_neighbors(tangent_planes, neighbors, neighbor_weights)
    skinning_weights = average_neighbors(model.weights[is_candidate], neighbors, neighbor_weights)
    heights = (planes[:, :3] * points).sum(1) + planes[:, 3]
    skin_positions = average_neighbors(vertices, neighbors, neighbor_weights)
    return BodyProjection(skinning_weights, planes[:, :3], heights, (points - skin_positions).norm(dim=1))
