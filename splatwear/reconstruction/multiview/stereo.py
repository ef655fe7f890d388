"""Multi-view stereo on calibrated photos, which replaces NeuS2 in AvatarMix (Sec. 3.1).

A signed distance field is initialized from the visual hull. Each iteration searches along the surface normals for the
most photo-consistent offset, and moves the zero level set there. Unlike gradient descent, a search is not trapped by
repeating patterns, so a few iterations suffice.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from kornia.filters import gaussian_blur2d
from torch import Tensor

from splatwear.geometry.graphs import diffuse_values
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.geometry.sdf_grid import SdfGrid
from splatwear.geometry.views import View, sample_image
from splatwear.reconstruction.multiview.vertex_colors import (
    compute_view_cosines,
    extract_clean_surface,
    project_vertex_colors,
)
from splatwear.reconstruction.multiview.visual_hull import VisualHull
from splatwear.rendering.cuda import get_render_device
from splatwear.utils.errors import SplatwearError
from splatwear.utils.progress import track_progress

MIN_VIEWS = 4
# The range of offsets along the outward normal that each iteration searches.
_SEARCH_RANGES_CELLS = ((-9.0, 3.0), (-5.0, 3.0), (-2.4, 2.4))
_CANDIDATE_COUNT = 13
_FINE_SIGMA_PIXELS = 0.6
_COARSE_SIGMA_PIXELS = 2.5
# The hull touches the person along every silhouette, so moving inward must be justified by photo-consistency.
_INWARD_COST_PER_CELL = 0.012


def reconstruct_surface(views: Sequence[View], resolution: int = 400) -> Scan:
    """Reconstruct a closed mesh with vertex colors, in the frame in which the cameras are calibrated.

    Args:
        views: At least `MIN_VIEWS` masked photos from all around the person.
        resolution: Number of grid cells along the longest side of the person's bounding box.
    """
    if len(views) < MIN_VIEWS:
        raise SplatwearError(f"A capture requires at least {MIN_VIEWS} views around the person, got {len(views)}.")
    views = [view.to(get_render_device()) for view in views]
    hull = VisualHull(views)
    low, high = hull.estimate_bounds()
    cell_size = float((high - low).max()) / resolution
    sdf = SdfGrid.from_bounds(hull, low, high, 2 * cell_size).upsample().update_narrow_band(hull, 3 * cell_size)
    feature_maps = [_compute_feature_map(view) for view in views]
    for min_offset, max_offset in track_progress(_SEARCH_RANGES_CELLS, "Matching the photos"):
        mesh = extract_clean_surface(sdf)
        candidate_cells = torch.linspace(min_offset, max_offset, _CANDIDATE_COUNT)
        offsets = _search_normal_offsets(mesh, views, feature_maps, candidate_cells, cell_size)
        sdf = _displace_sdf(sdf, mesh, offsets, hull)
    return project_vertex_colors(extract_clean_surface(sdf), views)


def _compute_feature_map(view: View) -> Float[Tensor, "6 h w"]:
    """Return band-pass filtered color, which is robust to exposure differences, and the color itself at low weight."""
    rgba = torch.cat([view.rgb, view.alpha])[None]

    def blur_foreground(sigma: float) -> Float[Tensor, "3 h w"]:
        blurred = gaussian_blur2d(rgba, 2 * round(2.5 * sigma) + 1, (sigma, sigma), "replicate")[0]
        return blurred[:3] / blurred[3:].clamp_min(1e-3)

    fine, coarse = blur_foreground(_FINE_SIGMA_PIXELS), blur_foreground(_COARSE_SIGMA_PIXELS)
    return torch.cat([(fine - coarse) * view.alpha, 0.3 * fine * view.alpha])


def _search_normal_offsets(
    mesh: Mesh,
    views: Sequence[View],
    feature_maps: Sequence[Float[Tensor, "c h w"]],
    candidate_cells: Float[Tensor, " k"],
    cell_size: float,
) -> Float[Tensor, " v"]:
    """Return each vertex's regularized, most photo-consistent offset along its normal, in the mesh's units."""
    candidate_offsets = cell_size * candidate_cells
    edges = mesh.compute_edges()[0]
    normals = F.normalize(diffuse_values(mesh.compute_vertex_normals(), edges, 6))
    candidates = mesh.vertices[:, None] + candidate_offsets[:, None] * normals[:, None]
    costs, total_view_weights = _compute_matching_costs(mesh, candidates, views, feature_maps)
    # Normalization gives each vertex equal weight regardless of its texture contrast, before neighbors are aggregated.
    costs = diffuse_values(costs / (costs.mean(1, keepdim=True) + 0.004), edges, 14)

    # A true match is an interior minimum. A monotonic cost only indicates that the candidates move away from an edge.
    enclosing_maxima = costs.cummax(1).values.minimum(costs.flip(1).cummax(1).values.flip(1))
    prominences = (1 - costs / enclosing_maxima).gather(1, costs.argmin(1, keepdim=True))[:, 0]
    temperatures = 0.08 * prominences[:, None] + 1e-3
    best_offsets = (-(costs - _INWARD_COST_PER_CELL * candidate_cells) / temperatures).softmax(1) @ candidate_offsets

    # Where the cloth is textureless or no offset is consistent, the confidence is low and the neighbors decide.
    confidences = (prominences**4 * total_view_weights.clamp_max(1))[:, None]
    weighted_sums = diffuse_values(torch.cat([confidences * best_offsets[:, None], confidences], 1), edges, 8)
    offsets = weighted_sums[:, :1] / (weighted_sums[:, 1:] + 0.22**4)

    # Only the high-frequency part of the smoothing is applied, because its low-frequency part would shrink the fingers.
    displaced = mesh.vertices + offsets * normals
    smoothing = ((diffuse_values(displaced, edges, 3) - displaced) * normals).sum(1, keepdim=True)
    return (offsets + smoothing - diffuse_values(smoothing, edges, 3))[:, 0]


def _compute_matching_costs(
    mesh: Mesh,
    candidates: Float[Tensor, "v k 3"],
    views: Sequence[View],
    feature_maps: Sequence[Float[Tensor, "c h w"]],
) -> tuple[Float[Tensor, "v k"], Float[Tensor, " v"]]:
    """Return the features' standard deviation across views at each candidate, and each vertex's total view weight."""
    device = feature_maps[0].device
    candidates = candidates.to(device)
    cosines = compute_view_cosines(mesh, views, round(3 * _COARSE_SIGMA_PIXELS))
    view_weights = ((cosines - 0.15).clamp_min(0) ** 1.5).to(device)
    total_weights = view_weights.sum(0).clamp_min(1e-6)
    view_weights = view_weights / total_weights
    means = candidates.new_zeros(*candidates.shape[:2], len(feature_maps[0]))
    mean_squares = candidates.new_zeros(candidates.shape[:2])
    for view, feature_map, weights in zip(views, feature_maps, view_weights, strict=True):
        visible = weights.nonzero()[:, 0]
        pixels = view.camera.project(candidates[visible].flatten(0, 1))[:, :2]
        features = sample_image(feature_map, pixels).view(len(visible), *means.shape[1:])
        means.index_add_(0, visible, weights[visible, None, None] * features)
        mean_squares.index_add_(0, visible, weights[visible, None] * features.square().sum(2))
    variances = (mean_squares - means.square().sum(2)).clamp_min(0)
    return (variances + 1e-6).sqrt().cpu(), total_weights.cpu()


def _displace_sdf(sdf: SdfGrid, mesh: Mesh, offsets: Float[Tensor, " v"], hull: VisualHull) -> SdfGrid:
    """Return the SDF of `mesh` after displacing it along its normals by `offsets`, intersected with `hull`."""
    vertex_index = PointIndex(mesh.vertices)
    normals = mesh.compute_vertex_normals()
    band_width = float(offsets.abs().max()) + 2.5 * sdf.cell_size

    def compute_displaced_distances(points: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
        distances, neighbors = vertex_index.query_knn(points.cpu(), 4)
        weights = F.normalize(1 / (distances + 0.3 * sdf.cell_size).square(), p=1)
        plane_distances = ((points.cpu()[:, None] - mesh.vertices[neighbors]) * normals[neighbors]).sum(2)
        # Far from the surface a tangent plane may give the wrong sign, so the previous SDF provides it.
        far_distances = distances[:, 0] * sdf.sample(points).sign().cpu()
        far_weights = (distances[:, 0] / sdf.cell_size - 1.5).clamp(0, 1)
        signed_distances = (weights * plane_distances).sum(1).lerp(far_distances, far_weights)
        return (signed_distances - (weights * offsets[neighbors]).sum(1)).to(points).maximum(hull(points))

    is_in_band = sdf.compute_proximity_mask(mesh.vertices, band_width)
    band_sdf = replace(sdf, values=torch.where(is_in_band, 0, sdf.values.sign() * 2 * band_width))
    return band_sdf.update_narrow_band(compute_displaced_distances, band_width)
