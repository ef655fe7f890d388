"""Compare `import`, `mix` and `tryon` on a GPU with the same commands on the CPU, by the PSNR of their renders."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torchvision.utils import make_grid

from benchmarks.timing import read_clocks
from splatwear import Avatar, picture
from splatwear.body.registry import load_body_model
from splatwear.formats.images import encode_png
from splatwear.utils.cache import get_cache_directory
from tests.fixtures.random_difix import write_temporary_vgg

# Floating-point sums on a GPU have no fixed order, and a try-on also samples different random numbers there.
MIN_PSNR_DB = {"import": 35.0, "mix": 35.0, "tryon": 30.0}
_DEVICES = ("cpu", "gpu")
_YAWS_DEGREES = (0, 180)

# The arguments of commands, by the stem of the avatar file that each writes.
type _Commands = dict[str, tuple[Path | str, ...]]


def run(user: Path, model: Path, garment: Path, image_path: Path) -> dict[str, Any]:
    """Run the commands on both devices concurrently, and compare their results.

    Args:
        user: The scan that is imported, mixed and dressed.
        model: The scan whose outfit `mix` transfers.
        garment: A photo of the top that `tryon` uses.
        image_path: Receives a PNG of all renders, with the CPU's in the top row.

    Returns:
        In `cases`, each command's `psnr` in dB over the person's pixels, and its duration on each device.
    """
    load_body_model()  # Fills the cache that both devices' caches link to.
    with tempfile.TemporaryDirectory() as name, write_temporary_vgg() as vgg_path, ThreadPoolExecutor(4) as pool:
        root = Path(name)
        config_path = root / "offline.yaml"
        config_path.write_text(f"model: {{perceptual: {{weights: {vgg_path}}}}}")

        def list_imports(_device: str) -> _Commands:
            return {"import": ("import", user), "model": ("import", model)}

        def list_edits(device: str) -> _Commands:
            person = root / device / "import.avatar"
            return {
                "mix": ("mix", person, root / device / "model.avatar", "--refine=full"),
                "tryon": ("tryon", person, garment, "--category=upper", "--profile=quick", f"--config={config_path}"),
            }

        seconds: dict[tuple[str, str], float] = {}
        for list_commands in (list_imports, list_edits):
            futures = {
                (device, stem): pool.submit(_time_command, arguments, device, root / device / f"{stem}.avatar")
                for device in _DEVICES
                for stem, arguments in list_commands(device).items()
            }
            seconds |= {key: future.result() for key, future in futures.items()}
        cpu_images, gpu_images = (
            [_render_front_and_back(root / device / f"{command}.avatar") for command in MIN_PSNR_DB]
            for device in _DEVICES
        )
    image_path.write_bytes(encode_png(make_grid([*cpu_images, *gpu_images], len(MIN_PSNR_DB))))
    cases = {}
    for command, expected, actual in zip(MIN_PSNR_DB, cpu_images, gpu_images, strict=True):
        background = expected[:, :1, :1]
        is_person = ((expected != background) | (actual != background)).any(0)
        psnr = float(-10 * (expected - actual)[:, is_person].square().mean().log10())
        cases[command] = {"psnr": psnr, "cpu_seconds": seconds["cpu", command], "gpu_seconds": seconds["gpu", command]}
    return {"cases": cases}


def _time_command(arguments: tuple[Path | str, ...], device: str, output_path: Path) -> float:
    """Run a `splatwear` command on `device`, with a cache beside `output_path`, and return its duration in seconds."""
    # With a shared cache, one device would reuse the other's results.
    environment = os.environ | {"SPLATWEAR_CACHE": str(_create_cache(output_path.parent))}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-c", "from splatwear.cli.main import main; main()", *map(str, arguments)]
    start = read_clocks().wall_seconds
    subprocess.run([*command, f"--out={output_path}"], env=environment, check=True)
    return read_clocks().wall_seconds - start


def _create_cache(directory: Path) -> Path:
    """Return a cache that starts with only the body models, which do not depend on the device."""
    (directory / "cache").mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (directory / "cache/bodies").symlink_to(get_cache_directory() / "bodies")
    return directory / "cache"


def _render_front_and_back(avatar_path: Path) -> Float[Tensor, "3 512 1024"]:
    avatar = Avatar.load(avatar_path)
    return torch.cat([picture(avatar, yaw, size=512) for yaw in _YAWS_DEGREES], 2)
