"""Texture panels: cloth that is rectified from a photo, and extended around the unseen side of the body.

In a panel, `u` is -1 at the left edge and 1 at the right edge, and `v` is the distance downward in meters.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from scipy import ndimage
from torch import Tensor

from splatwear.geometry.procedural import compute_ramp
from splatwear.geometry.views import resize_image, sample_image

TEXEL_METERS = 0.0015
HALF_PERIMETER_U = 0.92 * math.pi  # The distance around the torso from its front to its back, in half widths.
# Values of |u| at which the usable cloth, a chest print and a placket end.
_SIDE_U = 0.9
_PRINT_U = 0.68
_PLACKET_U = 0.2


@dataclass(frozen=True, eq=False)
class TexturePanel:
    """A piece of cloth, resampled so that each row spans it from edge to edge.

    Args:
        image: RGBA in [0, 1].
        start: `v` at the top of `image`, in meters.
        end: `v` at the bottom of `image`, in meters.
        widths: The width that each row had in the photo, in meters.
    """

    image: Float[Tensor, "4 h w"]
    start: float
    end: float
    widths: Float[Tensor, " h"]

    def sample(self, u: Float[Tensor, " n"], v: Float[Tensor, " n"]) -> Float[Tensor, "n 4"]:
        """Return RGBA at `u` in [-1, 1] and `v` in meters. Coordinates outside the panel are clamped."""
        return self._sample_image(self.image, u, v)

    def interpolate_width(self, v: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Return the cloth's width at `v`, both in meters."""
        return self._sample_image(self.widths[None, :, None], 0 * v, v)[:, 0]

    def sample_wrapped(self, u: Float[Tensor, " n"], v: Float[Tensor, " n"]) -> Float[Tensor, "n 3"]:
        """Return RGB at any `u`, and `v` in meters. Beyond the edges, the cloth of the sides repeats by mirroring."""
        inner_u, texture = self._repeatable_texture
        band_width = _SIDE_U - inner_u
        mirrored_u = inner_u + (((u.abs() - _SIDE_U) % (2 * band_width)) - band_width).abs()
        repeated = self._sample_image(texture, mirrored_u * u.sign(), v)
        return self.sample(u, v)[:, :3].lerp(repeated, compute_ramp(u.abs(), 0.75, _SIDE_U)[:, None]).clamp(0, 1)

    @cached_property
    def _repeatable_texture(self) -> tuple[float, Float[Tensor, "3 h w"]]:
        """The smallest |u| from which the cloth has no chest print, and the image without low-frequency shading."""
        rgb = self.image[:3]
        abs_u = torch.linspace(-1, 1, self.image.shape[2]).abs()
        side_columns = (abs_u > _PRINT_U) & (abs_u < _SIDE_U)
        chest_columns = (abs_u > _PLACKET_U) & (abs_u <= _PRINT_U)
        blurred = blur_image(rgb, 0.004 / TEXEL_METERS)
        deviations = (blurred - blurred[..., side_columns].median(2, keepdim=True).values).abs().amax(0)
        print_threshold = 1.3 * deviations[:, side_columns].quantile(0.99) + 0.03
        inner_u = _PLACKET_U if deviations[:, chest_columns].quantile(0.999) < print_threshold else _PRINT_U
        band = (abs_u > inner_u) & (abs_u < _SIDE_U)

        # Horizontal stripes are constant along a row. Without them, the variation of the unblurred medians is noise.
        blurred_medians = blurred[..., band].median(2, keepdim=True).values
        sharp_medians = rgb[..., band].median(2, keepdim=True).values
        row_constancy = compute_ramp((rgb - sharp_medians)[..., band].abs().mean(), 0.08, 0.03)
        row_colors = blurred_medians.lerp(sharp_medians, row_constancy)

        has_all_over_print = (blur_image(rgb, 1) - row_colors)[..., band].abs().median() > 0.06
        sigma = (0.04 if has_all_over_print else 0.006) / TEXEL_METERS
        band_weights = blur_image(band.expand_as(rgb).float(), sigma).clamp_min(0.1)
        shading = blur_image((rgb - row_colors) * band, sigma) / band_weights
        detail = rgb - row_colors - shading
        # Limit the detail's amplitude. Folds and seams are sparse and strong, and would repeat visibly when mirrored.
        detail_limit = (2.5 if has_all_over_print else 1.0) * detail[..., band].abs().amax(0).quantile(0.6) + 1e-4

        # A stripe appears on both sides and a fold on only one, so blur the row colors where the sides differ.
        base_colors = blur_image(row_colors, 0.04 / TEXEL_METERS)
        left, right = (half.median(2, keepdim=True).values - base_colors for half in blurred[..., band].chunk(2, 2))
        asymmetry = (left - right).abs().amax(0) / (left + right).abs().amax(0).clamp_min(1e-3)
        symmetry_weights = compute_ramp(blur_image(asymmetry.clamp_max(2)[None], 0.01 / TEXEL_METERS), 0.7, 0.3)
        row_colors = base_colors.lerp(row_colors, symmetry_weights)
        return inner_u, row_colors + detail / (1 + (detail.abs().amax(0) / detail_limit) ** 4) ** 0.4

    def _sample_image(
        self, image: Float[Tensor, "c h w"], u: Float[Tensor, " n"], v: Float[Tensor, " n"]
    ) -> Float[Tensor, "n c"]:
        fractions = torch.stack([(u + 1) / 2, (v - self.start) / (self.end - self.start)], 1)
        return sample_image(image, fractions * torch.tensor([image.shape[2], image.shape[1]]))


