"""The base class of metrics that average a per-sample score."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torchmetrics import Metric


class MeanScore(Metric):
    """The mean of `compute_scores` over all samples, ignoring NaN scores.

    The state is a sum and a count, so that ranks and batches of unequal size combine exactly.

    Args:
        **options: Passed to `torchmetrics.Metric`.
    """

    full_state_update = False
    is_differentiable = False
    total: Tensor
    count: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("total", torch.tensor(0.0, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def compute_scores(self, *args: Any, **kwargs: Any) -> Float[Tensor, " samples"]:
        """Return the score of each sample, or NaN where it is undefined, without changing the state."""
        raise NotImplementedError

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Accumulate the scores of one batch. The arguments are passed to `compute_scores`."""
        with torch.no_grad():
            scores = self.compute_scores(*args, **kwargs).to(self.total)
        self.total += scores.nansum()
        self.count += (~scores.isnan()).sum()

    def compute(self) -> Float[Tensor, ""]:
        """Return the mean of the accumulated scores."""
        return (self.total / self.count).float()
