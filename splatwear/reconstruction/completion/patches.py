"""Close the holes of a cut scan with surfaces that continue its distance from the body.

The surface is the zero level set of the body's signed distance minus a height field. The height is known beside the
scan, and harmonic elsewhere. So the level set follows the scan where there is one, and the body's shape across a hole.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy.sparse import diags_array
from scipy.sparse.linalg import cg
from torch import Tensor

from splatwear.geometry.graphs import build_adjacency_matrix, diffuse_values, inpaint_values, label_connected_components
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.mesh import Mesh, SurfacePoints
from splatwear.geometry.sdf_grid import SdfGrid, march_cubes
from splatwear.reconstruction.completion.body_field import BodyField

_CELL_SIZE_METERS = 0.01
_CUBE_OFFSETS = torch.cartesian_prod(*[torch.arange(2)] * 3)
# Heights are solved within this distance of a cut, and up to the margin beyond the cuts' distances from the body.
_MAX_HOLE_RADIUS_METERS = 0.13
_HEIGHT_MARGIN_METERS = 0.05
_SCAN_CONFIDENCE = 20.0
# A grid point is beside the scan if it is within about this distance of the normal at its closest point.
_TANGENTIAL_TOLERANCE_METERS = 0.003
_BARE_CONFIDENCE = 0.5
# A point of the level set is in a hole if the scan is farther than this, or if its closest point is at a cut.
_MAX_SCAN_DISTANCE_METERS = 0.012
# Patches extend under the scan by two rings of faces, at this depth, so that no crack opens between them.
_OVERLAP_DEPTH_METERS = 0.0007


class Patches(NamedTuple):
    """The surfaces that close a scan's holes.

    Args:
        mesh: The new faces.
        border_vertices: The indices of its vertices that overlap the scan.
        anchors: The point of the scan that each of those lies under.
    """

    mesh: Mesh
    border_vertices: Int[Tensor, " b"]
    anchors: SurfacePoints


def create_patches(scan: Mesh, is_at_cut: Bool[Tensor, " v"], body: BodyField) -> Patches | None:
    """Return the surfaces that close the cuts in `scan`, or None if there is nothing to close.

    Args:
        scan: The surface after cutting, in a pose in which no limbs touch.
        is_at_cut: A mask of its vertices at the cuts. Its other boundaries, such as cuffs, stay open.
        body: The fitted body in the same pose.
    """
    seeds = torch.cat([scan.vertices[is_at_cut], body.hidden_points])
    if len(seeds) == 0:
        return None
    surface = _extract_level_set(scan, is_at_cut, body, seeds)
    if len(surface.faces) == 0:
        return None
    edges = surface.compute_edges()[0]
    # Marching cubes leaves slivers, which would exaggerate the stretch of their Gaussians.
    surface = surface.replace_vertices(diffuse_values(surface.vertices, edges, 1))
    closest = scan.find_closest_points(surface.vertices)
    is_open, is_beside_cut = _classify_points(scan, is_at_cut, surface.vertices, closest)
    scan_normals = scan.compute_face_normals()[closest.faces]
    is_open |= (surface.compute_vertex_normals() * scan_normals).sum(1) < -0.3
    components = label_connected_components(is_open, edges)
    is_open &= torch.isin(components, components[is_beside_cut])
    is_used = is_open.index_fill(0, edges[is_open[edges].any(1)].flatten(), True)
    mesh, indices = surface.select_faces(is_used[surface.faces].any(1))
    border = (~is_open[indices]).nonzero()[:, 0]
    if len(border) == 0:
        return None
    anchors = SurfacePoints(closest.faces[indices[border]], closest.barycentric[indices[border]])
    targets = scan.interpolate_positions(anchors) - _OVERLAP_DEPTH_METERS * scan_normals[indices[border]]
    offsets = torch.zeros_like(mesh.vertices).index_put((border,), targets - mesh.vertices[border])
    offsets = inpaint_values(offsets, torch.where(is_open[indices], 0.1, 10.0), mesh.compute_edges()[0])
    return Patches(mesh.replace_vertices(mesh.vertices + offsets), border, anchors)


def _classify_points(
    scan: Mesh, is_at_cut: Bool[Tensor, " v"], points: Float[Tensor, "n 3"], closest: SurfacePoints
) -> tuple[Bool[Tensor, " n"], Bool[Tensor, " n"]]:
    """Return which `points` are in a hole of `scan`, and which have their `closest` point at a cut."""
    is_beside_cut = scan.interpolate(is_at_cut[:, None].float(), closest)[:, 0] > 0.999
    is_far = (points - scan.interpolate_positions(closest)).norm(dim=1) > _MAX_SCAN_DISTANCE_METERS
    return is_beside_cut | is_far, is_beside_cut


def _extract_level_set(
    scan: Mesh,
    is_at_cut: Bool[Tensor, " v"],
    body: BodyField,
    seeds: Float[Tensor, "s 3"],
) -> Mesh:
    """Solve for the heights near `seeds`, and extract the level set in the holes at twice the grid's resolution."""
    low, high = seeds.amin(0) - _MAX_HOLE_RADIUS_METERS, seeds.amax(0) + _MAX_HOLE_RADIUS_METERS
    grid = SdfGrid(
        torch.zeros(((high - low) / _CELL_SIZE_METERS).ceil().long().add(1).tolist()), low, _CELL_SIZE_METERS
    )
    domain = grid.compute_proximity_mask(seeds, _MAX_HOLE_RADIUS_METERS)
    distances, is_bare = body(grid.get_grid_points(domain))
    is_in_range = (distances > -_HEIGHT_MARGIN_METERS) & (distances < body(seeds)[0].max() + _HEIGHT_MARGIN_METERS)
    domain = domain.masked_scatter(domain, is_in_range)
    distances, is_bare = distances[is_in_range], is_bare[is_in_range]
    points = grid.get_grid_points(domain)

    scan_distances, confidences = _measure_scan(scan, points)
    weighted_heights = confidences * (distances - scan_distances)
    heights = _solve_screened_laplace(domain, weighted_heights, confidences + _BARE_CONFIDENCE * is_bare)
    height_grid = SdfGrid(grid.values.masked_scatter(domain, heights), low, _CELL_SIZE_METERS)

    # A cube is refined if all its corners were solved, if the level set may cross it, and if it may be in a hole.
    values = torch.full(domain.shape, torch.nan).masked_scatter(domain, distances - heights)
    values = F.pad(values, (0, 1) * 3, value=torch.nan)
    corner_values = values.flatten()[(domain.nonzero()[:, None] + _CUBE_OFFSETS) @ torch.tensor(values.stride())]
    is_candidate = (corner_values.amin(1) < _CELL_SIZE_METERS / 2) & (corner_values.amax(1) > -_CELL_SIZE_METERS / 2)
    centers = points[is_candidate] + _CELL_SIZE_METERS / 2
    is_open = _classify_points(scan, is_at_cut, centers, scan.find_closest_points(centers))[0]
    is_open |= PointIndex(seeds).query_knn(centers, 1, 3 * _CELL_SIZE_METERS)[0][:, 0].isfinite()
    cubes = domain.nonzero()[is_candidate][is_open]
    fine_cubes = (2 * cubes[:, None] + _CUBE_OFFSETS).flatten(0, 1)

    def compute_values(indices: Int[Tensor, "n 3"]) -> Float[Tensor, " n"]:
        positions = low + _CELL_SIZE_METERS / 2 * indices
        return body(positions)[0] - height_grid.sample(positions)

    return march_cubes(fine_cubes, compute_values, low, _CELL_SIZE_METERS / 2)


