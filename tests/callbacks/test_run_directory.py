"""Test where a run writes its results, locally and in an object store."""

import sys
from pathlib import Path

import fsspec
import pytest

from splatwear.callbacks.checkpoint_files import read_checkpoint
from splatwear.cli.fit import run_training
from splatwear.cli.main import main
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import write_bytes
from tests.fixtures.seamfix_runs import prepare_seamfix_run
from tests.fixtures.training_callbacks import create_interrupt_argument


@pytest.fixture
def fit_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return prepare_seamfix_run()


def test_default_root_dir_sets_run_directory_unless_logger_has_save_dir(fit_arguments):
    arguments = [*fit_arguments, "--trainer.max_steps=1", "--trainer.default_root_dir=first"]
    run_training(arguments)
    run_training(["fit", "--config=first/seamfix/version_0/config.yaml", "--trainer.default_root_dir=second"])
    run_training([*arguments, "--trainer.logger.save_dir=third"])
    root_directories = sorted(path.parts[0] for path in Path().glob("*/seamfix/*/adapter.safetensors"))
    assert root_directories == ["first", "second", "third"]
    assert not Path("runs").exists()


@pytest.mark.parametrize("option", ["--trainer.default_root_dir", "--trainer.logger.save_dir"])
def test_run_in_object_store_writes_nothing_locally_and_resumes(fit_arguments, option, tmp_path, caplog):
    root_url = f"memory://{tmp_path.name}/runs"
    initial_paths = set(Path().rglob("*"))
    arguments = [*fit_arguments, f"{option}={root_url}"]
    run_training([*arguments, "--trainer.max_steps=2"])
    # The interrupt raises an error if the resumed run repeats the second batch.
    run_training([*arguments, "--trainer.max_steps=3", "--ckpt_path=last", create_interrupt_argument(batch=2)])
    assert "from step 2" in caplog.text
    run_url = f"{root_url}/seamfix/version_1"
    for name in ("adapter.safetensors", "metrics.json", "config.yaml", "checkpoints/last.ckpt"):
        assert fsspec.filesystem("memory").isfile(f"{run_url}/{name}")
    assert read_checkpoint(f"{run_url}/checkpoints/last.ckpt")["global_step"] == 3
    assert set(Path().rglob("*")) == initial_paths


def test_object_store_error_names_missing_package(fit_arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, "ocifs", None)  # The import fails even if the package is installed.
    with pytest.raises(SplatwearError, match="ocifs"):
        run_training([*fit_arguments, "--trainer.default_root_dir=oci://bucket/runs"])


def test_url_is_rejected_where_output_must_be_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="is a URL"):
        main(["pairs", "people", "--out", "memory://bucket/shards"])
    with pytest.raises(SplatwearError, match="is a URL"):
        write_bytes(Path("memory://bucket/me.avatar"), b"")
    assert not list(tmp_path.iterdir())
