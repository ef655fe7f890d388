"""The solver's initial state: a simplified clothed mesh and a simplified body inside it, without any contact."""

from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.regions import compute_region_weights
from splatwear.body.registry import load_body_model
from splatwear.editing.gsreshape.settings import Reshaping
from splatwear.editing.gsreshape.skeleton_fit import attach_to_bones, fit_skeleton_inside
from splatwear.geometry.collision import CollisionBarrier
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.mesh_to_sdf import compute_mesh_sdf
from splatwear.geometry.remeshing import collapse_short_edges
from splatwear.geometry.sdf_grid import SdfGrid

CONTACT_DISTANCE_METERS = 0.002  # Surfaces repel each other within this distance.
_COLLAPSED_FRACTION = 0.01  # Position of a collapsed body vertex between its bone (0) and the skin (1).
_BODY_EDGE_FACTOR = 1.4  # Edge length of the body relative to that of the clothes.
_RAY_SAMPLE_COUNT = 32
_SHRINK_ITERATIONS = 2
_SHRINK_STEP_METERS = 0.005


class ProxyMeshes(NamedTuple):
    """The two meshes that the solver deforms, in the avatar's original body shape, in world coordinates and meters.

    Args:
        clothes: The simplified outer surface of the avatar.
        weights: Skinning weights of the vertices of `clothes`.
        body: The simplified body, inside `clothes`.
        body_targets: Target positions of the vertices of `body`.
    """

    clothes: Mesh
    weights: Float[Tensor, "v joints"]
    body: Mesh
    body_targets: Float[Tensor, "b 3"]

    def concatenate(self) -> Mesh:
        """Return one mesh with the vertices of `clothes` followed by those of `body`."""
        return Mesh.concatenate([self.clothes, self.body])


def build_proxy_meshes(avatar: Avatar, target: BodyParameters, settings: Reshaping) -> ProxyMeshes:
    """Build the proxy meshes for reshaping `avatar` to the body `target`, at the resolution that `settings` gives."""
    body_model = load_body_model(target.model)
    sdf = compute_mesh_sdf(avatar.mesh, settings.voxel)
    clothes = collapse_short_edges(sdf.extract_surface(), settings.edge)[0]
    # The outer surface has none of the scan's self-intersections. Remove the few that the simplification adds.
    clothes = clothes.select_faces(~_find_contact_vertices(clothes, len(clothes.vertices))[clothes.faces].any(1))[0]
    weights = avatar.mesh.interpolate(avatar.weights, avatar.mesh.find_closest_points(clothes.vertices))

    faces, vertex_indices = _simplify_body(body_model, _BODY_EDGE_FACTOR * settings.edge)
    skin, body_targets = (body_model(body).mesh.vertices[vertex_indices] for body in (avatar.body, target))
    bone_joints, bone_fractions = attach_to_bones(skin, body_model.weights[vertex_indices], avatar.joints)
    bones = fit_skeleton_inside(avatar.joints, sdf)[bone_joints]
    bone_points = bones[:, 0].lerp(bones[:, 1], bone_fractions)

    def find_body_contacts(body_vertices: Float[Tensor, "b 3"]) -> Bool[Tensor, " b"]:
        body_start = len(clothes.vertices)
        return _find_contact_vertices(Mesh.concatenate([clothes, Mesh(body_vertices, faces)]), body_start)[body_start:]

    # Parts of a fitted body protrude through its scan. Shrink those toward the bones until they are inside.
    fractions = _compute_inside_fractions(sdf, bone_points, skin)
    for _ in range(_SHRINK_ITERATIONS):
        in_contact = find_body_contacts(bone_points.lerp(skin, fractions))
        decrements = _SHRINK_STEP_METERS / (skin - bone_points).norm(dim=1).clamp_min(1e-6) * in_contact
        fractions = (fractions - decrements[:, None]).clamp_min(_COLLAPSED_FRACTION)
    shrunk = bone_points.lerp(skin, fractions)
    if settings.keep_ease:
        # Shrink the target body equally. Otherwise the errors of the avatar's body fit would deform the clothes.
        body_targets = body_targets + shrunk - skin
    start = shrunk if settings.start == "body" else bone_points.lerp(skin, _COLLAPSED_FRACTION)
    is_invalid = find_body_contacts(start) | (sdf.sample(start) > 0)
    body, kept_vertices = Mesh(start, faces).select_faces(~is_invalid[faces].any(1))
    return ProxyMeshes(clothes, weights, body, body_targets[kept_vertices])


def _find_contact_vertices(mesh: Mesh, first_obstacle: int) -> Bool[Tensor, " v"]:
    barrier = CollisionBarrier(mesh, first_obstacle, CONTACT_DISTANCE_METERS)
    return barrier.find_contact_vertices(mesh.vertices.double().numpy(), CONTACT_DISTANCE_METERS)


@cache
def _simplify_body(body_model: BodyModel, edge_length: float) -> tuple[Int[Tensor, "f 3"], Int[Tensor, " b"]]:
    """Return the faces of a coarse mesh of the torso and limbs, and the body model's index for each of its vertices.

    The head, feet and hands are excluded. The body's hands would inflate the scan's hands (AvatarMix, Sec. 3.2).
    """
    regions = compute_region_weights(body_model.weights)
    keep_mask = regions.hands + regions.feet + regions.head < 0.5
    mesh, kept_vertices = body_model.template.select_faces(keep_mask[body_model.template.faces].all(1))
    coarse, source_indices = collapse_short_edges(mesh, edge_length)
    return coarse.faces, kept_vertices[source_indices]


def _compute_inside_fractions(
    sdf: SdfGrid, starts: Float[Tensor, "n 3"], ends: Float[Tensor, "n 3"]
) -> Float[Tensor, "n 1"]:
    """Return the fraction of each segment before it first comes within the contact distance of the surface."""
    points = starts[:, None].lerp(ends[:, None], torch.linspace(0, 1, _RAY_SAMPLE_COUNT + 1)[1:, None])
    is_inside = sdf.sample(points.flatten(0, 1)).view(len(starts), -1) < -CONTACT_DISTANCE_METERS
    return (is_inside.int().cumprod(1).sum(1, keepdim=True) / _RAY_SAMPLE_COUNT).clamp_min(_COLLAPSED_FRACTION)
