"""Rectangular image crops around a mask."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Shaped
from torch import Tensor


class CropBox(NamedTuple):
    """A rectangle in pixels. It may extend beyond the image, where crops are padded with zeros."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def from_mask(cls, mask: Bool[Tensor, "1 h w"], margin: float = 0.0, aspect: float | None = None) -> Self:
        """Return the bounding box of a mask.

        Args:
            mask: The pixels to enclose. An empty mask selects the whole image.
            margin: Padding on each side, as a fraction of the bounding box's longer side.
            aspect: Ratio of width to height to which the box is enlarged about its center.
        """
        pixels = (mask if mask.any() else torch.ones_like(mask))[0].nonzero()
        top, left = pixels.amin(0).tolist()
        bottom, right = (pixels.amax(0) + 1).tolist()
        padding = 2 * math.ceil(margin * max(right - left, bottom - top))
        width, height = right - left + padding, bottom - top + padding
        if aspect is not None:
            width, height = max(width, round(height * aspect)), max(height, round(width / aspect))
        return cls((left + right - width) // 2, (top + bottom - height) // 2, width, height)

    def crop(self, image: Shaped[Tensor, "*batch h w"]) -> Shaped[Tensor, "*batch height width"]:
        """Return the part of `image` inside the box."""
        height, width = image.shape[-2:]
        return F.pad(image, (-self.left, self.left + self.width - width, -self.top, self.top + self.height - height))

    def uncrop(
        self, crop: Shaped[Tensor, "*batch height width"], image_height: int, image_width: int
    ) -> Shaped[Tensor, "*batch image_height image_width"]:
        """Paste `crop` at the box's position into an all-zero image of `image_height` by `image_width` pixels."""
        return CropBox(-self.left, -self.top, image_width, image_height).crop(crop)
