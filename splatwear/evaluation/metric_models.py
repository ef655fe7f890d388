"""Load the pretrained networks behind the metrics. An unavailable one is recorded, and never substituted."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from splatwear.metrics.features import ClipEmbedder, DinoEmbedder, Musiq, import_musiq_class
from splatwear.metrics.perceptual import Perceptual
from splatwear.metrics.warping import Raft
from splatwear.model_zoo.registry import load_registry
from splatwear.utils.cache import hash_file
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import SplatwearError
from splatwear.utils.hub import resolve_weights
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

# The value of a setting that disables its network.
DISABLED = "none"


class _ModelSpec(NamedTuple):
    """`load` takes the weights file. `files` are those to download, with the preferred weights file first."""

    load: Callable[[Path], nn.Module]
    files: tuple[str, ...]


_TRANSFORMERS_FILES = ("model.safetensors", "pytorch_model.bin", "config.json")
_SPEC_BY_SETTING = {
    "dino": _ModelSpec(lambda path: DinoEmbedder(path.parent), _TRANSFORMERS_FILES),
    "subject_dino": _ModelSpec(lambda path: DinoEmbedder(path.parent), _TRANSFORMERS_FILES),
    "clip": _ModelSpec(lambda path: ClipEmbedder(path.parent), _TRANSFORMERS_FILES),
    "vgg": _ModelSpec(lambda path: Perceptual(str(path), "--vgg"), ("model.safetensors",)),
    "musiq": _ModelSpec(Musiq, ("musiq_spaq_ckpt-358bb6af.pth",)),
    "raft": _ModelSpec(Raft, ("raft_large_C_T_SKHT_V2-ff5fadd5.pth",)),
}


class MetricModels:
    """The metrics' networks, on the compute device.

    Args:
        weights_by_setting: For any of `dino`, `subject_dino`, `clip`, `vgg`, `musiq` and `raft`: a name from the zoo,
            a Hub repository, a directory, a file, or `none`.

    Attributes:
        loaded: The network of each setting that could be loaded.
        checkpoints: The `name` and `sha256` of each loaded setting's weights.
        missing: For each other setting, the reason why it was not loaded.
    """

    def __init__(self, **weights_by_setting: str | Path) -> None:
        self.loaded: dict[str, nn.Module] = {}
        self.checkpoints: dict[str, dict[str, str]] = {}
        self.missing: dict[str, str] = {}
        # `dino` and `subject_dino` use one instance if they name the same weights.
        instances: dict[tuple[str, Path], nn.Module] = {}
        for setting, name in weights_by_setting.items():
            option = f"--{setting.replace('_', '-')}"
            architecture = setting.removeprefix("subject_")
            if name == DISABLED:
                self.missing[setting] = f"It is disabled. Pass its weights to {option}."
                continue
            try:
                path = _resolve_weights_file(setting, str(name), option)
                if (architecture, path) not in instances:
                    # Constructing a network samples initial weights, which must not advance the global generator.
                    with torch.random.fork_rng([]):
                        instances[architecture, path] = _SPEC_BY_SETTING[setting].load(path).to(get_compute_device())
            except SplatwearError as error:
                self.missing[setting] = str(error)
                logger.warning(f"The metrics that require {option} will not be computed. {error}")
                continue
            self.loaded[setting] = instances[architecture, path]
            self.checkpoints[setting] = {"name": str(name), "sha256": hash_file(path)}


def _resolve_weights_file(setting: str, name: str, option: str) -> Path:
    if setting == "musiq":
        # Raises before the download if the optional package is not installed.
        import_musiq_class()
    files = _SPEC_BY_SETTING[setting].files
    registry = load_registry()
    path = registry[name].resolve_path(option) if name in registry else resolve_weights(name, files, option)
    # A Transformers model needs its directory, for config.json.
    if path.is_file() and files is not _TRANSFORMERS_FILES:
        return path
    if not (weights_files := [path / file for file in files[:2] if (path / file).is_file()]):
        raise SplatwearError(f"{name} is not a directory that contains {files[0]}. Pass one that does to {option}.")
    return weights_files[0]
