"""Turn a scan's surface and Gaussians into an avatar that can move: skin it, cut it at contacts and complete it."""

from dataclasses import replace

import igl
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import SKIN, Part, is_part_in
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.graphs import diffuse_values
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.skinning import skin_points_rigidly
from splatwear.reconstruction.completion.body_field import BodyField, find_hands
from splatwear.reconstruction.completion.contact_shadows import (
    SHADOW_WIDTH_METERS,
    compute_contact_distances,
    remove_contact_shadows,
)
from splatwear.reconstruction.completion.cutting import find_contact_faces, widen_cuts
from splatwear.reconstruction.completion.orientation import orient_outward
from splatwear.reconstruction.completion.patch_attributes import create_patch_avatar
from splatwear.reconstruction.completion.patches import create_patches
from splatwear.reconstruction.completion.segments import correct_contact_parts, segment_surface
from splatwear.reconstruction.completion.skinning_weights import compute_skinning_weights
from splatwear.reconstruction.completion.spread_pose import create_spread_pose

# Cuts follow the edges of the mesh, so they are only as precise as this.
MAX_EDGE_LENGTH_METERS = 0.015
_MAX_SOLE_HEIGHT_METERS = 0.03
_HIDING_DEPTH_METERS = 0.002
# The winding number is 1 inside a scan, 0 outside it, and about 0.5 across an opening such as a missing sole.
_MAX_OUTSIDE_WINDING_NUMBER = 0.3


def complete_scan(
    model: BodyModel,
    body: BodyParameters,
    mesh: Mesh,
    face_parts: Int[Tensor, " f"],
    gaussians: Gaussians,
    gaussian_parts: Int[Tensor, " n"],
) -> Avatar:
    """Create an avatar in the scanned pose, whose limbs are separate and closed wherever they touched.

    The limbs are spread, so that each cut opens into a hole. The holes are filled in that pose, and their patches are
    then moved back to the scanned pose, in which they are hidden.

    Args:
        model: The body model of `body`.
        body: The fitted body.
        mesh: The scan's welded surface, in the world frame, with edges of at most `MAX_EDGE_LENGTH_METERS`. Most of
            its faces must wind outward.
        face_parts: The `Part` of each face.
        gaussians: The scan's appearance.
        gaussian_parts: The `Part` of each Gaussian.
    """
    spread_parameters = create_spread_pose(model, body)
    posed_body, spread_body = model(body), model(spread_parameters)
    spread_from_posed = spread_body.posed_from_rest @ posed_body.posed_from_rest.inverse()
    mesh, is_visible = orient_outward(mesh)
    vertex_parts = _vote_vertex_parts(mesh, face_parts)
    segmentation = segment_surface(model, posed_body, mesh, vertex_parts)
    weights = compute_skinning_weights(model, posed_body, mesh, vertex_parts, segmentation)
    bindings = mesh.find_closest_points(gaussians.means)
    spread_mesh = mesh.replace_vertices(skin_points_rigidly(mesh.vertices, weights, spread_from_posed))

    is_contact = find_contact_faces(mesh, spread_mesh, segmentation)
    is_cut = widen_cuts(spread_mesh, spread_body.mesh, is_contact, face_parts, is_visible)
    hands = find_hands(model, spread_body, spread_mesh, ~is_cut)
    is_cut |= hands.face_masks[hands.is_rebuilt].any(0) & (face_parts != Part.OBJECT)
    vertex_distances = compute_contact_distances(mesh, segmentation, is_cut, spread_mesh.vertices)
    contact_distances = mesh.interpolate(vertex_distances[:, None], bindings)[:, 0]
    spread_points = spread_mesh.interpolate_positions(bindings)

    def correct_parts(points: Float[Tensor, "k 3"], parts: Int[Tensor, " k"], faces: Tensor) -> Int[Tensor, " k"]:
        corners = faces[:, 0]
        is_near = vertex_distances[corners] < SHADOW_WIDTH_METERS
        return correct_contact_parts(points, parts, segmentation.segments[corners], is_near)

    face_parts = correct_parts(spread_mesh.compute_face_centers(), face_parts, mesh.faces)
    gaussian_parts = correct_parts(spread_points, gaussian_parts, mesh.faces[bindings.faces])
    avatar = Avatar(mesh, face_parts, weights, gaussians, bindings.faces, gaussian_parts, body, posed_body.joints)
    is_kept = ~is_cut[bindings.faces]
    avatar = avatar.select_subset(~is_cut, is_kept)
    spread_points, contact_distances = spread_points[is_kept], contact_distances[is_kept]
    colors = remove_contact_shadows(spread_points, avatar.gaussians.colors, avatar.gaussian_parts, contact_distances)
    avatar = replace(avatar, gaussians=replace(avatar.gaussians, colors=colors))

    spread_mesh, vertex_indices = spread_mesh.select_faces(~is_cut)
    is_at_cut = torch.isin(vertex_indices, mesh.faces[is_cut]) | _find_sole_borders(mesh)[vertex_indices]
    is_hand_skin = hands.face_masks.any(0) & is_part_in(face_parts, *SKIN)
    body_field = BodyField(model, spread_body, hands.is_rebuilt, spread_mesh, is_hand_skin[~is_cut])
    if (patches := create_patches(spread_mesh, is_at_cut, body_field)) is None:
        return avatar
    # Only the positions and colors of its Gaussians are read, so their rotations need not be updated.
    spread_avatar = replace(
        avatar,
        mesh=spread_mesh,
        gaussians=replace(avatar.gaussians, means=spread_points),
        body=spread_parameters,
        joints=spread_body.joints,
    )
    patch_avatar = create_patch_avatar(model, spread_avatar, patches, contact_distances)
    vertices = skin_points_rigidly(patches.mesh.vertices, patch_avatar.weights, spread_from_posed.inverse())
    vertices = _hide_inside_scan(patches.mesh.replace_vertices(vertices), mesh)
    return avatar.concatenate(patch_avatar.deformed(vertices, body, avatar.joints))


