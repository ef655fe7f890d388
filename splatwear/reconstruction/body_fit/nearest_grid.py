"""Approximate nearest-neighbor queries that revisit the same region many times."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.geometry.knn import PointIndex

_MARGIN_METERS = 0.1


class NearestPointGrid:
    """Memoizes the nearest of `points` to the center of each cell of a grid with `cell_size`, in meters."""

    def __init__(self, points: Float[Tensor, "m 3"], cell_size: float) -> None:
        self._index = PointIndex(points)
        self._cell_size = cell_size
        self._origin = points.amin(0) - _MARGIN_METERS
        self._shape = ((points.amax(0) + _MARGIN_METERS - self._origin) / cell_size).long() + 1
        self._strides = torch.tensor([self._shape[1] * self._shape[2], self._shape[2], 1])
        self._nearest = torch.full((int(self._shape.prod()),), -1, dtype=torch.int32)

    def query_nearest(self, queries: Float[Tensor, "*shape 3"]) -> Int[Tensor, "*shape"]:
        """Return the index of the nearest point to each of `queries`, which are clamped to the grid."""
        cells = ((queries - self._origin) / self._cell_size).long().clamp_min(0).minimum(self._shape - 1)
        keys = (cells * self._strides).sum(-1)
        missing = keys[self._nearest[keys] < 0].unique()
        centers = self._origin + self._cell_size * (missing[:, None] // self._strides % self._shape + 0.5)
        self._nearest[missing] = self._index.query_nearest(centers)[1].int()
        return self._nearest[keys].long()
