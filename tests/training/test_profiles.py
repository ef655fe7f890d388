"""Test the selection of a profile, and the precedence of profiles, config files and options."""

import shutil
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
import yaml

from splatwear.cli.fit import run_training
from splatwear.training.profiles import CONFIG_DIRECTORY
from splatwear.utils.errors import SplatwearError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolve_config(*options):
    """Return the config that `fit --print_config` prints for `options`."""
    with redirect_stdout(StringIO()) as stdout, pytest.raises(SystemExit, match=r"^0$"):
        run_training(["fit", *options, "--print_config"])
    return yaml.safe_load(stdout.getvalue())


@pytest.mark.parametrize(
    ("has_cuda", "profile", "backbone", "size"), [(True, "paper", "nvidia/difix", 512), (False, "cpu", "compact", 128)]
)
def test_auto_profile_depends_on_cuda_availability(monkeypatch, caplog, has_cuda, profile, backbone, size):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    config = resolve_config("--config", "seamfix.yaml")
    assert config["model"]["init_args"]["refiner"]["init_args"]["backbone"] == backbone
    assert config["data"]["init_args"]["size"] == size
    assert f"Profile: {profile}" in caplog.text


def test_options_override_user_configs_which_override_profile():
    Path("changes.yaml").write_text("trainer: {max_steps: 5, val_check_interval: 4}")
    config = resolve_config(
        *("--trainer.max_steps", "7", "--config", "seamfix.yaml", "--config", "changes.yaml", "--profile", "cpu"),
        *("--data.people", "my scans", "--data.shards", "pairs-{000..009}.tar"),
    )
    trainer = config["trainer"]
    data = config["data"]["init_args"]
    assert (trainer["max_steps"], trainer["val_check_interval"]) == (7, 4)
    assert (data["people"], data["shards"], data["size"]) == ("my scans", "pairs-{000..009}.tar", 128)


def test_profile_does_not_apply_to_user_copy_of_packaged_config():
    shutil.copy(CONFIG_DIRECTORY / "seamfix.yaml", "seamfix.yaml")
    assert resolve_config("--config", "seamfix.yaml")["data"]["init_args"]["size"] == 512
    with pytest.raises(SplatwearError, match="--profile cpu applies only to packaged configs"):
        run_training(["fit", "--config", "seamfix.yaml", "--profile", "cpu"])


def test_unknown_config_error_lists_packaged_configs():
    with pytest.raises(SplatwearError, match=r"no config semfix\.yaml.*seamfix\.yaml"):
        run_training(["fit", "--config", "semfix.yaml"])
