"""Estimating a new garment's shape from the silhouettes in a teacher's frames (AvatarVTON, Sec. IV-G)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import BODY_SKIN, Part, is_part_in
from splatwear.garments.canonical_body import CanonicalBody
from splatwear.garments.garment import Category
from splatwear.garments.garment_masks import (
    compute_category_mask,
    compute_old_garment_mask,
    get_garment_part,
    select_gaussians,
)
from splatwear.garments.surface import assemble_template, create_surface_avatar, label_skin_parts
from splatwear.garments.template import GarmentTemplate
from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.geometry.cross_sections import CrossSections, build_tube_mesh, create_azimuth_directions
from splatwear.geometry.graphs import diffuse_values
from splatwear.geometry.knn import PointIndex, compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import sample_mesh_evenly
from splatwear.geometry.skinning import skin_points
from splatwear.reconstruction.multiview.visual_hull import VisualHull
from splatwear.vton.frame_sources import render_posed_avatar
from splatwear.vton.frames import Frame
from splatwear.vton.templates import resample_gaussians

_SAME_SILHOUETTE_IOU = 0.95
_MAX_CLOTH_OFFSET_METERS = 0.045
_MAX_SKIRT_OFFSET_METERS = 0.25
_RAY_SAMPLE_COUNT = 24
_SKIRT_COLUMN_COUNT = 96


def build_template_from_silhouettes(
    person: Avatar, ring_frames: Sequence[Frame], category: Category, spacing: float
) -> GarmentTemplate:
    """Build the surface of a new garment from its silhouettes.

    If they match the old garment's, its surface is reused. Otherwise the body is offset out to the visual hull.

    Args:
        person: The avatar, in the canonical pose.
        ring_frames: The teacher's frames of one pose from all sides.
        category: The new garment's category.
        spacing: Distance between the new Gaussians, in meters.

    Returns:
        A template whose trainable Gaussians still have the colors of the nearest Gaussians of `person`.
    """
    body = CanonicalBody(person.body)
    vertices, parts = body.mesh.vertices, person.gaussian_parts
    animator = Animator(person)
    is_old = compute_old_garment_mask(person, body, category)
    projected = body.surface.project_points(person.gaussians.means).points
    under_old = compute_nearest_distance(projected[is_old], vertices, 0.03).isfinite()
    edited_vertices = compute_category_mask(body, category) | under_old
    edited_vertices &= body.regions.head + body.regions.feet < 0.6
    in_edited_region = ~body.dilate_mask(~edited_vertices, 1)[PointIndex(vertices).query_nearest(projected)[1]]
    is_skin = is_part_in(parts, *BODY_SKIN) & (parts != Part.HANDS)
    if _has_same_silhouette(animator, ring_frames):
        is_replaced = is_old | (in_edited_region & is_skin)
        surface = resample_gaussians(select_gaussians(person, is_replaced), spacing)[0]
        return assemble_template(person, ~is_replaced, [surface])

    hull = VisualHull([frame.to_view() for frame in ring_frames])
    posed_from_canonical = animator.rig.compute_posed_from_canonical(ring_frames[0].pose, ring_frames[0].translation)

    def is_inside_hull(points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"]) -> Bool[Tensor, " n"]:
        return hull(skin_points(points, weights, posed_from_canonical), 1) < 0

    def march_to_hull(origins: Tensor, directions: Tensor, weights: Tensor, max_distance: float) -> Float[Tensor, " n"]:
        """Return the distance in meters at which each ray, given in the canonical pose, leaves the hull."""
        distances = torch.linspace(0, max_distance, _RAY_SAMPLE_COUNT)[1:]
        is_inside = torch.stack([is_inside_hull(origins + distance * directions, weights) for distance in distances])
        return (is_inside.cumprod(0).sum(0) + 0.5) * max_distance / (_RAY_SAMPLE_COUNT - 1)

    # Silhouettes do not constrain concavities, so limit each offset to the average around it.
    offsets = march_to_hull(vertices, body.normals, body.weights, _MAX_CLOTH_OFFSET_METERS)[:, None]
    for _ in range(4):
        offsets = offsets.minimum(diffuse_values(offsets, body.edges, 12))
    shell = body.span_concavities(offsets[:, 0])

    # A skirt extends as far down as the hull contains the vertical line between the legs.
    heights = torch.arange(body.waist_y, float(body.joints["left_ankle"][1]), -0.015)
    midline = F.pad(heights[:, None], (1, 1)) + body.joints["left_knee"] * torch.tensor([0, 0, 1])
    is_filled = is_inside_hull(midline, body.compute_skirt_weights(midline)) | (heights > body.crotch_y)
    heights = heights[is_filled.cumprod(0).bool()]
    skirts = []
    if category != "upper" and heights[-1] < body.crotch_y - 0.14:
        center = body.trunk.center
        directions = create_azimuth_directions(_SKIRT_COLUMN_COUNT)
        grid = F.pad(heights[:, None, None], (1, 1)) + center * torch.tensor([1, 0, 1]) + directions
        origins = body.trunk.project(grid.flatten(0, 1))
        skirt_offsets = march_to_hull(
            origins, directions.repeat(len(heights), 1), body.compute_skirt_weights(origins), _MAX_SKIRT_OFFSET_METERS
        )
        radii = ((origins - center)[:, ::2].norm(dim=1) + skirt_offsets).view(-1, _SKIRT_COLUMN_COUNT)
        skirt = build_tube_mesh(CrossSections(center, heights, radii).blur(3).compute_points())
        skirt_weights = body.compute_skirt_weights(skirt.vertices)
        all_vertices = torch.ones(len(skirt.vertices), dtype=torch.bool)
        skirts.append(_cover_mesh(person, skirt, skirt_weights, all_vertices, category, spacing))
        # The shell is not needed inside the skirt.
        y = vertices[:, 1]
        edited_vertices &= (y > heights[1]) | (y < heights[-1] + 0.07) | (body.arm_weights > 0.5)

    surfaces = [_cover_mesh(person, shell, body.weights, edited_vertices, category, spacing), *skirts]
    is_cloth_under_top = is_part_in(parts, Part.UPPER_GARMENT, Part.LOWER_GARMENT) & (category == "upper")
    is_replaced = is_old | (in_edited_region & (is_skin | is_cloth_under_top))
    return assemble_template(person, ~is_replaced, surfaces)


def _has_same_silhouette(animator: Animator, frames: Sequence[Frame]) -> bool:
    """Return whether the avatar's silhouettes match those of `frames` inside their regions."""
    mask_pairs = torch.stack(
        [torch.stack([render_posed_avatar(animator, frame)[3], frame.rgba[3]]) * frame.region > 0.5 for frame in frames]
    )
    return bool(mask_pairs.all(1).sum() > _SAME_SILHOUETTE_IOU * mask_pairs.any(1).sum())


