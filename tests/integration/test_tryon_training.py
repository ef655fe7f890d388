"""Training AvatarVTON with its packaged config and with each ablation."""

import json

import pytest
import torch
import yaml

from splatwear import Avatar, SplatwearError, tryon
from splatwear.cli.main import main
from splatwear.datamodules.shards.frame_codec import read_frames
from splatwear.people.outfit import random_outfit
from tests.fixtures.garments import create_shirt_photo, render_torso, save_garment
from tests.fixtures.tryon import TINY_DATA_SETTINGS, create_initialized_run, create_synthetic_tryon_config


def measure_stripe_contrast(avatar):
    """Return the mean absolute color difference between adjacent pixel rows at the center of the torso."""
    return render_torso(avatar, 0)[:, 96:144, 112:144].mean(2).diff().abs().mean()


@pytest.mark.slow
def test_fit_writes_preview_avatar_and_person_specific_weights(avatars, tiny_tryon_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config_path,) = tiny_tryon_options["configs"]
    main(["fit", "--config", "avatarvton.yaml", "--profile", "cpu", "--config", str(config_path)])
    run_directory = tmp_path / "runs/avatarvton/version_0"
    assert json.loads((run_directory / "metrics.json").read_text())["val/psnr"] > 15
    assert (run_directory / "samples/teacher.png").is_file()
    assert Avatar.load(run_directory / "tryon.avatar").dynamics is not None
    checkpoint = torch.load(run_directory / "checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["flows"]["steps"].count_nonzero() == 3

    source_config_path = tmp_path / "source.yaml"
    source_config_path.write_text(yaml.safe_dump({"model": {"init_args": {"source": str(run_directory)}}}))
    photo_path = save_garment(tmp_path, create_shirt_photo()).front
    with pytest.raises(SplatwearError, match="was trained on another person"):
        tryon(avatars(1), photo_path, profile="cpu", configs=[config_path, source_config_path])


@pytest.mark.parametrize("ablation", ["baseline", "no-nld", "no-rfr", "no-adversarial"])
def test_ablation_omits_its_components_and_trains(ablation):
    overrides = {f"data.{name}": value for name, value in TINY_DATA_SETTINGS.items()} | {
        "data.detail.spacing": 0.008,
        "model.architecture.size": 64,
        "model.loss.lpips": 0,
        "trainer.max_steps": 2,
    }
    run = create_initialized_run(create_synthetic_tryon_config(0, ablation, overrides))
    run.execute()
    module = run.model
    has_single_network = ablation in ("baseline", "no-nld")
    assert (module.model.get_branch("target").network is None) == has_single_network
    assert ("source" not in module.model.branches) == has_single_network
    assert (module.flows is None) == (ablation in ("baseline", "no-rfr"))
    assert (module.discriminator is None) == (ablation in ("baseline", "no-adversarial"))
    assert module.model.deformer.correctives.detail.any()


@pytest.mark.slow
def test_source_stripes_do_not_leak_into_solid_color_target():
    seed = next(seed for seed in range(99) if random_outfit(seed).upper_fabric.pattern == "stripes")
    overrides = {
        "data.size": 256,
        "data.source_frames": 24,
        "data.frames": 16,
        "data.held_out": 1,
        "data.spacing": 0.01,
        "data.source_spacing": 0.012,
        "data.detail.spacing": 0.008,
        "data.teacher.pattern": "plain",
        "data.teacher.warp": 0,
        "model.architecture.size": 64,
        "model.loss.lpips": 0,
        "trainer.max_steps": 30,
    }
    run = create_initialized_run(create_synthetic_tryon_config(seed, overrides=overrides))
    run.execute()
    source_contrast = measure_stripe_contrast(run.datamodule.frame_source.load_avatar())
    assert measure_stripe_contrast(run.model.bake_avatar()) < 0.15 * source_contrast
    assert next(read_frames(run.datamodule.build_splits().val)).region.mean() < 0.7
