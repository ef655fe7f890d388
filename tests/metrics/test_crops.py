"""Cropping images to a box."""

import torch

from splatwear.metrics.crops import CropBox
from tests.fixtures.image_pairs import TARGET


def test_uncrop_inverts_crop_for_box_exceeding_image_bounds():
    box = CropBox(-3, 10, 20, 30)
    expected = torch.zeros_like(TARGET)
    expected[..., 10:, :17] = TARGET[..., 10:, :17]
    assert torch.equal(box.uncrop(box.crop(TARGET), 24, 40), expected)
