"""Refitting a clothed avatar to another body shape (AvatarMix's GSReshape, Sec. 3.2)."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar, AvatarLike, resolve_avatar
from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.gsreshape.displacement_smoothing import find_flipped_faces, smooth_displacements
from splatwear.editing.gsreshape.offsets import HAND_JOINTS, BodyOffsets, find_similar_neighbors
from splatwear.editing.gsreshape.proxy_meshes import ProxyMeshes, build_proxy_meshes
from splatwear.editing.gsreshape.retarget import retarget_clothes
from splatwear.editing.gsreshape.settings import DEFAULT, Reshaping
from splatwear.editing.quality import measure_garment_stretch
from splatwear.editing.surface_layers import BodySurface
from splatwear.geometry.collision import find_intersecting_faces
from splatwear.geometry.knn import average_neighbors, compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.utils.errors import SplatwearError

_MAX_SMOOTHING_ITERATIONS = 7
_EXISTING_INTERSECTION_RADIUS_METERS = 0.02  # An intersection this close to one in the input does not count as new.


def transfer_body_shape(user: BodyParameters, model: BodyParameters) -> BodyParameters:
    """Return the shape of `user` in the pose of `model`, with the same horizontal pelvis position and floor height."""
    if user.model != model.model:
        raise SplatwearError(
            f"The avatars have different body models: {user.model} and {model.model}. "
            "Import both with the same --body-model."
        )
    body_model = load_body_model(model.model)
    target = replace(model, shape=user.shape)
    before, after = body_model(model), body_model(target)
    offset = before.joints[JOINT["pelvis"]] - after.joints[JOINT["pelvis"]]
    offset[1] = before.mesh.vertices[:, 1].min() - after.mesh.vertices[:, 1].min()
    return replace(target, translation=target.translation + offset)


def reshape(avatar: AvatarLike, target: BodyParameters, settings: Reshaping | None = DEFAULT) -> Avatar:
    """Refit a clothed avatar to another body shape.

    Args:
        avatar: An avatar, or the path of an `.avatar` file.
        target: The body to fit. It must have the avatar's body model and pose.
        settings: Solver settings. With `None`, the avatar only follows the offsets between the two bodies, which
            ignores collisions but is fast and exactly invertible.

    Returns:
        The reshaped avatar. Its report has `garment_stretch` and, if the solver ran, `new_intersections`,
        `flipped_faces`, `full_mesh_intersections` and `reshape_steps`.
    """
    avatar = resolve_avatar(avatar)
    offsets = BodyOffsets(avatar.body, target)
    vertices = avatar.mesh.vertices + offsets.sample(avatar.mesh.vertices, avatar.weights)
    report = {}
    if settings is not None:
        proxies = build_proxy_meshes(avatar, target, settings)
        target_vertices = proxies.clothes.vertices + offsets.sample(proxies.clothes.vertices, proxies.weights)
        solved, step_count = retarget_clothes(proxies, target_vertices, BodySurface(target), settings)
        corrections = solved.vertices.float() - target_vertices
        vertices = vertices + _upsample_corrections(corrections, proxies, avatar, settings.edge)
        vertices, intersection_count = _resolve_intersections(avatar.mesh, vertices)
        report = {
            "new_intersections": len(find_intersecting_faces(solved)),
            "flipped_faces": int(find_flipped_faces(proxies.clothes, solved).sum()),
            "full_mesh_intersections": intersection_count,
            "reshape_steps": step_count,
        }
    reshaped = avatar.deformed(vertices, target, load_body_model(target.model)(target).joints)
    return replace(reshaped, report={"garment_stretch": measure_garment_stretch(avatar, reshaped), **report})


def _upsample_corrections(
    proxy_corrections: Float[Tensor, "s 3"], proxies: ProxyMeshes, avatar: Avatar, edge_length: float
) -> Float[Tensor, "v 3"]:
    """Interpolate the solver's corrections from the proxy to the full mesh, which keeps the offsets' finer detail."""
    neighbors, neighbor_weights = find_similar_neighbors(
        avatar.mesh.vertices, avatar.weights, proxies.clothes.vertices, proxies.weights, 16, edge_length / 3
    )
    corrections = average_neighbors(proxy_corrections, neighbors, neighbor_weights)
    for joints in HAND_JOINTS:
        hand_weights = avatar.weights[:, joints].sum(1, keepdim=True).clamp_max(1)
        hand_correction = (hand_weights * corrections).sum(0) / torch.clamp_min(hand_weights.sum(), 1e-6)
        corrections = corrections.lerp(hand_correction, hand_weights)
    return corrections


def _resolve_intersections(mesh: Mesh, vertices: Float[Tensor, "v 3"]) -> tuple[Float[Tensor, "v 3"], int]:
    """Smooth the displacement from `mesh` to `vertices` where creases finer than the proxy mesh intersect or flip.

    Returns:
        The smoothed vertices, and the number of face pairs that still newly intersect.
    """
    centers = mesh.compute_face_centers()
    # Layers that already intersect in the scan slide a little, which moves the intersection to nearby faces.
    existing_intersections = centers[find_intersecting_faces(mesh).unique()]
    is_checked = compute_nearest_distance(existing_intersections, centers, _EXISTING_INTERSECTION_RADIUS_METERS).isinf()

    def find_new_intersections(points: Float[Tensor, "v 3"]) -> Int[Tensor, "pairs 2"]:
        return is_checked.nonzero()[:, 0][find_intersecting_faces(Mesh(points, mesh.faces[is_checked]))]

    def find_invalid_vertices(points: Float[Tensor, "v 3"]) -> Bool[Tensor, " v"]:
        is_flipped = is_checked & find_flipped_faces(mesh, mesh.replace_vertices(points))
        invalid_faces = is_flipped.index_fill(0, find_new_intersections(points).flatten(), True)
        return torch.zeros(len(points), dtype=torch.bool).index_fill(0, mesh.faces[invalid_faces].flatten(), True)

    vertices = smooth_displacements(mesh.vertices, vertices, find_invalid_vertices, _MAX_SMOOTHING_ITERATIONS)
    return vertices, len(find_new_intersections(vertices))
