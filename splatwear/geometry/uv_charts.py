"""Segmentation of a mesh into charts: connected sets of faces whose orthographic projection is injective."""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from torch import Tensor

from splatwear.geometry.mesh import Mesh

# Minimum cosine between a face's normal and its chart's projection axis. It bounds the foreshortening.
MIN_COSINE = 0.4
# The same for the smoothed normal. It is stricter, so that only wrinkles and noise reach MIN_COSINE.
_MIN_SMOOTHED_COSINE = 0.7
_SMOOTHING_ITERATIONS = 8
# Each candidate face is tested against the chart's whole boundary, so this limit keeps the total time linear.
_MAX_CHART_FACES = 4096
# Large charts pack badly.
_MAX_CHART_AREA_FRACTION = 0.02
# In texels. Bilinear filtering blends points within _FILTER_DISTANCE, so their depths must be similar.
_FILTER_DISTANCE = 2.0
_MAX_DEPTH_GAP = _FILTER_DISTANCE * math.tan(math.acos(MIN_COSINE))
# In texels. Without it, rounding makes faces with collinear edges overlap.
_OVERLAP_TOLERANCE = 1e-9


class Charts(NamedTuple):
    """Each face's chart index, and each chart's orthonormal frame, whose rows are u, v and the projection axis."""

    face_charts: Int[Tensor, " f"]
    chart_from_world: Float[Tensor, "charts 3 3"]


class _Adjacency(NamedTuple):
    """The faces of edge `e` are `edge_faces[edge_offsets[e] : edge_offsets[e + 1]]`."""

    face_edges: Int[np.ndarray, "f 3"]
    edge_offsets: Int[np.ndarray, " e+1"]
    edge_faces: Int[np.ndarray, " incidences"]


def segment_charts(mesh: Mesh) -> Charts:
    """Assign every face to a chart. `mesh.vertices` are float64, in texels. A degenerate face is a chart by itself."""
    face_edges = mesh.compute_edges()[1]
    face_indices = np.arange(len(mesh.faces)).repeat(3)
    incidence = csr_array((np.ones(len(face_indices)), (face_edges.flatten().numpy(), face_indices)))
    adjacency = _Adjacency(face_edges.numpy(), incidence.indptr.astype(np.int64), incidence.indices.astype(np.int64))

    area_vectors = mesh.compute_area_vectors()
    areas, normals = area_vectors.norm(dim=1), F.normalize(area_vectors, eps=1e-300)
    smoothed = area_vectors.numpy()
    for _ in range(_SMOOTHING_ITERATIONS):
        smoothed = incidence.T @ (incidence @ smoothed)
    smoothed_normals = F.normalize(torch.from_numpy(smoothed), eps=1e-300)
    cosines = (normals * smoothed_normals).sum(1)
    # A seed face must be admissible in its own chart.
    axes = torch.where(cosines[:, None] > MIN_COSINE, smoothed_normals, normals)
    frames = _build_frames(axes)

    face_charts, chart_seeds = _grow_charts(
        mesh.get_triangles().numpy(),
        normals.numpy(),
        axes.numpy(),
        frames.numpy(),
        (areas / areas.sum().clamp_min(1e-300)).numpy(),
        (-torch.from_numpy(smoothed).norm(dim=1) * cosines).argsort(stable=True).numpy(),
        adjacency,
    )
    return Charts(torch.from_numpy(face_charts), frames[chart_seeds])


