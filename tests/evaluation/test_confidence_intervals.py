"""The 95% confidence intervals of proportions and means."""

import pytest

from splatwear.evaluation.confidence_intervals import estimate_mean, estimate_proportion


def test_estimate_proportion_returns_wilson_interval():
    assert estimate_proportion([1] * 8 + [0] * 2)["ci95"] == pytest.approx([0.4902, 0.9433], abs=1e-4)


def test_estimate_mean_returns_student_t_interval():
    assert estimate_mean([1, 2, 3])["ci95"] == pytest.approx([2 - 2.484, 2 + 2.484], abs=1e-3)


def test_estimate_mean_returns_no_interval_for_one_sample():
    assert estimate_mean([1])["ci95"] is None
