"""AvatarVTON's StyleUNet generator."""

import pytest
import torch

from splatwear import SplatwearError
from splatwear.model_zoo.avatar_vton.style_unet import StyleUNet
from tests.reference.style_unet import run_reference_style_unet


def test_default_style_unet_has_parameter_count_of_animatable_gaussians():
    with torch.device("meta"):
        network = StyleUNet(3, 14)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(74.65e6, abs=0.01e6)


def test_style_unet_outputs_zero_at_initialization():
    output = StyleUNet(3, 14, 64, 4)(torch.rand(1, 3, 32, 32))
    assert output.shape == (14, 64, 128)
    assert not output.any()


def test_style_unet_with_folded_weights_matches_reference():
    torch.manual_seed(0)
    network = StyleUNet(3, 5, 64, 4, view_conditioned=True)
    image = torch.randn(1, 3, 32, 32)
    view_cosines = torch.randn(2, 1, 32, 32)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        expected = run_reference_style_unet(network, image, view_cosines)
        actual = network(image, view_cosines)
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


def test_style_unet_rejects_size_that_is_not_power_of_two():
    with pytest.raises(SplatwearError, match=r"power of two .* got size 100"):
        StyleUNet(3, 14, 100, 8)
