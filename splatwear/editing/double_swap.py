"""Swapping two heads and swapping them back, which gives artifacts aligned with a ground truth (AvatarMix, Fig. 3)."""

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import HEAD, Part, is_part_in
from splatwear.body.skeleton import JOINT
from splatwear.editing.composition import compose_avatar
from splatwear.editing.portrait import Portrait
from splatwear.editing.reshape import reshape, transfer_body_shape
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.noise import sample_smooth_noise

_CORRUPTION_RADIUS_METERS = 0.2  # From the neck joint.
_MAX_HAIR_BLOB_DISTANCE_METERS = 0.3  # From the neck joint.
_BOUNDARY_JITTER_METERS = 0.008
_JITTER_WAVELENGTH_METERS = 0.09
_NECK_BLOB_COUNT = 5
_FULL_BODY_BLOB_COUNT = 24
_BLOB_RADIUS_RANGE_METERS = (0.008, 0.022)
_BLOB_LABELS = (Part.HAIR, Part.TORSO_SKIN, Part.UPPER_GARMENT, Part.UPPER_GARMENT)  # Sampled uniformly.


def swap_heads_twice(
    a: Avatar, b: Avatar, generator: torch.Generator, full_body: bool = False
) -> tuple[Avatar, Avatar]:
    """Swap the heads of two avatars and swap them back, corrupting the labels before each swap.

    Body shapes change by offsets only, which the second swap inverts exactly, so the results stay aligned with the
    inputs.

    Args:
        a: The first avatar.
        b: The second avatar, with the same body model.
        generator: Source of all randomness.
        full_body: Whether to degrade the full body rather than only the neck.

    Returns:
        The degraded versions of `a` and `b`.
    """
    corrupt = partial(corrupt_labels, generator=generator, full_body=full_body)
    swap = partial(compose_avatar, reshaping=None)
    if full_body:
        a, b = _subsample_as_if_reshaped(b, a, generator), _subsample_as_if_reshaped(a, b, generator)
    a, b = corrupt(a), corrupt(b)
    a_on_b, b_on_a = corrupt(swap(a, b)), corrupt(swap(b, a))
    # One of the two results keeps its holes, as the paper's compositions do.
    fill_first = bool(torch.rand((), generator=generator) < 0.5)
    return swap(a_on_b, b_on_a, fill_gaps=fill_first), swap(b_on_a, a_on_b, fill_gaps=not fill_first)


def corrupt_labels(avatar: Avatar, generator: torch.Generator, full_body: bool = False) -> Avatar:
    """Simulate a human parser's errors: jittered part boundaries, and blobs with an incorrect label.

    Args:
        avatar: Avatar whose Gaussian labels are corrupted.
        generator: Source of all randomness.
        full_body: Whether to corrupt the full body, with errors of twice the size, rather than only around the neck.
    """
    neck = avatar.joints[JOINT["neck"]]
    in_region = ((avatar.gaussians.means - neck).norm(dim=1) < _CORRUPTION_RADIUS_METERS) | full_body
    points, parts = avatar.gaussians.means[in_region], avatar.gaussian_parts[in_region]
    noise = sample_smooth_noise(points, _JITTER_WAVELENGTH_METERS, generator)
    jittered = points + _BOUNDARY_JITTER_METERS * (1 + full_body) * noise
    corrupted = parts[PointIndex(points).query_nearest(jittered)[1]]

    likelihood = (parts == Part.TORSO_SKIN) + (-((points - neck).norm(dim=1) / 0.06).square()).exp()
    if full_body:
        likelihood = avatar.gaussians.scales.amax(1).square() * ~is_part_in(parts, *HEAD)
    blob_count = _FULL_BODY_BLOB_COUNT if full_body else _NECK_BLOB_COUNT
    for center in points[torch.multinomial(likelihood, blob_count, generator=generator)]:
        radius = (1 + full_body) * torch.empty(()).uniform_(*_BLOB_RADIUS_RANGE_METERS, generator=generator)
        label = _BLOB_LABELS[int(torch.randint(len(_BLOB_LABELS), (), generator=generator))]
        if label == Part.HAIR and (center - neck).norm() > _MAX_HAIR_BLOB_DISTANCE_METERS:
            label = Part.LEFT_ARM
        corrupted[(jittered - center).norm(dim=1) < radius] = label
    return replace(avatar, gaussian_parts=avatar.gaussian_parts.index_put((in_region,), corrupted))


def _subsample_as_if_reshaped(other: Avatar, avatar: Avatar, generator: torch.Generator) -> Avatar:
    """Subsample the Gaussians of `avatar` to the density that they would have on the body shape of `other`.

    Reshaping there and back restores the density, so the double swap would not show this artifact otherwise.
    """
    reshaped = reshape(avatar, transfer_body_shape(other.body, avatar.body), None)
    face_area_ratios = reshaped.mesh.compute_areas() / avatar.mesh.compute_areas().clamp_min(1e-12)
    area_ratios = face_area_ratios[avatar.gaussian_faces].clamp(1, 4)
    area_ratios = area_ratios.masked_fill(is_part_in(avatar.gaussian_parts, *HEAD), 1)
    enlarged = replace(avatar.gaussians, scales=avatar.gaussians.scales * area_ratios.sqrt()[:, None])
    keep_mask = torch.rand(len(area_ratios), generator=generator) * area_ratios < 1
    all_faces = torch.ones(len(avatar.face_parts), dtype=torch.bool)
    return replace(avatar, gaussians=enlarged).select_subset(all_faces, keep_mask)


def compose_seam_input(ground_truth: Portrait, swapped: Portrait, use_swapped_mask: bool) -> Float[Tensor, "3 h w"]:
    """Return SeamFix's training input: the double-swapped neck and hair, pasted into the ground truth.

    Args:
        ground_truth: Portrait of the original avatar.
        swapped: Portrait of the double-swapped avatar, from the same camera.
        use_swapped_mask: Set neck pixels that `swapped.neck` is missing to black. This is the paper's augmentation.
    """
    image = torch.where(ground_truth.compute_seam_mask(), swapped.rgb, ground_truth.rgb)
    return image * ~(ground_truth.neck & ~swapped.neck) if use_swapped_mask else image
