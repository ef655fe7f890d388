"""The batch type of the refiners, and cropping around its region."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

_MEDIAN = torch.tensor(0.5)
_NOT_CROPPED = torch.zeros(2, dtype=torch.int64)


class RefinerBatch(NamedTuple):
    """A degraded render and its pixel-aligned original.

    Args:
        degraded: RGB in [0, 1], as is `target`.
        region: 1 where the image is to be refined, and 0 elsewhere.
        crop_quantile: Positions the loss's window, as in `crop_to_region`. It is part of the sample, so that the loss
            does not depend on the number of devices.
        uncropped_size: The width and height of the image that the pair was cropped from, or zero if it is whole.
    """

    degraded: Float[Tensor, "*batch 3 h w"]
    target: Float[Tensor, "*batch 3 h w"]
    region: Float[Tensor, "*batch 1 h w"]
    crop_quantile: Float[Tensor, "*batch"] = _MEDIAN
    uncropped_size: Int[Tensor, "*batch 2"] = _NOT_CROPPED

    def get_uncropped_size(self) -> tuple[int, int]:
        """Return the width and height of the first pair's whole image."""
        width, height = self.uncropped_size.view(-1, 2)[0].tolist()
        return width or self.target.shape[-1], height or self.target.shape[-2]


def crop_to_region(
    images: list[Float[Tensor, "batch _c h w"]],
    region: Float[Tensor, "batch 1 h w"],
    side: int,
    quantile: Float[Tensor, "*#batch"] = _MEDIAN,
) -> list[Float[Tensor, "batch _c side side"]]:
    """Crop the same square from each of `images`, centered on a pixel of `region` as far as the borders allow.

    Args:
        side: In pixels. An image that is smaller along an axis keeps its size there.
        quantile: In [0, 1): which of the region's pixels, in row-major order, is the center.
    """
    height, width = region.shape[-2:]
    counts = (region > 0).flatten(1).cumsum(1)
    centers = (counts > quantile.reshape(-1, 1).to(counts.device) * counts[:, -1:]).byte().argmax(1, keepdim=True)
    # Gathering by index keeps the position on the device, where slicing would read it back.
    rows, columns = (
        (center - side // 2).clamp(0, max(length - side, 0)) + torch.arange(min(side, length), device=region.device)
        for center, length in ((centers // width, height), (centers % width, width))
    )
    indices = (rows[:, :, None] * width + columns[:, None]).flatten(1)[:, None]
    return [
        batch.flatten(2).gather(2, indices.expand(-1, batch.shape[1], -1)).unflatten(2, (rows.shape[1], -1))
        for batch in images
    ]
