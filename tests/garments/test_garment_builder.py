"""Building a garment's mesh and Gaussians on a person from its product photo."""

from dataclasses import replace

import pytest
import torch

from splatwear import Animator
from splatwear.avatar.parts import BODY_SKIN, Part, is_part_in
from splatwear.body.skeleton import JOINT
from splatwear.garments.garment_builder import build_warped_garment
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.people.outfit import random_outfit
from splatwear.rendering.splats import render
from tests.fixtures.avatar_parts import select_part_means
from tests.fixtures.garments import (
    BLUE,
    GREEN,
    RED,
    compute_color_mask,
    create_bottoms_photo,
    create_shirt_photo,
    render_torso,
    save_garment,
)


@pytest.fixture(scope="module")
def person(avatars):
    """An avatar with long sleeves and trousers, in the canonical pose."""
    outfits = enumerate(map(random_outfit, range(50)))
    seed = next(seed for seed, outfit in outfits if outfit.sleeves == "long" and outfit.bottom == "trousers")
    return Animator(avatars(seed)).canonical()


def assert_logo_in_right_half(image):
    logo_mask = compute_color_mask(image, GREEN)
    assert logo_mask[:, 128:].sum() > 100
    assert logo_mask[:, :128].sum() < 5


def test_front_logo_is_not_mirrored_or_copied_to_back(person, tmp_path):
    avatar = build_warped_garment(person, save_garment(tmp_path, create_shirt_photo(logo=True)), 0.006).avatar
    assert_logo_in_right_half(render_torso(avatar, 0))
    assert compute_color_mask(render_torso(avatar, 180), GREEN).sum() == 0


def test_back_photo_textures_back_without_mirroring(person, tmp_path):
    create_shirt_photo(color=BLUE, logo=True).save(tmp_path / "back.png")
    garment = replace(save_garment(tmp_path, create_shirt_photo(logo=True)), back=tmp_path / "back.png")
    back_view = render_torso(build_warped_garment(person, garment, 0.006).avatar, 180)
    assert compute_color_mask(back_view, BLUE).sum() > 10 * compute_color_mask(back_view, RED).sum()
    assert_logo_in_right_half(back_view)


def test_stripe_count_is_preserved_at_every_yaw(person, tmp_path):
    template = build_warped_garment(person, save_garment(tmp_path, create_shirt_photo("none", stripe_count=8)), 0.004)
    trainable = slice(template.trainable_count)
    cloth = template.avatar.gaussians[trainable][template.avatar.gaussian_parts[trainable] == Part.UPPER_GARMENT]
    for yaw in range(0, 360, 30):
        camera = Camera.orbit(person.joints[JOINT["spine2"]], 4, yaw, 0, 256, 0.8)
        red, _, blue = render(cloth, camera).rgb[..., 124:132].mean(2)
        assert ((blue > red).int().diff() == 1).sum() == 8


def test_short_sleeves_expose_skin_colored_arms_and_preserve_hair(person, tmp_path):
    avatar = build_warped_garment(person, save_garment(tmp_path, create_shirt_photo("short")), 0.006).avatar
    camera = fit_camera_to_points(person.mesh.vertices, size=512)
    forearm_center = person.joints[[JOINT["left_elbow"], JOINT["left_wrist"]]].mean(0, keepdim=True)
    x, y, _ = camera.project(forearm_center)[0].long()
    assert render(person.gaussians, camera, labels=person.labels()).labels[Part.UPPER_GARMENT, y, x] > 0.9
    assert render(avatar.gaussians, camera, labels=avatar.labels()).labels[Part.LEFT_ARM, y, x] > 0.9
    assert torch.equal(select_part_means(avatar, Part.HAIR), select_part_means(person, Part.HAIR))

    arm_color = avatar.gaussians.colors[avatar.gaussian_parts == Part.LEFT_ARM].mean(0)
    skin_color = person.gaussians.colors[is_part_in(person.gaussian_parts, *BODY_SKIN)].mean(0)
    assert (arm_color - skin_color).abs().max() < 0.1


@pytest.mark.parametrize("has_legs", [False, True], ids=["skirt", "trousers"])
def test_only_skirt_covers_gap_between_thighs_in_stride(person, tmp_path, has_legs):
    garment = save_garment(tmp_path, create_bottoms_photo(has_legs), "lower")
    avatar = build_warped_garment(person, garment, 0.006).avatar
    pose = avatar.body.pose.clone()
    pose[JOINT["left_hip"], 0] -= 0.6
    pose[JOINT["right_hip"], 0] += 0.4
    posed = Animator(avatar).posed(pose, avatar.body.translation)

    hips = posed.joints[[JOINT["left_hip"], JOINT["right_hip"]]]
    knees = posed.joints[[JOINT["left_knee"], JOINT["right_knee"]]]
    left_thigh, right_thigh = hips.lerp(knees, 0.75)
    points_between_thighs = left_thigh.lerp(right_thigh, torch.linspace(0, 1, 40)[:, None])
    for yaw in (90, 270):
        camera = fit_camera_to_points(posed.mesh.vertices, yaw)
        x, y, _ = camera.project(points_between_thighs).long().T
        is_covered = compute_color_mask(render(posed.gaussians, camera).rgb, BLUE)[y, x].all()
        assert is_covered != has_legs
