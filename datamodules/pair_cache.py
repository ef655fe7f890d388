"""Render the refiners' training pairs into cached shards.

A shard's cache key covers the function that renders its pairs, that function's arguments and the shard writer.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from splatwear.avatar.avatar import Avatar
from splatwear.body.skeleton import JOINT
from splatwear.datamodules.augmentations import add_artifacts, randomize_colors
from splatwear.datamodules.batches import RefinerBatch
from splatwear.datamodules.shards.pair_codec import write_pair_shard
from splatwear.editing.double_swap import compose_seam_input, swap_heads_twice
from splatwear.editing.full_body import create_full_body_camera, render_full_body
from splatwear.editing.portrait import create_portrait_camera, list_view_angles, render_portraits
from splatwear.geometry.camera import Camera
from splatwear.reconstruction.body_fit.conversion import convert_body_model
from splatwear.reconstruction.subjects import Subject, SyntheticSubject
from splatwear.rendering.splats import render
from splatwear.utils.cache import compute_cache_key, get_or_build_cached
from splatwear.utils.source_hash import hash_source_code

_SWAPPED_MASK_PROBABILITY = 0.6
_COLOR_RANDOMIZATION_PROBABILITY = 0.6
_CLOSE_UP_DISTANCE_METERS = 2.5
_MIN_CLOSE_UP_SPAN_METERS = 0.28


def get_double_swap_shard(first: Subject, second: Subject, size: int, width: int | None, view_count: int) -> Path:
    """Return the path of a shard of double-swap pairs, which is written first if it is not cached.

    Args:
        first: One subject of the swap.
        second: The other subject, which is converted to the body model of `first`.
        size: Image height in pixels.
        width: Width of full-body images in pixels, or None for square portraits.
        view_count: Pairs for each of the two subjects.
    """
    code_hash = hash_source_code(_render_double_swap_pairs, write_pair_shard)
    key = compute_cache_key(code_hash, first.key, second.key, size, width, view_count)
    return _get_or_write_shard(key, _render_double_swap_pairs(first, second, size, width, view_count))


def get_artifact_shard(subject: SyntheticSubject, size: int, view_count: int) -> Path:
    """Return the path of a shard of close-ups with and without artifacts, which is written first if it is not cached.

    Args:
        subject: The subject to render. Its seed also seeds the views and the artifacts.
        size: Image width and height in pixels.
        view_count: Number of pairs.
    """
    code_hash = hash_source_code(_render_artifact_pairs, write_pair_shard)
    key = compute_cache_key(code_hash, subject.key, size, view_count)
    return _get_or_write_shard(key, _render_artifact_pairs(subject, size, view_count))


def _get_or_write_shard(key: str, pairs: Iterator[tuple[RefinerBatch, dict[str, Any]]]) -> Path:
    """Return the path of the shard `key`. The lazy iterator `pairs` is consumed only on a cache miss."""
    return get_or_build_cached(f"shards/{key}.tar", lambda path: write_pair_shard(path, pairs))


def _render_double_swap_pairs(
    first: Subject, second: Subject, size: int, width: int | None, view_count: int
) -> Iterator[tuple[RefinerBatch, dict[str, Any]]]:
    """Yield each pair of `first` and then of `second`, with its metadata (AvatarMix, Fig. 3)."""
    generator = torch.Generator().manual_seed(int(compute_cache_key(first.origin, second.origin)[:15], 16))
    first_avatar = first.load_avatar()
    originals = (first_avatar, convert_body_model(second.load_avatar(), first_avatar.body.model))
    swaps = swap_heads_twice(*originals, generator, full_body=width is not None)
    for subject, partner, original, swapped in zip((first, second), (second, first), originals, swaps, strict=True):
        yaw_offset = 360 * float(torch.rand((), generator=generator)) / view_count
        angles = [(yaw + yaw_offset, pitch) for yaw, pitch in list_view_angles(view_count)]
        if width is None:
            mask_flags = [bool(torch.rand((), generator=generator) < _SWAPPED_MASK_PROBABILITY) for _ in angles]
            pairs = _render_portrait_pairs(original, swapped, angles, mask_flags, size)
        else:
            mask_flags = [False] * len(angles)
            pairs = _render_full_body_pairs(original, swapped, angles, width, size)
        names = {"subject": subject.name, "partner": partner.name}
        for pair, (yaw, pitch), use_swapped_mask in zip(pairs, angles, mask_flags, strict=True):
            yield pair, names | {"yaw": yaw, "pitch": pitch, "masked": use_swapped_mask}


def _render_portrait_pairs(
    original: Avatar, swapped: Avatar, angles: list[tuple[float, float]], mask_flags: list[bool], size: int
) -> Iterator[RefinerBatch]:
    """Yield a SeamFix pair for each (yaw, pitch) in degrees. `mask_flags` gives each view's `use_swapped_mask`."""
    cameras = [create_portrait_camera(original, yaw, pitch, size) for yaw, pitch in angles]
    views = zip(render_portraits(original, cameras), render_portraits(swapped, cameras), mask_flags, strict=True)
    for ground_truth, swapped_portrait, use_swapped_mask in views:
        degraded = compose_seam_input(ground_truth, swapped_portrait, use_swapped_mask)
        yield RefinerBatch(degraded, ground_truth.rgb, ground_truth.compute_seam_mask().float())


def _render_full_body_pairs(
    original: Avatar, swapped: Avatar, angles: list[tuple[float, float]], width: int, height: int
) -> Iterator[RefinerBatch]:
    """Yield a FullbodyFix pair for each (yaw, pitch) in degrees. Its region is the union of both silhouettes."""
    cameras = [create_full_body_camera(original, yaw, pitch, width, height) for yaw, pitch in angles]
    views = zip(render_full_body(original, cameras), render_full_body(swapped, cameras), strict=True)
    for (target, target_mask), (degraded, degraded_mask) in views:
        yield RefinerBatch(degraded, target, (target_mask | degraded_mask).float())


def _render_artifact_pairs(
    subject: SyntheticSubject, size: int, view_count: int
) -> Iterator[tuple[RefinerBatch, dict[str, Any]]]:
    """Yield random close-ups of `subject` with and without artifacts, and their metadata."""
    avatar = subject.load_avatar()
    generator = torch.Generator().manual_seed(subject.seed)
    means = avatar.gaussians.means
    for _ in range(view_count):
        center_quantile, yaw_quantile, pitch_quantile, span_quantile = torch.rand(4, generator=generator).tolist()
        random_point = means[int(torch.randint(len(means), (), generator=generator))]
        # Refiners mostly process heads, so half of the views are centered near the neck.
        center = avatar.joints[JOINT["neck"]].lerp(random_point, 0.1 if center_quantile < 0.5 else 1.0)
        span = _MIN_CLOSE_UP_SPAN_METERS * 2 ** (1.3 * span_quantile)
        yaw = 360 * yaw_quantile
        pitch = 60 * pitch_quantile - 30
        camera = Camera.orbit(center, _CLOSE_UP_DISTANCE_METERS, yaw, pitch, size, span)
        pixels = camera.project(means)[:, :2]
        is_in_view = ((pixels / size - 0.5).abs() < 0.55).all(1)
        clean = avatar.gaussians[is_in_view]
        if float(torch.rand((), generator=generator)) < _COLOR_RANDOMIZATION_PROBABILITY:
            clean = randomize_colors(clean, generator)
        target = render(clean, camera).rgb
        degraded = render(add_artifacts(clean, camera, span / 4, generator), camera).rgb
        yield RefinerBatch(degraded, target, torch.ones_like(target[:1])), {"subject": subject.name}
