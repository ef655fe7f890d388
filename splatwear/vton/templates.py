"""Parametric templates: avatars in the canonical pose, and their position maps (AvatarVTON, Sec. III-B)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar
from splatwear.body.registry import load_body_model
from splatwear.garments.garment_masks import select_gaussians
from splatwear.garments.surface import create_overlapping_gaussians
from splatwear.garments.template import GarmentTemplate
from splatwear.geometry.camera import Camera
from splatwear.geometry.knn import PointIndex, average_neighbors, compute_nearest_distance
from splatwear.geometry.mesh import Mesh, SurfacePoints
from splatwear.geometry.sampling import sample_mesh_evenly
from splatwear.geometry.scan import Scan
from splatwear.rendering.color_fit import fit_gaussian_colors
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.splats import render
from splatwear.vton.frames import Frame

MAP_EXTENT_METERS = 2.0  # Side length of a position map, in meters.
_MAP_CAMERA_DISTANCE_METERS = 100.0  # At this distance, a perspective view is within 0.1% of an orthographic one.
_FULL_DETAIL_MARGIN_METERS = 0.025  # Original Gaussians within this distance of trainable ones are not coarsened.
_COARSE_SPACING_METERS = 0.009
_COLOR_FIT_ITERATIONS = 3


class PositionMap(NamedTuple):
    """Near-orthographic views of a mesh from the front and from the back. The back view is mirrored to align them.

    Args:
        covered: Masks of the pixels that show the mesh, with the front view first.
        surface_points: The visible point for each covered pixel, in the order of `covered.nonzero()`.
    """

    covered: Bool[Tensor, "2 size size"]
    surface_points: SurfacePoints


def compute_map_center(avatar: Avatar) -> Float[Tensor, "3"]:
    """Return the center of the unclothed body of `avatar`, in meters, so that the maps of all its outfits align."""
    box_min, box_max = load_body_model(avatar.body.model)(avatar.body).mesh.vertices.aminmax(dim=0)
    return (box_min + box_max) / 2


def render_position_map(mesh: Mesh, center: Float[Tensor, "3"], size: int) -> PositionMap:
    """Ray-trace `mesh` into maps of `size` by `size` pixels that span `MAP_EXTENT` meters around `center`."""
    renderer = MeshRenderer(Scan.from_vertex_colors(mesh, torch.ones_like(mesh.vertices)))
    front, back = (
        renderer.trace_rays(Camera.orbit(center, _MAP_CAMERA_DISTANCE_METERS, yaw, 0, size, MAP_EXTENT_METERS))
        for yaw in (0, 180)
    )
    hit_indices = torch.zeros(size, size, dtype=torch.int64).masked_scatter(
        back.covered, torch.arange(len(back.depths))
    )
    mirrored_covered = back.covered.flip(1)
    mirrored_order = hit_indices.flip(1)[mirrored_covered]
    fields = (
        torch.cat([front_field, back_field[mirrored_order]])
        for front_field, back_field in zip(front.points, back.points, strict=True)
    )
    return PositionMap(torch.stack([front.covered, mirrored_covered]), SurfacePoints(*fields))


def compute_map_coordinates(avatar: Avatar) -> Float[Tensor, "n 2"]:
    """Return the (x, y) in [-1, 1] at which each Gaussian of `avatar` samples the front and back maps, side by side."""
    x, y, _ = (
        ((avatar.gaussians.means - compute_map_center(avatar)) * 2 / MAP_EXTENT_METERS).clamp(-0.98, 0.98).unbind(1)
    )
    faces_backward = avatar.mesh.compute_vertex_normals()[avatar.mesh.faces[avatar.gaussian_faces, 0], 2] < 0
    return torch.stack([(x - 1) / 2 + faces_backward, -y], 1)


def resample_gaussians(avatar: Avatar, spacing: float, on_pixels: bool = False) -> tuple[Avatar, Int[Tensor, " n"]]:
    """Replace an avatar's Gaussians with new ones on its mesh, with interpolated colors.

    Args:
        avatar: The avatar, in the canonical pose.
        spacing: Distance between the new Gaussians, in meters.
        on_pixels: Create one Gaussian for each pixel of a position map, as in the paper, instead of sampling the
            surface evenly. The sides then get few Gaussians, and occluded cloth gets none.

    Returns:
        The resampled avatar, and the index of the nearest original Gaussian for each new one.
    """
    mesh = avatar.mesh
    if on_pixels:
        samples = render_position_map(
            mesh, compute_map_center(avatar), round(MAP_EXTENT_METERS / spacing)
        ).surface_points
        spacings = spacing * mesh.compute_face_normals()[samples.faces, 2].abs().clamp_min(0.3) ** -0.7
    else:
        samples = sample_mesh_evenly(mesh, spacing)
        spacings = torch.full((len(samples.faces),), spacing)
    distances, neighbors = PointIndex(avatar.gaussians.means).query_knn(mesh.interpolate_positions(samples), 6)
    weights = (-(((distances - distances[:, :1]) / spacing * 2) ** 2)).exp()
    colors = average_neighbors(avatar.gaussians.colors, neighbors, weights)
    # Hair cards and hidden layers have faces without any Gaussians, and those must stay empty.
    keep_mask = distances[:, 0] < (2 * avatar.gaussians.scales[neighbors[:, 0]].amax(1)).clamp_min(0.002)
    parts = avatar.gaussian_parts[neighbors[:, 0]]
    gaussians = create_overlapping_gaussians(mesh, samples, spacings, colors)
    resampled = replace(avatar, gaussians=gaussians, gaussian_faces=samples.faces, gaussian_parts=parts, dynamics=None)
    return select_gaussians(resampled, keep_mask), neighbors[keep_mask, 0]


def split_template(template: GarmentTemplate) -> tuple[Avatar, Avatar]:
    """Return the trainable part of `template`, and the part with the person's original Gaussians."""
    is_trainable = torch.arange(len(template.avatar.gaussians)) < template.trainable_count
    return select_gaussians(template.avatar, is_trainable), select_gaussians(template.avatar, ~is_trainable)