def _vote_vertex_parts(mesh: Mesh, face_parts: Int[Tensor, " f"]) -> Int[Tensor, " v"]:
    votes = F.one_hot(face_parts, len(Part)).float().repeat_interleave(3, 0)
    return torch.zeros(len(mesh.vertices), len(Part)).index_add(0, mesh.faces.flatten(), votes).argmax(1)


def _find_sole_borders(mesh: Mesh) -> Bool[Tensor, " v"]:
    """Return a mask of the vertices around the openings that the floor left under the feet."""
    edges, face_edges = mesh.compute_edges()
    heights = mesh.vertices[:, 1] - mesh.vertices[:, 1].min()
    is_on_border = torch.isin(torch.arange(len(heights)), edges[face_edges.flatten().bincount() == 1])
    return is_on_border & (heights < _MAX_SOLE_HEIGHT_METERS)


def _hide_inside_scan(patches: Mesh, scan: Mesh) -> Float[Tensor, "v 3"]:
    """Return the vertices of `patches`, with those that protrude from the uncut `scan` moved under its surface."""
    vertices = patches.vertices.clone()
    vertices[:, 1].clamp_(min=scan.vertices[:, 1].min())
    arrays = scan.vertices.double().numpy(), scan.faces.numpy(), vertices.double().numpy()
    is_outside = torch.from_numpy(igl.fast_winding_number(*arrays)) < _MAX_OUTSIDE_WINDING_NUMBER
    offsets = scan.interpolate_positions(scan.find_closest_points(vertices[is_outside])) - vertices[is_outside]
    offsets += F.normalize(offsets) * offsets.norm(dim=1, keepdim=True).clamp_max(_HIDING_DEPTH_METERS)
    offsets = torch.zeros_like(vertices).index_put((is_outside,), offsets)
    return vertices + diffuse_values(offsets, patches.compute_edges()[0], 1)
