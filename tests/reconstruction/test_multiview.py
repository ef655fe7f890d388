"""The visual hull and multi-view stereo."""

from dataclasses import replace

import pytest
import torch

from splatwear import SplatwearError
from splatwear.geometry.scan import Scan
from splatwear.reconstruction.multiview.stereo import reconstruct_surface
from splatwear.reconstruction.multiview.visual_hull import VisualHull
from tests.fixtures.scan_views import MARKER_POSITION, render_scan_views
from tests.fixtures.scans import create_sphere_scan


@pytest.fixture(scope="module")
def views():
    spheres = [create_sphere_scan(0.25, MARKER_POSITION), create_sphere_scan(0.15, -MARKER_POSITION)]
    return render_scan_views(Scan.concatenate(spheres), 12, 96)


def convert_to_opengl_axes(camera):
    return replace(camera, world_to_camera=torch.tensor([1, -1, -1, 1])[:, None] * camera.world_to_camera)


def test_visual_hull_bounds_contain_both_spheres(views):
    lower, upper = VisualHull(views).estimate_bounds()
    centers = torch.cat([MARKER_POSITION, -MARKER_POSITION])
    assert ((lower < centers) & (centers < upper)).all()


def test_visual_hull_rejects_cameras_with_opengl_axes(views):
    opengl_views = [view._replace(camera=convert_to_opengl_axes(view.camera)) for view in views]
    with pytest.raises(SplatwearError, match="face away"):
        VisualHull(opengl_views).estimate_bounds()


def test_visual_hull_rejects_view_with_mask_of_other_view(views):
    mismatched_views = list(views)
    mismatched_views[1] = views[1]._replace(alpha=views[7].alpha)
    with pytest.raises(SplatwearError, match="cameras of view1 are inconsistent"):
        VisualHull(mismatched_views).estimate_bounds()


def test_stereo_recovers_concavity_absent_from_silhouettes():
    sphere = create_sphere_scan(0.5)
    pole_distances = (sphere.mesh.vertices - torch.tensor([0.0, 0.0, 0.5])).norm(dim=1, keepdim=True)
    depths = 0.07 * (-(pole_distances / 0.2).square()).exp()
    views = render_scan_views(sphere.replace_vertices(sphere.mesh.vertices * (1 - depths / 0.5)), 16)
    deepest_point = torch.tensor([[0.0, 0.0, 0.43]])
    mesh = reconstruct_surface(views, 100).mesh
    assert VisualHull(views)(deepest_point) < -0.03
    assert (mesh.interpolate_positions(mesh.find_closest_points(deepest_point)) - deepest_point).norm() < 0.008
