"""Classes from another package, such as those in examples/, that a config names by `class_path`."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import splatwear
from examples.custom_refiner import ResidualRefiner
from splatwear import SplatwearError
from splatwear.cli.fit import run_training
from splatwear.formats.images import encode_png
from splatwear.model_zoo.custom_refiner import KIND
from splatwear.model_zoo.loading import RefinerLoader
from splatwear.model_zoo.weights_io import read_header, read_tensors, write_weights
from tests.fixtures.garments import RED, compute_color_mask, create_shirt_photo, render_torso, save_garment
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.refiners import write_tiny_backbone
from tests.fixtures.regression import REGRESSION_CONFIG, write_number_shards
from tests.fixtures.tensors import create_noise
from tests.fixtures.training_runs import load_latest_checkpoint

RUN_DIRECTORY = Path("runs/seamfix/version_0")


class CountingRefiner(ResidualRefiner):
    """Adds `STEP` to a frozen parameter in each training step, as a moving average of weights would change it."""

    def __init__(self, STEP: float = 1.0) -> None:
        super().__init__(2)
        self.step = STEP
        self.total = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, degraded):
        self.total += self.step * self.training
        return super().forward(degraded)


@pytest.fixture
def fit_arguments(tmp_path, monkeypatch):
    """Arguments that train SeamFix for two steps on an external datamodule, with `tmp_path` as working directory."""
    monkeypatch.chdir(tmp_path)
    callbacks = ["splatwear.callbacks.last_validation.ValidateAtLastStep", "splatwear.callbacks.export.ExportResults"]
    return [
        "fit",
        "--config=seamfix.yaml",
        "--profile=cpu",
        "--data=tests.fixtures.hole_data.HoleData",
        f"--model.refiner.backbone={write_tiny_backbone(tmp_path / 'tiny.safetensors')}",
        "--model.warmup_steps=0",
        f"--trainer.callbacks={json.dumps(callbacks)}",
        "--trainer.max_steps=2",
    ]


def read_metrics():
    return json.loads((RUN_DIRECTORY / "metrics.json").read_text())


def test_custom_loss_inherits_configured_weights_and_adds_its_term(fit_arguments):
    run_training([*fit_arguments, "--model.loss=examples.custom_loss.EdgeLoss", "--model.loss.edge=7"])
    terms = {name.removeprefix("train/"): value for name, value in read_metrics().items()}
    assert terms["edge"] > 0
    assert terms["loss"] == pytest.approx(100 * terms["l2"] + terms["lpips"] + terms["gram"] / 2 + 7 * terms["edge"])


def test_custom_metric_is_logged_and_exported(fit_arguments):
    run_training([*fit_arguments, '--model.metrics={"mse": "torchmetrics.MeanSquaredError"}'])
    metrics = read_metrics()
    region_fraction = 100 / 256
    assert metrics["val/mse"] == pytest.approx(region_fraction * 10 ** (-metrics["val/psnr"] / 10), rel=1e-4)


def test_custom_refiner_trains_and_is_used_by_refine_and_mix(fit_arguments, avatars, monkeypatch):
    network_arguments = ["--model.refiner=examples.custom_refiner.ResidualRefiner", "--model.refiner.width=4"]
    run_training([*fit_arguments, *network_arguments, "--trainer.max_steps=20"])
    network = ResidualRefiner(4)
    state_dict = load_latest_checkpoint()["state_dict"]
    network.load_state_dict({name.removeprefix("refiner."): tensor for name, tensor in state_dict.items()})
    adapter, refiner = RefinerLoader().load(RUN_DIRECTORY, "--weights")
    image = create_noise(3, 16, 16)
    torch.testing.assert_close(refiner(image), network(image[None])[0].detach())
    assert adapter.size == (16, 16)
    assert not torch.allclose(refiner(image), image, atol=0.01)

    Path("image.png").write_bytes(encode_png(image))
    assert splatwear.refine_images("image.png", RUN_DIRECTORY, "refined") == [Path("refined/image.png")]

    monkeypatch.setattr("splatwear.model_zoo.avatar_refiner._VIEW_COUNT", 2)
    mixed = splatwear.mix(avatars(0), avatars(1), reshape="offsets", refine="seam", seamfix=RUN_DIRECTORY)
    assert "examples.custom_refiner:ResidualRefiner" in [attribution.name for attribution in mixed.credits]


def test_custom_refiner_resumes_with_uppercase_argument_and_frozen_parameter(fit_arguments):
    run_training([*fit_arguments, f"--model.refiner={__name__}.CountingRefiner", "--model.refiner.STEP=3"])
    run_training(["fit", f"--config={RUN_DIRECTORY}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=5"])
    assert read_tensors(RUN_DIRECTORY.with_name("version_1") / "refiner.safetensors")["total"] == 5 * 3


@pytest.mark.parametrize(
    ("class_path", "message"),
    [
        ("this:s", "no installed module this imports splatwear"),
        ("absent.module:Net", "no installed module absent"),
        ("splatwear:mix", "not a RefinerNetwork"),
    ],
)
def test_refiner_loader_rejects_class_path_of_arbitrary_code(tmp_path, class_path, message):
    path = ResidualRefiner(2).export(tmp_path, "seamfix", (16, 16), "a test", {})
    write_weights(path, KIND, read_tensors(path), read_header(path, KIND, set()) | {"class_path": class_path}, True)
    with pytest.raises(SplatwearError, match=message):
        RefinerLoader().load(path, "--weights")
    assert "this" not in sys.modules


def test_fit_exports_weights_of_custom_lightning_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_number_shards(Path("shards"), train=[4], val=[2])
    Path("regression.yaml").write_text(REGRESSION_CONFIG)
    run_training(["fit", "--config=regression.yaml"])
    (path,) = Path("runs").rglob("weights.safetensors")
    torch.testing.assert_close(load_file(path), dict(load_latest_checkpoint()["state_dict"]))


def test_tryon_uses_custom_teacher(avatars, tiny_tryon_options, tmp_path):
    configs = [*tiny_tryon_options["configs"], REPOSITORY_ROOT / "examples/custom_teacher.yaml"]
    photo_path = save_garment(tmp_path, create_shirt_photo(color=RED)).front
    dressed = splatwear.tryon(avatars(0), photo_path, profile="cpu", configs=configs)
    assert compute_color_mask(render_torso(dressed, 0), RED)[100:140, 118:138].mean() > 0.9
