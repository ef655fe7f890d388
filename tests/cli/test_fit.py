"""Test the error messages and the log output of the fit command."""

import logging

import pytest

from splatwear.cli.fit import run_training
from splatwear.utils.errors import SplatwearError
from tests.fixtures.regression_runs import fit_regression, write_regression_task
from tests.fixtures.training_runs import run_train_script


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_constructor_error_is_raised_unwrapped():
    with pytest.raises(SplatwearError, match=r"^There are no weights named absent"):
        run_training(["fit", "--config", "seamfix.yaml", "--model.refiner.backbone", "absent"])


@pytest.mark.slow
def test_unrecognized_argument_error_is_last_line_of_stderr():
    exit_code, stderr = run_train_script("fit", "--config=seamfix.yaml", "--misspelled")
    assert exit_code == 1
    assert stderr.splitlines()[-1].startswith("splatwear: unrecognized arguments: --misspelled")


def test_lightning_tips_and_device_listing_are_filtered(caplog, monkeypatch):
    write_regression_task()
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.utilities.rank_zero"), "handlers", [caplog.handler])
    fit_regression("--trainer.max_steps=1")
    assert "max_steps=1" in caplog.text
    assert not any(word in caplog.text for word in ("Tip", "GPU", "TPU"))
