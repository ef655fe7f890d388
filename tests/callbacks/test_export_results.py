"""Test the metadata of the weights that a run exports."""

from pathlib import Path

import pytest

from splatwear.cli.fit import run_training
from splatwear.model_zoo.adapter import Adapter
from splatwear.model_zoo.weights_io import read_metadata
from tests.fixtures.regression import NumberData
from tests.fixtures.regression_runs import RUNS_DIRECTORY, fit_regression, write_regression_task
from tests.fixtures.seamfix_runs import prepare_seamfix_run


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("crop", ["null", "32"])
def test_adapter_records_uncropped_size_without_validation(crop):
    options = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", f"--data.crop={crop}"]
    run_training([*prepare_seamfix_run(), *options])
    assert Adapter.load(Path("runs/seamfix/version_0/adapter.safetensors")).size == (40, 40)


@pytest.mark.parametrize(
    ("is_synthetic", "suffix"),
    [(True, ""), (False, " of external data, which has its own terms")],
    ids=["synthetic", "external"],
)
def test_source_mentions_external_terms_unless_data_is_synthetic(monkeypatch, is_synthetic, suffix):
    write_regression_task()
    monkeypatch.setattr(NumberData, "is_synthetic", is_synthetic)
    fit_regression("--trainer.max_steps=3")
    source = read_metadata(RUNS_DIRECTORY / "version_0/weights.safetensors")["source"]
    assert source == f"LinearRegression, trained with Splatwear for 3 steps on NumberData{suffix}"
