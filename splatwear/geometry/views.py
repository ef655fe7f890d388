"""Calibrated images, and image sampling and resizing."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.camera import Camera


class View(NamedTuple):
    """An image of a person with its camera.

    Args:
        camera: The camera, which has the image's size.
        rgb: Colors in [0, 1], composited over black.
        alpha: The fraction of each pixel that the person covers.
        name: An identifier for messages.
    """

    camera: Camera
    rgb: Float[Tensor, "3 h w"]
    alpha: Float[Tensor, "1 h w"]
    name: str = ""

    def to(self, device: torch.device) -> Self:
        """Return a view with `rgb` and `alpha` on `device`. The camera is not moved."""
        return self._replace(rgb=self.rgb.to(device), alpha=self.alpha.to(device))


def sample_image(
    image: Float[Tensor, "c h w"], pixels: Float[Tensor, "n 2"], mode: str = "bilinear"
) -> Float[Tensor, "n c"]:
    """Interpolate an image at continuous positions, which are clamped to its border.

    Args:
        image: The values to sample.
        pixels: The (x, y) positions in pixels, with pixel centers at half-integers.
        mode: An interpolation mode of `torch.nn.functional.grid_sample`.
    """
    grid = pixels * pixels.new_tensor([2 / image.shape[2], 2 / image.shape[1]]) - 1
    return F.grid_sample(image[None], grid[None, None], mode, "border", align_corners=False)[0, :, 0].T


def resize_image(image: Float[Tensor, "c h w"], height: int, width: int) -> Float[Tensor, "c height width"]:
    """Resize `image` to `height` x `width` pixels with an antialiased bilinear filter."""
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]
