"""UV atlases: texture coordinates for any triangle mesh, and the surface point that each texel represents."""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.geometry.mesh import Mesh, SurfacePoints
from splatwear.geometry.uv_charts import MIN_COSINE, segment_charts
from splatwear.geometry.uv_packing import pack_charts

# Relative to the square root of `texel_count`. A sliver face has almost no area, so nothing else bounds its length.
_MAX_CHART_SIZE = 2.0
# In texels. Bilinear filtering reads the texels within 1 of a point along each axis.
_SQUARED_FILTER_RADIUS = 2.0


class Atlas(NamedTuple):
    """A mesh that is cut along its chart boundaries, with the faces in their original order.

    Args:
        mesh: The cut mesh, in which each vertex belongs to one chart.
        source_vertices: Each vertex's index in the uncut mesh.
        uvs: Texture coordinates in [0, 1], from the top left.
        width: The texture's width in texels.
        height: The texture's height in texels.
    """

    mesh: Mesh
    source_vertices: Int[Tensor, " v"]
    uvs: Float[Tensor, "v 2"]
    width: int
    height: int


def build_atlas(mesh: Mesh, texel_count: int) -> Atlas:
    """Unwrap `mesh` so that no two faces overlap, and together they cover about `texel_count` texels."""
    if len(mesh.faces) == 0 or texel_count < 1:
        raise ValueError(f"The face count and texel_count must be positive, got {len(mesh.faces)} and {texel_count}.")
    if not mesh.vertices.isfinite().all():
        raise ValueError("mesh.vertices must be finite, got NaN or infinity.")
    scaled = mesh.replace_vertices(mesh.vertices.double())
    total_area = float(scaled.compute_areas().sum())
    scaled = scaled.replace_vertices(scaled.vertices * math.sqrt(texel_count / total_area if total_area > 0 else 1))
    face_charts, chart_from_world = segment_charts(scaled)

    keys, faces = (face_charts[:, None] * len(mesh.vertices) + mesh.faces).unique(return_inverse=True)
    vertex_charts, source_vertices = keys // len(mesh.vertices), keys % len(mesh.vertices)
    positions = torch.einsum("vab,vb->va", chart_from_world[vertex_charts, :2], scaled.vertices[source_vertices])
    # Projection shrinks oblique faces, so each chart is scaled back to its surface area.
    projected_areas = face_charts.bincount(Mesh(F.pad(positions, (0, 1)), faces).compute_areas())
    surface_areas = face_charts.bincount(scaled.compute_areas())
    area_ratios = (surface_areas / projected_areas).nan_to_num(1).clamp(1, 1 / MIN_COSINE)
    positions = positions * area_ratios.sqrt()[vertex_charts, None]

    positions, width, height = pack_charts(positions, faces, vertex_charts, _MAX_CHART_SIZE * math.sqrt(texel_count))
    uvs = (positions / torch.tensor([width, height])).float()
    return Atlas(Mesh(mesh.vertices[source_vertices], faces), source_vertices, uvs, width, height)


def locate_texels(atlas: Atlas) -> tuple[Bool[Tensor, "h w"], SurfacePoints]:
    """Return a mask of the texels of `atlas` that bilinear filtering can read, and each one's nearest surface point.

    The mask includes a border around each chart, so faces that contain no texel center are represented too.
    """
    triangles = (atlas.uvs.double() * torch.tensor([atlas.width, atlas.height]))[atlas.mesh.faces]
    faces = np.full((atlas.height, atlas.width), -1, np.int32)
    barycentric = np.empty((atlas.height, atlas.width, 3), np.float32)
    squared_distances = np.full(faces.shape, _SQUARED_FILTER_RADIUS, np.float32)
    _rasterize_nearest(triangles.numpy() - 0.5, faces, barycentric, squared_distances)
    mask = faces >= 0
    points = SurfacePoints(torch.from_numpy(faces[mask]).long(), torch.from_numpy(barycentric[mask]))
    return torch.from_numpy(mask), points


@numba.njit(cache=True)
def _rasterize_nearest(
    triangles: Float[np.ndarray, "f 3 2"],
    faces: Int[np.ndarray, "h w"],
    barycentric: Float[np.ndarray, "h w 3"],
    squared_distances: Float[np.ndarray, "h w"],
) -> None:
    """Update each texel that is nearer to a triangle than `squared_distances`. Texel centers are at integers."""
    for face in range(len(triangles)):
        us = triangles[face, 0, 0], triangles[face, 1, 0], triangles[face, 2, 0]
        vs = triangles[face, 0, 1], triangles[face, 1, 1], triangles[face, 2, 1]
        for row in range(int(min(vs)), int(max(vs)) + 2):
            for column in range(int(min(us)), int(max(us)) + 2):
                if squared_distances[row, column] == 0:
                    continue
                squared_distance, weights = _find_nearest_point(
                    (us[0] - column, us[1] - column, us[2] - column), (vs[0] - row, vs[1] - row, vs[2] - row)
                )
                if squared_distance < squared_distances[row, column]:
                    squared_distances[row, column], faces[row, column] = squared_distance, face
                    for corner in range(3):
                        barycentric[row, column, corner] = weights[corner]


@numba.njit(cache=True)
def _find_nearest_point(
    us: tuple[float, float, float], vs: tuple[float, float, float]
) -> tuple[float, tuple[float, float, float]]:
    """Return the squared distance and barycentric coordinates of a triangle's nearest point to the origin."""
    areas = us[1] * vs[2] - us[2] * vs[1], us[2] * vs[0] - us[0] * vs[2], us[0] * vs[1] - us[1] * vs[0]
    total = areas[0] + areas[1] + areas[2]
    if abs(total) > 1e-9 and (min(areas) >= 0 or max(areas) <= 0):
        return 0.0, (areas[0] / total, areas[1] / total, areas[2] / total)
    min_squared_distance, weights = np.inf, (1.0, 0.0, 0.0)
    for start in range(3):
        edge_u, edge_v = us[(start + 1) % 3] - us[start], vs[(start + 1) % 3] - vs[start]
        weight = min(max(-(us[start] * edge_u + vs[start] * edge_v) / max(edge_u**2 + edge_v**2, 1e-300), 0.0), 1.0)
        squared_distance = (us[start] + weight * edge_u) ** 2 + (vs[start] + weight * edge_v) ** 2
        if squared_distance < min_squared_distance:
            min_squared_distance = squared_distance
            weights = ((1 - weight, weight, 0.0), (0.0, 1 - weight, weight), (weight, 0.0, 1 - weight))[start]
    return min_squared_distance, weights
