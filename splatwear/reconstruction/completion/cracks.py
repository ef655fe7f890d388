"""Close the cracks that appear along texture seams when a scan's charts are decimated separately."""

import torch
import torch.nn.functional as F

from splatwear.geometry.knn import PointIndex
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.remeshing import weld_vertices

MAX_CRACK_METERS = 0.01
_ITERATION_COUNT = 2
# Each side overlaps the other by this much, because the borders are straight only between their own vertices.
_OVERLAP_METERS = 0.001
_SAMPLES_PER_EDGE = 9
# The weight of the borders' outward directions in the neighbor search, which pairs borders that face each other.
_DIRECTION_WEIGHT_METERS = 0.004
_MIN_FACING_COSINE = 0.3
_WELD_TOLERANCE_METERS = 2e-5


def close_cracks(mesh: Mesh) -> Mesh:
    """Return `mesh`, which is in meters, with each side of a crack extended to the other. Its faces are unchanged."""
    for _ in range(_ITERATION_COUNT):
        mesh = _extend_borders(mesh)
    return mesh


def _extend_borders(mesh: Mesh) -> Mesh:
    welded = weld_vertices(mesh)
    _, face_edges = welded.compute_edges()
    faces, corners = (face_edges.flatten().bincount()[face_edges] == 1).nonzero().T
    if len(faces) == 0:
        return mesh
    edges = torch.stack([welded.faces[faces, corners], welded.faces[faces, (corners + 1) % 3]], 1)
    starts, ends = welded.vertices[edges].unbind(1)
    outward = F.normalize(torch.linalg.cross(ends - starts, welded.compute_face_normals()[faces]))
    samples = starts[:, None].lerp(ends[:, None], torch.linspace(0, 1, _SAMPLES_PER_EDGE)[:, None]).flatten(0, 1)
    sample_outward = outward.repeat_interleave(_SAMPLES_PER_EDGE, 0)
    index = PointIndex(torch.cat([samples, -_DIRECTION_WEIGHT_METERS * sample_outward], 1))

    border, edge_vertices = edges.unique(return_inverse=True)
    points = welded.vertices[border]
    directions = torch.zeros_like(points).index_add(0, edge_vertices.flatten(), outward.repeat_interleave(2, 0))
    directions = F.normalize(directions)
    distances, nearest = index.query_nearest(torch.cat([points, _DIRECTION_WEIGHT_METERS * directions], 1))
    offsets = samples[nearest] - points
    is_facing = (sample_outward[nearest] * directions).sum(1) < -_MIN_FACING_COSINE
    is_crack = (distances < MAX_CRACK_METERS) & is_facing & ((offsets * directions).sum(1) > 0)
    offsets = (offsets + _OVERLAP_METERS * directions) * is_crack[:, None]
    # Each copy of a border vertex moves with it. The other vertices find no neighbor, and index the padding.
    _, nearest = PointIndex(points).query_knn(mesh.vertices, 1, _WELD_TOLERANCE_METERS)
    return mesh.replace_vertices(mesh.vertices + F.pad(offsets, (0, 0, 0, 1))[nearest[:, 0]])
