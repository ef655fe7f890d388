"""Signed distance fields of meshes that may have holes, layers, self-intersections or inconsistent winding."""

import numpy as np
import torch
from jaxtyping import Bool
from scipy import ndimage

from splatwear.geometry.graphs import label_connected_components
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import sample_mesh_surface
from splatwear.geometry.sdf_grid import SdfGrid

# Distance from the mesh to the zero level set. Above 0.5, the flood fill cannot cross the mesh between adjacent cells.
_SURFACE_OFFSET_CELLS = 0.62
_CLOSING_RADIUS_CELLS = 2


def compute_mesh_sdf(mesh: Mesh, cell_size: float) -> SdfGrid:
    """Compute signed distances with a flood-filled sign, closed holes and capped boundaries (AvatarMix, B.2).

    The zero level set is 0.62 cells outside the mesh, and interior values are clamped at -0.62 cells.

    Args:
        mesh: The surface. Its winding is ignored.
        cell_size: The grid spacing in meters.
    """
    mesh = cap_boundaries(mesh)
    points = mesh.interpolate_positions(sample_mesh_surface(mesh, 8 / cell_size**2))
    low, high = points.aminmax(dim=0)
    margin = (_CLOSING_RADIUS_CELLS + 3) * cell_size
    shape = ((high - low + 2 * margin) / cell_size).ceil().long().tolist()
    grid = SdfGrid(torch.zeros(shape), low - margin, cell_size)
    has_sample = np.zeros(grid.values.shape, bool)
    has_sample[tuple(((points - grid.origin) / cell_size).round().long().numpy().T)] = True
    band = ndimage.binary_dilation(has_sample)
    distances = np.full(band.shape, np.inf, np.float32)
    distances[band] = compute_nearest_distance(points, grid.get_grid_points(torch.from_numpy(band))).numpy()
    surface_offset = _SURFACE_OFFSET_CELLS * cell_size
    is_free = distances > surface_offset

    # Cavities that the dilated surface seals off are interior. Dilating only these cavities back to their openings
    # closes holes without filling crevices.
    eroded_free = ~ndimage.binary_dilation(~is_free, iterations=_CLOSING_RADIUS_CELLS)
    cavities = eroded_free & ~_flood_fill_from_corner(eroded_free)
    cavities = ndimage.binary_dilation(cavities, iterations=_CLOSING_RADIUS_CELLS + 1, mask=is_free)
    is_exterior = _flood_fill_from_corner(is_free & ~cavities)
    chessboard_distances = ndimage.distance_transform_cdt(~has_sample).astype(np.float32)
    distances = np.where(band, distances, cell_size * (_SURFACE_OFFSET_CELLS + chessboard_distances))
    values = np.where(is_exterior | ~is_free, distances - surface_offset, -surface_offset)
    return SdfGrid(torch.from_numpy(values).float(), grid.origin, cell_size)


def cap_boundaries(mesh: Mesh) -> Mesh:
    """Close each boundary loop of `mesh` with a triangle fan around its centroid. The caps' winding is arbitrary."""
    edges, face_edges = mesh.compute_edges()
    boundary = edges[face_edges.flatten().bincount(minlength=len(edges)) == 1]
    if len(boundary) == 0:
        return mesh
    loops = label_connected_components(torch.ones(len(mesh.vertices), dtype=torch.bool), boundary)[boundary[:, 0]]
    _, loops, loop_sizes = loops.unique(return_inverse=True, return_counts=True)
    midpoints = mesh.vertices[boundary].mean(1)
    centroids = torch.zeros(len(loop_sizes), 3).index_add(0, loops, midpoints) / loop_sizes[:, None]
    caps = torch.cat([boundary, len(mesh.vertices) + loops[:, None]], 1)
    return Mesh(torch.cat([mesh.vertices, centroids]), torch.cat([mesh.faces, caps]))


def _flood_fill_from_corner(mask: Bool[np.ndarray, "x y z"]) -> Bool[np.ndarray, "x y z"]:
    """Return the connected component of `mask` that contains cell (0, 0, 0)."""
    components = ndimage.label(mask)[0]
    return components == components[0, 0, 0]
