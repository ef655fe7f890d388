"""Give the patches of a completed scan the skinning weights, parts and Gaussians that continue their surroundings."""

from dataclasses import replace

import igl
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import SKIN, Part, is_part_in
from splatwear.body.model import BodyModel
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT, SIDES, get_subtree
from splatwear.body.transfer import project_to_body
from splatwear.gaussians.gaussians import create_surface_gaussians
from splatwear.geometry.graphs import diffuse_values, inpaint_values
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import sample_mesh_evenly
from splatwear.reconstruction.completion.contact_shadows import SHADOW_WIDTH_METERS
from splatwear.reconstruction.completion.patches import Patches
from splatwear.reconstruction.completion.skinning_weights import prune_weights
from splatwear.reconstruction.completion.texture_synthesis import OrientedPoints, match_border_tone, synthesize_colors

# The confidences, for inpainting, of the attributes at a patch's border and of those that it takes from the body.
_BORDER_CONFIDENCE = 10.0
_BODY_CONFIDENCE = 0.03
_MAX_BODY_DISTANCE_METERS = 0.04
_WRIST_CONDUCTANCE = 0.01
_MAX_GAUSSIAN_COUNT = 90_000
# In units of the spacing. The Gaussians are not optimized, so they overlap enough to be opaque in any pose.
_GAUSSIAN_SCALES = (0.8, 0.8, 0.2)
_NORMAL_SMOOTHING_ITERATIONS = 8
# Skin that is farther than this from the median color, such as lips, nails and the gaps between fingers, is not copied.
_MAX_SKIN_COLOR_DIFFERENCE = 0.15
# Without shading, the fingers of a rebuilt hand could not be told apart.
_OCCLUSION_STRENGTH = 0.5
_OCCLUSION_RAY_COUNT = 24


def create_patch_avatar(
    model: BodyModel, scan: Avatar, patches: Patches, contact_distances: Float[Tensor, " n"]
) -> Avatar:
    """Return an avatar that consists of `patches`, with all its faces marked as synthesized.

    Args:
        model: The body model of `scan`.
        scan: The cut scan, in the pose of `patches`.
        patches: The surfaces that close its holes.
        contact_distances: The result of `compute_contact_distances` at each Gaussian of `scan`.
    """
    mesh = patches.mesh
    weights, face_parts = _inpaint_weights_and_parts(model, scan, patches)
    area_per_gaussian = scan.mesh.compute_areas().sum() / len(scan.gaussians)
    spacing = float(area_per_gaussian.maximum(mesh.compute_areas().sum() / _MAX_GAUSSIAN_COUNT).sqrt())
    samples = sample_mesh_evenly(mesh, spacing)
    points = mesh.interpolate_positions(samples)
    normals = F.normalize(mesh.interpolate(mesh.compute_vertex_normals(), samples))
    gaussians = create_surface_gaussians(points, normals, torch.ones(len(points)), torch.zeros_like(points))
    gaussians = replace(gaussians, scales=spacing * torch.tensor(_GAUSSIAN_SCALES).repeat(len(points), 1))
    avatar = Avatar(
        mesh, face_parts, weights, gaussians, samples.faces, face_parts[samples.faces], scan.body, scan.joints
    )
    colors = _synthesize_by_material(scan, avatar, contact_distances)
    colors *= 1 - _OCCLUSION_STRENGTH * mesh.interpolate(_compute_hand_occlusion(mesh, face_parts), samples)
    return replace(avatar, gaussians=replace(gaussians, colors=colors), synthesized_faces=torch.arange(len(mesh.faces)))


def _inpaint_weights_and_parts(
    model: BodyModel, scan: Avatar, patches: Patches
) -> tuple[Float[Tensor, "v joints"], Int[Tensor, " f"]]:
    mesh, border, anchors = patches
    edges = mesh.compute_edges()[0]
    projection = project_to_body(model, model(scan.body), mesh.vertices, mesh.compute_vertex_normals())
    weights = projection.weights.index_put((border,), scan.mesh.interpolate(scan.weights, anchors))
    confidences = _BODY_CONFIDENCE * (projection.distances < _MAX_BODY_DISTANCE_METERS) + 1e-5
    weights = inpaint_values(weights, confidences.index_fill(0, border, _BORDER_CONFIDENCE), edges)

    is_hand = compute_region_weights(projection.weights).hands > 0.5
    parts = torch.full((len(mesh.vertices),), Part.HANDS).index_put((border,), scan.face_parts[anchors.faces])
    # Labels are unreliable right at a cut, so their confidence is low. They do not diffuse across the wrists.
    confidences = (_BODY_CONFIDENCE * is_hand + 1e-8).index_fill(0, border, _BODY_CONFIDENCE)
    conductances = torch.where(is_hand[edges].sum(1) == 1, _WRIST_CONDUCTANCE, 1)
    probabilities = inpaint_values(F.one_hot(parts, len(Part)).float(), confidences, edges, conductances)
    return prune_weights(weights), probabilities[mesh.faces].sum(1).argmax(1)


