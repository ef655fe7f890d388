"""Test the refiner's optimized layers and bf16 weights against their PyTorch and peft references."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import nn

from splatwear.model_zoo.layers import ConvLora, upsample_and_convolve
from splatwear.model_zoo.loading import load_backbone
from splatwear.model_zoo.merged import MergedRefiner
from tests.fixtures.gradients import compute_output_and_gradients
from tests.fixtures.refiners import create_perturbed_refiner, write_tiny_backbone
from tests.fixtures.tensors import create_noise


@pytest.fixture(scope="module")
def backbone_path(tmp_path_factory):
    return write_tiny_backbone(tmp_path_factory.mktemp("weights") / "backbone.safetensors")


def test_upsample_and_convolve_matches_interpolation_then_convolution():
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 5, 3, padding=1)
    features = create_noise(2, 3, 5, 7).requires_grad_()
    actual = upsample_and_convolve(conv, features)
    expected = conv(F.interpolate(features, scale_factor=2.0))
    torch.testing.assert_close(
        compute_output_and_gradients(actual, features, conv.weight),
        compute_output_and_gradients(expected, features, conv.weight),
    )


def test_conv_lora_matches_peft_and_its_dropout_is_unbiased(backbone_path):
    layer = create_perturbed_refiner(backbone_path).backbone.vae.decoder.up_blocks[0].upsamplers[0].conv
    assert isinstance(layer, ConvLora)
    features = create_noise(1, 16, 6, 6).requires_grad_()
    inputs = features, *(weight for weight in layer.parameters() if weight.requires_grad)
    expected = lora.Conv2d.forward(layer, F.interpolate(features, scale_factor=2.0))
    torch.testing.assert_close(
        compute_output_and_gradients(upsample_and_convolve(layer, features), *inputs),
        compute_output_and_gradients(expected, *inputs),
    )
    errors = upsample_and_convolve(layer.train(), features.expand(500, -1, -1, -1)) - expected
    assert errors.mean(0).norm() < 0.1 * errors[0].norm()


def test_cached_bf16_weights_match_autocast_and_preserve_fp32_weights(backbone_path):
    refiner = create_perturbed_refiner(backbone_path)
    image = create_noise(1, 3, 16, 24)
    # Round the weights to bf16 first, since the two paths sum the upsamplers' taps before and after rounding.
    refiner.bfloat16().float()
    initial_state = deepcopy(refiner.state_dict())
    adapter_weights = refiner.get_adapter_weights().values()
    # The cache is filled in inference mode, as it is when a trainer validates first.
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        refiner(image)
    results = []
    for network in (refiner, refiner.backbone):
        with torch.autocast("cpu", torch.bfloat16):
            output = network(image)
        results.append(compute_output_and_gradients(output, *adapter_weights))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    torch.testing.assert_close(refiner.state_dict(), initial_state, atol=0, rtol=0)


def test_merged_bf16_refiner_applies_and_removes_adapter(backbone_path):
    refiner = create_perturbed_refiner(backbone_path)
    image = create_noise(1, 3, 16, 24)
    expected = refiner(image)
    merged = MergedRefiner(load_backbone(backbone_path), bf16=True)
    without_adapter = merged(image)
    merged.use(refiner.extract_adapter("seamfix", (24, 16), "a test", {}))
    assert (merged(image) - expected).norm() < 0.2 * (without_adapter - expected).norm()
    merged.use(None)
    assert torch.equal(merged(image), without_adapter)
