"""Conversion of point colors to and from CIE Lab, in which distances approximate perceived differences."""

import kornia.color
from jaxtyping import Float
from torch import Tensor


def convert_rgb_to_lab(rgb: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    """Convert sRGB colors to Lab, with L in [0, 100]. `rgb` is clamped to [0, 1] first."""
    return kornia.color.rgb_to_lab(rgb.clamp(0, 1).T[..., None])[..., 0].T


def convert_lab_to_rgb(lab: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    """Convert `lab` colors to sRGB, clamped to [0, 1]."""
    return kornia.color.lab_to_rgb(lab.T[..., None])[..., 0].T
