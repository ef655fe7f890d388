"""Extracting a garment's pattern from its silhouette: torso, sleeves, legs, hem and neckline.

Lengths in meters are for a person of 1.7 m. Arrays with a leading axis of 2 have the photo's left side first.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy import ndimage
from torch import Tensor

from splatwear.garments.garment import Category
from splatwear.garments.texture_panels import (
    TEXEL_METERS,
    TexturePanel,
    blur_image,
    extend_texture,
    rectify_panel,
    sample_photo,
)
from splatwear.geometry.procedural import compute_ramp, interpolate_knots

ARMPIT_DEPTH_METERS = 0.2  # Below the shoulders.
CHEST_HALF_WIDTH_METERS = 0.17
_NECK_WIDTH_FRACTION = 0.42  # Of the torso's width.
_COLLAR_HEIGHT_METERS = 0.07  # Above the shoulders.
# The size of the grid on which a panel is sampled from the photo.
_GRID_ROWS = 1024
_GRID_COLUMNS = 480
# A photo has no scale, so these knots map a garment's ratio of length to width to its length in meters. They apply to
# garments that are photographed flat or filled out.
_LENGTH_BY_ASPECT_RATIO = {
    "upper": {0.5: 0.28, 1.0: 0.42, 1.35: 0.58, 1.9: 0.61, 2.4: 0.66, 3.2: 0.8},
    "dress": {1.5: 0.78, 2.7: 0.92, 3.5: 1.12, 4.4: 1.34},
    "lower": {0.6: 0.3, 1.0: 0.4, 1.6: 0.66, 2.2: 0.98, 3.0: 1.05},
}


class GarmentPattern(NamedTuple):
    """The texture panels and measurements that one photo gives.

    Args:
        body: The main panel: the torso with its neckline cut out, or all of a lower garment.
        sleeves: The panels of the photo's left and right sleeves, or empty.
        has_legs: Whether a lower garment has legs. Otherwise it is a skirt.
        back: The torso panel before the neckline is cut out. Its alpha is the silhouette of the garment's back.
        neck_half_width: Half the width of the neckline, in meters.
        looseness: Of the legs, in [0, 1].
    """

    body: TexturePanel
    sleeves: tuple[TexturePanel, ...] = ()
    has_legs: bool = False
    back: TexturePanel | None = None
    neck_half_width: float = 0.0
    looseness: float = 0.0


class _Silhouette:
    """Measurements of a garment's mask, in pixels."""

    def __init__(self, mask: Bool[Tensor, "h w"]) -> None:
        self.mask = mask
        rows, columns = mask.nonzero().T
        self.top_row, self.bottom_row = int(rows.min()), int(rows.max())
        self.half_width = int(columns.max() - columns.min()) / 2
        first_columns = mask.int().argmax(1)
        last_columns = mask.shape[1] - 1 - mask.flip(1).int().argmax(1)
        row_centers = torch.stack([first_columns, last_columns])[:, mask.any(1)].float().mean(0)
        # Unlike the mean, the median is robust to a tie or a belt that hangs to one side.
        self.center_column = center = int(row_centers.median())
        # The columns of both halves run outward from the center.
        self.halves = (mask[:, : center + 1].flip(1), mask[:, center:])
        band = mask[:, center - int(self.half_width / 3) : center + int(self.half_width / 3) + 1]
        if band.any():
            self.hem_row = int((len(mask) - 1 - band.flip(0).int().argmax(0))[band.any(0)].median())
        else:
            self.hem_row = self.bottom_row

    def compute_run_lengths(self) -> Float[Tensor, "2 h"]:
        """Return the number of consecutive cloth pixels from the center outward, for each side and row."""
        return torch.stack([half.int().cumprod(1).sum(1) for half in self.halves]).float()

    def compute_top_rows(self) -> Float[Tensor, " w"]:
        """Return the first row of cloth at each distance from the center, averaged over both sides."""
        width = min(half.shape[1] for half in self.halves)
        top_rows = [half.int().argmax(0).masked_fill(~half.any(0), self.bottom_row)[:width] for half in self.halves]
        return torch.stack(top_rows).float().mean(0)

    def compute_extents(self) -> tuple[Float[Tensor, "2 h"], Float[Tensor, "2 h"]]:
        """Return the distances from the center to the innermost and outermost cloth, for each side and row."""
        inner = torch.stack([half.int().argmax(1) for half in self.halves])
        outer = torch.stack([(half * torch.arange(half.shape[1])).amax(1) for half in self.halves])
        return inner.float(), outer.float()


