"""Quality metrics of a composed avatar, and the rule that uses them to enable FullbodyFix."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import CLOTHES, is_part_in
from splatwear.body.regions import compute_region_weights
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.geometry.camera import Camera
from splatwear.rendering.splats import render

_VIEW_COUNT = 36
_PIXEL_SIZE_METERS = 0.001
_NECK_SLAB_HALF_HEIGHT_METERS = 0.08  # Only Gaussians within this height of the neck's center are rendered.
# The gap is measured in a strip of pixels along the neck's axis.
_STRIP_HALF_WIDTH_PIXELS = 8
_STRIP_HALF_LENGTH_PIXELS = 50
_STRETCH_AREA_FRACTION = 0.01
_MAX_STRETCH = 1.6
_MIN_COVERAGE = 0.98


def measure_neck_gap(avatar: Avatar) -> float:
    """Return the height in meters of the tallest opening in the near side of the neck of `avatar`, over 36 views."""
    body_model = load_body_model(avatar.body.model)
    # The neck joints are near the back of the neck, so the axis passes through the centroid of its skin instead.
    center = body_model(avatar.body).mesh.vertices[compute_region_weights(body_model.weights).neck > 0.5].mean(0)
    up = F.normalize(avatar.joints[JOINT["head"]] - avatar.joints[JOINT["neck"]], dim=0)
    row_offsets = torch.arange(-_STRIP_HALF_LENGTH_PIXELS, _STRIP_HALF_LENGTH_PIXELS + 1)
    column_offsets = torch.arange(-_STRIP_HALF_WIDTH_PIXELS, _STRIP_HALF_WIDTH_PIXELS + 1)
    axis_points = center + up * _PIXEL_SIZE_METERS * row_offsets[:, None]
    gaussians = avatar.gaussians[(avatar.gaussians.means - center)[:, 1].abs() < _NECK_SLAB_HALF_HEIGHT_METERS]
    size = 2 * (_STRIP_HALF_LENGTH_PIXELS + _STRIP_HALF_WIDTH_PIXELS + 4)
    max_gap_pixels = 0
    for view_index in range(_VIEW_COUNT):
        camera = Camera.orbit(center, 2.0, 360 * view_index / _VIEW_COUNT, 0, size, size * _PIXEL_SIZE_METERS)
        to_camera = camera.position() - center
        # With the far side culled, every transparent pixel is an opening.
        on_near_side = (gaussians.means - center) @ (to_camera - (to_camera @ up) * up) > 0
        alpha = render(gaussians[on_near_side], camera).alpha[0]
        x, y, _ = camera.project(axis_points).long().T
        strip = alpha[y[:, None], x[:, None] + column_offsets]
        max_gap_pixels = max(max_gap_pixels, int((strip < 0.5).sum(0).max()))
    return max_gap_pixels * _PIXEL_SIZE_METERS


def measure_garment_stretch(before: Avatar, after: Avatar) -> float:
    """Return the 99th percentile, by area, of the clothes' largest principal stretch from `before` to `after`.

    Both avatars must have the same faces. The result is a length ratio, and is 1 if there are no clothes.
    """
    is_cloth = is_part_in(before.face_parts, *CLOTHES) & (before.mesh.compute_areas() > 1e-9)
    if not is_cloth.any():
        return 1.0
    old_edges, new_edges = (avatar.mesh.get_triangles()[is_cloth].double().diff(dim=1) for avatar in (before, after))
    # The squared stretches are the eigenvalues of the new metric tensor relative to the old one.
    relative_metric = torch.linalg.solve(old_edges @ old_edges.mT, new_edges @ new_edges.mT)
    half_trace = relative_metric.diagonal(dim1=1, dim2=2).mean(1)
    max_eigenvalues = half_trace + (half_trace.square() - relative_metric.det()).clamp_min(0).sqrt()
    stretches, order = max_eigenvalues.sqrt().sort(descending=True)
    cumulative_areas = before.mesh.compute_areas()[is_cloth][order].cumsum(0)
    return float(stretches[torch.searchsorted(cumulative_areas, _STRETCH_AREA_FRACTION * cumulative_areas[-1])])


def needs_full_body_refinement(report: Mapping[str, float]) -> tuple[bool, str]:
    """Return whether a composition's `report` shows enough stretch or hole filling for FullbodyFix, and the reason."""
    stretch, coverage = report["garment_stretch"], report["garment_coverage"]
    reason = (
        f"garment_stretch is {stretch:.2f} (maximum {_MAX_STRETCH}) and "
        f"garment_coverage is {coverage:.1%} (minimum {_MIN_COVERAGE:.0%})"
    )
    return stretch > _MAX_STRETCH or coverage < _MIN_COVERAGE, reason
