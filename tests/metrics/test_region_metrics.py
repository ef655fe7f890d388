"""Test the region metrics, and the perceptual distances against the lpips package."""

import math
from importlib.resources import files

import lpips
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from splatwear.metrics.perceptual import LPIPS_WEIGHTS_PATH, VGG16, VGG16_REVISION, Perceptual
from splatwear.metrics.region import RegionLpips, RegionPsnr
from splatwear.utils.errors import SplatwearError
from tests.fixtures.masked_images import FULL_MASK, LEFT_HALF_MASK, PREDICTION, TARGET


def test_packaged_lpips_weights_match_lpips_package():
    linear_weights = load_file(LPIPS_WEIGHTS_PATH)
    published_bytes = files("lpips").joinpath("weights/v0.1/vgg.pth").read_bytes()
    assert len(linear_weights) == 5
    assert all(tensor.numpy().tobytes() in published_bytes for tensor in linear_weights.values())
    # The last two layers have the same shape, so only their values show that they are not swapped.
    assert linear_weights["lin3.model.1.weight"].sum() == pytest.approx(51.5213, abs=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")
def test_lpips_and_gram_distances_match_lpips_package(perceptual):
    reference = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
    assert not reference.load_state_dict(load_file(LPIPS_WEIGHTS_PATH), strict=False).unexpected_keys
    vgg_weights = load_file(hf_hub_download(VGG16, "model.safetensors", revision=VGG16_REVISION))
    for block in reference.net.children():
        block.load_state_dict({name: vgg_weights[f"features.{name}"] for name in block.state_dict()})
    expected_lpips = reference(PREDICTION, TARGET, normalize=True).mean()
    actual_lpips = RegionLpips(perceptual)(PREDICTION, TARGET, FULL_MASK)
    torch.testing.assert_close(actual_lpips, expected_lpips, atol=1e-4, rtol=0)

    # At 32 pixels the last pooling leaves one position, whose Gram matrix is an outer product.
    prediction_features, target_features = (
        reference.net(reference.scaling_layer(images * 2 - 1))[-1][0].amax((1, 2)) for images in (PREDICTION, TARGET)
    )
    gram_difference = prediction_features.outer(prediction_features) - target_features.outer(target_features)
    expected_gram = (gram_difference / 512).square().mean()
    torch.testing.assert_close(perceptual(PREDICTION, TARGET).gram[0], expected_gram, atol=0, rtol=1e-3)


def test_region_psnr_pools_region_pixels_across_batches():
    metric = RegionPsnr()
    metric.update(TARGET + torch.where(LEFT_HALF_MASK > 0, 0.1, 0.9), TARGET, LEFT_HALF_MASK)
    metric.update(TARGET, TARGET, FULL_MASK)
    assert metric.compute().item() == pytest.approx(20 + 10 * math.log10(3), abs=1e-3)


def test_region_lpips_ignores_outside_pixels_and_normalizes_by_region_area(perceptual):
    metric = RegionLpips(perceptual)
    assert metric(torch.where(LEFT_HALF_MASK > 0, TARGET, PREDICTION), TARGET, LEFT_HALF_MASK) == 0
    assert metric(PREDICTION, TARGET, LEFT_HALF_MASK) > 0.75 * metric(PREDICTION, TARGET, FULL_MASK)


def test_perceptual_rejects_directory_without_vgg16(tmp_path):
    with pytest.raises(SplatwearError, match="does not contain VGG16"):
        Perceptual(str(tmp_path))
