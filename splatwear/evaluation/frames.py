"""One image of a method's result, with the masks and the geometry that the metrics require."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.formats.images import encode_png
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import render
from splatwear.utils.files import write_bytes

# Below this alpha, a pixel's depth and motion do not belong to a single surface.
_MIN_OPAQUE_ALPHA = 0.9


class EvaluationFrame(NamedTuple):
    """An image with its masks. `depth` and `motion` are for `GeometryWarpRmse`, and are None for unknown geometry.

    Args:
        rgb: RGB in [0, 1] over black. `replace_rgb` quantizes it to 8 bits, so that the saved PNG scores the same.
        region: The protocol's region of interest: the head and neck, or the try-on's region.
        rest: The rest of the person.
        skin: The body's bare skin.
        depth: Camera-space depth in meters, or 0 where no opaque surface is visible.
        motion: The optical flow to the next frame in pixels (x, y), and the point's depth in that frame.
    """

    rgb: Float[Tensor, "3 h w"]
    region: Bool[Tensor, "1 h w"]
    rest: Bool[Tensor, "1 h w"]
    skin: Bool[Tensor, "1 h w"]
    depth: Float[Tensor, "1 h w"] | None = None
    motion: Float[Tensor, "3 h w"] | None = None

    @property
    def person(self) -> Bool[Tensor, "1 h w"]:
        """The mask of the whole person."""
        return self.region | self.rest

    def replace_rgb(self, rgb: Float[Tensor, "3 h w"]) -> Self:
        """Return a copy with `rgb`, clamped to [0, 1] and rounded to multiples of 1/255."""
        return self._replace(rgb=(rgb.clamp(0, 1) * 255).round() / 255)

    def save(self, directory: Path, index: int) -> None:
        """Write `INDEX.png` into `directory`, and `INDEX.parts.png` with `region`, `rest` and `skin` as R, G and B."""
        write_bytes(directory / f"{index:03}.png", encode_png(self.rgb))
        write_bytes(directory / f"{index:03}.parts.png", encode_png(torch.cat([self.region, self.rest, self.skin])))


def render_evaluation_frame(
    gaussians: Gaussians,
    camera: Camera,
    gaussian_masks: Bool[Tensor, "n masks"],
    next_projections: Float[Tensor, "n 3"],
    supersampling: int = 1,
) -> tuple[EvaluationFrame, Bool[Tensor, "extra_masks h w"]]:
    """Render a frame with its masks, depth and motion.

    Args:
        gaussians: The avatar's Gaussians, in world space.
        camera: The frame's camera.
        gaussian_masks: Column 0 selects the Gaussians of `region`, and column 1 those of `skin`. More may follow.
        next_projections: Each Gaussian's pixel x, pixel y and depth in the next frame, as from `Camera.project`.
        supersampling: Render at this multiple of the camera's resolution, and downsample by averaging.

    Returns:
        The frame, and an image mask for each column of `gaussian_masks` after the first two, on the CPU.
    """
    flow = (next_projections - camera.project(gaussians.means))[:, :2]
    motion = torch.cat([flow, next_projections[:, 2:]], 1)
    device = get_render_device()
    supersampled_camera = camera.resized(supersampling * camera.width, supersampling * camera.height)
    gaussian_labels = torch.cat([motion, gaussian_masks.to(motion)], 1)
    rendered = render(gaussians.to(device), supersampled_camera, labels=gaussian_labels.to(device))
    premultiplied = rendered._replace(depth=rendered.depth * rendered.alpha)
    rgb, alpha, depth, labels = (F.avg_pool2d(image, supersampling).cpu() for image in premultiplied)
    depth = depth / alpha.clamp_min(1e-6)
    labels = labels / alpha.clamp_min(1e-6)
    person = alpha > 0.5
    is_opaque = alpha > _MIN_OPAQUE_ALPHA
    masks = person & (labels[3:] > 0.5)
    region, skin = masks[:1], masks[1:2]
    frame = EvaluationFrame(rgb, region, person & ~region, skin, depth * is_opaque, labels[:3] * is_opaque)
    return frame.replace_rgb(rgb), masks[2:]
