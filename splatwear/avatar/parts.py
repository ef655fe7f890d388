"""Semantic part labels of an avatar's faces and Gaussians."""

from enum import IntEnum

import torch
from jaxtyping import Bool, Int
from torch import Tensor


class Part(IntEnum):
    """A semantic label. The values are stored in avatar files. The arm, leg and hand labels cover only bare skin."""

    FACE = 0  # Includes the ears, eyes and any bare scalp.
    HAIR = 1  # Includes headwear.
    TORSO_SKIN = 2  # Includes the neck.
    LEFT_ARM = 3
    RIGHT_ARM = 4
    LEFT_LEG = 5
    RIGHT_LEG = 6
    HANDS = 7
    UPPER_GARMENT = 8  # Includes dresses.
    LOWER_GARMENT = 9
    SHOES = 10
    OBJECT = 11  # A held object or a bag.


HEAD = (Part.FACE, Part.HAIR)
BODY_SKIN = (Part.TORSO_SKIN, Part.LEFT_ARM, Part.RIGHT_ARM, Part.LEFT_LEG, Part.RIGHT_LEG, Part.HANDS)
SKIN = (Part.FACE, *BODY_SKIN)
CLOTHES = (Part.UPPER_GARMENT, Part.LOWER_GARMENT, Part.SHOES)


def is_part_in(labels: Int[Tensor, "*shape"], *parts: Part) -> Bool[Tensor, "*shape"]:
    """Return a mask of the `labels` that equal any of `parts`."""
    return torch.isin(labels, torch.tensor(parts, device=labels.device))
