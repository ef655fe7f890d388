"""Test the refiners' loss and its crop window."""

import pytest
import torch

from splatwear.datamodules.batches import RefinerBatch, crop_to_region
from splatwear.lightning_modules.losses import FixLoss
from tests.fixtures.masked_images import FULL_MASK, LEFT_HALF_MASK, PREDICTION, TARGET


def test_fix_loss_has_finite_gradient_on_black_image(perceptual):
    black = torch.zeros(2, 3, 32, 32, requires_grad=True)
    loss, _ = FixLoss()(black, RefinerBatch(black, black.detach(), FULL_MASK), perceptual)
    loss.backward()
    assert black.grad.isfinite().all()


def test_fix_loss_gradient_is_nonzero_only_inside_region(perceptual):
    prediction = PREDICTION.clone().requires_grad_()
    loss, _ = FixLoss(window=16)(prediction, RefinerBatch(PREDICTION, TARGET, LEFT_HALF_MASK), perceptual)
    loss.backward()
    assert torch.equal(prediction.grad.abs().sum(1, keepdim=True) > 0, LEFT_HALF_MASK > 0)


def test_l2_term_averages_over_all_pixels_without_perceptual_network():
    batch = RefinerBatch(TARGET, TARGET, LEFT_HALF_MASK)
    loss, _ = FixLoss(l2=2, lpips=0, gram=0)(TARGET + 0.1, batch, perceptual=None)
    assert loss.item() == pytest.approx(2 * 0.01 / 2, rel=1e-4)


def test_crop_to_region_centers_window_and_clamps_it_to_borders():
    region = torch.zeros(2, 1, 32, 32)
    region[0, 0, 12, 20] = region[1, 0, 31, 0] = 1
    (cropped,) = crop_to_region([TARGET], region, 16)
    assert torch.equal(cropped, torch.stack([TARGET[0, :, 4:20, 12:28], TARGET[1, :, 16:, :16]]))
