"""Conversion between sRGB and CIELAB."""

import pytest
import torch

from splatwear.geometry.color import convert_lab_to_rgb, convert_rgb_to_lab
from tests.fixtures.random_geometry import PROPERTY_SEEDS


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_lab_round_trip_recovers_colors_with_finite_gradients(seed):
    torch.manual_seed(seed)
    black = torch.zeros(1, 3)
    above_white = torch.full((1, 3), 1.001)
    colors = torch.cat([black, above_white, torch.rand(50, 3)]).requires_grad_()
    torch.testing.assert_close(convert_lab_to_rgb(convert_rgb_to_lab(colors)), colors.clamp(0, 1), atol=1e-3, rtol=0)
    assert torch.autograd.grad(convert_rgb_to_lab(colors).sum(), colors)[0].isfinite().all()
