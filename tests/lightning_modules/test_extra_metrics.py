"""Test the user's own validation metrics."""

import pytest
import torch
from torchmetrics import MeanAbsoluteError

from splatwear.lightning_modules.extra_metrics import ExtraMetrics


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_update_all_scores_cropped_images_inside_region(memory_format):
    target = torch.zeros(1, 3, 8, 8).to(memory_format=memory_format)[..., :4, :4]
    region = torch.zeros(1, 1, 4, 4)
    region[..., 0] = 1
    metrics = ExtraMetrics({"mae": MeanAbsoluteError()}).update_all(target + 0.5, target, region)
    assert metrics["val/mae"].compute() == 0.5 / 4
