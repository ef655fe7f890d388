"""Fitting an avatar's Gaussians to renders that SeamFix or FullbodyFix has refined."""

import pytest
import torch

from splatwear.avatar.parts import HEAD, Part, is_part_in
from splatwear.editing.double_swap import swap_heads_twice
from splatwear.editing.full_body import create_full_body_camera, render_full_body
from splatwear.editing.portrait import create_portrait_camera, render_portraits, select_seam_gaussians
from splatwear.model_zoo.avatar_refiner import AvatarRefiner
from splatwear.utils.cache import hash_file
from tests.fixtures.refiners import write_red_fill_adapter


@pytest.mark.parametrize(("variant", "size"), [("seamfix", (48, 48)), ("fullbodyfix", (32, 64))])
def test_avatar_refiner_recolors_only_its_region_and_records_adapter_hash(avatars, tmp_path, variant, size):
    avatar = avatars(4)
    adapter_path, backbone = write_red_fill_adapter(tmp_path, variant, size)
    refined = AvatarRefiner({variant: adapter_path}, backbone)(avatar, variant)

    in_region = select_seam_gaussians(avatar) if variant == "seamfix" else ~is_part_in(avatar.gaussian_parts, *HEAD)
    before = avatar.gaussians
    after = refined.gaussians
    assert not in_region[avatar.gaussian_parts == Part.FACE].any()
    assert (after.colors - before.colors)[in_region, 0].mean() > 0.05
    torch.testing.assert_close(after[~in_region].tensors(), before[~in_region].tensors(), rtol=0, atol=0)
    assert torch.equal(refined.gaussian_faces, avatar.gaussian_faces)
    assert torch.equal(after.means, before.means)
    assert torch.equal(after.opacities, before.opacities)
    assert any(hash_file(adapter_path) in attribution.source for attribution in refined.credits)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "max_error_ratio"), [("seamfix", 0.8), ("fullbodyfix", 0.95)])
def test_packaged_adapter_reduces_error_of_held_out_double_swap(avatars, variant, max_error_ratio):
    original = avatars(40)
    generator = torch.Generator().manual_seed(0)
    degraded = swap_heads_twice(original, avatars(41), generator, full_body=variant == "fullbodyfix")[0]
    refined = AvatarRefiner({variant: f"{variant}-compact"})(degraded, variant)

    def render_views(avatar):
        yaws = range(5, 360, 60)
        if variant == "seamfix":
            cameras = [create_portrait_camera(original, yaw, 5, 128) for yaw in yaws]
            return torch.stack([portrait.rgb for portrait in render_portraits(avatar, cameras)])
        cameras = [create_full_body_camera(original, yaw, 5, 176, 320) for yaw in yaws]
        return torch.stack([rgb for rgb, _ in render_full_body(avatar, cameras)])

    expected = render_views(original)
    degraded_error = (render_views(degraded) - expected).square().mean()
    refined_error = (render_views(refined) - expected).square().mean()
    assert refined_error < max_error_ratio * degraded_error


def test_custom_backbone_is_not_applied_to_packaged_adapter(tmp_path):
    adapter_path, backbone = write_red_fill_adapter(tmp_path, "seamfix", (32, 32))
    avatar_refiner = AvatarRefiner({"seamfix": adapter_path, "fullbodyfix": "fullbodyfix-compact"}, backbone)
    assert avatar_refiner.select_refiner("seamfix") is not avatar_refiner.select_refiner("fullbodyfix")
