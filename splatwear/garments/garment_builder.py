"""Warping a garment photo onto a person's body and shading it. The `warp` teacher renders the result."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import BODY_SKIN, HEAD, Part, is_part_in
from splatwear.body.regions import compute_cheek_mask, to_eye_frame
from splatwear.editing.surface_layers import SurfaceProjection
from splatwear.garments.canonical_body import CanonicalBody
from splatwear.garments.garment import Garment
from splatwear.garments.garment_masks import compute_old_garment_mask, get_garment_part
from splatwear.garments.garment_parser import parse_garment
from splatwear.garments.surface import assemble_template, create_surface_avatar, label_skin_parts
from splatwear.garments.template import GarmentTemplate
from splatwear.garments.uv_mapping import GarmentMapping
from splatwear.geometry.graphs import diffuse_values
from splatwear.geometry.knn import PointIndex, compute_nearest_distance
from splatwear.geometry.mesh import Mesh, SurfacePoints
from splatwear.geometry.procedural import compute_ramp
from splatwear.geometry.sampling import sample_mesh_evenly, subsample_points
from splatwear.people.shading import compute_diffuse_shading

_CLEARANCE_METERS = 0.005  # Between the new garment and the surface under it.
_OVERLAP_METERS = 0.025  # An inner layer continues this far under the edge of the layer that covers it.
_GARMENT_PARTS = (Part.UPPER_GARMENT, Part.LOWER_GARMENT)


def build_warped_garment(person: Avatar, garment: Garment, spacing: float) -> GarmentTemplate:
    """Replace one of a person's garments with a surface that is textured from a garment's photos.

    Args:
        person: The avatar, in the canonical pose.
        garment: The new garment.
        spacing: Distance between the new Gaussians, in meters.

    Returns:
        A template whose trainable Gaussians are the new garment and the patches for whatever it leaves exposed.
    """
    body = CanonicalBody(person.body)
    vertices = body.mesh.vertices
    category = garment.category
    part = get_garment_part(category)
    mapping = GarmentMapping(body, [parse_garment(photo, category) for photo in garment.photos], category)

    # These have one entry for each Gaussian of `person`. A new top goes over the remaining clothes, while new trousers
    # or a skirt go under the existing top.
    is_old = compute_old_garment_mask(person, body, category)
    projection = body.surface.project_points(person.gaussians.means)
    nearest_vertices = PointIndex(vertices).query_nearest(projection.points)[1]
    is_remaining = ~is_old & (person.gaussian_parts != Part.HAIR)
    is_outer_top = is_remaining & is_part_in(person.gaussian_parts, *_GARMENT_PARTS) & (category == "lower")
    is_inner = is_remaining & ~is_outer_top & ~is_part_in(person.gaussian_parts, *HEAD, Part.HANDS, Part.OBJECT)

    # The garment lies on a shell: the body's mesh, offset to enclose the inner layers.
    inner_heights = projection.heights[is_inner].clamp_max(0.06)
    min_offsets = torch.zeros(len(vertices)).scatter_reduce(0, nearest_vertices[is_inner], inner_heights, "amax")
    min_offsets = min_offsets.maximum(1.3 * diffuse_values(min_offsets[:, None], body.edges, 3)[:, 0])
    shell = body.span_concavities(min_offsets.maximum(mapping.compute_offsets()) + _CLEARANCE_METERS)
    shell_weights = body.weights
    if category == "upper":
        shell, shell_weights = body.bridge_hips(shell, _CLEARANCE_METERS)

    # These have one entry for each vertex of `body`.
    under_top = _erode_mask(body, compute_nearest_distance(projection.points[is_outer_top], vertices, 0.01).isfinite())
    is_covered = mapping.sample_cloth(shell.vertices, body.weights)[:, 3] > 0.5
    is_hidden = _erode_mask(body, is_covered, 0.07 if mapping.has_skirt else _OVERLAP_METERS)
    if category == "upper":
        # The gluteal cleft is eroded, being near the uncovered crotch, but Gaussians in it would penetrate the top.
        is_hidden |= (
            (vertices[:, 1] > mapping.hem_y + 0.015) & (vertices[:, 1] < body.waist_y) & (body.arm_weights < 0.5)
        )
    in_skirt = (vertices[:, 1] < body.waist_y - 0.02) & (body.arm_weights < 0.5) & mapping.has_skirt

    face_mask = (body.dilate_mask(is_covered, 1) & ~in_skirt & ~under_top)[shell.faces].any(1)
    samples = sample_mesh_evenly(shell, spacing, face_mask)
    rgba = mapping.sample_cloth(shell.interpolate_positions(samples), shell.interpolate(shell_weights, samples))
    rgba = _apply_shading(rgba, shell, samples)
    surfaces = [create_surface_avatar(person, shell, shell_weights, samples, rgba, part, spacing)]
    if mapping.has_skirt:
        on_torso = is_outer_top & (body.arm_weights[nearest_vertices] < 0.5)
        top_hem_y = float(projection.points[on_torso, 1].quantile(0.02)) if on_torso.any() else torch.inf
        skirt = mapping.build_skirt(top_hem_y)
        skirt_weights = body.compute_skirt_weights(skirt.vertices)
        is_visible = ~under_top[PointIndex(vertices).query_nearest(skirt.vertices)[1]]
        samples = sample_mesh_evenly(skirt, spacing, is_visible[skirt.faces].any(1))
        rgba = mapping.sample_cloth(skirt.interpolate_positions(samples), skirt.interpolate(skirt_weights, samples))
        rgba = _apply_shading(F.pad(rgba[:, :3], (0, 1), value=1), skirt, samples)
        surfaces.append(create_surface_avatar(person, skirt, skirt_weights, samples, rgba, part, spacing))

    under_old = compute_nearest_distance(projection.points[is_old], vertices, 0.05).isfinite()
    is_exposed = under_old & ~is_hidden & ~under_top & (body.regions.feet < 0.6)
    surfaces += _patch_exposed_body(person, body, is_exposed, is_remaining, projection, category == "lower", spacing)
    keep_mask = ~is_old & ~(is_inner & is_hidden[nearest_vertices] & (person.gaussian_parts != Part.SHOES))
    return assemble_template(person, keep_mask, surfaces)


def _erode_mask(body: CanonicalBody, mask: Bool[Tensor, " v"], radius: float = _OVERLAP_METERS) -> Bool[Tensor, " v"]:
    """Remove the vertices from `mask` that are within `radius` meters of a vertex outside it."""
    vertices = body.mesh.vertices
    return mask & compute_nearest_distance(vertices[~mask], vertices, radius).isinf()


def _apply_shading(rgba: Float[Tensor, "n 4"], mesh: Mesh, samples: SurfacePoints) -> Float[Tensor, "n 4"]:
    """Apply diffuse shading at reduced strength, since the photo already contains lighting."""
    shading = 0.38 + 0.62 * compute_diffuse_shading(mesh.interpolate(mesh.compute_vertex_normals(), samples))
    return torch.cat([rgba[:, :3] * shading[:, None], rgba[:, 3:]], 1)


def _patch_exposed_body(
    person: Avatar,
    body: CanonicalBody,
    is_exposed: Bool[Tensor, " v"],
    is_remaining: Bool[Tensor, " n"],
    projection: SurfaceProjection,
    keeps_top: bool,
    spacing: float,
) -> list[Avatar]:
    """Create surfaces where removing the old garment exposes the body.

    They are skin, except between the hips and the edge of the remaining garment, where they continue its cloth.

    Args:
        person: The avatar, in the canonical pose.
        body: The body of `person`.
        is_exposed: Vertices of `body` that were under the old garment and are not hidden by the new one.
        is_remaining: Gaussians of `person` other than the old garment and the hair.
        projection: Of all Gaussians of `person` onto `body`.
        keeps_top: Whether the remaining garment is the upper one.
        spacing: Distance between the new garment's Gaussians, in meters.
    """
    parts, vertices, projected = person.gaussian_parts, body.mesh.vertices, projection.points
    colors_and_heights = torch.cat([person.gaussians.colors, projection.heights.clamp(-0.012, 0.03)[:, None]], 1)
    is_cheek = (parts == Part.FACE) & compute_cheek_mask(to_eye_frame(body.surface.posed, person.gaussians.means))
    is_skin = is_remaining & (is_part_in(parts, *BODY_SKIN) | is_cheek)
    is_cloth = is_remaining & is_part_in(parts, *_GARMENT_PARTS)
    fill_as_cloth = (vertices[:, 1] > body.hip_y - 0.03) if keeps_top else (vertices[:, 1] < body.hip_y + 0.02)
    fill_as_cloth &= (body.arm_weights < 0.5) & bool(is_cloth.any())
    if is_cloth.any() and not keeps_top:
        fill_as_cloth &= vertices[:, 1] > projected[is_cloth, 1].quantile(0.02)
    # Patches extend under the remaining Gaussians, which are sparse where the old garment hid them.
    # The face needs no patch under it.
    is_hole = body.dilate_mask(compute_nearest_distance(projected[is_remaining], vertices, 0.004).isinf(), 1)
    on_face = compute_nearest_distance(projected[parts == Part.FACE], vertices, 0.012).isfinite()
    is_exposed = is_exposed & ~on_face & (body.regions.head < torch.where(is_hole, 0.7, 0.1))
    depths = 0.005 - 0.004 * diffuse_values(is_hole[:, None].float(), body.edges, 1)

    skin_fill = (is_skin if is_skin.any() else is_remaining, ~fill_as_cloth, None)
    cloth_fill = (is_cloth, fill_as_cloth, Part.UPPER_GARMENT if keeps_top else Part.LOWER_GARMENT)
    patches = []
    for source_mask, vertex_mask, garment_part in (skin_fill, cloth_fill):
        face_mask = (is_exposed & vertex_mask)[body.mesh.faces].any(1)
        if not face_mask.any():
            continue
        # Near the source Gaussians, continue their color and height. Farther away, fade to their shaded median color.
        anchors = source_mask.nonzero()[:, 0][subsample_points(projected[source_mask], 0.004)]
        distances, neighbors = PointIndex(projected[anchors]).query_knn(vertices, 32)
        local_values = colors_and_heights[anchors][neighbors].median(1).values
        median_values = F.pad(colors_and_heights[source_mask, :3].median(0).values, (0, 1))
        default_values = median_values * (0.3 + 0.8 * compute_diffuse_shading(body.normals))[:, None]
        proximity = compute_ramp(distances[:, :1], 0.07, 0.0)
        values = diffuse_values(default_values.lerp(local_values, proximity), body.edges, 2)

        mesh = body.mesh.replace_vertices(vertices + (values[:, 3:] - depths) * body.normals)
        samples = sample_mesh_evenly(mesh, 1.3 * spacing, face_mask)
        rgba = F.pad(mesh.interpolate(values[:, :3].contiguous(), samples).clamp(0, 1), (0, 1), value=1)
        labels = label_skin_parts(body.weights)[mesh.faces[:, 0]] if garment_part is None else garment_part
        patches.append(create_surface_avatar(person, mesh, body.weights, samples, rgba, labels, 1.6 * spacing))
    return patches
