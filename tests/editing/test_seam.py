"""The seam mask of a portrait, which bounds both the artifacts of a double swap and a refiner's changes."""

import torch

from splatwear.avatar.parts import CLOTHES, Part
from splatwear.editing.double_swap import swap_heads_twice
from splatwear.editing.portrait import create_portrait_camera, paste_feathered, render_portraits
from splatwear.geometry.knn import compute_nearest_distance
from tests.fixtures.avatar_parts import DARK_SKIN_SEED, LIGHT_SKIN_SEED, select_part_means


def test_double_swap_aligns_with_original_and_concentrates_errors_at_seam(avatars):
    originals = [avatars(DARK_SKIN_SEED), avatars(LIGHT_SKIN_SEED)]
    results = swap_heads_twice(*originals, torch.Generator().manual_seed(0))
    for original, swapped in zip(originals, results, strict=True):
        for parts in ((Part.FACE,), CLOTHES):
            distances = compute_nearest_distance(
                select_part_means(original, *parts), select_part_means(swapped, *parts)
            )
            assert distances.median() < 0.0005
        camera = create_portrait_camera(original, 0, 0, 128)
        (expected,) = render_portraits(original, [camera])
        (actual,) = render_portraits(swapped, [camera])
        errors = (actual.rgb - expected.rgb).abs().mean(0, keepdim=True)
        assert errors[expected.neck].mean() > 2 * errors[~expected.compute_seam_mask()].mean()


def test_paste_feathered_changes_only_pixels_in_seam_mask(avatars):
    avatar = avatars(LIGHT_SKIN_SEED)
    (portrait,) = render_portraits(avatar, [create_portrait_camera(avatar, 20, 0, 128)])
    pasted = paste_feathered(torch.full((3, 128, 128), 2.0), portrait)
    is_changed = (pasted != portrait.rgb).any(0, keepdim=True)
    assert portrait.neck.any()
    assert is_changed[portrait.neck].all()
    assert not is_changed[~portrait.compute_seam_mask()].any()
