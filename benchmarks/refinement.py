"""Measure SeamFix's effect on the final 3D avatar: python -m benchmarks.refinement [--pairs N] [--seamfix NAME]

Pairs of synthetic subjects are mixed with ground-truth labels, and again with labels that are corrupted as in training.
Portraits of each result are compared with portraits of the ground truth, on the neck and its margin.
"""

import argparse
from collections.abc import Sequence

import torch

from splatwear import Avatar, mix
from splatwear.editing.double_swap import corrupt_labels
from splatwear.editing.portrait import create_portrait_camera, render_portraits
from splatwear.evaluation.avatarmix.synthetic_swaps import SyntheticSwap
from splatwear.metrics.perceptual import Perceptual
from splatwear.metrics.region import RegionLpips
from splatwear.model_zoo.avatar_refiner import AvatarRefiner
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.avatar_builder import build_avatar_from_labelled_scan

_DETAIL = Detail(steps=0)
_PORTRAIT_SIZE_PIXELS = 160


@torch.no_grad()
def run(pair_count: int, seamfix: str) -> None:
    """Print the neck's LPIPS over `pair_count` swaps, before and after refining them with the weights `seamfix`."""
    perceptual = Perceptual()
    refiner = AvatarRefiner({"seamfix": seamfix})
    generator = torch.Generator().manual_seed(0)
    metrics = {labels: (RegionLpips(perceptual), RegionLpips(perceptual)) for labels in ("ground-truth", "corrupted")}
    for swap in map(SyntheticSwap.from_index, range(pair_count)):
        avatars = swap.build_avatars(_DETAIL)
        ground_truth = build_avatar_from_labelled_scan(swap.build_ground_truth(), _DETAIL)
        corrupted_avatars = [corrupt_labels(avatar, generator) for avatar in avatars]
        for metric_pair, (user, model) in zip(metrics.values(), (avatars, corrupted_avatars), strict=True):
            mixed = mix(user, model, refine="none")
            offset = mixed.body.translation - ground_truth.body.translation
            aligned_truth = ground_truth.deformed(ground_truth.mesh.vertices + offset, mixed.body, mixed.joints)
            _update_metrics(metric_pair, (mixed, refiner(mixed, "seamfix")), aligned_truth)
    for labels, (unrefined, refined) in metrics.items():
        print(f"{labels} labels: neck LPIPS {unrefined.compute():.4f} unrefined, {refined.compute():.4f} refined")


def _update_metrics(metrics: Sequence[RegionLpips], avatars: Sequence[Avatar], ground_truth: Avatar) -> None:
    """Update each of `metrics` with four portraits of the corresponding avatar, masked to the ground truth's neck."""
    for yaw in range(5, 360, 90):
        cameras = [create_portrait_camera(ground_truth, yaw, 5, _PORTRAIT_SIZE_PIXELS)]
        (expected,) = render_portraits(ground_truth, cameras)
        neck_mask = expected._replace(hair=torch.zeros_like(expected.hair)).compute_seam_mask().float()
        for metric, avatar in zip(metrics, avatars, strict=True):
            (actual,) = render_portraits(avatar, cameras)
            metric.update(actual.rgb[None], expected.rgb[None], neck_mask[None])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=6, help="number of swaps (default: %(default)s)")
    parser.add_argument("--seamfix", default="seamfix-compact", help="SeamFix's weights (default: %(default)s)")
    options = parser.parse_args()
    run(options.pairs, options.seamfix)
