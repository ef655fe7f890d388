"""Test the learning rate schedule and the duration estimate of runs limited by steps, epochs or time."""

import re
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import pytest
from lightning import Callback

from splatwear.callbacks.checkpoint_files import read_checkpoint
from splatwear.cli.fit import run_training
from splatwear.utils.errors import SplatwearError
from tests.fixtures.seamfix_runs import PEAK_LEARNING_RATE, prepare_seamfix_run, read_validation_scores


class RecordLearningRates(Callback):
    """Record the learning rate of each batch on the class, because the config parser creates the instance."""

    learning_rates: ClassVar[list[float]] = []

    def on_train_batch_start(self, trainer, *_):
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])


class FakeClock(Callback):
    """Advance `seconds` by one at each batch."""

    seconds = 0.0

    def on_train_batch_start(self, *_):
        FakeClock.seconds += 1


@pytest.fixture
def fit_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RecordLearningRates.learning_rates.clear()
    return [
        *prepare_seamfix_run(),
        f"--trainer.callbacks+={__name__}.RecordLearningRates",
        f"--trainer.callbacks+={__name__}.FakeClock",
    ]


@pytest.mark.parametrize(
    "limits",
    [
        ["--trainer.max_steps=6"],
        ["--trainer.max_steps=-1", "--trainer.max_epochs=2", "--trainer.limit_train_batches=3"],
        ["--trainer.max_steps=-1", "--trainer.max_time=00:00:00:06"],
    ],
    ids=["steps", "epochs", "time"],
)
def test_learning_rate_decays_over_each_limit_type(fit_arguments, limits, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", SimpleNamespace(monotonic=lambda: FakeClock.seconds))
    run_training([*fit_arguments, *limits])
    learning_rates = RecordLearningRates.learning_rates
    assert len(learning_rates) == 6
    assert all(later < earlier for earlier, later in pairwise(learning_rates))
    assert [learning_rates[0], learning_rates[3]] == pytest.approx([PEAK_LEARNING_RATE, PEAK_LEARNING_RATE / 2])
    assert "val/psnr" in read_validation_scores(Path("runs/seamfix/version_0"))
    assert read_checkpoint("runs/seamfix/version_0/checkpoints/last.ckpt")["global_step"] == 6


@pytest.mark.parametrize("max_epochs", ["null", "3", "-1"])
def test_run_without_limit_is_rejected(fit_arguments, max_epochs):
    with pytest.raises(SplatwearError, match=r"max_steps.*max_time"):
        run_training([*fit_arguments, "--trainer.max_steps=-1", f"--trainer.max_epochs={max_epochs}"])


def test_expected_duration_is_logged_once_from_early_steps(fit_arguments, caplog, monkeypatch):
    monkeypatch.setattr("splatwear.callbacks.duration.time", SimpleNamespace(monotonic=lambda: 2 * FakeClock.seconds))
    run_training([*fit_arguments, "--trainer.max_steps=18"])
    assert re.findall(r"Expected duration: (\S+) .* at (\S+) ms", caplog.text) == [("0:00:20", "2,000")]
