"""The inpainting masks and DensePose images that condition a 2D try-on model."""

import pytest

from splatwear.avatar.parts import Part
from splatwear.model_zoo.teachers.conditions import ConditionRenderer
from splatwear.reconstruction.subjects import InMemorySubject
from splatwear.rendering.splats import render
from splatwear.vton.frame_sources import AvatarFrameSource

# 8-bit RGB colors of DensePose parts.
FRONT_TORSO_COLOR = [20, 80, 194]
BACK_TORSO_COLOR = [37, 60, 163]
HEAD_COLOR = [250, 235, 25]


@pytest.fixture(scope="module")
def frame_source(avatars):
    return AvatarFrameSource(InMemorySubject(avatars(0)))


@pytest.mark.parametrize("category", ["upper", "dress"])
def test_inpainting_mask_covers_upper_garment_and_excludes_face(frame_source, category):
    person = frame_source.person
    frame = frame_source.get_frame(0, 16, False, 256)
    part_masks = render(person.gaussians, frame.get_camera(), labels=person.labels()).labels > 0.9
    mask = ConditionRenderer(person, category).render_inpainting_mask(frame)[0]
    assert mask[part_masks[Part.UPPER_GARMENT]].mean() > 0.995
    assert mask[part_masks[Part.FACE]].mean() < 0.3


@pytest.mark.parametrize("category", ["upper", "dress"])
def test_densepose_of_front_view_shows_front_torso_and_head(frame_source, category):
    frame = frame_source.get_frame(0, 16, False, 256)
    densepose = ConditionRenderer(frame_source.person, category).render_densepose(frame)
    pixels = (densepose * 255).round().flatten(1).T.tolist()
    assert pixels.count(FRONT_TORSO_COLOR) > 10 * pixels.count(BACK_TORSO_COLOR)
    assert HEAD_COLOR in pixels
