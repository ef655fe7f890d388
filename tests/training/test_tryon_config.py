"""How `tryon` combines its trainer defaults with a user's config, and the key of the resulting settings."""

from typing import ClassVar

import pytest
import yaml
from lightning import Callback

from splatwear import FittingRoom, SplatwearError
from splatwear.training.tryon_config import describe_settings, load_tryon_config
from splatwear.utils.cache import compute_cache_key
from tests.fixtures.garments import create_shirt_photo, save_garment


class RecordTrainers(Callback):
    """Append each trainer to the class attribute `trainers` when its training ends."""

    trainers: ClassVar[list] = []

    def on_train_end(self, trainer, pl_module):
        self.trainers.append(trainer)


def write_config(directory, **settings):
    path = directory / "overrides.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


@pytest.mark.slow
def test_tryon_applies_callbacks_logger_validation_and_other_trainer_settings(avatars, tiny_tryon_options, tmp_path):
    settings = {
        "callbacks": [f"{__name__}.RecordTrainers"],
        "logger": {"init_args": {"save_dir": str(tmp_path / "logs")}},
        "val_check_interval": 2,
        "gradient_clip_val": 0.5,
        "gradient_clip_algorithm": "value",
        "log_every_n_steps": 1,
    }
    configs = [*tiny_tryon_options["configs"], write_config(tmp_path, trainer=settings)]
    FittingRoom(avatars(0), steps=2, profile="cpu", configs=configs).dress(save_garment(tmp_path, create_shirt_photo()))
    source_trainer, target_trainer = RecordTrainers.trainers
    assert (source_trainer.global_step, target_trainer.global_step) == (1, 2)
    assert (target_trainer.gradient_clip_val, target_trainer.gradient_clip_algorithm) == (0.5, "value")
    assert target_trainer.callback_metrics["val/psnr"] > 10
    assert len(list(tmp_path.glob("logs/avatarvton/*/events.*"))) == 2
    assert not list(tmp_path.rglob("*.ckpt"))


def test_tryon_defaults_write_no_logs_and_skip_validation():
    trainer = load_tryon_config("cpu", [], {}).for_training["trainer"]
    assert (trainer.logger, trainer.callbacks, trainer.limit_val_batches, trainer.devices) == (False, [], 0, 1)


def test_multi_device_settings_are_reported_as_not_applied(tmp_path, caplog):
    config = load_tryon_config("cpu", [write_config(tmp_path, trainer={"devices": 8, "strategy": "ddp"})], {})
    assert (config.for_training["trainer.devices"], config.for_training["trainer.strategy"]) == (1, "auto")
    assert "trainer.devices, num_nodes and strategy are not applied" in caplog.text


def test_source_only_config_is_rejected():
    with pytest.raises(SplatwearError, match=r"data\.branches is source"):
        load_tryon_config("cpu", [], {"data.branches": "source"})


@pytest.mark.parametrize(
    ("profile", "released_key"), [("paper", "75e6f98e85bc680681324896"), ("cpu", "8398a7e401c9e7abf2a53873")]
)
def test_settings_key_of_finished_tryons_matches_release(profile, released_key):
    assert compute_cache_key(describe_settings(load_tryon_config(profile, [], {}).parsed)) == released_key
