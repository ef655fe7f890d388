"""Test complete bf16 training runs on a GPU. These tests need `pytest --gpu`."""

import json
from pathlib import Path

import pytest
import torch

from splatwear.cli.fit import run_training
from tests.fixtures.refiners import write_tiny_backbone
from tests.fixtures.seamfix_runs import EXPORT_CALLBACKS
from tests.fixtures.training_callbacks import create_interrupt_argument
from tests.fixtures.training_runs import load_latest_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --gpu")
GPU_OPTIONS = ["--trainer.accelerator=gpu", "--trainer.devices=1", "--trainer.precision=bf16-mixed"]


def read_latest_metrics(root_directory):
    return json.loads(max(Path(root_directory).rglob("metrics.json")).read_text())


def train_with_interruption(arguments, batch):
    """Send SIGTERM during `batch`, resume the run, and return its final metrics."""
    with pytest.raises(SystemExit, match=r"^143$"):
        run_training([*arguments, create_interrupt_argument(batch=batch, signal_name="SIGTERM")])
    run_training([*arguments, "--ckpt_path=last"])
    return read_latest_metrics("runs")


@pytest.mark.parametrize(
    ("config_name", "options"),
    [
        ("seamfix", []),
        ("fullbodyfix", []),
        ("seamfix", ["--model.compile=true", "--trainer.gradient_clip_val=null", "--model.refiner.dropout=0.1"]),
    ],
    ids=["seamfix", "fullbodyfix", "compiled"],
)
def test_resumed_refiner_improves_on_input_and_backbone(config_name, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [
        "fit",
        f"--config={config_name}.yaml",
        "--profile=cpu",
        "--data=tests.fixtures.hole_data.HoleData",
        *GPU_OPTIONS,
        f"--trainer.callbacks={json.dumps(EXPORT_CALLBACKS)}",
        "--trainer.max_steps=100",
        f"--model.refiner.backbone={write_tiny_backbone(tmp_path / 'tiny.safetensors')}",
        "--model.learning_rate=0.01",
        "--model.warmup_steps=0",
        *options,
    ]
    metrics = train_with_interruption(arguments, batch=20)
    assert metrics["val/psnr"] > max(metrics["val/input_psnr"], metrics["val/backbone_psnr"]) + 1


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_resumed_tryon_matches_cpu_psnr(tryon_fit_arguments, is_compiled):
    arguments = [*tryon_fit_arguments, "--trainer.max_steps=40", "--model.loss.lpips=0.1"]
    run_training([*arguments, "--trainer.logger.save_dir=cpu"])
    expected = read_latest_metrics("cpu")
    actual = train_with_interruption([*arguments, *GPU_OPTIONS, f"--model.compile={is_compiled}"], batch=12)
    assert actual["val/psnr"] == pytest.approx(expected["val/psnr"], abs=1)
    assert torch.count_nonzero(load_latest_checkpoint()["flows"]["steps"]) == 14
