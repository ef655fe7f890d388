"""Test fit, validate, test and predict end to end on a tiny refiner."""

import json
from contextlib import chdir, redirect_stdout
from fractions import Fraction
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import yaml

from splatwear.cli.fit import run_training
from splatwear.formats.images import decode_png
from splatwear.model_zoo.refiner import Refiner
from splatwear.training.profiles import CONFIG_DIRECTORY
from splatwear.utils.errors import SplatwearError
from tests.fixtures.hole_data import create_hole_pair
from tests.fixtures.refiners import write_tiny_backbone
from tests.fixtures.seamfix_runs import read_validation_scores

HOLE_DATA_ARGUMENT = "--data=tests.fixtures.hole_data.HoleData"
STEP_COUNT = 60
FIRST_RUN_DIRECTORY = Path("runs/seamfix/version_0")


class FinishedRun(NamedTuple):
    working_directory: Path
    directory: Path
    checkpoint: Path
    stdout: str


def run_command(*arguments):
    """Run a training command in this process, and return its stdout."""
    with redirect_stdout(StringIO()) as stdout:
        run_training([str(argument) for argument in arguments])
    return stdout.getvalue()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A short run of seamfix.yaml, without the callbacks that need avatars."""
    directory = tmp_path_factory.mktemp("fit")
    config = yaml.safe_load((CONFIG_DIRECTORY / "seamfix.yaml").read_bytes())
    callbacks = [callback for callback in config["trainer"]["callbacks"] if ".samples." not in callback["class_path"]]
    with chdir(directory):
        stdout = run_command(
            "fit",
            "--config=seamfix.yaml",
            "--profile=cpu",
            HOLE_DATA_ARGUMENT,
            f"--trainer.callbacks={json.dumps(callbacks)}",
            f"--trainer.max_steps={STEP_COUNT}",
            f"--model.refiner.backbone={write_tiny_backbone(directory / 'tiny.safetensors')}",
            "--model.learning_rate=0.01",
            "--model.warmup_steps=0",
        )
    (checkpoint,) = (directory / FIRST_RUN_DIRECTORY).glob("checkpoints/*.ckpt")
    return FinishedRun(directory, directory / FIRST_RUN_DIRECTORY, checkpoint, stdout)


def test_fit_improves_on_input_and_backbone(run):
    scores = read_validation_scores(run.directory)
    assert scores["val/psnr"] > max(scores["val/input_psnr"], scores["val/backbone_psnr"]) + 2
    assert scores["val/lpips"] < min(scores["val/input_lpips"], scores["val/backbone_lpips"])


def test_fit_prints_scores_and_weights_path_and_writes_tensorboard_log(run):
    assert f"{read_validation_scores(run.directory)['val/psnr']:.2f} dB" in run.stdout
    assert "runs/seamfix/version_0/adapter.safetensors" in run.stdout
    assert any(run.directory.glob("events.out.tfevents.*"))


def test_checkpoint_contains_only_adapter_weights_and_no_absolute_path(run):
    assert str(run.working_directory).encode() not in run.checkpoint.read_bytes()
    state_dict = torch.load(run.checkpoint, weights_only=True)["state_dict"]
    skip_names = {f"refiner.backbone.skips.{index}.weight" for index in range(4)}
    assert {name for name in state_dict if "lora_" not in name} == skip_names
    assert any("lora_" in name for name in state_dict)


@pytest.mark.parametrize(
    ("command", "option", "relative_path"),
    [("validate", "--model.refiner.adapter", "."), ("test", "--ckpt_path", "checkpoints/last.ckpt")],
    ids=["validate-run-directory", "test-checkpoint"],
)
def test_saved_config_and_weights_reproduce_scores(run, command, option, relative_path):
    run_command(command, "--config", run.directory / "config.yaml", option, run.directory / relative_path)
    expected = read_validation_scores(run.directory)
    assert read_validation_scores(FIRST_RUN_DIRECTORY) == pytest.approx(expected, rel=1e-4)


def test_fit_resumes_from_checkpoint(run):
    config = run.directory / "config.yaml"
    run_command("fit", "--config", config, "--ckpt_path", run.checkpoint, f"--trainer.max_steps={STEP_COUNT + 1}")
    resumed_checkpoint = torch.load(FIRST_RUN_DIRECTORY / "checkpoints/last.ckpt", weights_only=True)
    assert resumed_checkpoint["global_step"] == STEP_COUNT + 1
    expected_psnr = read_validation_scores(run.directory)["val/psnr"]
    assert read_validation_scores(FIRST_RUN_DIRECTORY)["val/psnr"] == pytest.approx(expected_psnr, abs=0.1)


def test_predict_changes_only_pixels_inside_region(run):
    adapter = run.directory / "adapter.safetensors"
    run_command("predict", "--config", run.directory / "config.yaml", "--model.refiner.adapter", adapter)
    image_paths = sorted(FIRST_RUN_DIRECTORY.glob("predictions/*.png"))
    assert len(image_paths) == 3
    pair = create_hole_pair(2)
    is_changed = (decode_png(image_paths[2].read_bytes()) - pair.degraded).abs().amax(0, keepdim=True) > 1 / 255
    assert is_changed[pair.region == 1].any()
    assert not is_changed[pair.region == 0].any()


def test_checkpoint_is_rejected_on_different_backbone(run, tmp_path):
    config = run.directory / "config.yaml"
    backbone = write_tiny_backbone(tmp_path / "other.safetensors", seed=1)
    with pytest.raises(SplatwearError, match="checkpoint was trained on"):
        run_command("test", "--config", config, "--ckpt_path", run.checkpoint, "--model.refiner.backbone", backbone)


def test_checkpoint_with_pickled_objects_is_rejected(run):
    torch.save({"state_dict": Fraction(1, 2)}, "objects.ckpt")
    with pytest.raises(SplatwearError, match="more than tensors"):
        run_command("test", "--config", run.directory / "config.yaml", "--ckpt_path", "objects.ckpt")


def test_pretraining_exports_backbone_that_refiner_loads():
    run_command(
        "fit", "--config", "compact.yaml", HOLE_DATA_ARGUMENT, "--trainer.max_steps=3", "--model.warmup_steps=0"
    )
    refiner = Refiner("runs/compact/version_0/compact.safetensors")
    degraded = create_hole_pair(0).degraded
    assert refiner.provenance.source == (
        "BackbonePretraining, trained with Splatwear for 3 steps on HoleData of external data, which has its own terms"
    )
    assert not torch.equal(refiner(degraded), degraded)
