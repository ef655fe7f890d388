"""How the VBench metrics aggregate the outputs of mock networks."""

import pytest
import torch

from splatwear.metrics.similarity import ImagingQuality, SubjectConsistency
from tests.fixtures.image_pairs import TARGET


class MeanColorEmbedder(torch.nn.Module):
    def forward(self, image):
        return torch.nn.functional.normalize(image.mean((1, 2)), dim=0)


class BrightnessScorer(torch.nn.Module):
    def forward(self, image):
        return 100 * image.mean()


def test_subject_consistency_averages_cosines_with_previous_and_first_frame():
    red, green = torch.eye(3)[:2, :, None, None].expand(-1, -1, 8, 4)
    metric = SubjectConsistency(MeanColorEmbedder())
    metric.update(torch.stack([red, green, green, red]))
    metric.update(torch.stack([green, green]))
    assert metric.compute().item() == pytest.approx((0 + 0.5 + 0.5 + 1) / 4)


def test_imaging_quality_is_mean_score_divided_by_100():
    torch.testing.assert_close(ImagingQuality(BrightnessScorer())(TARGET), TARGET.mean())