def sample_photo(
    photo: Float[Tensor, "c h w"], x: Float[Tensor, "rows columns"], y: Float[Tensor, "#rows #columns"]
) -> Float[Tensor, "c rows columns"]:
    """Sample `photo` bilinearly on the grid of pixel coordinates `x` and `y`."""
    return sample_image(photo, torch.stack([x, y.expand_as(x)], 2).flatten(0, 1)).T.reshape(-1, *x.shape)


def rectify_panel(
    photo: Float[Tensor, "4 h w"],
    x: Float[Tensor, "rows columns"],
    y: Float[Tensor, "#rows #columns"],
    start: float,
    end: float,
    pixel_size: float,
) -> TexturePanel:
    """Resample part of a photo into a panel, and extend the cloth's colors over the background.

    Args:
        photo: RGB with the garment's mask as alpha.
        x: Horizontal pixel coordinates of the sampling grid.
        y: Vertical pixel coordinates of the sampling grid.
        start: `v` of the grid's first row, in meters.
        end: `v` of the grid's last row, in meters.
        pixel_size: Size of the photo's pixels, in meters.
    """
    image = resize_image(sample_photo(photo, x, y), max(4, round((end - start) / TEXEL_METERS)), x.shape[1] // 2)
    widths = resize_image(pixel_size * (x[:, -1:] - x[:, :1]).abs()[None], image.shape[1], 1)[0, :, 0]
    return TexturePanel(extend_texture(image), start, end, widths)


def extend_texture(image: Float[Tensor, "4 h w"]) -> Float[Tensor, "4 h w"]:
    """Fill the colors outside the alpha mask of `image` by mirroring at the mask's edge, which continues prints."""
    is_valid = ndimage.binary_erosion(image[3].numpy() > 0.9, iterations=2, border_value=1)
    if not is_valid.any():
        return image
    nearest = ndimage.distance_transform_edt(~is_valid, return_distances=False, return_indices=True)
    mirrored = (2 * nearest - np.indices(is_valid.shape)).clip(0, np.array(is_valid.shape)[:, None, None] - 1)
    rows, columns = torch.from_numpy(nearest[:, mirrored[0], mirrored[1]]).long()
    return torch.cat([image[:3, rows, columns], image[3:]])


def blur_image(image: Float[Tensor, "c h w"], sigma: float) -> Float[Tensor, "c h w"]:
    """Apply a Gaussian blur of `sigma` pixels to `image`, which must be on the CPU."""
    return torch.from_numpy(ndimage.gaussian_filter(image.numpy(), (0, sigma, sigma)))