def parse_garment(photo: Float[Tensor, "4 h w"], category: Category) -> GarmentPattern:
    """Extract the pattern of an upright garment of `category` from `photo`, whose alpha is the garment's mask."""
    silhouette = _Silhouette(photo[3] > 0.5)
    if category == "lower":
        return _parse_lower_garment(photo, silhouette)
    # Fill narrow central openings. An open front, a keyhole or lace would otherwise be detected as the torso's edge.
    inner = silhouette.compute_extents()[0]
    columns = torch.arange(photo.shape[2]) - silhouette.center_column
    opening = (columns >= -inner[0, :, None]) & (columns <= inner[1, :, None]) & (inner.amin(0) > 0)[:, None]
    opening &= (inner.amax(0) < 0.25 * silhouette.half_width)[:, None]
    opening[: silhouette.top_row + (silhouette.bottom_row - silhouette.top_row) // 8] = False
    return _parse_top_or_dress(photo, _Silhouette(silhouette.mask | opening), category)


def _smooth_profile(values: Float[Tensor, "... h"], radius: float) -> Float[Tensor, "... h"]:
    """Apply a median filter of `radius` samples, and then a Gaussian filter, along the last axis."""
    median = ndimage.median_filter(values.numpy(), (*[1] * (values.ndim - 1), 2 * round(radius) + 1), mode="nearest")
    return torch.from_numpy(ndimage.gaussian_filter1d(median, max(radius / 2, 0.5), mode="nearest"))


def _parse_lower_garment(photo: Float[Tensor, "4 h w"], silhouette: _Silhouette) -> GarmentPattern:
    length_pixels = max(silhouette.bottom_row - silhouette.top_row, 8)
    margin = 0.01 * length_pixels
    rows = torch.linspace(silhouette.top_row + margin, silhouette.bottom_row - margin, _GRID_ROWS)
    inner, outer = (_smooth_profile(extent[:, rows.long()], 15) for extent in silhouette.compute_extents())
    widths = outer.sum(0)
    hip_width = float(widths[rows < rows[0] + 0.6 * widths[_GRID_ROWS // 16] + 1].max().clamp_min(4))
    has_gap = (inner.sum(0) > 0.02 * hip_width) & (rows > rows[0] + 0.3 * hip_width)
    # Legs that touch leave no gap, but no skirt is that long and narrow.
    is_long_and_narrow = length_pixels > 2.2 * hip_width and outer[:, -60].sum() < 0.8 * hip_width
    has_legs = bool(has_gap.float().mean() > 0.06 or is_long_and_narrow)
    length_meters = float(interpolate_knots(torch.tensor(length_pixels / hip_width), _LENGTH_BY_ASPECT_RATIO["lower"]))

    inner = inner * has_gap * has_legs
    u = torch.linspace(-1, 1, _GRID_COLUMNS)
    sides = (u > 0).long()
    x = silhouette.center_column + u.sign() * inner[sides].T.lerp(outer[sides].T, u.abs())
    panel = rectify_panel(photo, x, rows[:, None], 0, length_meters, length_meters / length_pixels)
    looseness = float(compute_ramp((outer - inner)[:, -_GRID_ROWS // 8].mean() / hip_width, 0.18, 0.42))
    return GarmentPattern(panel, has_legs=has_legs, looseness=looseness)


def _parse_top_or_dress(photo: Float[Tensor, "4 h w"], silhouette: _Silhouette, category: Category) -> GarmentPattern:
    length_pixels = max(silhouette.hem_row - silhouette.top_row, 8)
    half_widths, underarm_row = _measure_torso(silhouette, length_pixels, category)
    chest_half_width = float(half_widths[:, underarm_row].mean())
    aspect_ratio = length_pixels / (2 * chest_half_width)
    length_meters = float(interpolate_knots(torch.tensor(aspect_ratio), _LENGTH_BY_ASPECT_RATIO[category]))
    u = torch.linspace(-1, 1, _GRID_COLUMNS)
    shoulder_distances = (u.abs().clamp_min(_NECK_WIDTH_FRACTION) * chest_half_width).long()
    shoulder_rows = _find_shoulder_rows(silhouette, shoulder_distances)
    top_row = float(shoulder_rows.min())
    pixel_size = length_meters / max(silhouette.hem_row - top_row, 8)

    # The grid's rows follow the slope of the shoulders at the top, and are horizontal from the armpits down.
    v = torch.linspace(-_COLLAR_HEIGHT_METERS, length_meters, _GRID_ROWS)[:, None]
    shoulder_drops = (shoulder_rows - top_row).clamp_max(0.08 / pixel_size)
    y = top_row + v / pixel_size + shoulder_drops * (1 - v / ARMPIT_DEPTH_METERS).clamp(0, 1)
    rows = (top_row + v[:, 0] / pixel_size).long().clamp(0, half_widths.shape[1] - 1)
    x = silhouette.center_column + u * half_widths[:, rows][(u > 0).long()].T
    back = rectify_panel(photo, x, y, -_COLLAR_HEIGHT_METERS, length_meters, pixel_size)

    # The neckline starts near the outermost of the silhouette's highest points.
    top_rows = silhouette.compute_top_rows()
    peak_distance = int((top_rows < top_rows.min() + 0.004 / pixel_size).nonzero().max())
    peak_x = min(max(CHEST_HALF_WIDTH_METERS * peak_distance / chest_half_width, 0.055), 0.13)
    front, neck_half_width = _cut_neckline(back, peak_x)

    shoulder = (chest_half_width, float(shoulder_rows.max()))
    candidates = [_extract_sleeve(photo, silhouette, half_widths[side], side, shoulder, pixel_size) for side in (0, 1)]
    sleeves = tuple(sleeve for sleeve in candidates if sleeve is not None)
    return GarmentPattern(front, sleeves if len(sleeves) == 2 else (), False, back, neck_half_width)


def _measure_torso(silhouette: _Silhouette, length_pixels: int, category: Category) -> tuple[Float[Tensor, "2 h"], int]:
    """Return the torso's half widths in pixels without the sleeves, and the row where the sleeves separate from it."""
    run_lengths = silhouette.compute_run_lengths()
    min_run_lengths = run_lengths.amin(0)
    row_step = max(1, round(0.035 * length_pixels))
    first_row = silhouette.top_row + round(0.15 * length_pixels)
    end_row = silhouette.top_row + round((0.93 if category == "upper" else 0.7) * length_pixels)
    rows = torch.arange(first_row, max(end_row, first_row + 1)).clamp(row_step, len(min_run_lengths) - 1)
    # The run length drops abruptly where the sleeves separate from the torso.
    drop_ratios = min_run_lengths[rows - row_step] / min_run_lengths[rows].clamp_min(0.3 * silhouette.half_width)
    if drop_ratios.max() > 1.17:
        underarm_row = int(rows[drop_ratios > max(1.17, 0.97 * float(drop_ratios.max()))][-1])
    else:
        underarm_row = silhouette.top_row + round((0.42 if category == "upper" else 0.26) * length_pixels)
        # Sleeves that touch the torso along their full length are detectable only where they extend below the hem.
        below_hem = silhouette.compute_extents()[0][:, min(silhouette.hem_row + row_step, len(min_run_lengths) - 1)]
        if below_hem.min() > 0.45 * silhouette.half_width:
            run_lengths = run_lengths.minimum(below_hem[:, None])
    last_row = max(underarm_row, silhouette.hem_row - row_step)
    clamped_rows = torch.arange(run_lengths.shape[1]).clamp(underarm_row, last_row)
    half_widths = run_lengths.minimum(1.08 * run_lengths.amin(0))[:, clamped_rows]
    return _smooth_profile(half_widths, row_step).clamp_min(2), underarm_row


def _find_shoulder_rows(silhouette: _Silhouette, distances: Int[Tensor, " n"]) -> Float[Tensor, " n"]:
    """Return the shoulder line's row at `distances` pixels from the center. A strap defines it on both of its sides."""
    top_rows = silhouette.compute_top_rows().flip(0).cummin(0).values.flip(0)
    top_rows = top_rows[distances.clamp_max(len(top_rows) - 1)]
    return top_rows.minimum(top_rows.min() + 0.35 * (distances - distances.min()))


def _extract_sleeve(
    photo: Float[Tensor, "4 h w"],
    silhouette: _Silhouette,
    torso_half_widths: Float[Tensor, " h"],
    side: int,
    shoulder: tuple[float, float],
    pixel_size: float,
) -> TexturePanel | None:
    """Rectify one sleeve along its axis, or return `None` if there is too little cloth beside the torso.

    Args:
        photo: RGB with the garment's mask as alpha.
        silhouette: Of `photo`.
        torso_half_widths: Distance in pixels from the center to the torso's edge on this side, for each row.
        side: 0 for the photo's left, and 1 for its right.
        shoulder: The shoulder's distance from the center and its row, in pixels.
        pixel_size: In meters.
    """
    shoulder_distance, shoulder_row = shoulder
    sign = 2 * side - 1
    beside_torso = sign * (torch.arange(photo.shape[2]) - silhouette.center_column) > 1.04 * torso_half_widths[:, None]
    components = torch.from_numpy(ndimage.label((silhouette.mask & beside_torso).numpy())[0])
    above_armpit = torch.arange(len(torso_half_widths))[:, None] < shoulder_row + ARMPIT_DEPTH_METERS / pixel_size
    sleeve_label = components[above_armpit.expand_as(components) & (components > 0)].bincount(minlength=1).argmax()
    mask = (components > 0) & (components == sleeve_label)
    if mask.sum() * pixel_size**2 < 0.003:
        return None

    points = mask.nonzero().flip(1).float()
    origin = torch.tensor([silhouette.center_column + sign * shoulder_distance, shoulder_row])
    distances = (points - origin).norm(dim=1)
    axis = F.normalize(points[distances > distances.median()].mean(0) - origin, dim=0)
    normal = torch.stack([axis[1], -axis[0]])
    length = float(((points - origin) @ axis).quantile(0.985))

    # Sample the mask on a wide grid along the axis, to find the sleeve's two edges.
    axial = torch.linspace(0, length, _GRID_ROWS // 2)
    lateral = torch.linspace(-0.2 / pixel_size, 0.2 / pixel_size, _GRID_COLUMNS)
    x, y = (origin + axial[:, None, None] * axis + lateral[:, None] * normal).unbind(2)
    inside = sample_photo(mask[None].float(), x, y)[0] > 0.5
    # Rows that cross only part of the sleeve use the edges of the nearest full row.
    full_rows = (inside.sum(1) > 0.6 * inside.sum(1).float().quantile(0.8)).nonzero()[:, 0]
    nearest_full_rows = full_rows[(full_rows - torch.arange(len(axial))[:, None]).abs().argmin(1)]
    min_edge = _smooth_profile(lateral.where(inside, torch.inf)[nearest_full_rows].amin(1), 12)
    max_edge = _smooth_profile(lateral.where(inside, -torch.inf)[nearest_full_rows].amax(1), 12)

    lateral = min_edge[:, None].lerp(max_edge[:, None], torch.linspace(0, 1, _GRID_COLUMNS // 3))
    x, y = (origin + axial[:, None, None] * axis + lateral[..., None] * normal).unbind(2)
    return rectify_panel(photo, x, y, 0, length * pixel_size, pixel_size)


def _cut_neckline(torso: TexturePanel, peak_x: float) -> tuple[TexturePanel, float]:
    """Find the front neckline, and make the panel transparent above it, where the photo shows the inside of the back.

    The neckline is the power curve that best matches the image's gradients, from a grid search over its half width,
    depth and exponent.

    Args:
        torso: The torso panel.
        peak_x: Distance in meters from the center to the shoulders' highest point. The neckline starts near it.

    Returns:
        The front panel, and the neckline's half width in meters.
    """
    height, width = torso.image.shape[1:]
    x = torch.linspace(-CHEST_HALF_WIDTH_METERS, CHEST_HALF_WIDTH_METERS, width)
    y = torch.linspace(torso.start, torso.end, height)[:, None]
    fine, coarse = (blur_image(torso.image[:3], sigma / TEXEL_METERS) for sigma in (0.002, 0.005))
    gradients = torch.stack([torch.stack(torch.gradient(image, dim=(2, 1))) for image in (fine, coarse)])
    chest_gradients = gradients[..., height // 4 : height // 2, width // 5 : -width // 5]
    typical_magnitudes = chest_gradients.abs().mean((1, 2, 3, 4)) + 3e-4
    normalized_gradients = (gradients / typical_magnitudes.view(2, 1, 1, 1, 1)).flatten(0, 2)
    gradient_panel = replace(torso, image=normalized_gradients * (torso.image[3] > 0.9))
    center_has_cloth = torso.image[3][:, x.abs() < 0.02].mean(1) > 0.5
    back_neckline_y = float(y[center_has_cloth][0]) if center_has_cloth.any() else 0.0
    start_y = min(back_neckline_y, 0.0)

    # Each curve is sampled on both sides, at `t` times its half width from the center.
    t = torch.linspace(0.04, 0.8, 24) * torch.tensor([[-1], [1]])
    depths = torch.arange(max(back_neckline_y + 0.03, 0.01), max(0.24, back_neckline_y + 0.05), 0.003)[:, None, None]
    half_widths = (peak_x * torch.linspace(0.8, 1.2, 9)).tolist()
    best_score = -np.inf
    best_curve = (0.9 * peak_x, back_neckline_y + 0.04, 2.5)
    for half_width, exponent in itertools.product(half_widths, (1.0, 1.25, 1.55, 2.0, 3.0)):
        v = start_y + (depths - start_y) * (1 - t.abs() ** exponent)
        u = (t * half_width / CHEST_HALF_WIDTH_METERS).expand_as(v)
        slopes = (depths - start_y) * exponent * t.abs() ** (exponent - 1) * t.sign() / half_width
        # The axes are depth, side, sample, blur scale and channel.
        gradient_x, gradient_y = gradient_panel.sample(u.flatten(), v.flatten()).view(*v.shape, 2, 2, 3).unbind(4)
        sine, cosine = ((numerator / (1 + slopes**2).sqrt())[..., None, None] for numerator in (slopes, 1))
        normal_gradients = gradient_x * sine + gradient_y * cosine
        tangent_gradients = gradient_x * cosine - gradient_y * sine
        # A seam runs along the curve, and the inside is darker than the outside. Saturating each sample discounts the
        # edges of a sewn-in label, which are strong but short.
        seam_scores = (normal_gradients.abs() - tangent_gradients.abs())[..., 0, :].mean(3).tanh().mean(2)
        step_scores = (normal_gradients[..., 1, :].mean(3) / 2).tanh().mean(2)
        edge_scores = (seam_scores + step_scores.maximum(-0.5 * step_scores)).mean(1)
        # Of two strong curves, the longer is the front neckline, and the shorter is the seam at the back of the neck.
        length_factors = ((depths[:, 0, 0] - start_y) / half_width).hypot(torch.ones(1)).sqrt()
        scores = (edge_scores > 0.75) * edge_scores * length_factors
        if scores.max() > max(best_score, 0):
            best_score = float(scores.max())
            best_curve = (half_width, float(depths[scores.argmax()]), exponent)

    half_width, depth, exponent = best_curve
    curve_y = start_y + (depth - start_y) * (1 - (x.abs() / half_width) ** exponent)
    neckline_y = torch.where(x.abs() < half_width, curve_y, -1)
    alpha = torso.image[3:] * compute_ramp(y - neckline_y, -TEXEL_METERS, TEXEL_METERS)
    return replace(torso, image=extend_texture(torch.cat([torso.image[:3], alpha]))), half_width
