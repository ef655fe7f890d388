"""Welding, orienting, decimating and subdividing triangle meshes."""

import igl
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.geometry.mesh import Mesh

# The child triangles of a face, indexed by its number of split edges. Indices 0-2 are the face's corners, and 3-5 are
# the midpoints of the edges that start at them. The corners are first rotated so that the split edges come first.
_SUBDIVISION_PATTERNS = (
    ((0, 1, 2),),
    ((0, 3, 2), (3, 1, 2)),
    ((3, 1, 4), (0, 3, 4), (0, 4, 2)),
    ((0, 3, 5), (3, 1, 4), (5, 4, 2), (3, 4, 5)),
)


def weld_vertices(mesh: Mesh, tolerance: float = 1e-5) -> Mesh:
    """Merge duplicate vertices, such as those along texture seams, and remove degenerate and duplicate faces.

    Vertices of `mesh` are duplicates if they round to the same multiple of `tolerance` meters.
    """
    cells = (mesh.vertices / tolerance).round().long().numpy()
    _, first_indices, new_indices = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    welded = Mesh(mesh.vertices[first_indices], torch.from_numpy(new_indices.reshape(-1))[mesh.faces])
    is_unique = torch.zeros(len(mesh.faces), dtype=torch.bool)
    is_unique[igl.unique_simplices(welded.faces.numpy())[1]] = True
    return welded.select_faces(is_unique & (welded.compute_areas() > tolerance**2))[0]


def orient_faces(mesh: Mesh, outward_normals: Float[Tensor, "f 3"]) -> Mesh:
    """Wind each connected patch of `mesh` consistently, so that most of its area agrees with `outward_normals`."""
    faces, patches = (torch.from_numpy(array).long() for array in igl.bfs_orient(mesh.faces.numpy()))
    agreement = patches.flatten().bincount((Mesh(mesh.vertices, faces).compute_area_vectors() * outward_normals).sum(1))
    return Mesh(mesh.vertices, torch.where(agreement[patches.view(-1, 1)] < 0, faces.flip(1), faces))


def decimate_mesh(mesh: Mesh, max_faces: int) -> Mesh:
    """Reduce `mesh` to at most `max_faces` faces by vertex clustering. Unlike edge collapse, it accepts any scan."""
    cell_size = float(mesh.compute_areas().sum() * 2 / max_faces) ** 0.5
    coarse = mesh
    while len(coarse.faces) > max_faces:
        _, inverse = np.unique((mesh.vertices / cell_size).floor().long().numpy(), axis=0, return_inverse=True)
        clusters = torch.from_numpy(inverse.reshape(-1))
        sums = torch.zeros(int(clusters.max()) + 1, 3).index_add(0, clusters, mesh.vertices)
        faces = clusters[mesh.faces]
        faces = faces[(faces != faces.roll(1, dims=1)).all(1)]
        coarse = weld_vertices(Mesh(sums / clusters.bincount()[:, None], faces))
        cell_size *= 1.1
    return coarse


def subdivide_mesh(mesh: Mesh, max_edge_length: float) -> tuple[Mesh, Int[Tensor, " f"]]:
    """Bisect the edges of `mesh` until none is longer than `max_edge_length` meters, without creating T-junctions.

    Returns:
        The subdivided mesh, and the index of the original face that contains each of its faces.
    """
    parent_faces = torch.arange(len(mesh.faces))
    while True:
        edges, face_edges = mesh.compute_edges()
        endpoints = mesh.vertices[edges]
        is_long = (endpoints[:, 0] - endpoints[:, 1]).norm(dim=1) > max_edge_length
        if not is_long.any():
            return mesh, parent_faces
        midpoint_indices = (len(mesh.vertices) - 1 + is_long.cumsum(0))[face_edges]
        is_split = is_long[face_edges]
        first_split = (is_split & ~is_split.roll(1, dims=1)).int().argmax(1, keepdim=True)
        corner_order = (first_split + torch.arange(3)) % 3
        vertex_indices = torch.cat([mesh.faces.gather(1, corner_order), midpoint_indices.gather(1, corner_order)], 1)
        face_masks = [is_split.sum(1) == split_count for split_count in range(4)]
        children = [
            (face_mask, list(corners))
            for face_mask, pattern in zip(face_masks, _SUBDIVISION_PATTERNS, strict=True)
            for corners in pattern
        ]
        mesh = Mesh(
            torch.cat([mesh.vertices, endpoints[is_long].mean(1)]),
            torch.cat([vertex_indices[face_mask][:, corners] for face_mask, corners in children]),
        )
        parent_faces = torch.cat([parent_faces[face_mask] for face_mask, _ in children])


def collapse_short_edges(mesh: Mesh, edge_length: float) -> tuple[Mesh, Int[Tensor, " v"]]:
    """Collapse the shortest edges of `mesh` until its edges are about `edge_length` meters long.

    Returns:
        The decimated mesh, and the index of the original vertex from which each of its vertices derives.
    """
    faces, source_vertices = igl.split_nonmanifold(mesh.faces.numpy())
    face_count = int(mesh.compute_areas().sum() / (3**0.5 / 4 * edge_length**2))
    vertices = mesh.vertices[source_vertices].double().numpy()
    vertices, faces, _, surviving_vertices = igl.decimate(vertices, faces.astype(np.int32), face_count)
    coarse = Mesh(torch.from_numpy(vertices).float().contiguous(), torch.from_numpy(faces).long().contiguous())
    return coarse, torch.from_numpy(source_vertices[surviving_vertices]).long()
