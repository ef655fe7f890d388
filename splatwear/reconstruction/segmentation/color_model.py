"""Nearest-neighbor color classification, in a Lab space that is tolerant of shadows."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.geometry.knn import PointIndex

_MIN_EXAMPLES = 6
_MAX_EXAMPLES = 1500
# The distance to a class is that to its k-th nearest example, so that a few mislabeled examples have no effect.
_NEIGHBOR_RANK = 12
# The distance to a class with too few examples.
_EMPTY_CLASS_DISTANCE = 100.0


def to_perceptual_color(rgb: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    """Convert `rgb` in [0, 1] to Lab with halved lightness, because shadows change lightness far more than hue."""
    return convert_rgb_to_lab(rgb) * torch.tensor([0.5, 1.0, 1.0])


class ColorModel:
    """Computes the distance from a fixed set of colors to sets of examples, querying each quantized color only once.

    Args:
        rgb: The colors to classify, in [0, 1].

    Attributes:
        colors: The same colors after `to_perceptual_color`.
    """

    def __init__(self, rgb: Float[Tensor, "n 3"]) -> None:
        self.colors = to_perceptual_color(rgb)
        quantized = self.colors.round()
        keys, self._unique_indices = (quantized @ torch.tensor([2.0**16, 2.0**8, 1.0])).unique(return_inverse=True)
        self._unique_colors = torch.zeros(len(keys), 3).index_copy(0, self._unique_indices, quantized)

    def compute_distance(self, examples: Float[Tensor, "m 3"]) -> Float[Tensor, " n"]:
        """Return each color's distance to `examples`, which are perceptual colors, ignoring rare outliers."""
        if len(examples) < _MIN_EXAMPLES:
            return torch.full((len(self.colors),), _EMPTY_CLASS_DISTANCE)
        index = PointIndex(examples[:: len(examples) // _MAX_EXAMPLES + 1])
        rank = min(_NEIGHBOR_RANK, len(examples) // 2)
        return index.query_knn(self._unique_colors, rank)[0][self._unique_indices, -1]


def compute_color_score(distances: Float[Tensor, " n"], other_distances: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
    """Return a log-ratio score in [-3, 3] that is positive where `distances` is below `other_distances`."""
    return (1.5 * ((other_distances + 1) / (distances + 1)).log()).clamp(-3, 3)


def select_skin_candidates(rgb: Float[Tensor, "n 3"], mask: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
    """Remove from `mask` the `rgb` colors that are gray, green or blue, as no skin tone is.

    If that leaves 10% or less, the lighting is assumed to be tinted and `mask` is returned unchanged.
    """
    _, redness, yellowness = convert_rgb_to_lab(rgb).unbind(1)
    is_warm = mask & (redness > 0) & (redness + yellowness > 6)
    return is_warm if is_warm.sum() > 0.1 * mask.sum() else mask
