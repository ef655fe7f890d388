"""Transferring the user's skin tone to the model's body."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from splatwear import Camera, render
from splatwear.avatar.parts import BODY_SKIN, CLOTHES, Part, is_part_in
from splatwear.body.regions import compute_cheek_mask, to_eye_frame
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.skin_tone import compute_skin_zone_weights, measure_tone_difference, transfer_skin_tone
from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.geometry.knn import compute_nearest_distance
from tests.fixtures.avatar_parts import DARK_SKIN_SEED, LIGHT_SKIN_SEED, compute_median_lab, select_part_means


def measure_face_lab(avatar):
    """Return the median CIELAB color of a render of the eyes, nose and cheeks."""
    center = avatar.joints[[JOINT["left_eye"], JOINT["right_eye"]]].mean(0)
    camera = Camera.orbit(center, 2.0, size=32, span=0.09)
    return convert_rgb_to_lab(render(avatar.gaussians, camera).rgb.flatten(1).T).median(0).values


def recolor_gaussians(avatar, mask, color):
    colors = avatar.gaussians.colors.clone()
    colors[mask] = torch.as_tensor(color)
    return replace(avatar, gaussians=replace(avatar.gaussians, colors=colors))


def compute_left_hand_masks(avatar):
    """Return masks of the Gaussians on the left palm and on the back of that hand. Fingers curl toward the palm."""
    wrist, knuckle, fingertip = avatar.joints[[JOINT[f"left_{name}"] for name in ("wrist", "middle1", "middle3")]]
    hand_axis = F.normalize(knuckle - wrist, dim=0)
    palm_normal = F.normalize(fingertip - wrist - (fingertip - wrist) @ hand_axis * hand_axis, dim=0)
    offsets = avatar.gaussians.means - (wrist + knuckle) / 2
    is_near_center = (offsets.norm(dim=1) < 0.035) & (avatar.gaussian_parts == Part.HANDS)
    return is_near_center & (offsets @ palm_normal > 0.005), is_near_center & (offsets @ palm_normal < -0.005)


@pytest.mark.parametrize(
    ("user_seed", "model_seed"), [(DARK_SKIN_SEED, LIGHT_SKIN_SEED), (LIGHT_SKIN_SEED, DARK_SKIN_SEED)]
)
def test_face_transfer_matches_body_to_face_and_preserves_clothes(avatars, user_seed, model_seed):
    user = avatars(user_seed)
    model = avatars(model_seed)
    face_lab = measure_face_lab(user)
    assert (compute_median_lab(model, *BODY_SKIN) - face_lab).norm() > 30
    assert measure_tone_difference(user, model) > 30

    recolored = transfer_skin_tone(user, model, "face")
    assert (compute_median_lab(recolored, *BODY_SKIN) - face_lab).norm() < 3
    is_far_from_skin = compute_nearest_distance(select_part_means(model, *BODY_SKIN), model.gaussians.means) > 0.006
    assert torch.equal(recolored.gaussians.colors[is_far_from_skin], model.gaussians.colors[is_far_from_skin])


def test_face_transfer_shifts_skin_with_zero_variance(avatars):
    user = avatars(DARK_SKIN_SEED)
    uniform_model = recolor_gaussians(avatars(LIGHT_SKIN_SEED), slice(None), 0.5)
    recolored = transfer_skin_tone(user, uniform_model, "face")
    assert (compute_median_lab(recolored, Part.HANDS) - measure_face_lab(user)).norm() < 3


def test_transfer_leaves_model_without_skin_unchanged(avatars):
    model = avatars(LIGHT_SKIN_SEED)
    covered_model = replace(model, gaussian_parts=torch.full_like(model.gaussian_parts, Part.UPPER_GARMENT))
    recolored = transfer_skin_tone(avatars(DARK_SKIN_SEED), covered_model)
    assert torch.equal(recolored.gaussians.colors, model.gaussians.colors)


def test_face_transfer_ignores_beard_lips_eyes_and_brows(avatars):
    user = avatars(LIGHT_SKIN_SEED)
    model = avatars(DARK_SKIN_SEED)
    is_cheek = compute_cheek_mask(to_eye_frame(load_body_model()(user.body), user.gaussians.means))
    bearded_user = recolor_gaussians(user, ~is_cheek & (user.gaussian_parts == Part.FACE), [0.2, 0.1, 0.05])
    expected = transfer_skin_tone(user, model, "face")
    actual = transfer_skin_tone(bearded_user, model, "face")
    assert torch.equal(actual.gaussians.colors, expected.gaussians.colors)


def test_transfer_preserves_skin_colored_shirt_and_gloves(avatars):
    user = avatars(DARK_SKIN_SEED)
    model = avatars(LIGHT_SKIN_SEED)
    is_hand = model.gaussian_parts == Part.HANDS
    skin_color = model.gaussians.colors[is_hand].mean(0)
    gloved_parts = model.gaussian_parts.masked_fill(is_hand, Part.UPPER_GARMENT)
    is_cloth = is_part_in(gloved_parts, *CLOTHES)
    model = recolor_gaussians(replace(model, gaussian_parts=gloved_parts), is_cloth, skin_color)

    recolored = transfer_skin_tone(user, model)
    assert (recolored.gaussians.colors - skin_color)[is_cloth].abs().max() < 0.02
    assert measure_tone_difference(user, recolored) < 3


def test_transfer_keeps_palms_lighter_than_back_of_hands(avatars):
    user = avatars(DARK_SKIN_SEED)
    user = recolor_gaussians(user, compute_skin_zone_weights(user)[:, 0] > 0.5, [0.8, 0.6, 0.5])
    recolored = transfer_skin_tone(user, avatars(LIGHT_SKIN_SEED))
    lightness = convert_rgb_to_lab(recolored.gaussians.colors)[:, 0]
    palm_mask, back_mask = compute_left_hand_masks(recolored)
    assert lightness[palm_mask].median() > lightness[back_mask].median() + 15
