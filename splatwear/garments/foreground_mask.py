"""Segmenting an object from a uniform background, even if both have almost the same color."""

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import ndimage
from torch import Tensor

from splatwear.utils.errors import SplatwearError

# Both are for RGB in [0, 1]. The gradient is per pixel.
_MIN_CONTRAST = 0.008
_MIN_EDGE_GRADIENT = 0.0022


def segment_foreground(photo: Float[Tensor, "3 h w"], name: str) -> Bool[Tensor, "h w"]:
    """Return the large regions that a flood fill from the border cannot reach without crossing an edge or a new color.

    Args:
        photo: RGB in [0, 1], on the CPU.
        name: Identifies the photo in error messages.

    Raises:
        SplatwearError: If the photo's border is not uniform.
    """
    contrast, noise = _compute_background_contrast(ndimage.gaussian_filter(photo.numpy(), (0, 0.8, 0.8)))
    if noise > 0.04:
        raise SplatwearError(
            f"The background of {name} is not uniform. Leave a margin around the garment, or save a PNG with alpha."
        )
    noise_floor = max(_MIN_CONTRAST, 4 * noise)
    height, width = contrast.shape
    object_contrast = np.quantile(contrast[height // 4 : -height // 4, width // 3 : -width // 3], 0.75)
    is_low_contrast = object_contrast < 8 * noise_floor
    edge_threshold = max(_MIN_EDGE_GRADIENT, noise, min(0.04 * object_contrast, 0.01))
    edges = ndimage.gaussian_gradient_magnitude(contrast, 0.8) > edge_threshold
    # Around a dark garment, a faint and smooth change is its shadow, so the threshold rises with the contrast.
    detected = (contrast > max(noise_floor, min(0.25 * object_contrast, 0.12))) | edges
    # The outline of a white garment on a white background has gaps, which need a wider closing.
    closed = ndimage.binary_closing(detected, iterations=max(1, is_low_contrast * height // 128))
    mask = ndimage.binary_fill_holes(detected | closed)
    mask = _merge_large_components(ndimage.binary_opening(mask, iterations=2))
    if not is_low_contrast and mask.any():
        mask &= ~_find_sleeve_gaps(mask, ~detected & (contrast < noise_floor))
    # The gradient detects an edge on both of its sides, so the mask is slightly too large.
    return torch.from_numpy(ndimage.binary_erosion(mask, iterations=2, border_value=1))


def _merge_large_components(mask: np.ndarray) -> np.ndarray:
    """Keep the large components of an (h, w) mask, and fill background-colored stripes or a placket between them."""
    components = ndimage.label(mask)[0]
    areas = np.bincount(components.ravel(), mask.ravel())
    components = components * (areas > 0.03 * areas.max())[components]
    merged = components > 0
    for labels, merged_view in ((components, merged), (components.T, merged.T)):
        rows = np.arange(len(labels))[:, None]
        row_above = np.maximum.accumulate(np.where(labels > 0, rows, 0))
        row_below = np.minimum.accumulate(np.where(labels > 0, rows, len(labels) - 1)[::-1])[::-1]
        label_above, label_below = (np.take_along_axis(labels, row, 0) for row in (row_above, row_below))
        is_between = (label_above != label_below) & (label_above * label_below > 0)
        merged_view |= is_between & (row_below - row_above < 0.12 * len(labels))
    return ndimage.binary_fill_holes(merged)


def _find_sleeve_gaps(mask: np.ndarray, has_background_color: np.ndarray) -> np.ndarray:
    """Return the background that is enclosed between the sleeves and the torso. All arrays are (h, w) masks.

    Only tall, narrow, off-center holes qualify, and only if there are at most two, which excludes prints and stripes.
    """
    holes = ndimage.label(mask & has_background_color)[0]
    rows, columns = mask.nonzero()
    slits = []
    for label, (row_range, column_range) in enumerate(ndimage.find_objects(holes), 1):
        height, width = row_range.stop - row_range.start, column_range.stop - column_range.start
        if height > max(2.5 * width, 0.12 * np.ptp(rows)):
            center_column = (column_range.start + column_range.stop) / 2
            slits.append((label, abs(center_column - columns.mean()) / np.ptp(columns)))
    return np.isin(holes, [label for label, offset in slits if offset > 0.2 and len(slits) <= 2])


def _compute_background_contrast(photo: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit a linear color gradient to the border of a (3, h, w) photo.

    Returns:
        Each pixel's maximum channel difference from that background, shape (h, w), and the typical one on the border.
    """
    y, x = np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in photo.shape[1:]), indexing="ij")
    basis = np.stack([np.ones_like(x), x, y])
    border = (abs(x) > 0.97) | (abs(y) > 0.97)
    # In a tight crop, the garment covers most of the border. The background is then the lighter of the two colors.
    median_color = np.median(photo[:, border], 1)
    light_color = np.quantile(photo[:, border], 0.85, 1)
    central_colors = photo[:, (abs(x) < 0.5) & (abs(y) < 0.5)]
    border_matches_center = (abs(central_colors - median_color[:, None]).max(0) < 0.05).mean() > 0.5
    is_tight_crop = border_matches_center and (light_color - median_color).max() > 0.1
    contrast = abs(photo - (light_color if is_tight_crop else median_color)[:, None, None]).max(0)
    inlier_fraction = 0.25 if is_tight_crop else 0.5
    for _ in range(2):
        inliers = border & (contrast <= max(np.quantile(contrast[border], inlier_fraction), 0.03))
        coefficients = np.linalg.lstsq(basis[:, inliers].T, photo[:, inliers].T)[0]
        contrast = abs(photo - np.tensordot(coefficients.T, basis, 1)).max(0)
    return contrast, float(np.quantile(contrast[border], inlier_fraction / 1.5 if is_tight_crop else inlier_fraction))


def compute_foreground_mask(image: Float[Tensor, "3 h w"], background: float) -> Bool[Tensor, "h w"]:
    """Segment a generated image whose background is a known gray, with some noise.

    A pixel is foreground if its contrast is above the noise and more than half of the highest in its neighborhood.

    Args:
        image: RGB in [0, 1], on the CPU.
        background: The background's gray level.
    """
    contrast = (image - background).abs().amax(0).numpy()
    detected = contrast > np.maximum(0.04, ndimage.maximum_filter(contrast, 3) / 2)
    interior = ndimage.binary_erosion(ndimage.binary_closing(contrast > 0.04, iterations=2))
    return torch.from_numpy(ndimage.binary_opening(detected | interior))
