"""Joining a head to another avatar's body: blending the neck seam, and resolving collar and hair penetration."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import CLOTHES, SKIN, Part
from splatwear.body.regions import compute_region_weights
from splatwear.editing.head import apply_smoothstep, compute_neck_plane_distance, find_hair_vertices
from splatwear.editing.surface_layers import NECK_RADIUS_METERS, BodySurface
from splatwear.geometry.knn import PointIndex, average_neighbors
from splatwear.geometry.sampling import sample_mesh_surface, subsample_points

_GIRTH_FALLOFF_METERS = 0.08
_COLOR_FALLOFF_METERS = 0.06
_HAIR_CLEARANCE_METERS = 0.005
_COLLAR_TOLERANCE_METERS = 0.003


def blend_neck_seam(body: Avatar, necks: tuple[Avatar, Avatar], body_surface: BodySurface) -> Avatar:
    """Blend the neck of `body` toward the user's girth and skin color at the neck plane. The collar moves with it.

    Args:
        body: The reshaped model without its head.
        necks: The heads of the user and of the model, in the pose of `body`. Both extend below the neck plane.
        body_surface: The posed body under `body`.
    """
    is_neck_face = compute_region_weights(body_surface.weights).neck[body_surface.mesh.faces].mean(1) > 0.3
    neck_points = body_surface.mesh.interpolate_positions(sample_mesh_surface(body_surface.mesh, 4e4 * is_neck_face))
    seam = neck_points[compute_neck_plane_distance(body.joints, neck_points).abs() < 0.004]
    if len(seam) == 0:
        return body
    user_skin, model_skin = (body_surface.sample_layer(avatar, SKIN, seam, 0.005) for avatar in necks)
    height_changes = (user_skin.heights - model_skin.heights).clamp(-0.02, 0.02)
    seam_offsets = height_changes[:, None] * body_surface.project_points(seam).normals
    # Where a collar or hair occluded either neck, there is no skin to match.
    confidence = (-(user_skin.distances.maximum(model_skin.distances) / 0.02).square()).exp()[:, None]

    def extrapolate_from_seam(
        seam_values: Float[Tensor, "seam c"], points: Float[Tensor, "n 3"], falloff: float
    ) -> Float[Tensor, "n c"]:
        near_neck = (points - body_surface.neck_joint).norm(dim=1) < NECK_RADIUS_METERS + falloff
        distances = torch.cdist(points[near_neck], seam)
        min_distances = distances.amin(1, keepdim=True)
        weights = (-(distances.square() - min_distances.square()) / (0.015 + min_distances).square()).softmax(1)
        values = weights @ (confidence * seam_values) * apply_smoothstep(1.15 - min_distances / falloff)
        return torch.zeros(len(points), seam_values.shape[1]).index_put((near_neck,), values)

    # Darkening is multiplicative and lightening is additive, so that neither shadows nor highlights clip.
    log_gains = ((user_skin.colors + 0.05) / (model_skin.colors + 0.05)).log().clamp_max(0)
    biases = (user_skin.colors - model_skin.colors).clamp_min(0)
    corrections = extrapolate_from_seam(torch.cat([log_gains, biases], 1), body.gaussians.means, _COLOR_FALLOFF_METERS)
    corrections = corrections * (body.gaussian_parts == Part.TORSO_SKIN)[:, None]
    colors = body.gaussians.colors * corrections[:, :3].exp()
    colors = (colors + corrections[:, 3:]).minimum(colors.maximum(user_skin.colors.amax(0)))
    body = replace(body, gaussians=replace(body.gaussians, colors=colors))
    vertex_offsets = extrapolate_from_seam(seam_offsets, body.mesh.vertices, _GIRTH_FALLOFF_METERS)
    return body.deformed(body.mesh.vertices + vertex_offsets, body.body, body.joints)


def remove_collar_penetration(head: Avatar, body: Avatar, body_surface: BodySurface) -> Avatar:
    """Remove the neck Gaussians of `head` that penetrate the collar of `body`, by their height over `body_surface`."""
    neck_indices = (head.gaussian_parts == Part.TORSO_SKIN).nonzero()[:, 0]
    if len(neck_indices) == 0:
        return head
    projection = body_surface.project_points(head.gaussians.means[neck_indices])
    collar = body_surface.sample_layer(body, CLOTHES, projection.points, 0.006)
    is_covered = collar.distances < _COLLAR_TOLERANCE_METERS
    penetrates = is_covered & (projection.heights > collar.min_heights - _COLLAR_TOLERANCE_METERS)
    keep_mask = torch.ones(len(head.gaussians), dtype=torch.bool).index_fill(0, neck_indices[penetrates], False)
    return head.select_subset(torch.ones(len(head.face_parts), dtype=torch.bool), keep_mask)


def lift_hair(head: Avatar, body: Avatar, body_surface: BodySurface, original: tuple[Avatar, Avatar]) -> Avatar:
    """Move long hair out of the new body, which may be thicker than the body that the hair was scanned on.

    Args:
        head: The reposed head.
        body: The new body.
        body_surface: The posed body under `body`.
        original: The same head and its original body, as scanned. Hair may penetrate `body` as deeply as it
            penetrates that one.
    """
    hair = find_hair_vertices(head)
    lift_weights = apply_smoothstep(-compute_neck_plane_distance(head.joints, head.mesh.vertices[hair]) / 0.03 + 1)
    hair, lift_weights = hair[lift_weights > 0], lift_weights[lift_weights > 0]
    if len(hair) == 0:
        return head
    points = head.mesh.vertices[hair]
    anchor_indices = subsample_points(points, 0.01)
    anchors = points[anchor_indices]
    depths, normals = _compute_penetration(anchors, body, body_surface)
    original_head, original_body = original
    original_anchors = original_head.mesh.vertices[hair[anchor_indices]]
    original_depths = _compute_penetration(original_anchors, original_body, BodySurface(original_body.body))[0]
    depths = (depths - original_depths).clamp_min(0)
    depths = depths + depths.clamp_max(_HAIR_CLEARANCE_METERS)
    # Each anchor moves as far as its deepest neighbor, so that the hair keeps its thickness.
    anchor_tree = PointIndex(anchors)
    anchor_offsets = depths[anchor_tree.query_knn(anchors, 12)[1]].amax(1, keepdim=True) * normals
    distances, neighbors = anchor_tree.query_knn(points, 16)
    offsets = lift_weights[:, None] * average_neighbors(anchor_offsets, neighbors, (-(distances / 0.02).square()).exp())
    return head.deformed(head.mesh.vertices.index_add(0, hair, offsets), head.body, head.joints)


def _compute_penetration(
    points: Float[Tensor, "n 3"], body: Avatar, body_surface: BodySurface
) -> tuple[Float[Tensor, " n"], Float[Tensor, "n 3"]]:
    """Return each point's depth in meters below the skin or clothes of `body`, and the outward normal there."""
    projection = body_surface.project_points(points)
    cover = body_surface.sample_layer(body, (*CLOTHES, *SKIN), projection.points, 0.008)
    depths = (cover.heights - projection.heights).clamp(0, 0.05) * apply_smoothstep(1.5 - cover.distances / 0.01)
    return depths, projection.normals
