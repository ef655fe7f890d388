"""Filling in surfaces that both scans are missing: the neck under a collar or hair, and clothes under removed hair."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import CLOTHES, SKIN, Part
from splatwear.body.regions import compute_region_weights, to_eye_frame
from splatwear.editing.head import apply_smoothstep, compute_neck_plane_distance
from splatwear.editing.surface_layers import NECK_RADIUS_METERS, BodySurface
from splatwear.gaussians.gaussians import Gaussians, create_surface_gaussians
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.remeshing import subdivide_mesh
from splatwear.geometry.sampling import sample_mesh_surface, subsample_points

_GAUSSIAN_SPACING_METERS = 0.003
_COVER_CLEARANCE_METERS = 0.006  # Between a skin patch and the cloth or hair that covers it.
_BACKING_DEPTH_METERS = 0.002  # Of a patch below existing skin.
_NECK_DEPTH_METERS = 0.045  # Below the neck plane. Everything above this depth is patched as neck.


def fill_holes(avatar: Avatar, body_surface: BodySurface, removed_hair: Float[Tensor, "n 3"]) -> Avatar:
    """Patch holes with the body model's surface, offset and colored to continue the surrounding skin or cloth.

    Args:
        avatar: The composed avatar.
        body_surface: The posed body under `avatar`.
        removed_hair: World positions of the hair Gaussians that were removed from the body, in meters.
    """
    patch = subdivide_mesh(_select_candidate_faces(body_surface, removed_hair), 2 * _GAUSSIAN_SPACING_METERS)[0]
    points, normals, weights, _ = body_surface.project_points(patch.vertices)
    skin = body_surface.sample_layer(avatar, SKIN, points, 0.006)
    hair = body_surface.sample_layer(avatar, (Part.HAIR,), points, 0.006)
    cloth = body_surface.sample_layer(avatar, CLOTHES, points, 0.01)

    on_neck = compute_neck_plane_distance(avatar.joints, points) > -_NECK_DEPTH_METERS
    fill_as_cloth = ~on_neck & (skin.distances > 0.015) & (cloth.distances < 3 * skin.distances)
    is_missing_skin = (skin.distances > 0.003) & ((skin.distances < 0.015) | (cloth.distances > 0.008))
    needs_patch = torch.where(fill_as_cloth, cloth.distances > 0.004, on_neck | is_missing_skin)
    # Where the neck has skin, the patch is a backing layer, which blocks pinholes between two sets of Gaussians.
    backing_heights = skin.min_heights - _BACKING_DEPTH_METERS
    heights = backing_heights.lerp(skin.heights - 0.0007, apply_smoothstep(skin.distances / 0.005))
    heights = heights * (-(skin.distances / 0.04).square()).exp()
    # Under cloth, skin is needed only as far as it is visible from the cloth's edge. Farther in, it could only flicker.
    visible_range = torch.where(cloth.min_heights - heights < _COVER_CLEARANCE_METERS, 0.01, 0.03)
    edge_distances = compute_nearest_distance(points[cloth.distances > 0.005], points, 0.03)
    needs_patch &= fill_as_cloth | (edge_distances < visible_range)
    for cover in (cloth, hair):
        excess_heights = (heights - cover.min_heights + _COVER_CLEARANCE_METERS).clamp_min(0)
        heights = heights - excess_heights * apply_smoothstep(1.3 - cover.distances / 0.015)
    heights = torch.where(fill_as_cloth, cloth.heights - 0.002, heights)
    colors = torch.where(fill_as_cloth[:, None], cloth.colors, skin.colors)

    offset_patch = patch.replace_vertices(points + heights[:, None] * normals)
    patch, kept_vertices = offset_patch.select_faces(needs_patch[patch.faces].any(1))
    if len(patch.faces) == 0:
        return avatar
    parts = torch.where(fill_as_cloth[kept_vertices][patch.faces].any(1), Part.UPPER_GARMENT, Part.TORSO_SKIN)
    gaussians, faces = _create_patch_gaussians(patch, colors[kept_vertices])
    return avatar.concatenate(
        Avatar(patch, parts, weights[kept_vertices], gaussians, faces, parts[faces], avatar.body, avatar.joints)
    )


def _select_candidate_faces(body_surface: BodySurface, removed_hair: Float[Tensor, "n 3"]) -> Mesh:
    """Return the part of the body where holes can occur: around the neck and under `removed_hair`."""
    mesh = body_surface.mesh
    centers = mesh.compute_face_centers()
    projected_hair = body_surface.project_points(removed_hair[subsample_points(removed_hair, 0.008)]).points
    under_hair = compute_nearest_distance(projected_hair, centers, 0.03).isfinite()
    near_neck = (centers - body_surface.neck_joint).norm(dim=1) < NECK_RADIUS_METERS
    # The head's face and scalp have no holes, so only its part below and behind the eyes is a candidate.
    _, y, z = to_eye_frame(body_surface.posed, centers).unbind(1)
    regions = compute_region_weights(body_surface.weights)
    off_head = regions.head[mesh.faces].mean(1) < 0.9
    # A raised arm that touches the hair is at the height of the neck, and would be covered with neck skin.
    on_arm = (regions.left_arm + regions.right_arm + regions.hands)[mesh.faces].mean(1) > 0.9
    on_raised_arm = on_arm & (compute_neck_plane_distance(body_surface.posed.joints, centers) > -_NECK_DEPTH_METERS)
    return mesh.select_faces((near_neck | under_hair) & ~on_raised_arm & (off_head | ((y < -0.075) & (z < -0.03))))[0]


def _create_patch_gaussians(patch: Mesh, vertex_colors: Float[Tensor, "v 3"]) -> tuple[Gaussians, Int[Tensor, " n"]]:
    """Cover `patch` with evenly spaced Gaussians, and return them with their face indices."""
    samples = sample_mesh_surface(patch, 4 / _GAUSSIAN_SPACING_METERS**2)
    positions = patch.interpolate_positions(samples)
    indices = subsample_points(positions, _GAUSSIAN_SPACING_METERS)
    faces = samples.faces[indices]
    spacings = torch.full((len(indices),), 1.15 * _GAUSSIAN_SPACING_METERS)
    colors = patch.interpolate(vertex_colors, samples)[indices]
    return create_surface_gaussians(positions[indices], patch.compute_face_normals()[faces], spacings, colors), faces
