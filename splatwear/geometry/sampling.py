"""Deterministic sampling of mesh surfaces and subsampling of point clouds."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.geometry.mesh import Mesh, SurfacePoints

# The R2 low-discrepancy sequence, based on the plastic number, covers a square more evenly than random points do.
_R2_INCREMENTS = (0.7548776662466927, 0.5698402909980532)


def sample_mesh_surface(mesh: Mesh, density: float | Float[Tensor, " f"]) -> SurfacePoints:
    """Sample `mesh` deterministically at `density` points per square meter, which may be given per face."""
    cumulative_counts = (mesh.compute_areas() * density).double().cumsum(0)
    ranks = torch.arange(int(cumulative_counts[-1]), dtype=torch.float64) + 0.5
    in_square = (ranks[:, None] * torch.tensor(_R2_INCREMENTS, dtype=torch.float64)).frac().float()
    in_triangle = torch.where(in_square.sum(1, keepdim=True) > 1, 1 - in_square, in_square)
    barycentric = torch.cat([in_triangle, 1 - in_triangle.sum(1, keepdim=True)], 1)
    return SurfacePoints(torch.searchsorted(cumulative_counts, ranks), barycentric)


def sample_mesh_evenly(mesh: Mesh, spacing: float, face_mask: Bool[Tensor, " f"] | bool = True) -> SurfacePoints:
    """Sample the faces of `mesh` in `face_mask` at points about `spacing` meters apart.

    Unlike `sample_mesh_surface`, this leaves no gaps where faces are small.
    """
    candidates = sample_mesh_surface(mesh, face_mask * 5 / spacing**2)
    indices = subsample_points(mesh.interpolate_positions(candidates), 1.15 * spacing)
    return SurfacePoints(candidates.faces[indices], candidates.barycentric[indices])


def subsample_points(points: Float[Tensor, "n 3"], voxel_size: float) -> Int[Tensor, " kept"]:
    """Return the index of one of `points` per occupied voxel: the nearest to the centroid of that voxel's points.

    `voxel_size` is in the units of `points`.
    """
    if len(points) == 0:
        return torch.zeros(0, dtype=torch.int64)
    coordinates = ((points - points.amin(0)) / voxel_size).long()
    voxel_keys = coordinates[:, 0] << 42 | coordinates[:, 1] << 21 | coordinates[:, 2]
    _, voxels, counts = voxel_keys.unique(return_inverse=True, return_counts=True)
    centroids = points.new_zeros(len(counts), 3).index_add(0, voxels, points) / counts[:, None]
    # The point index in the low 32 bits breaks ties, and identifies the point that has the minimum key.
    sort_keys = ((points - centroids[voxels]).norm(dim=1) / voxel_size * 2**20).long() << 32 | torch.arange(len(points))
    return counts.scatter_reduce(0, voxels, sort_keys, "amin", include_self=False) & (2**32 - 1)
