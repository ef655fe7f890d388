"""Splitting an avatar at the neck plane, and reposing its head (AvatarMix, Sec. 3.2)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import CLOTHES, HEAD, Part, is_part_in
from splatwear.body.model import BodyParameters
from splatwear.body.regions import compute_region_weights
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.color_unmixing import unmix_colors
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.skinning import skin_points_rigidly

_NECK_PLANE_FRACTION = 0.4  # Position of the neck plane between the neck joint (0) and the head joint (1).
# The colors of a collar and of hair bleed this far into adjacent skin.
_COLLAR_BLEED_METERS = 0.005
_HAIR_BLEED_METERS = 0.008
# At this distance below the neck plane, hair follows the torso and no longer rotates with the head.
_HAIR_FALLOFF_METERS = 0.2


def compute_neck_plane_distance(joints: Float[Tensor, "joints 3"], points: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
    """Return the signed distance in meters of `points` from the neck plane, positive toward the head.

    The neck plane separates the head from the body. It is perpendicular to the neck bone of the posed `joints`.
    """
    neck, head = joints[JOINT["neck"]], joints[JOINT["head"]]
    return (points - neck.lerp(head, _NECK_PLANE_FRACTION)) @ F.normalize(head - neck, dim=0)


def extract_head(avatar: Avatar, overlap: float = 0.0) -> Avatar:
    """Return the face and hair of `avatar`, and its neck skin down to `overlap` meters below the neck plane."""
    face_mask, gaussian_mask = _compute_head_masks(avatar, -overlap)
    means, parts = avatar.gaussians.means, avatar.gaussian_parts
    is_skin = gaussian_mask & (parts != Part.HAIR)
    # A collar's color bleeds into the adjacent skin, and would appear as a line around the new neck.
    collar_distances = compute_nearest_distance(
        means[is_part_in(parts, *CLOTHES)], means[is_skin], _COLLAR_BLEED_METERS
    )
    gaussian_mask[is_skin] = collar_distances > _COLLAR_BLEED_METERS
    return avatar.select_subset(face_mask, gaussian_mask)


def extract_body(avatar: Avatar) -> Avatar:
    """Return `avatar` without its head, and without any of the hair's color.

    Cloth adjacent to hair gets its unmixed color. Skin adjacent to hair is removed, for `fill_holes` to replace.
    """
    head_faces, head_gaussians = _compute_head_masks(avatar, 0.0)
    means, parts = avatar.gaussians.means, avatar.gaussian_parts
    is_hair = parts == Part.HAIR
    is_skin = ~head_gaussians & (parts == Part.TORSO_SKIN)
    cloth = unmix_colors(avatar.gaussians, is_part_in(parts, *CLOTHES), is_hair)
    is_mislabeled = is_hair & (cloth.fractions > 0.5)
    keep_mask = ~head_gaussians | is_mislabeled
    keep_mask[is_skin] = compute_nearest_distance(means[is_hair], means[is_skin], _HAIR_BLEED_METERS).isinf()
    colors = cloth.colors.where(cloth.fractions[:, None] < 0.85, avatar.gaussians.colors)
    gaussians = replace(avatar.gaussians, colors=colors)
    avatar = replace(avatar, gaussians=gaussians, gaussian_parts=parts.masked_fill(is_mislabeled, Part.UPPER_GARMENT))
    return avatar.select_subset(~head_faces, keep_mask)


def find_hair_vertices(avatar: Avatar) -> Int[Tensor, " n"]:
    """Return the vertex indices of all mesh faces of `avatar` that have a hair Gaussian bound to them."""
    return avatar.mesh.faces[avatar.gaussian_faces[avatar.gaussian_parts == Part.HAIR]].unique()


def _compute_head_masks(avatar: Avatar, min_distance: float) -> tuple[Bool[Tensor, " f"], Bool[Tensor, " n"]]:
    """Return the face and Gaussian masks of the head, with torso skin over `min_distance` above the neck plane."""

    def is_on_head(parts: Int[Tensor, " n"], points: Float[Tensor, "n 3"]) -> Bool[Tensor, " n"]:
        is_above_plane = compute_neck_plane_distance(avatar.joints, points) > min_distance
        return is_part_in(parts, *HEAD) | ((parts == Part.TORSO_SKIN) & is_above_plane)

    face_mask = is_on_head(avatar.face_parts, avatar.mesh.compute_face_centers())
    gaussian_mask = is_on_head(avatar.gaussian_parts, avatar.gaussians.means)
    return face_mask, gaussian_mask


def repose_head(head: Avatar, target: BodyParameters) -> Avatar:
    """Skin `head` and its neck into the pose of `target`, which must have the same body shape. The face stays rigid."""
    body_model = load_body_model(target.model)
    before, after = body_model(head.body), body_model(target)
    regions = compute_region_weights(head.weights)
    weights = torch.stack([regions.head, regions.neck, 1 - regions.head - regions.neck], 1)
    # Hair is weighted by its height only, so that it does not follow a shoulder that it happens to touch.
    hair = find_hair_vertices(head)
    hair_heights = compute_neck_plane_distance(head.joints, head.mesh.vertices[hair])
    head_weights = apply_smoothstep(1 + hair_heights / _HAIR_FALLOFF_METERS)
    weights[hair] = torch.stack([head_weights, 0 * head_weights, 1 - head_weights], 1)
    joints = [JOINT["head"], JOINT["neck"], JOINT["spine3"]]
    after_from_before = after.posed_from_rest[joints] @ before.posed_from_rest[joints].inverse()
    return head.deformed(skin_points_rigidly(head.mesh.vertices, weights, after_from_before), target, after.joints)


def apply_smoothstep(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Clamp `x` to [0, 1] and return 3x^2 - 2x^3."""
    x = x.clamp(0, 1)
    return x.square() * (3 - 2 * x)
