"""Remove the faces of a scan that join limbs which only touch."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import CLOTHES, Part, is_part_in
from splatwear.geometry.graphs import diffuse_values, label_connected_components
from splatwear.geometry.knn import PointIndex, compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.reconstruction.completion.segments import Segment, Segmentation, compute_surface_edges

# A face is also cut if spreading the limbs lengthens an edge by this factor plus a tolerance, as inside a bent elbow.
_MAX_STRETCH_RATIO = 2.2
_STRETCH_TOLERANCE_METERS = 0.002
# On the trunk and thighs, hems and drawstrings shear against the cloth under them without being a contact.
_TRUNK_STRETCH_TOLERANCE_METERS = 0.015
_TRUNK_SEGMENTS = (Segment.TRUNK, Segment.LEFT_THIGH, Segment.RIGHT_THIGH)
# A scanner rounds the crease between two surfaces and mixes their colors, so this much is removed beside a cut.
_MARGIN_METERS = 0.005
# Near a cut, cloth that stands on edge to the body is the remainder of a bridge between two limbs, and hidden faces
# are the remainder of surfaces that intersected each other.
_REMAINDER_MARGIN_METERS = 0.04
_MAX_BRIDGE_COSINE = 0.4
_NORMAL_SMOOTHING_ITERATIONS = 4
# Strips between cuts are removed if they are narrower than twice this.
_CLOSING_RADIUS_METERS = 0.012
_MIN_FRAGMENT_AREA_SQUARE_METERS = 6e-4


def find_contact_faces(mesh: Mesh, spread_mesh: Mesh, segmentation: Segmentation) -> Bool[Tensor, " f"]:
    """Return a mask of the faces of `mesh` that join two limbs, given the same mesh with its limbs spread."""
    lengths, spread_lengths = (
        (t - t.roll(1, 1)).norm(dim=2) for t in (mesh.get_triangles(), spread_mesh.get_triangles())
    )
    segments = segmentation.segments[mesh.faces]
    is_on_trunk = torch.isin(segments, torch.tensor(_TRUNK_SEGMENTS)).all(1, keepdim=True)
    tolerances = torch.where(is_on_trunk, _TRUNK_STRETCH_TOLERANCE_METERS, _STRETCH_TOLERANCE_METERS)
    is_stretched = (spread_lengths > _MAX_STRETCH_RATIO * lengths + tolerances).any(1)
    is_continuous = segmentation.is_continuous(mesh.faces, mesh.faces.roll(1, 1)).all(1)
    return ~is_continuous | (is_stretched & (segments != Segment.SKIRT).all(1))


def widen_cuts(
    mesh: Mesh, body: Mesh, is_cut: Bool[Tensor, " f"], parts: Int[Tensor, " f"], is_visible: Bool[Tensor, " f"]
) -> Bool[Tensor, " f"]:
    """Extend the mask `is_cut` by the faces beside it that do not show the true surface.

    Args:
        mesh: The uncut surface with its limbs spread, so that a cut does not erode a surface that only lay near it.
        body: The fitted body in the same pose.
        is_cut: The result of `find_contact_faces`.
        parts: The `Part` of each face.
        is_visible: A mask of the faces that could be seen from outside in the scanned pose.
    """
    centers = mesh.compute_face_centers()
    distances = compute_nearest_distance(mesh.vertices[mesh.faces[is_cut].unique()], centers, _REMAINDER_MARGIN_METERS)
    # Fingers are as narrow as the margins, so they are trimmed less.
    is_hand = parts == Part.HANDS
    is_cloth = distances.isfinite() & is_part_in(parts, *CLOTHES)
    kept = Mesh(mesh.vertices, mesh.faces[~is_cut])
    normals = diffuse_values(kept.compute_vertex_normals(), kept.compute_edges()[0], _NORMAL_SMOOTHING_ITERATIONS)
    body_normals = body.compute_vertex_normals()[PointIndex(body.vertices).query_nearest(centers[is_cloth])[1]]
    cosines = F.cosine_similarity(normals[mesh.faces[is_cloth]].sum(1), body_normals)
    is_cut = is_cut | is_cloth.masked_scatter(is_cloth, cosines < _MAX_BRIDGE_COSINE)
    is_cut |= distances < torch.where(is_hand, _MARGIN_METERS / 2, _MARGIN_METERS)
    is_cut |= distances.isfinite() & ~is_visible & ~is_hand
    is_cut |= _find_narrow_strips(centers, is_cut) & ~is_hand
    return is_cut | _find_fragments(mesh, is_cut)


def _find_narrow_strips(centers: Float[Tensor, "f 3"], is_cut: Bool[Tensor, " f"]) -> Bool[Tensor, " f"]:
    """Return the morphological closing of the mask `is_cut`."""
    is_near = compute_nearest_distance(centers[is_cut], centers, _CLOSING_RADIUS_METERS).isfinite()
    is_enclosed = compute_nearest_distance(centers[~is_near], centers[is_near], _CLOSING_RADIUS_METERS).isinf()
    return is_near.masked_scatter(is_near, is_enclosed)


def _find_fragments(mesh: Mesh, is_cut: Bool[Tensor, " f"]) -> Bool[Tensor, " f"]:
    """Return a mask of the faces in small connected components that are adjacent to a cut."""
    edges = compute_surface_edges(Mesh(mesh.vertices, mesh.faces[~is_cut]))
    components = label_connected_components(torch.ones(len(mesh.vertices), dtype=torch.bool), edges)
    face_components = components[mesh.faces[:, 0]]
    areas = face_components.bincount(mesh.compute_areas() * ~is_cut)
    is_adjacent = torch.isin(face_components, components[mesh.faces[is_cut]])
    return is_adjacent & (areas[face_components] < _MIN_FRAGMENT_AREA_SQUARE_METERS)
