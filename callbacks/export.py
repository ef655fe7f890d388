"""Write a run's weights and scores to its directory, and print where they are."""

import json
import math
from pathlib import Path
from typing import Protocol, runtime_checkable

import fsspec
import safetensors.torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from splatwear.callbacks.run_directory import get_run_directory, stage_run_directory, write_run_file
from splatwear.datamodules.base import ShardData
from splatwear.utils.files import write_bytes

# The label of each row of the printed table, by the prefix of its scores' names.
_REFINER_ROWS = {"input_": "unrefined input", "backbone_": "backbone alone", "": "refined", "clean_": "clean, refined"}


@runtime_checkable
class ExportableModel(Protocol):
    """A LightningModule that writes its weights in its own format."""

    def export(self, directory: Path, source: str, scores: dict[str, float]) -> Path:
        """Write the weights into `directory`, replacing earlier ones, and return the file's path.

        Args:
            source: A description of how the weights were trained.
            scores: The validation scores, without their `val/` prefix.
        """


class ExportResults(Callback):
    """Write `metrics.json` and, during training, the weights. Each validation overwrites them.

    A module without an `export` method has its state dict written to `weights.safetensors`.
    """

    def __init__(self) -> None:
        self._scalars: dict[str, float] = {}
        self._locations: dict[str, str] = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._write_results(trainer, pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_results(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_results(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Print the summary last, after the other callbacks have written their samples."""
        samples = f"{get_run_directory(trainer)}/samples"
        if not self._locations:
            return
        if trainer.progress_bar_callback is not None:
            # It would otherwise close after this callback, and print its last line below the summary.
            trainer.progress_bar_callback.teardown(trainer, pl_module, stage)
        filesystem, path = fsspec.url_to_fs(samples)
        locations = {"Samples": samples, **self._locations} if filesystem.isdir(path) else self._locations
        lines = [f"{name + ':':<10}{location}" for name, location in locations.items()]
        print("\n".join([*_format_scores(self._scalars), *lines]))
        self._locations = {}

    def _write_results(self, trainer: Trainer, module: LightningModule) -> None:
        run_directory = get_run_directory(trainer)
        self._scalars = {name: float(value) for name, value in sorted(trainer.callback_metrics.items())}
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        # JSON has no infinity or NaN, which are the PSNRs of an artifact-free input and of an empty region.
        finite = {name: value for name, value in self._scalars.items() if math.isfinite(value)}
        if trainer.state.fn == TrainerFn.FITTING:
            scores = {name.removeprefix("val/"): value for name, value in finite.items() if name.startswith("val/")}
            with stage_run_directory(run_directory) as directory:
                path = _export_weights(module, directory, _describe_training(trainer), scores)
            self._locations["Weights"] = f"{run_directory}/{Path(path).name}"
        content = json.dumps(dict.fromkeys(self._scalars) | finite, indent=2)
        write_run_file(run_directory, "metrics.json", f"{content}\n".encode())
        self._locations["Metrics"] = f"{run_directory}/metrics.json"


def _export_weights(module: LightningModule, directory: Path, source: str, scores: dict[str, float]) -> Path:
    if isinstance(module, ExportableModel):
        directory.mkdir(parents=True, exist_ok=True)
        return module.export(directory, source, scores)
    # Copies, because safetensors rejects tensors that share memory.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in module.state_dict().items()}
    path = directory / "weights.safetensors"
    write_bytes(path, safetensors.torch.save(tensors, {"source": source, "scores": json.dumps(scores)}), overwrite=True)
    return path


def _describe_training(trainer: Trainer) -> str:
    data = trainer.datamodule  # type: ignore[attr-defined]
    origin = "" if data is None else f" on {type(data).__name__}"
    if not (isinstance(data, ShardData) and data.is_synthetic):
        origin += " of external data, which has its own terms"
    return f"{type(trainer.lightning_module).__name__}, trained with Splatwear for {trainer.global_step} steps{origin}"


def _format_scores(scalars: dict[str, float]) -> list[str]:
    rows = _REFINER_ROWS if "val/input_psnr" in scalars else {"": "rendered"}
    lines = [
        f"  {label:<16}PSNR {scalars[f'val/{prefix}psnr']:5.2f} dB   LPIPS {scalars[f'val/{prefix}lpips']:.4f}"
        for prefix, label in rows.items()
        if scalars.keys() >= {f"val/{prefix}psnr", f"val/{prefix}lpips"}
    ]
    return ["Held-out scores inside the region:", *lines] if lines else []
