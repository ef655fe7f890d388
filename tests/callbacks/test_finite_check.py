"""Test that a NaN loss or gradient stops a run before it reaches a checkpoint."""

import pytest

from splatwear.utils.errors import SplatwearError
from tests.fixtures.regression_runs import fit_regression, write_regression_task
from tests.fixtures.training_runs import load_latest_checkpoint


@pytest.mark.parametrize(("option", "quantity"), [("nan_loss_at", "loss"), ("nan_gradient_at", "gradient")])
def test_nan_error_names_sample_and_checkpoint_stays_finite(tmp_path, monkeypatch, option, quantity):
    monkeypatch.chdir(tmp_path)
    write_regression_task()
    with pytest.raises(SplatwearError, match=rf"The {quantity} is not finite on sample 000001 of shards/train-1\.tar"):
        fit_regression(f"--model.{option}=7", "--checkpoint_seconds=0")
    assert all(weight.isfinite().all() for weight in load_latest_checkpoint()["state_dict"].values())
