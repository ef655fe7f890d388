"""Report the installed components and how to get the missing ones: `splatwear doctor`. It downloads nothing."""

import importlib.metadata
import importlib.util
import os
import platform
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import imageio_ffmpeg
import torch

from splatwear.body.smplx_body import find_smplx, is_smplx_installed
from splatwear.model_zoo.registry import RegistryEntry, load_registry
from splatwear.rendering.cuda import find_gsplat_error
from splatwear.utils.cache import get_cache_directory


class _ModelStatus(NamedTuple):
    """One model's entry in the report. `setup` says how to get the model, and is None if nothing needs to be done."""

    name: str
    state: str
    license: str
    setup: str | None = None


_OPTIONAL_MODELS = (
    _ModelStatus(
        "yisol/IDM-VTON",
        "optional; the try-on teacher on CUDA",
        "CC BY-NC-SA 4.0",
        "let splatwear tryon --teacher idm download it, or pass a local copy to --teacher-weights",
    ),
    _ModelStatus(
        "yisol/IDM-VTON-DC",
        "optional; the teacher's UNet for trousers, skirts and dresses",
        "CC BY-NC-SA 4.0, as IDM-VTON",
        "let splatwear tryon --teacher idm download it, or pass a local copy to --teacher-dresscode-weights",
    ),
    _ModelStatus(
        "A human parser",
        "optional",
        "the one on its model card; many are non-commercial",
        "splatwear import SCAN --parser mattmdjaga/segformer_b2_clothes",
    ),
)


def doctor() -> str:
    """Return a text report of the versions, the device, the renderer, and each model's state and license."""
    version = importlib.metadata.version("splatwear")
    lines = [
        f"Splatwear {version}, Python {platform.python_version()}, PyTorch {torch.__version__}",
        f"Device: {_describe_device()}; CPU threads: {torch.get_num_threads()}",
        f"Renderer: {_describe_renderer()}",
        f"Video: FFmpeg {imageio_ffmpeg.get_ffmpeg_version()}",
        f"Cache: {get_cache_directory()}",
        "",
    ]
    models = [
        _ModelStatus("Anny, the default body", "installed", "Apache-2.0"),
        _get_smplx_status(),
        *map(_get_weights_status, load_registry().values()),
        *_OPTIONAL_MODELS,
    ]
    for model in models:
        lines += [f"{model.name}: {model.state}", f"    License: {model.license}"]
        if model.setup:
            lines.append(f"    Setup: {model.setup}")
    return "\n".join(lines)


def _describe_device() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    if torch.version.cuda is None:
        return "no CUDA found (this build of PyTorch does not support it)"
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"no CUDA found (CUDA_VISIBLE_DEVICES is {visible_devices!r})"
    return f"no CUDA found (there is no NVIDIA GPU, or its driver is too old for CUDA {torch.version.cuda})"


def _describe_renderer() -> str:
    if not torch.cuda.is_available():
        return "Numba, on the CPU"
    error = find_gsplat_error()
    return "gsplat, on CUDA" if error is None else f"Numba, on the CPU, because gsplat is unavailable: {error}"


def _get_smplx_status() -> _ModelStatus:
    files = [str(find_smplx(gender)) for gender in ("neutral", "female", "male") if is_smplx_installed(gender)]
    setup_steps = []
    if not files:
        setup_steps.append("register at smpl-x.is.tue.mpg.de, and set SPLATWEAR_SMPLX to the directory of SMPLX_*.npz")
    if not importlib.util.find_spec("smplx"):
        setup_steps.append("pip install smplx")
    state = "not set up" if setup_steps else ", ".join(files)
    return _ModelStatus("SMPL-X", state, "non-commercial research", "; ".join(setup_steps) or None)


def _get_weights_status(entry: RegistryEntry) -> _ModelStatus:
    """Report whether a zoo entry is shipped, complete in the Hugging Face cache, or not downloaded."""
    if entry.revision is None:
        return _ModelStatus(entry.name, "shipped", entry.licence)
    cached_file = huggingface_hub.try_to_load_from_cache(entry.name, entry.files[0], revision=entry.revision)
    if isinstance(cached_file, str):
        snapshot_directory = Path(cached_file).parents[entry.files[0].count("/")]
        if all(any(snapshot_directory.glob(pattern)) for pattern in entry.files):
            return _ModelStatus(entry.name, "downloaded", entry.licence)
    setup = f"splatwear zoo pull {entry.name}, or let the first use download it"
    return _ModelStatus(entry.name, "not downloaded", entry.licence, setup)