def _build_frames(axes: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3 3"]:
    """Right-handed frames whose last row is the unit vector in `axes`, or +Z where that is zero."""
    identity = torch.eye(3, dtype=axes.dtype)
    axes = torch.where(axes.any(1, keepdim=True), axes, identity[2])
    tangents = F.normalize(torch.linalg.cross(identity[axes.abs().argmin(1)], axes))
    return torch.stack([tangents, torch.linalg.cross(axes, tangents), axes], 1)


@numba.njit(cache=True)
def _grow_charts(
    triangles: Float[np.ndarray, "f 3 3"],
    normals: Float[np.ndarray, "f 3"],
    smoothed_normals: Float[np.ndarray, "f 3"],
    frames: Float[np.ndarray, "f 3 3"],
    area_fractions: Float[np.ndarray, " f"],
    seed_order: Int[np.ndarray, " f"],
    adjacency: _Adjacency,
) -> tuple[Int[np.ndarray, " f"], Int[np.ndarray, " charts"]]:
    """Grow one chart at a time, breadth-first. Return each face's chart index and each chart's seed face."""
    face_count = len(triangles)
    face_charts, last_visit = np.full(face_count, -1), np.full(face_count, -1)
    chart_seeds, queue = np.empty(face_count, np.int64), np.empty(face_count, np.int64)
    # The latest chart that has at least one face on each edge, and the latest that has two.
    edge_charts = np.full(len(adjacency.edge_offsets) - 1, -1)
    interior_edge_charts = np.full(len(edge_charts), -1)
    projected = np.empty((face_count, 3, 3))
    boundary, bounds = np.empty(_MAX_CHART_FACES, np.int64), np.empty((_MAX_CHART_FACES, 4))
    chart = 0
    for seed in seed_order:
        if face_charts[seed] >= 0:
            continue
        chart_seeds[chart], queue[0], last_visit[seed] = seed, seed, chart
        frame = frames[seed]
        head, tail = 0, 1
        chart_face_count, boundary_count = 0, 0
        area_fraction = 0.0
        while head < tail and chart_face_count < _MAX_CHART_FACES and area_fraction < _MAX_CHART_AREA_FRACTION:
            face = queue[head]
            head += 1
            # On a non-manifold edge, a third face would overlap one of the other two.
            if _count_interior_edges(adjacency.face_edges[face], interior_edge_charts, chart) > 0:
                continue
            triangle = projected[face]
            for corner in range(3):
                for row in range(3):
                    triangle[corner, row] = _compute_dot(frame[row], triangles[face, corner])
            left = min(triangle[0, 0], triangle[1, 0], triangle[2, 0])
            right = max(triangle[0, 0], triangle[1, 0], triangle[2, 0])
            top = min(triangle[0, 1], triangle[1, 1], triangle[2, 1])
            bottom = max(triangle[0, 1], triangle[1, 1], triangle[2, 1])

            # A face that is attached to the boundary cannot reach the interior without crossing a boundary face.
            # Faces that have become interior are therefore removed from `boundary` as they are encountered.
            index, has_conflict = 0, False
            while index < boundary_count and not has_conflict:
                if (
                    (left < bounds[index, 2])
                    & (right > bounds[index, 0])
                    & (top < bounds[index, 3])
                    & (bottom > bounds[index, 1])
                ):
                    has_conflict = _has_conflict(triangle, projected[boundary[index]])
                    if _count_interior_edges(adjacency.face_edges[boundary[index]], interior_edge_charts, chart) == 3:
                        boundary_count -= 1
                        boundary[index] = boundary[boundary_count]
                        for side in range(4):
                            bounds[index, side] = bounds[boundary_count, side]
                        continue
                index += 1
            if has_conflict:
                continue

            face_charts[face], boundary[boundary_count] = chart, face
            bounds[boundary_count, 0], bounds[boundary_count, 1] = left - _FILTER_DISTANCE, top - _FILTER_DISTANCE
            bounds[boundary_count, 2], bounds[boundary_count, 3] = right + _FILTER_DISTANCE, bottom + _FILTER_DISTANCE
            boundary_count += 1
            chart_face_count += 1
            area_fraction += area_fractions[face]
            if area_fractions[face] == 0:
                break
            for edge in adjacency.face_edges[face]:
                if edge_charts[edge] == chart:
                    interior_edge_charts[edge] = chart
                    continue
                edge_charts[edge] = chart
                for neighbor in adjacency.edge_faces[adjacency.edge_offsets[edge] : adjacency.edge_offsets[edge + 1]]:
                    if (
                        face_charts[neighbor] < 0
                        and last_visit[neighbor] != chart
                        and _compute_dot(normals[neighbor], frame[2]) >= MIN_COSINE
                        and _compute_dot(smoothed_normals[neighbor], frame[2]) >= _MIN_SMOOTHED_COSINE
                    ):
                        queue[tail], last_visit[neighbor] = neighbor, chart
                        tail += 1
        chart += 1
    return face_charts, chart_seeds[:chart]


@numba.njit(cache=True)
def _compute_dot(first: Float[np.ndarray, "3"], second: Float[np.ndarray, "3"]) -> float:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@numba.njit(cache=True)
def _count_interior_edges(edges: Int[np.ndarray, "3"], interior_edge_charts: Int[np.ndarray, " e"], chart: int) -> int:
    count = 0
    for edge in edges:
        count += interior_edge_charts[edge] == chart
    return count


@numba.njit(cache=True)
def _has_conflict(first: Float[np.ndarray, "3 3"], second: Float[np.ndarray, "3 3"]) -> bool:
    """Whether two counterclockwise triangles with (u, v, depth) corners overlap, or would be blended across a gap."""
    is_separated = _has_separating_edge(first, second) or _has_separating_edge(second, first)
    return not is_separated or _has_depth_gap(first, second) or _has_depth_gap(second, first)


@numba.njit(cache=True)
def _has_separating_edge(triangle: Float[np.ndarray, "3 3"], points: Float[np.ndarray, "3 3"]) -> bool:
    """Whether all `points` are on or outside one edge of `triangle`."""
    for start in range(3):
        u, v = triangle[start, 0], triangle[start, 1]
        edge_u, edge_v = triangle[(start + 1) % 3, 0] - u, triangle[(start + 1) % 3, 1] - v
        penetration = -np.inf
        for index in range(3):
            penetration = max(penetration, edge_u * (points[index, 1] - v) - edge_v * (points[index, 0] - u))
        if penetration <= _OVERLAP_TOLERANCE * (abs(edge_u) + abs(edge_v)):
            return True
    return False


@numba.njit(cache=True)
def _has_depth_gap(triangle: Float[np.ndarray, "3 3"], points: Float[np.ndarray, "3 3"]) -> bool:
    """Whether one of `points` is within _FILTER_DISTANCE of an edge of `triangle`, but beyond _MAX_DEPTH_GAP."""
    for start in range(3):
        end = (start + 1) % 3
        edge_u, edge_v = triangle[end, 0] - triangle[start, 0], triangle[end, 1] - triangle[start, 1]
        for index in range(3):
            start_gap, end_gap = triangle[start, 2] - points[index, 2], triangle[end, 2] - points[index, 2]
            if max(abs(start_gap), abs(end_gap)) <= _MAX_DEPTH_GAP:
                continue
            u, v = points[index, 0] - triangle[start, 0], points[index, 1] - triangle[start, 1]
            weight = min(max((u * edge_u + v * edge_v) / max(edge_u**2 + edge_v**2, 1e-300), 0.0), 1.0)
            is_near = (u - weight * edge_u) ** 2 + (v - weight * edge_v) ** 2 < _FILTER_DISTANCE**2
            if is_near and abs(start_gap + weight * (end_gap - start_gap)) > _MAX_DEPTH_GAP:
                return True
    return False