def _synthesize_by_material(
    scan: Avatar, patches: Avatar, contact_distances: Float[Tensor, " n"]
) -> Float[Tensor, "m 3"]:
    """Return colors for the Gaussians of `patches`, from the same part of `scan`. All skin counts as one part."""
    source, target = _orient_gaussians(scan), _orient_gaussians(patches)
    source_materials, materials = (
        torch.where(is_part_in(avatar.gaussian_parts, *SKIN), Part.HANDS, avatar.gaussian_parts)
        for avatar in (scan, patches)
    )
    is_usable = contact_distances > SHADOW_WIDTH_METERS / 2
    colors = torch.zeros_like(target.points)
    for material in materials.unique():
        is_source, is_target = source_materials == material, materials == material
        is_source |= ~is_source.any()
        source_colors = scan.gaussians.colors[is_source]
        is_copied = is_usable[is_source]
        if material == Part.HANDS:
            is_copied &= (source_colors - source_colors.median(0).values).norm(dim=1) < _MAX_SKIN_COLOR_DIFFERENCE
        colors[is_target] = synthesize_colors(
            source.select(is_source), source_colors, is_copied, target.select(is_target)
        )
        if material == Part.HANDS:
            colors[is_target] = match_border_tone(
                source.points[is_source], source_colors, target.points[is_target], colors[is_target]
            )
    return colors


def _compute_hand_occlusion(mesh: Mesh, face_parts: Int[Tensor, " f"]) -> Float[Tensor, "v 1"]:
    """Return the fraction of each hand vertex's hemisphere that the hands cover, and 0 for the other vertices."""
    occlusion = torch.zeros(len(mesh.vertices), 1)
    hands, indices = mesh.select_faces(face_parts == Part.HANDS)
    if len(indices):
        normals = hands.compute_vertex_normals()
        # Points on a unit sphere around the tip of the normal give cosine-weighted directions.
        directions = F.normalize(torch.randn(_OCCLUSION_RAY_COUNT, 3, generator=torch.Generator().manual_seed(0)))
        rays = F.normalize(directions + 1.01 * normals[:, None], dim=2).flatten(0, 1).double().numpy()
        origins = (hands.vertices + 0.001 * normals).repeat_interleave(_OCCLUSION_RAY_COUNT, 0).double().numpy()
        vertices, faces = hands.vertices.double().numpy(), hands.faces.numpy()
        tree = igl.AABB()
        tree.init(vertices, faces)
        hit_faces = torch.from_numpy(tree.intersect_ray_first(vertices, faces, origins, rays)[0])
        fractions = (hit_faces >= 0).view(len(indices), -1).float().mean(1, keepdim=True)
        occlusion[indices] = diffuse_values(fractions, hands.compute_edges()[0], 1)
    return occlusion


def _orient_gaussians(avatar: Avatar) -> OrientedPoints:
    """Return the Gaussians' positions and smoothed normals, and the grain: along a sleeve, or else vertical."""
    mesh = avatar.mesh
    normals = diffuse_values(mesh.compute_vertex_normals(), mesh.compute_edges()[0], _NORMAL_SMOOTHING_ITERATIONS)
    axes = torch.tensor([0.0, 1.0, 0.0]).expand_as(normals)
    for side in SIDES:
        shoulder, wrist = avatar.joints[[JOINT[f"{side}_shoulder"], JOINT[f"{side}_wrist"]]]
        is_arm = avatar.weights[:, get_subtree(f"{side}_shoulder")].sum(1, keepdim=True) > 0.5
        axes = torch.where(is_arm, F.normalize(shoulder - wrist, dim=0), axes)
    vertex_indices = mesh.faces[avatar.gaussian_faces, 0]
    return OrientedPoints(avatar.gaussians.means, F.normalize(normals)[vertex_indices], axes[vertex_indices])
