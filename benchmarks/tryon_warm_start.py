"""Time a target that starts from a trained source and projected frames, against one trained from scratch."""

import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer

from benchmarks.synthetic_tryon import score_frames
from benchmarks.timing import track_memory
from splatwear.datamodules.shards.frame_codec import read_frames
from splatwear.datamodules.try_on import TryOnData
from splatwear.lightning_modules.avatar_vton import AvatarVTON
from splatwear.training.config import TrainingConfig
from tests.fixtures.tryon import create_initialized_run, create_synthetic_tryon_config

_SCORING_INTERVAL_STEPS = 10


class _TimedRun(NamedTuple):
    module: AvatarVTON
    measurements: dict[str, float]


def run(seeds: Sequence[int] = (4, 5, 6), overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the ratio of the times to the baseline's final PSNR, which is 0 if the warm start never reaches it.

    A source is trained only once for each person, so its `person_seconds` is not part of the ratio.

    Args:
        seeds: Each selects a person and a garment. `ratio` is the median over them.
        overrides: Values by dotted config key, which apply to all training runs.
    """
    cases = {f"seed {seed}": _measure_case(seed, dict(overrides or {})) for seed in seeds}
    ratios = [case["ratio"] for case in cases.values()]
    return {"ratio": statistics.median(ratios), "lowest_ratio": min(ratios), "cases": cases}


def _measure_case(seed: int, overrides: dict[str, Any]) -> dict[str, float]:
    config = create_synthetic_tryon_config(seed, overrides=overrides)
    baseline = _time_training(config.replace({"data.init_args.warm_start": False})).measurements
    source = _time_training(config.replace({"data.init_args.branches": "source"}))
    with tempfile.TemporaryDirectory() as directory:
        source_path = source.module.export(Path(directory), "", {})
        target_config = config.replace({"data.init_args.branches": "target", "model.init_args.source": source_path})
        warm_start = _time_training(target_config, baseline["psnr"]).measurements
    return {
        "ratio": baseline["seconds"] / warm_start["seconds"] if warm_start["psnr"] >= baseline["psnr"] else 0.0,
        **{f"baseline_{name}": value for name, value in baseline.items()},
        **warm_start,
        "person_seconds": source.measurements["seconds"],
    }


def _time_training(config: TrainingConfig, target_psnr: float | None = None) -> _TimedRun:
    """Time building the target's template and training, which stops early at any `target_psnr`.

    Scoring is excluded, and so is generating the teacher's frames, which the baseline and the warm start both need.
    """
    early_stop = _StopAtPsnr(target_psnr)
    training = create_initialized_run(config, [early_stop])
    module, data = training.model, training.datamodule
    with track_memory() as memory_samples:
        start = time.perf_counter()
        if "target" in data.branches:
            data.build_target_template()  # Built again to be timed, since the run loaded it through the cache.
        training.execute()
        seconds = time.perf_counter() - start - early_stop.scoring_seconds
    measurements = {
        "seconds": seconds,
        "steps": training.trainer.global_step,
        "psnr": _compute_validation_psnr(module, data),
        "peak_mb": (max(memory_samples) - memory_samples[0]) / 1e6,
    }
    return _TimedRun(module, measurements)


def _compute_validation_psnr(module: AvatarVTON, data: TryOnData) -> float:
    frames = (frame.to(module.device) for frame in read_frames(data.build_splits().val))
    (psnr,) = score_frames(module.eval(), frames, [module.psnr])
    module.train()
    return psnr


class _StopAtPsnr(Callback):
    """Stop training once the validation PSNR reaches `target_psnr`, and accumulate the time spent computing it."""

    def __init__(self, target_psnr: float | None) -> None:
        self.target_psnr = target_psnr
        self.scoring_seconds = 0.0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert isinstance(pl_module, AvatarVTON)
        if self.target_psnr is not None and trainer.global_step % _SCORING_INTERVAL_STEPS == 0:
            start = time.perf_counter()
            psnr = _compute_validation_psnr(pl_module, trainer.datamodule)  # type: ignore[attr-defined]
            trainer.should_stop = psnr >= self.target_psnr
            self.scoring_seconds += time.perf_counter() - start
