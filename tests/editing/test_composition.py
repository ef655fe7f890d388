"""Composing one subject's head and body shape with another subject's outfit and pose."""

import pytest
import torch

from splatwear import Camera, mix, render
from splatwear.avatar.parts import CLOTHES, SKIN, Part, is_part_in
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT
from splatwear.editing.composition import compose_avatar
from splatwear.editing.portrait import create_portrait_camera
from splatwear.editing.quality import measure_neck_gap
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.people.dressing import dress, random_outfit, random_person, random_pose
from splatwear.reconstruction.avatar_builder import build_avatar_from_labelled_scan
from splatwear.reconstruction.body_fit.conversion import convert_body_model
from tests.fixtures.avatar_parts import (
    DARK_SKIN_SEED,
    LIGHT_SKIN_SEED,
    LONG_HAIR_SEED,
    TURTLENECK_SEED,
    compute_median_lab,
    select_part_means,
)
from tests.fixtures.avatars import COARSE_DETAIL


def compute_mesh_distances(points, avatar, *parts):
    """Return the distances to the mesh of `parts`. Distances to its Gaussians would mostly measure their spacing."""
    mesh = avatar.mesh.select_faces(is_part_in(avatar.face_parts, *parts))[0]
    return (mesh.interpolate_positions(mesh.find_closest_points(points)) - points).norm(dim=1)


def compute_psnr(actual, expected):
    return -10 * (actual - expected).square().mean().log10()


def measure_min_neck_coverage(avatar):
    """Return the minimum coverage by skin or hair of any pixel, in close-up views around the neck."""
    center = avatar.joints[[JOINT["neck"], JOINT["head"]]].mean(0)
    labels = is_part_in(avatar.gaussian_parts, *SKIN, Part.HAIR)[:, None].float()
    cameras = [Camera.orbit(center, 2.0, yaw, 0, 32, 0.06) for yaw in range(0, 360, 60)]
    return min(render(avatar.gaussians, camera, labels=labels).labels.min() for camera in cameras)


def measure_back_hair_area(avatar):
    """Return the area in pixels of the hair that is visible from behind the neck."""
    camera = Camera.orbit(avatar.joints[JOINT["neck"]], 2.0, 180, 0, 64, 0.3)
    return render(avatar.gaussians, camera, labels=avatar.labels()).labels[Part.HAIR].sum()


@pytest.mark.parametrize(
    ("user_seed", "model_seed"),
    [(DARK_SKIN_SEED, LIGHT_SKIN_SEED), (LIGHT_SKIN_SEED, DARK_SKIN_SEED), (LONG_HAIR_SEED, TURTLENECK_SEED)],
)
def test_mix_matches_user_generated_in_model_outfit_and_pose(avatars, user_seed, model_seed):
    expected_scan = dress(random_person(user_seed), random_outfit(model_seed), random_pose(model_seed))
    expected = build_avatar_from_labelled_scan(expected_scan, COARSE_DETAIL)
    model = avatars(model_seed)
    mixed = mix(avatars(user_seed), model, refine="none")

    pelvis = JOINT["pelvis"]
    torch.testing.assert_close(mixed.joints[pelvis, ::2], model.joints[pelvis, ::2])
    assert mixed.mesh.vertices[:, 1].min().abs() < 0.01
    assert abs(mixed.height - expected.height) < 0.01
    offset = mixed.joints[pelvis] - expected.joints[pelvis]
    for parts, tolerance in (((Part.FACE,), 0.002), ((Part.HAIR,), 0.005), (CLOTHES, 0.01)):
        assert compute_mesh_distances(select_part_means(expected, *parts) + offset, mixed, *parts).mean() < tolerance
    assert (compute_median_lab(mixed, Part.HANDS) - compute_median_lab(expected, Part.HANDS)).norm() < 3
    assert mixed.report["neck_gap_mm"] == 0
    assert mixed.report["skin_delta_e"] < 3


@pytest.mark.parametrize("seed", [DARK_SKIN_SEED, LONG_HAIR_SEED])
def test_mix_of_avatar_with_itself_is_near_identity(avatars, seed):
    avatar = avatars(seed)
    mixed = mix(avatar, avatar, refine="none")
    assert compute_nearest_distance(mixed.mesh.vertices, avatar.mesh.vertices).quantile(0.999) < 0.001
    portrait_cameras = [create_portrait_camera(avatar, yaw, 0, 128) for yaw in (0, 180)]
    for camera in (fit_camera_to_points(avatar.mesh.vertices), *portrait_cameras):
        assert compute_psnr(render(mixed.gaussians, camera).rgb, render(avatar.gaussians, camera).rgb) > 40


def test_compose_avatar_fills_neck_missing_from_both_scans(avatars):
    user = avatars(TURTLENECK_SEED)
    model = avatars(LIGHT_SKIN_SEED)
    is_above_neck_joint = model.gaussians.means[:, 1] > model.joints[JOINT["neck"], 1]
    is_neck_skin = (model.gaussian_parts == Part.TORSO_SKIN) & is_above_neck_joint
    model = model.select_subset(torch.ones_like(model.face_parts).bool(), ~is_neck_skin)

    unfilled = compose_avatar(user, model, reshaping=None, fill_gaps=False)
    assert measure_min_neck_coverage(unfilled) < 0.1
    assert measure_neck_gap(unfilled) > 0.02

    filled = compose_avatar(user, model, reshaping=None, fill_gaps=True)
    assert measure_min_neck_coverage(filled) > 0.9
    assert measure_neck_gap(filled) == 0


def test_compose_avatar_keeps_long_hair_outside_thicker_collar(avatars):
    user = avatars(LONG_HAIR_SEED)
    model = avatars(TURTLENECK_SEED)
    hood_center = model.joints[JOINT["neck"]] + torch.tensor([0, -0.03, -0.08])
    distances = (model.mesh.vertices - hood_center).norm(dim=1)
    falloff = (-(distances / 0.1).square()).exp() * (1 - compute_region_weights(model.weights).head)
    hooded_vertices = model.mesh.vertices + falloff[:, None] * torch.tensor([0, 0, -0.035])
    hooded_model = model.deformed(hooded_vertices, model.body, model.joints)

    baseline_area = measure_back_hair_area(compose_avatar(user, model, reshaping=None))
    hooded_area = measure_back_hair_area(compose_avatar(user, hooded_model, reshaping=None))
    assert hooded_area > 0.95 * baseline_area


@pytest.mark.parametrize("smplx_role", ["user", "model"])
def test_mix_across_body_models_matches_mix_within_one(avatars, anny_as_smplx, smplx_role):
    inputs = {"user": avatars(DARK_SKIN_SEED), "model": avatars(LIGHT_SKIN_SEED)}
    expected = mix(**inputs, reshape="offsets", refine="none")
    inputs[smplx_role] = convert_body_model(inputs[smplx_role], "smplx-male")
    actual = mix(**inputs, reshape="offsets", refine="none")
    assert actual.body.model == inputs["model"].body.model
    # The mock SMPL-X model has only ten shape directions, so it approximates a body shape coarsely.
    assert compute_nearest_distance(actual.gaussians.means, expected.gaussians.means).mean() < 0.015
    assert actual.report["neck_gap_mm"] < 3
