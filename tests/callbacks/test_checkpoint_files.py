"""Test the atomic writing, versioning and validation of checkpoint files."""

import resource
from pathlib import Path

import pytest
import torch

from splatwear.callbacks.checkpoint_files import CheckpointFiles, read_checkpoint
from splatwear.utils.errors import SplatwearError
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.regression_runs import (
    RUNS_DIRECTORY,
    compute_uninterrupted_state,
    fit_regression,
    write_regression_task,
)
from tests.fixtures.training_runs import get_trained_state, load_latest_checkpoint

VERSION_1_CHECKPOINT = REPOSITORY_ROOT / "tests/data/version_1.ckpt"


@pytest.fixture(autouse=True)
def regression_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_regression_task()


def test_version_1_checkpoint_resumes():
    Path("old.ckpt").write_bytes(VERSION_1_CHECKPOINT.read_bytes())
    fit_regression("--ckpt_path=old.ckpt")
    actual = get_trained_state(load_latest_checkpoint())
    torch.testing.assert_close(actual, compute_uninterrupted_state(), rtol=1e-4, atol=1e-5)


def test_newer_format_version_is_rejected():
    torch.save(read_checkpoint(VERSION_1_CHECKPOINT) | {"splatwear_format_version": 2}, "new.ckpt")
    with pytest.raises(SplatwearError, match=r"format version 2.*Upgrade"):
        fit_regression("--ckpt_path=new.ckpt")


def test_corrupted_tensor_is_rejected():
    weight_bytes = read_checkpoint(VERSION_1_CHECKPOINT)["state_dict"]["line.weight"].numpy().tobytes()
    Path("corrupted.ckpt").write_bytes(
        VERSION_1_CHECKPOINT.read_bytes().replace(weight_bytes, bytes(len(weight_bytes)))
    )
    with pytest.raises(SplatwearError, match="is damaged"):
        fit_regression("--ckpt_path=corrupted.ckpt")


def test_corrupted_zip_directory_is_rejected():
    prefix, _, suffix = VERSION_1_CHECKPOINT.read_bytes().rpartition(b"data.pkl")
    Path("corrupted.ckpt").write_bytes(prefix + b"data\xffpkl" + suffix)
    with pytest.raises(SplatwearError, match="is damaged"):
        read_checkpoint("corrupted.ckpt")


def test_checkpoint_of_different_model_is_rejected_in_one_line():
    checkpoint = read_checkpoint(VERSION_1_CHECKPOINT)
    checkpoint["state_dict"]["line.weight"] = torch.zeros(3, 3)
    torch.save(checkpoint, "other.ckpt")
    with pytest.raises(SplatwearError, match=r"^The checkpoint belongs to another model .*line\.weight.*\Z"):
        fit_regression("--ckpt_path=other.ckpt")


def test_failed_write_preserves_previous_checkpoint():
    fit_regression("--trainer.max_steps=5")
    path = RUNS_DIRECTORY / "version_0/checkpoints/last.ckpt"
    original_content = path.read_bytes()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The file size limit simulates a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(original_content) // 2, hard_limit))
    try:
        with pytest.raises(SplatwearError, match=r"last\.ckpt was not written.*Free some space"):
            CheckpointFiles().save_checkpoint(load_latest_checkpoint(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [original_content]
