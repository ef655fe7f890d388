"""Skin, hair and clothes as height fields over the body model's surface, which makes two avatars comparable."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import Part, is_part_in
from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.head import compute_neck_plane_distance
from splatwear.geometry.knn import PointIndex, average_neighbors
from splatwear.geometry.sampling import subsample_points

NECK_RADIUS_METERS = 0.13  # Skin within this distance of the neck joint can be visible inside a collar.
_TYPICAL_GAUSSIAN_SCALE_METERS = 0.0018


class LayerSample(NamedTuple):
    """A layer of Gaussians, sampled at query points on the body surface. Lengths are in meters.

    Args:
        distances: From each query point to the layer's projection onto the body. It is near 0 under the layer.
        heights: Local median height of the layer above the body.
        min_heights: Local height of the layer's underside.
        colors: Local median RGB color.
    """

    distances: Float[Tensor, " n"]
    heights: Float[Tensor, " n"]
    min_heights: Float[Tensor, " n"]
    colors: Float[Tensor, "n 3"]


class SurfaceProjection(NamedTuple):
    """The projection of query points onto the body surface, in world coordinates and meters.

    Args:
        points: The closest surface point to each query point.
        normals: Outward unit normals at `points`.
        weights: Skinning weights at `points`.
        heights: Signed distance of each query point along its normal.
    """

    points: Float[Tensor, "n 3"]
    normals: Float[Tensor, "n 3"]
    weights: Float[Tensor, "n joints"]
    heights: Float[Tensor, " n"]


class BodySurface:
    """The exterior surface of the posed `body`: the reference surface that a head and an outfit have in common."""

    def __init__(self, body: BodyParameters) -> None:
        body_model = load_body_model(body.model)
        self.posed = body_model(body)
        self.neck_joint = self.posed.joints[JOINT["neck"]]
        exterior_faces = body_model.exterior_mask[body_model.template.faces].all(1)
        self.mesh, kept_vertices = self.posed.mesh.select_faces(exterior_faces)
        self.weights = body_model.weights[kept_vertices]
        self._normals = self.posed.mesh.compute_vertex_normals()[kept_vertices]

    def project_points(self, points: Float[Tensor, "n 3"]) -> SurfaceProjection:
        """Project `points`, in world coordinates, onto the surface."""
        closest = self.mesh.find_closest_points(points)
        positions = self.mesh.interpolate_positions(closest)
        normals = F.normalize(self.mesh.interpolate(self._normals, closest))
        heights = ((points - positions) * normals).sum(1)
        return SurfaceProjection(positions, normals, self.mesh.interpolate(self.weights, closest), heights)

    def sample_layer(
        self, avatar: Avatar, parts: tuple[Part, ...], query_points: Float[Tensor, "n 3"], spacing: float
    ) -> LayerSample:
        """Sample the layer formed by some of an avatar's parts, up to 0.1 m above the neck plane.

        Args:
            avatar: An avatar in this surface's pose.
            parts: Labels of the Gaussians that form the layer.
            query_points: Points on this surface, in world coordinates.
            spacing: Heights and colors are smoothed over about twice this distance, in meters.

        Returns:
            The layer at `query_points`. If it has no Gaussians, all distances are 1 and all other values are 0.
        """
        means = avatar.gaussians.means
        search_radius = (query_points - self.neck_joint).norm(dim=1).max() + 0.06
        in_radius = (means - self.neck_joint).norm(dim=1) < search_radius
        below_eyes = compute_neck_plane_distance(self.posed.joints, means) < 0.1
        indices = (in_radius & below_eyes & is_part_in(avatar.gaussian_parts, *parts)).nonzero()[:, 0]
        if len(indices) == 0:
            zeros = torch.zeros(len(query_points))
            return LayerSample(zeros + 1, zeros, zeros, torch.zeros_like(query_points))
        indices = indices[subsample_points(means[indices], 0.003)]
        projected, _, _, heights = self.project_points(means[indices])
        projected_tree = PointIndex(projected)

        anchors = projected[subsample_points(projected, spacing)]
        values = torch.cat([heights[:, None], avatar.gaussians.colors[indices]], 1)
        neighbor_values = values[projected_tree.query_knn(anchors, 16)[1]]
        anchor_values = torch.cat([neighbor_values[..., :1].amin(1), neighbor_values.median(1).values], 1)
        anchor_distances, neighbors = PointIndex(anchors).query_knn(query_points, 24)
        # The weights approach zero at the farthest neighbor, so the values stay continuous when the neighbors change.
        weights = (1.001 - anchor_distances / anchor_distances[:, -1:].clamp_min(1e-9)).square()
        smoothed = average_neighbors(anchor_values, neighbors, weights)

        distances, nearest = projected_tree.query_nearest(query_points)
        # Large Gaussians can be farther apart without leaving a gap.
        scales = avatar.gaussians.scales[indices[nearest]].amax(1)
        distances = (distances - (scales - _TYPICAL_GAUSSIAN_SCALE_METERS).clamp_min(0) * 1.5).clamp_min(0)
        return LayerSample(distances, smoothed[:, 1], smoothed[:, 0], smoothed[:, 2:])
