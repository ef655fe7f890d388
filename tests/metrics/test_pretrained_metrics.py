"""Metrics with pretrained DINOv2 and VGG networks, and the response of all image metrics to known artifacts."""

from dataclasses import replace

import pytest
import torch

from splatwear.avatar.parts import CLOTHES, HEAD, Part, is_part_in
from splatwear.evaluation.avatarmix.scene import TurntableRenderer
from splatwear.evaluation.metric_models import MetricModels
from splatwear.evaluation.scorer import FrameScorer
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.metrics.paired import Lpips
from splatwear.metrics.region import RegionLpips
from splatwear.metrics.similarity import RegionSimilarity, SubjectConsistency
from tests.fixtures.image_pairs import PREDICTION, TARGET, compute_in_unequal_batches


@pytest.fixture(scope="module")
def metric_models():
    return MetricModels(dino="facebook/dinov2-small", vgg="timm/vgg16.tv_in1k")


def recolor_parts(avatar, colors, parts=tuple(Part)):
    """Return `avatar` with the per-Gaussian `colors` applied to the Gaussians of `parts`."""
    mask = is_part_in(avatar.gaussian_parts, *parts)[:, None]
    return replace(avatar, gaussians=replace(avatar.gaussians, colors=colors.where(mask, avatar.gaussians.colors)))


def test_lpips_matches_region_lpips_with_full_mask(metric_models):
    # `RegionLpips` has its own test against the lpips package.
    perceptual = metric_models.loaded["vgg"]
    expected = RegionLpips(perceptual)(PREDICTION, TARGET, torch.ones(3, 1, 24, 40))
    assert compute_in_unequal_batches(Lpips(perceptual)) == pytest.approx(expected.item(), abs=1e-6)


def test_lpips_broadcasts_single_target(metric_models):
    metric = Lpips(metric_models.loaded["vgg"])
    expected = metric.compute_scores(PREDICTION, TARGET[:1].expand(3, -1, -1, -1))
    torch.testing.assert_close(metric.compute_scores(PREDICTION, TARGET[:1]), expected)


def test_region_similarity_ignores_background_and_position_and_embeds_equal_crops_once(metric_models):
    embedder = metric_models.loaded["dino"]
    mask = torch.zeros(1, 1, 24, 40, dtype=torch.bool)
    mask[..., 2:20, 3:15] = True
    shifted_image = TARGET[:1].where(mask, TARGET[1:2]).roll(17, 3)
    forward_calls = []
    with embedder.network.register_forward_hook(lambda *_: forward_calls.append(None)):
        similarity = RegionSimilarity(embedder)(shifted_image, mask.roll(17, 3), TARGET[:1], mask)
    assert similarity.item() == pytest.approx(1, abs=1e-5)
    assert len(forward_calls) == 1


def test_each_artifact_degrades_corresponding_metrics(avatars, metric_models):
    original = avatars(4)
    cameras = {yaw: fit_camera_to_points(original.mesh.vertices, yaw, 0, 128) for yaw in (0, 10, 20)}
    colors = original.gaussians.colors

    def render_frame(avatar, yaw):
        return TurntableRenderer(avatar, cameras)(yaw)[0]

    variants = {
        "original": original,
        "inverted_head": recolor_parts(original, 1 - colors, HEAD),
        "wrong_garment": recolor_parts(original, (original.gaussians.means * 60).sin().abs(), CLOTHES),
        "uniform_gray": recolor_parts(original, torch.full_like(colors, 0.5)),
    }
    frames = {name: render_frame(avatar, 0) for name, avatar in variants.items()}
    next_frames = {name: render_frame(avatar, 10) for name, avatar in variants.items()}
    frames["flicker"] = frames["original"]
    next_frames["flicker"] = render_frame(recolor_parts(original, 0.6 * colors), 10)

    ground_truth = frames["original"]
    scorer = FrameScorer(frames, metric_models)
    scorer.add_similarity("garment_dino", "dino", "rest", ground_truth.rgb, ground_truth.rest)
    scorer.add_similarity("head_dino", "dino", "region", ground_truth.rgb, ground_truth.region)
    scorer.add_paired_scores(ground_truth, ground_truth.person)
    scorer.add_skin_difference(ground_truth)
    scorer.add_warp_errors(next_frames)
    baseline, inverted_head, wrong_garment, uniform_gray, flicker = (scorer.scores[name] for name in frames)

    assert inverted_head["head_dino"] < 0.9 < inverted_head["garment_dino"]
    assert wrong_garment["garment_dino"] < 0.9 < wrong_garment["head_dino"]
    for degraded in (inverted_head, wrong_garment, uniform_gray):
        assert degraded["psnr"] < baseline["psnr"]
        assert degraded["ssim"] < baseline["ssim"]
        assert degraded["lpips"] > baseline["lpips"]
    assert uniform_gray["skin_delta_e"] > 10 > wrong_garment["skin_delta_e"]
    for metric_name in ("warp_rmse_tvl1", "warp_rmse_geometry"):
        assert flicker[metric_name] > 2 * baseline[metric_name]
        # A textureless avatar has a lower warping error, so reports always show fidelity metrics next to it.
        assert uniform_gray[metric_name] < baseline[metric_name]

    def compute_subject_consistency(next_frame):
        return SubjectConsistency(metric_models.loaded["dino"])(torch.stack([ground_truth.rgb, next_frame.rgb]))

    baseline_consistency = compute_subject_consistency(next_frames["original"])
    assert compute_subject_consistency(next_frames["wrong_garment"]) < baseline_consistency
