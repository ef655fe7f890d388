"""Color unmixing at the boundary between two parts, where a Gaussian's color blends both regardless of its label."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.knn import PointIndex, compute_nearest_distance

_BOUNDARY_WIDTH_METERS = 0.006
_MIN_RGB_CONTRAST = 0.07


class UnmixedColors(NamedTuple):
    """The contribution of one part to each Gaussian's color.

    Args:
        fractions: Weight of the part in each Gaussian's color, in [0, 1].
        colors: The part's pure RGB color for Gaussians on the boundary, and the original color for all others.
    """

    fractions: Float[Tensor, " n"]
    colors: Float[Tensor, "n 3"]


def unmix_colors(gaussians: Gaussians, part_mask: Bool[Tensor, " n"], other_mask: Bool[Tensor, " n"]) -> UnmixedColors:
    """Model each boundary color as a linear blend of the pure colors on either side, and solve for the blend weight.

    Args:
        gaussians: All Gaussians, in meters.
        part_mask: Gaussians labeled as the part whose contribution is returned.
        other_mask: Gaussians labeled as the adjacent part.
    """
    means, colors = gaussians.means, gaussians.colors
    on_boundary = torch.zeros_like(part_mask)
    for side, opposite in ((part_mask, other_mask), (other_mask, part_mask)):
        on_boundary[side] = compute_nearest_distance(means[opposite], means[side], _BOUNDARY_WIDTH_METERS).isfinite()
    unmixed = UnmixedColors(part_mask.float(), colors.clone())
    interior_masks = (part_mask & ~on_boundary, other_mask & ~on_boundary)
    if on_boundary.any() and all(mask.any() for mask in interior_masks):
        part_colors, other_colors = (
            colors[mask][PointIndex(means[mask]).query_knn(means[on_boundary], 8)[1]].mean(1) for mask in interior_masks
        )
        contrast = part_colors - other_colors
        # The label acts as a prior, which dominates where both parts have the same color.
        prior_weight = _MIN_RGB_CONTRAST**2
        projection = ((colors[on_boundary] - other_colors) * contrast).sum(1)
        numerator = projection + prior_weight * unmixed.fractions[on_boundary]
        unmixed.fractions[on_boundary] = (numerator / (contrast.square().sum(1) + prior_weight)).clamp(0, 1)
        unmixed.colors[on_boundary] = part_colors
    return unmixed
