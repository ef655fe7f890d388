"""A teacher that dyes the masked region in the garment's mean color. A real one would call a 2D try-on model.

python train.py tryon me.avatar shirt.jpg --category upper --config examples/custom_teacher.yaml --out dyed.avatar
"""

from collections.abc import Sequence

import torch

from splatwear.model_zoo.teachers.base import Teacher, TryOnInputs, paste_into_region
from splatwear.vton.frames import Frame


class DyeTeacher(Teacher):
    """Keeps the person's outline, and blends the garment's color over them.

    Args:
        strength: From 0, which changes nothing, to 1, which gives a uniform color.
    """

    def __init__(self, strength: float = 0.9) -> None:
        self.strength = strength

    def compute_key(self, inputs: TryOnInputs) -> object:
        # Frames are cached by the person, the garment and this class's code. Add whatever else they depend on.
        return "dye", self.strength

    def dress_frames(self, inputs: TryOnInputs, frames: Sequence[Frame], held_out: bool) -> list[Frame]:
        rgb, mask = inputs.garment.photos[0].split([3, 1])
        color = (rgb * mask).sum((1, 2), keepdim=True) / mask.sum()
        dressed = []
        for frame in frames:
            # A frame's colors are premultiplied by its alpha, and only its region may change.
            colors, alpha = frame.rgba.split([3, 1])
            dressed.append(paste_into_region(frame, torch.cat([colors.lerp(color * alpha, self.strength), alpha])))
        return dressed
