"""The IDM-VTON teacher, with tiny random weights."""

from contextlib import nullcontext

import pytest

from splatwear import SplatwearError
from splatwear.model_zoo.teachers.base import TryOnInputs
from splatwear.model_zoo.teachers.idm import Idm
from splatwear.reconstruction.subjects import InMemorySubject
from splatwear.vton.frame_sources import AvatarFrameSource
from tests.fixtures.garments import create_shirt_photo, save_garment
from tests.fixtures.random_idm import write_tiny_idm


def create_tryon_inputs(avatar, garment):
    return TryOnInputs(AvatarFrameSource(InMemorySubject(avatar)), garment, 0.01)


def test_idm_teacher_changes_only_pixels_in_inpainting_mask(avatars, tmp_path):
    inputs = create_tryon_inputs(avatars(0), save_garment(tmp_path, create_shirt_photo().crop((0, 64, 384, 448))))
    frame = inputs.frame_source.get_frame(0, 14, False, 128)
    frame = frame._replace(region=inputs.condition_renderer.render_inpainting_mask(frame))
    (dressed_frame,) = Idm(str(write_tiny_idm(tmp_path / "idm")), steps=2).dress_frames(inputs, [frame], False)
    is_changed = (dressed_frame.rgba != frame.rgba).any(0)
    assert is_changed[frame.region[0] == 1].float().mean() > 0.5
    assert not is_changed[frame.region[0] == 0].any()


@pytest.mark.parametrize(("category", "uses_dresscode"), [("upper", False), ("lower", True), ("dress", True)])
def test_idm_teacher_uses_dresscode_unet_for_lower_and_dress(avatars, tmp_path, category, uses_dresscode):
    inputs = create_tryon_inputs(avatars(0), save_garment(tmp_path, create_shirt_photo(), category))
    weights = str(write_tiny_idm(tmp_path / "idm"))
    teacher = Idm(weights, steps=1, dresscode_weights=str(tmp_path / "missing"))
    with pytest.raises(SplatwearError, match="--teacher-dresscode-weights") if uses_dresscode else nullcontext():
        teacher.dress_frames(inputs, [inputs.frame_source.get_frame(0, 14, False, 128)], False)

    key_with_other_dresscode_weights = Idm(weights, steps=1, dresscode_weights=weights).compute_key(inputs)
    assert (teacher.compute_key(inputs) != key_with_other_dresscode_weights) == uses_dresscode