def build_training_template(template: GarmentTemplate, pixel_size: float | None) -> GarmentTemplate:
    """Return the template that is rendered during training.

    Only its trainable Gaussians are kept afterward, so the others are replaced by coarse ones away from the edit.

    Args:
        template: The full template.
        pixel_size: If given, all Gaussians are instead resampled on a position map with pixels of this many meters.
    """
    if pixel_size is not None:
        avatar, source_indices = resample_gaussians(template.avatar, pixel_size, on_pixels=True)
        is_trainable = source_indices < template.trainable_count
        reordered = select_gaussians(avatar, is_trainable).concatenate(select_gaussians(avatar, ~is_trainable))
        return GarmentTemplate(reordered, int(is_trainable.sum()))
    trainable, original = split_template(template)
    near_edit = compute_nearest_distance(
        trainable.gaussians.means, original.gaussians.means, _FULL_DETAIL_MARGIN_METERS
    ).isfinite()
    coarse, source_indices = resample_gaussians(original, _COARSE_SPACING_METERS)
    near_part = select_gaussians(original, near_edit)
    far_part = select_gaussians(coarse, ~near_edit[source_indices])
    return GarmentTemplate(trainable.concatenate(near_part).concatenate(far_part), template.trainable_count)


def replace_template_colors(template: GarmentTemplate, colors: Float[Tensor, "*#trainable 3"]) -> GarmentTemplate:
    """Return a copy of `template` with `colors` on its trainable Gaussians: one RGB color for each, or one for all."""
    avatar, gaussians = template.avatar, template.avatar.gaussians
    colors = torch.cat([colors.expand(template.trainable_count, 3), gaussians.colors[template.trainable_count :]])
    return template._replace(avatar=replace(avatar, gaussians=replace(gaussians, colors=colors)))


def project_frame_colors(
    template: GarmentTemplate, ring_frames: Sequence[Frame], reset_colors: bool
) -> GarmentTemplate:
    """Fit the colors of the trainable Gaussians to a teacher's frames.

    Args:
        template: The template to color.
        ring_frames: Frames of one pose from all sides.
        reset_colors: Discard the current colors. Gaussians that are barely visible in the frames, such as those in an
            armpit, then get the color of the nearest visible one.
    """
    trainable_count = template.trainable_count
    if reset_colors:
        rgba_sum = torch.stack([(frame.rgba * frame.region).sum((1, 2)) for frame in ring_frames]).sum(0)
        template = replace_template_colors(template, rgba_sum[:3] / rgba_sum[3].clamp_min(1))
    posed = Animator(template.avatar).gaussians(ring_frames[0].pose, ring_frames[0].translation)
    views = []
    visible_pixels = torch.zeros(len(posed))
    for frame in ring_frames:
        with torch.inference_mode(False), torch.enable_grad():
            # The gradient with respect to a Gaussian's label is the sum of its blend weights over the valid pixels.
            ones = torch.ones(len(posed), 1, requires_grad=True)
            rgb, alpha, _, labels = render(posed, frame.get_camera(), labels=ones)
            is_valid = (frame.rgba[3:] > 0.5) & (frame.region > 0.5)
            visible_pixels += torch.autograd.grad((labels * is_valid).sum(), ones)[0][:, 0]
        # Premultiply by the render's alpha, so that the black background is not fitted where the silhouettes differ.
        target = frame.rgba[:3] * alpha / frame.rgba[3:].clamp_min(0.5)
        views.append((frame.get_camera(), torch.where(is_valid, target, rgb).detach()))
    is_trainable = torch.arange(len(posed)) < trainable_count
    colors = fit_gaussian_colors(posed, views, is_trainable, _COLOR_FIT_ITERATIONS).colors[:trainable_count]
    if reset_colors:
        means, visible_pixels = posed.means[:trainable_count], visible_pixels[:trainable_count]
        is_visible = visible_pixels >= visible_pixels.quantile(0.7) / 4
        colors = colors[is_visible][PointIndex(means[is_visible]).query_nearest(means)[1]]
    return replace_template_colors(template, colors)
