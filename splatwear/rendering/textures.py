"""Baking an avatar's Gaussians into a mesh texture, for tools that render only triangles."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.knn import PointIndex, append_scaled_normals, average_neighbors
from splatwear.geometry.mesh import Mesh, SurfacePoints
from splatwear.geometry.scan import Material, Scan, VertexOrigins
from splatwear.geometry.uv_atlas import build_atlas, locate_texels

_TEXELS_PER_GAUSSIAN = 8
_MAX_TEXEL_COUNT = 8_000_000
_NEIGHBOR_COUNT = 6
_MAX_TEXELS_PER_QUERY = 500_000
# The weight of the normals in the neighbor search. It separates the two sides of ears and collars.
_NORMAL_WEIGHT_METERS = 0.003


def bake_texture(mesh: Mesh, gaussians: Gaussians, gaussian_faces: Int[Tensor, " n"]) -> Scan:
    """Unwrap `mesh` and bake `gaussians`, which are bound to the faces in `gaussian_faces`, into its texture.

    The result's `origins` index the vertices of `mesh`.
    """
    atlas = build_atlas(mesh, min(_TEXELS_PER_GAUSSIAN * len(gaussians), _MAX_TEXEL_COUNT))
    mask, points = locate_texels(atlas)
    texture = torch.zeros(atlas.height, atlas.width, 4, dtype=torch.uint8)
    texture[mask] = (255 * _sample_colors(mesh, gaussians, gaussian_faces, points).clamp(0, 1)).round().byte()
    # Unused texels copy the nearest used one, so that mipmaps do not darken the seams.
    rows, columns = distance_transform_edt(~mask.numpy(), return_distances=False, return_indices=True)
    material = Material(texture[torch.from_numpy(rows), torch.from_numpy(columns)])
    origins = VertexOrigins(atlas.source_vertices, len(mesh.vertices))
    face_materials = torch.zeros_like(mesh.faces[:, 0])
    return Scan(atlas.mesh, torch.ones_like(atlas.mesh.vertices), atlas.uvs, face_materials, (material,), origins)


def _sample_colors(
    mesh: Mesh, gaussians: Gaussians, gaussian_faces: Int[Tensor, " n"], points: SurfacePoints
) -> Float[Tensor, "texels 4"]:
    """Blend the colors of the nearest Gaussians with similar normals, weighted by their opacity at each point."""
    normals = mesh.compute_face_normals()
    widths = gaussians.scales.sort(1).values[:, 1:].mean(1)
    index = PointIndex(append_scaled_normals(gaussians.means, normals[gaussian_faces], _NORMAL_WEIGHT_METERS))
    queries = append_scaled_normals(mesh.interpolate_positions(points), normals[points.faces], _NORMAL_WEIGHT_METERS)
    colors = []
    for chunk in queries.split(_MAX_TEXELS_PER_QUERY):
        distances, nearest = index.query_knn(chunk, _NEIGHBOR_COUNT)
        log_weights = gaussians.opacities[nearest].clamp_min(1e-6).log() - (distances / widths[nearest]).square() / 2
        colors.append(average_neighbors(gaussians.colors, nearest, log_weights.softmax(1)))
    return F.pad(torch.cat(colors), (0, 1), value=1.0)
