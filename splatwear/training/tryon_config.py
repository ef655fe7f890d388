"""Adapt `avatarvton.yaml` to `tryon`: its trainer defaults, its teacher options, and the key of its settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import Namespace

from splatwear.model_zoo.teachers.base import Teacher
from splatwear.model_zoo.teachers.folder import Folder
from splatwear.model_zoo.teachers.warp import Warp
from splatwear.training.config import DEFAULT_ROOT_DIRECTORY, TrainingConfig
from splatwear.training.profiles import CONFIG_DIRECTORY, layer_configs
from splatwear.training.runner import ensure_list
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import SplatwearError
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

_IDM_CLASS_PATH = "splatwear.model_zoo.teachers.idm.Idm"
# `tryon` writes only its avatar, so these replace the packaged values unless the user changes them.
_TRAINER_DEFAULTS = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
# Stored status files were written without this setting, so it is part of their key only when it is set.
_MAX_GAUSSIANS_KEY = "data.init_args.detail.max_gaussians"
# Finished results are keyed by their settings. These do not affect a result, or are covered by the teacher's key.
_UNKEYED_SETTINGS = ("compile", "metrics", "dresscode_weights")


class TryOnConfig(NamedTuple):
    """The config `files`; the settings as `parsed` from them; and those settings with `tryon`'s trainer defaults."""

    files: list[Path]
    parsed: TrainingConfig
    for_training: TrainingConfig


def load_tryon_config(profile: str, configs: Sequence[Path | str], overrides: Mapping[str, Any]) -> TryOnConfig:
    """Layer `profile`, the files `configs` and then `overrides` on `avatarvton.yaml`."""
    files = layer_configs([CONFIG_DIRECTORY / "avatarvton.yaml", *configs], profile)
    parsed = TrainingConfig(files, [f"--{name}={value}" for name, value in overrides.items()])
    if parsed["data.init_args.branches"] == "source":
        raise SplatwearError("data.branches is source, which trains no garment. Set it to both or target.")
    packaged = TrainingConfig(files[: len(files) - len(configs)]) if configs or overrides else parsed
    return TryOnConfig(files, parsed, parsed.replace(_select_defaults(parsed["trainer"], packaged["trainer"])))


def _select_defaults(trainer: Namespace, packaged: Namespace) -> dict[str, Any]:
    """Return `tryon`'s value for each setting of `trainer` that still has its `packaged` value."""
    changed = {name for name in vars(trainer) if trainer[name] != packaged[name]}
    values: dict[str, Any] = {name: value for name, value in _TRAINER_DEFAULTS.items() if name not in changed}
    values["callbacks"] = [each for each in ensure_list(trainer.callbacks or []) if each not in packaged.callbacks]

    # A launcher's processes share the garments, so each garment trains on one device.
    device, names_one_device = get_compute_device(), isinstance(trainer.devices, list) and len(trainer.devices) == 1
    if not names_one_device:
        values["devices"] = [device.index] if device.type == "cuda" and trainer.accelerator != "cpu" else 1
    values |= {"num_nodes": 1, "strategy": "auto"}
    is_distributed = trainer.num_nodes > 1 or "strategy" in changed
    if is_distributed or ("devices" in changed and trainer.devices != 1 and not names_one_device):
        logger.warning("Each garment trains on one device, so trainer.devices, num_nodes and strategy are not applied.")

    defaults = {f"trainer.{name}": value for name, value in values.items()}
    if not changed & {"val_check_interval", "limit_val_batches"}:
        defaults |= {"trainer.limit_val_batches": 0, "data.init_args.held_out": 1}
    return defaults


def create_teacher(
    config: TrainingConfig, name: Teacher | Path | str | None, weights: str | None, dresscode_weights: str | None
) -> Teacher:
    """Return the teacher that `FittingRoom`'s options select, which is `config`'s if all are None."""
    idm_options = {"weights": weights, "dresscode_weights": dresscode_weights}
    idm_options = {option: str(value) for option, value in idm_options.items() if value is not None}
    if idm_options and name not in (None, "idm"):
        option = "--teacher-dresscode-weights" if weights is None else "--teacher-weights"
        raise SplatwearError(f"{option} applies only to the idm teacher, not to {name}. Omit one of them.")
    if name == "idm" or idm_options:
        configured = config["data.init_args.teacher"]
        init_args = vars(configured.init_args) if configured.class_path == _IDM_CLASS_PATH else {}
        teacher = Namespace(class_path=_IDM_CLASS_PATH, init_args=Namespace(**init_args | idm_options))
        config, name = config.replace({"data.init_args.teacher": teacher}), None
    # Instantiating the datamodule also validates its settings.
    configured_teacher = config.instantiate("data").teacher
    if name is None or isinstance(name, Teacher):
        return name or configured_teacher
    if name != "warp" and not Path(name).is_dir():
        raise SplatwearError(
            f"teacher must be warp, idm or a directory, got {name}. For another model, create the directory first."
        )
    return Warp() if name == "warp" else Folder(Path(name))


def describe_settings(config: TrainingConfig) -> str:
    """Return a text that changes with every setting that affects a result. Stored status files depend on its form."""
    settings = config.replace({"data.init_args.branches": "target"}).config
    if settings["trainer.default_root_dir"] == DEFAULT_ROOT_DIRECTORY:
        settings["trainer.default_root_dir"] = None
    for key in list(settings.keys()):
        if key.rpartition(".")[2] in _UNKEYED_SETTINGS:
            del settings[key]
    if settings[_MAX_GAUSSIANS_KEY] is None:
        del settings[_MAX_GAUSSIANS_KEY]
    return repr([settings[section] for section in ("seed_everything", "model", "data", "trainer")])
