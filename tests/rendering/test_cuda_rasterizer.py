"""Test gsplat's rasterizer against the CPU rasterizer. This test needs `pytest --gpu`."""

import pytest
import torch

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.rendering.cuda import find_gsplat_error
from splatwear.rendering.splats import render_views
from tests.fixtures.avatars import create_body_gaussians
from tests.fixtures.tensors import compute_relative_difference, create_noise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --gpu")


@pytest.mark.parametrize("label_count", [0, 2, 6, 40])
def test_gsplat_views_and_gradients_match_cpu(label_count):
    assert find_gsplat_error() is None
    gaussians = create_body_gaussians(5000)
    cameras = [fit_camera_to_points(gaussians.means, yaw, size=100).cropped(10, 0, 70, 100) for yaw in (0, 70, 200)]

    def compute_images_and_gradients(device):
        fields = [tensor.to(device, copy=True).requires_grad_() for tensor in gaussians.tensors().values()]
        labels = create_noise(len(gaussians), label_count).to(device) if label_count else None
        images = render_views(Gaussians(*fields), cameras, (0.2, 0.4, 0.6), labels)
        channels = torch.cat([images.rgb, images.alpha, images.depth * images.alpha, images.labels], 1)
        gradients = torch.autograd.grad(channels, fields, create_noise(*channels.shape).to(device))
        return [tensor.detach().cpu() for tensor in (channels, *gradients)]

    expected = compute_images_and_gradients("cpu")
    actual = compute_images_and_gradients("cuda")
    assert compute_relative_difference(expected, actual) < 0.02
