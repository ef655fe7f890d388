"""Remove everything but the person from a scan whose scale and orientation are not yet known."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.geometry.graphs import label_connected_components
from splatwear.geometry.knn import PointIndex, compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import sample_mesh_surface, subsample_points
from splatwear.geometry.scan import Scan
from splatwear.utils.errors import SplatwearError
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

_SAMPLE_COUNT = 60_000
# The scale is unknown, so lengths are fractions of `estimate_extent`, and areas are fractions of its square.
_CELL_SIZE_FRACTION = 0.012
_MAX_FRAGMENT_GAP_FRACTION = 0.08
_FLOOR_THICKNESS_FRACTION = 0.008
_MIN_FLOOR_AREA_FRACTION = 0.05  # Several times the area of two soles.


def clean_scan(scan: Scan) -> Scan:
    """Return `scan` without zero-area faces, a floor, disconnected fragments and unused vertices."""
    mesh = scan.mesh
    areas = mesh.compute_areas()
    has_area = areas > 0
    if not has_area.any():
        raise SplatwearError("The scan has no face with a nonzero area. Export it again.")
    samples = sample_mesh_surface(mesh, _SAMPLE_COUNT / float(areas.sum()))
    points = mesh.interpolate_positions(samples)
    is_floor = _find_floor_faces(mesh, points, samples.faces)
    points = points[~is_floor[samples.faces]]

    person_points = points[find_main_cluster(points)]
    max_distance = 2 * _CELL_SIZE_FRACTION * estimate_extent(person_points)
    is_near_person = compute_nearest_distance(person_points, mesh.compute_face_centers(), max_distance).isfinite()

    removed_masks = {
        "with zero area": ~has_area,
        "of floor": has_area & is_floor,
        "in disconnected fragments": has_area & ~is_floor & ~is_near_person,
    }
    if removed := [f"{int(mask.sum()):,} {reason}" for reason, mask in removed_masks.items() if mask.any()]:
        logger.info(f"Removed faces: {', '.join(removed)}.")
    return scan.select_subset(has_area & ~is_floor & is_near_person)


def _find_floor_faces(mesh: Mesh, points: Float[Tensor, "n 3"], point_faces: Int[Tensor, " n"]) -> Bool[Tensor, " f"]:
    """Return the faces of a large plane at one end of `mesh`, given `points` sampled on `point_faces`."""
    areas = mesh.compute_areas()
    extent = estimate_extent(points)
    normals = mesh.compute_face_normals()
    for normal in (*torch.eye(3), _find_dominant_normal(normals[point_faces])):
        is_perpendicular = (normals @ normal).abs() > 0.95
        heights = points @ normal
        plane_height = heights[is_perpendicular[point_faces]].median()
        corner_distances = ((mesh.vertices @ normal)[mesh.faces] - plane_height).abs()
        is_floor = is_perpendicular & (corner_distances < _FLOOR_THICKNESS_FRACTION * extent).all(1)
        count_above = (heights - plane_height).gt(0.03 * extent).sum()
        count_below = (plane_height - heights).gt(0.03 * extent).sum()
        if (
            min(count_above, count_below) < _SAMPLE_COUNT // 100
            and areas[is_floor].sum() > _MIN_FLOOR_AREA_FRACTION * extent**2
            and is_floor[point_faces].float().mean() < 0.99
        ):
            return is_floor
    return torch.zeros_like(areas, dtype=torch.bool)


def _find_dominant_normal(normals: Float[Tensor, "n 3"]) -> Float[Tensor, "3"]:
    """Return the mode of the unit `normals` up to sign, which is the normal of a tilted floor if there is one."""
    normals = normals[:: len(normals) // 3000 + 1]
    cosines = normals[::10] @ normals.T
    signs = cosines.sign() * (cosines.abs() > 0.99)
    return F.normalize(signs[signs.abs().sum(1).argmax()] @ normals, dim=0)


def estimate_extent(points: Float[Tensor, "n 3"]) -> float:
    """Estimate the longest side of the bounding box of `points`, ignoring outliers."""
    low, high = points[:: len(points) // 100_000 + 1].quantile(torch.tensor([0.03, 0.97]), 0)
    return float((high - low).max()) * 1.1


def find_main_cluster(points: Float[Tensor, "n 3"]) -> Bool[Tensor, " n"]:
    """Return a mask of the largest connected cluster of `points`, plus sizable nearby clusters that a hole separates.

    Raises:
        SplatwearError: If a cluster of comparable size lies far from the largest one.
    """
    extent = max(estimate_extent(points), 1e-9)
    link_distance = 2 * _CELL_SIZE_FRACTION * extent
    clamped_points = points.clamp(points.median() - 1e3 * extent, points.median() + 1e3 * extent)
    nodes = points[subsample_points(clamped_points, _CELL_SIZE_FRACTION * extent)]
    node_index = PointIndex(nodes)
    distances, neighbors = node_index.query_knn(nodes, 16)
    edges = torch.stack([torch.arange(len(nodes))[:, None].expand_as(neighbors), neighbors], 2)
    clusters = label_connected_components(torch.ones(len(nodes), dtype=torch.bool), edges[distances < link_distance])

    cluster_sizes = clusters.bincount()
    node_gaps = compute_nearest_distance(nodes[clusters == cluster_sizes.argmax()], nodes)
    cluster_gaps = torch.zeros(len(cluster_sizes)).scatter_reduce(0, clusters, node_gaps, "amin", include_self=False)
    is_kept = (cluster_gaps < _MAX_FRAGMENT_GAP_FRACTION * extent) & (cluster_sizes > 0.01 * cluster_sizes.max())
    if (cluster_sizes[~is_kept] > 0.6 * cluster_sizes.max()).any():
        raise SplatwearError("The input contains several large, separate objects. Crop it to one person.")
    distances, nearest_nodes = node_index.query_nearest(points)
    return is_kept[clusters[nearest_nodes]] & (distances < link_distance)
