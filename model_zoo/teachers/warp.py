"""A geometric teacher that needs no pretrained weights."""

from collections.abc import Sequence
from functools import lru_cache

from splatwear.avatar.animation import Animator
from splatwear.garments.garment_builder import build_warped_garment
from splatwear.garments.template import GarmentTemplate
from splatwear.model_zoo.teachers.base import Teacher, TryOnInputs, paste_into_region
from splatwear.rendering.cuda import get_render_device
from splatwear.vton.frame_sources import render_posed_avatar
from splatwear.vton.frames import Frame


class Warp(Teacher):
    """Segment the garment in its photo, warp it onto the body, shade it, and render the result in each frame's pose."""

    def compute_key(self, inputs: TryOnInputs) -> object:
        """Return the Gaussian spacing, which is the only setting that the frames depend on."""
        return "warp", inputs.spacing

    def dress_frames(self, inputs: TryOnInputs, frames: Sequence[Frame], held_out: bool) -> list[Frame]:
        """Render the 3D template for each of `frames`. `held_out` has no effect."""
        animator = Animator(self.build_template(inputs).avatar, get_render_device())
        return [paste_into_region(frame, render_posed_avatar(animator, frame)) for frame in frames]

    def build_template(self, inputs: TryOnInputs) -> GarmentTemplate:
        """Return the person in the warped garment. The result for the latest `inputs` is cached."""
        return _build_cached_template(inputs)


@lru_cache(1)
def _build_cached_template(inputs: TryOnInputs) -> GarmentTemplate:
    return build_warped_garment(inputs.frame_source.person, inputs.garment, inputs.spacing)