def _cover_mesh(
    person: Avatar,
    mesh: Mesh,
    weights: Float[Tensor, "v joints"],
    vertex_mask: Bool[Tensor, " v"],
    category: Category,
    spacing: float,
) -> Avatar:
    """Cover the faces that touch `vertex_mask` with Gaussians, colored like the nearest Gaussians of `person`."""
    samples = sample_mesh_evenly(mesh, spacing, vertex_mask[mesh.faces].any(1))
    nearest = PointIndex(person.gaussians.means).query_nearest(mesh.interpolate_positions(samples))[1]
    rgba = F.pad(person.gaussians.colors[nearest], (0, 1), value=1)
    return create_surface_avatar(person, mesh, weights, samples, rgba, get_garment_part(category), spacing)


def relabel_skin(template: GarmentTemplate, person: Avatar, category: Category) -> GarmentTemplate:
    """Label each trainable Gaussian as skin if it has the person's skin color, and otherwise as the garment.

    Args:
        template: A template whose trainable Gaussians already have their colors.
        person: The original avatar, which supplies the skin color.
        category: The new garment's category.
    """
    avatar, trainable_count = template
    person_skin = is_part_in(person.gaussian_parts, Part.FACE, *BODY_SKIN)
    if person_skin.any():
        skin_lab = convert_rgb_to_lab(person.gaussians.colors[person_skin]).median(0).values
    else:
        skin_lab = torch.full((3,), torch.inf)
    is_skin = ((convert_rgb_to_lab(avatar.gaussians.colors) - skin_lab) * torch.tensor([0.5, 1, 1])).norm(dim=1) < 11
    skin_parts = label_skin_parts(avatar.weights)[avatar.mesh.faces[avatar.gaussian_faces, 0]]
    trainable_parts = skin_parts.where(is_skin, get_garment_part(category))[:trainable_count]
    parts = torch.cat([trainable_parts, avatar.gaussian_parts[trainable_count:]])
    trainable_faces = avatar.gaussian_faces[:trainable_count]
    face_parts = avatar.face_parts.scatter_reduce(0, trainable_faces, trainable_parts, "amax", include_self=False)
    return template._replace(avatar=replace(avatar, gaussian_parts=parts, face_parts=face_parts))
