"""Pinhole projection and camera placement."""

import pytest
import torch
import torch.nn.functional as F

from splatwear.geometry.camera import Camera, fit_camera_to_points
from tests.fixtures.random_geometry import PROPERTY_SEEDS, sample_camera, sample_gaussians


def test_projection_follows_crop_and_resize():
    camera = Camera.orbit(torch.zeros(3), 3.0, 30, 10, 100)
    points = torch.tensor([[0.2, -0.3, 0.1]])
    expected = (camera.project(points)[:, :2] - torch.tensor([10, 20])) * torch.tensor([2, 0.5])
    actual = camera.cropped(10, 20, 50, 40).resized(100, 20).project(points)[:, :2]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_unprojecting_pixel_and_depth_recovers_point(seed):
    torch.manual_seed(seed)
    camera = sample_camera()
    points = sample_gaussians().means
    pixels, depths = camera.project(points).split([2, 1], 1)
    rays = F.pad(pixels, (0, 1), value=1) @ camera.intrinsics.inverse().T @ camera.world_to_camera[:3, :3]
    torch.testing.assert_close(camera.position() + depths * rays, points)


@pytest.mark.parametrize("seed", range(5))
def test_fit_camera_to_points_projects_all_points_inside_image(seed):
    torch.manual_seed(seed)
    points = torch.randn(200, 3) * torch.rand(3)
    pixels = fit_camera_to_points(points, 77.0 * seed, 20.0 * seed - 40, 100).project(points)[:, :2]
    assert pixels.min() >= 0
    assert pixels.max() <= 100
