"""Means and proportions with 95% confidence intervals."""

import statistics
from collections.abc import Sequence
from typing import TypedDict

from scipy.stats import norm, t


class Estimate(TypedDict):
    """The `mean` of `n` values. `ci95` is its interval's lower and upper bound, or None if there is no interval."""

    mean: float
    ci95: list[float] | None
    n: int


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Return the mean with Student's t interval, which requires at least two values.

    Args:
        values: Independent observations: one per case, not one per view of a case.
    """
    mean = statistics.fmean(values)
    count = len(values)
    if count < 2:
        return Estimate(mean=mean, ci95=None, n=count)
    half_width = float(t.ppf(0.975, count - 1)) * statistics.stdev(values) / count**0.5
    return Estimate(mean=mean, ci95=[mean - half_width, mean + half_width], n=count)


def estimate_proportion(values: Sequence[float]) -> Estimate:
    """Return the mean proportion with Wilson's score interval.

    Args:
        values: Each participant's fraction of votes. A participant is one observation, as their votes are correlated.
    """
    mean = statistics.fmean(values)
    count = len(values)
    z_squared_over_n = float(norm.ppf(0.975)) ** 2 / count
    center = mean + z_squared_over_n / 2
    half_width = (z_squared_over_n * mean * (1 - mean) + z_squared_over_n**2 / 4) ** 0.5
    denominator = 1 + z_squared_over_n
    interval = [max(0, (center - half_width) / denominator), (center + half_width) / denominator]
    return Estimate(mean=mean, ci95=interval, n=count)
