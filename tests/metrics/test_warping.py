"""The warping error between adjacent views."""

import pytest
import torch

from splatwear.geometry.views import resize_image
from splatwear.metrics.warping import FlowWarpRmse, GeometryWarpRmse
from tests.fixtures.tensors import create_noise


@pytest.fixture
def shifted_views():
    """A view, the same view shifted by 3 pixels in x and 1 in y, and a foreground mask that excludes the borders."""
    view = resize_image(create_noise(3, 12, 12), 64, 64)[None] * 0.8
    mask = torch.zeros(1, 1, 64, 64, dtype=torch.bool)
    mask[..., 8:56, 8:56] = True
    return view, view.roll((1, 3), (2, 3)), mask


def test_flow_warp_rmse_compensates_translation(shifted_views):
    view, next_view, mask = shifted_views
    assert FlowWarpRmse()(view, next_view, mask) < 0.1 * (view - next_view).abs().mean()


def test_geometry_warp_rmse_measures_color_change_and_ignores_occluded_pixels(shifted_views):
    view, next_view, mask = shifted_views
    motion = torch.tensor([3.0, 1.0, 2.0])[:, None, None] * mask
    next_view = next_view + 0.1
    next_depth = torch.full((1, 1, 64, 64), 2.0)
    # A nearer black surface occludes the first 30 columns.
    next_depth[..., :30] = 1.0
    next_view[..., :30] = 0.0
    assert GeometryWarpRmse()(view, next_view, motion, next_depth).item() == pytest.approx(0.1, abs=1e-5)
