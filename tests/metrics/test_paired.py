"""Metrics that compare an image with its ground truth."""

import math

import pytest
import torch
from skimage.color import rgb2lab
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from splatwear.metrics.paired import Psnr, SkinDifference, Ssim
from splatwear.metrics.region import RegionPsnr
from tests.fixtures.image_pairs import PREDICTION, TARGET, compute_in_unequal_batches


def test_psnr_and_ssim_match_scikit_image():
    pairs = list(zip(TARGET.numpy(), PREDICTION.numpy(), strict=True))
    expected_psnr = sum(peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs) / 3
    expected_ssim = sum(structural_similarity(*pair, data_range=1, channel_axis=0) for pair in pairs) / 3
    assert compute_in_unequal_batches(Psnr()) == pytest.approx(expected_psnr, abs=1e-4)
    assert compute_in_unequal_batches(Ssim()) == pytest.approx(expected_ssim, abs=1e-4)


def test_metric_state_does_not_retain_autograd_graph():
    psnr = Psnr()
    region_psnr = RegionPsnr()
    prediction = PREDICTION.clone().requires_grad_()
    for _ in range(200):
        psnr(prediction, TARGET)
        region_psnr(prediction, TARGET, torch.ones(3, 1, 24, 40))
    assert psnr.count == 600
    assert psnr.total.grad_fn is None
    assert region_psnr.total.grad_fn is None


def test_skin_difference_is_delta_e_between_masks_and_skips_empty_masks():
    colors = torch.tensor([[0.8, 0.6, 0.5], [0.4, 0.25, 0.2]])
    left_half = (torch.arange(16) < 8).expand(1, 1, 16, 16)
    right_half = ~left_half
    prediction = colors[0, :, None, None] * left_half
    target = colors[1, :, None, None] * right_half
    metric = SkinDifference()
    metric.update(prediction, left_half, target, right_half)
    metric.update(prediction, torch.zeros_like(left_half), target, right_half)
    assert metric.compute().item() == pytest.approx(math.dist(*rgb2lab(colors.numpy())), abs=0.01)