def _measure_scan(scan: Mesh, points: Float[Tensor, "n 3"]) -> tuple[Float[Tensor, " n"], Float[Tensor, " n"]]:
    """Return each point's signed distance from `scan`, and a confidence that is zero unless it is right beside it."""
    is_near = PointIndex(scan.vertices).query_knn(points, 1, 1.5 * _CELL_SIZE_METERS)[0][:, 0].isfinite()
    closest = scan.find_closest_points(points[is_near])
    offsets = points[is_near] - scan.interpolate_positions(closest)
    distances = (offsets * scan.compute_face_normals()[closest.faces]).sum(1)
    squared_tangential_distances = offsets.square().sum(1) - distances.square()
    confidences = _SCAN_CONFIDENCE * (-squared_tangential_distances / _TANGENTIAL_TOLERANCE_METERS**2).exp()
    zeros = torch.zeros(len(points))
    confidences *= distances.abs() < _CELL_SIZE_METERS
    return zeros.masked_scatter(is_near, distances), zeros.masked_scatter(is_near, confidences)


def _solve_screened_laplace(
    domain: Bool[Tensor, "x y z"], weighted_targets: Float[Tensor, " n"], confidences: Float[Tensor, " n"]
) -> Float[Tensor, " n"]:
    """Do what `inpaint_values` does for the grid points in `domain`, without a slow 3D factorization."""
    indices = torch.full(domain.shape, -1).masked_scatter(domain, torch.arange(len(confidences)))
    edges = torch.cat([indices.unfold(axis, 2, 1).reshape(-1, 2) for axis in range(3)])
    adjacency = build_adjacency_matrix(edges[edges.amin(1) >= 0], len(confidences))
    diagonal = adjacency.sum(1) + confidences.numpy() + 1e-5
    system = (diags_array(diagonal) - adjacency).tocsr()
    return torch.from_numpy(cg(system, weighted_targets.numpy(), rtol=1e-4, M=diags_array(1 / diagonal))[0]).float()
