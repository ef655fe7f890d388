"""Time `fit` at the paper's size in bf16, with its peak memory: python -m benchmarks.recipe_steps CONFIG [OPTION...]

CONFIG is seamfix, fullbodyfix or avatarvton, and each OPTION is passed to `fit`. All weights are random. The refiners
train on generated images. AvatarVTON has a Gaussian on each pixel of its 1024 px maps, and trains on a few frames from
the `warp` teacher.
"""

import json
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from lightning import Callback, LightningModule, Trainer

from benchmarks.timing import read_clocks, track_memory
from splatwear.cli.fit import run_training
from splatwear.datamodules.batches import RefinerBatch
from splatwear.datamodules.shards.pair_codec import write_pair_shard
from splatwear.lightning_modules.avatar_vton import AvatarVTON
from splatwear.model_zoo.adapter import PAPER_SIZES
from splatwear.utils.compilation import is_compile_supported
from splatwear.utils.device import get_compute_device
from splatwear.vton.flow_rectifier import FlowRectifier
from tests.fixtures.random_difix import write_temporary_vgg

_PAPER_FRAME_COUNT = 800
_AVATAR_VTON_OPTIONS = {
    "data.teacher": "splatwear.model_zoo.teachers.warp.Warp",
    "data.source_frames": 16,
    "data.frames": 13,
    "data.held_out": 1,
    "data.detail.steps": 0,
    "data.on_pixels": True,
    "data.warm_start": False,
    "model.flows.start": 0,
    "model.loss.adversarial_start": 0,
}


class StepTimer(Callback):
    """Record when each step ends, and give AvatarVTON as many flows as the paper has frames.

    Attributes:
        timestamps: The wall-clock seconds at the start of training and after each step. They are stored on the class
            because the config parser creates the instance.
    """

    timestamps: ClassVar[list[float]] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, AvatarVTON) and pl_module.flow_config is not None:
            pl_module.flows = FlowRectifier(_PAPER_FRAME_COUNT, pl_module.flow_config).to(pl_module.device)
        self.timestamps[:] = [read_clocks().wall_seconds]

    def on_train_batch_end(self, *_: Any) -> None:
        self.timestamps.append(read_clocks().wall_seconds)


def run(config_name: str, *extra_options: str) -> dict[str, Any]:
    """Train for a few steps, under `torch.compile` on a GPU that supports it, and then validate and export.

    Args:
        config_name: The stem of a packaged config.
        extra_options: Command-line options of `fit`, which take precedence over the benchmark's.

    Returns:
        `first_step_seconds`, which includes any compilation; `step_seconds`, the median of the other steps; and the
        whole run's `peak_gb`.
    """
    device = get_compute_device()
    callbacks = [
        f"{__name__}.StepTimer",
        "splatwear.callbacks.last_validation.ValidateAtLastStep",
        "splatwear.callbacks.export.ExportResults",
    ]
    with tempfile.TemporaryDirectory() as directory, write_temporary_vgg() as vgg_path:
        options = {
            "model.perceptual.weights": vgg_path,
            "model.compile": is_compile_supported(device),
            "trainer.max_steps": 60 if device.type == "cuda" else 2,
            "trainer.devices": 1,
            "trainer.default_root_dir": directory,
            "trainer.callbacks": json.dumps(callbacks),
        }
        if config_name == "avatarvton":
            options |= _AVATAR_VTON_OPTIONS
        else:
            _write_random_shards(Path(directory), *PAPER_SIZES[config_name])  # type: ignore[index]
            options |= {"model.refiner": "tests.fixtures.random_difix.RandomRefiner", "data.shards": directory}
        flags = [f"--{name}={value}" for name, value in options.items()]
        with track_memory() as memory_samples:
            run_training(["fit", f"--config={config_name}.yaml", "--profile=paper", *flags, *extra_options])
    first_seconds, *later_seconds = (end - start for start, end in pairwise(StepTimer.timestamps))
    return {
        "step_seconds": statistics.median(later_seconds),
        "first_step_seconds": first_seconds,
        "peak_gb": max(memory_samples) / 1e9,
    }


def _write_random_shards(directory: Path, width: int, height: int) -> None:
    for name, pair_count in (("train-0.tar", 8), ("val-0.tar", 1)):
        images = F.interpolate(torch.rand(2 * pair_count, 3, 32, 32), (height, width), mode="bilinear")
        pairs = [RefinerBatch(degraded, target, torch.ones(1, height, width)) for degraded, target in images.split(2)]
        write_pair_shard(directory / name, [(pair, {}) for pair in pairs])


if __name__ == "__main__":
    print(json.dumps(run(*sys.argv[1:])))
