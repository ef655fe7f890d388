"""Decide when to save a run, so that it can resume after any kind of interruption."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from splatwear.callbacks.checkpoint_files import LAST_CHECKPOINT, CheckpointFiles
from splatwear.callbacks.run_directory import get_run_directory
from splatwear.lightning_modules.training_length import get_step_limit
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 120.0


class PeriodicCheckpoint(Checkpoint):
    """Overwrite `checkpoints/last.ckpt` periodically, before each validation, at the end, and on Ctrl-C or SIGTERM.

    It saves only between optimizer steps, where no state is partly updated.

    Args:
        seconds: The interval between checkpoints, which is the most work that SIGKILL or a crash can lose.
        directory: Where `checkpoints/` goes. By default it is the run's directory.
    """

    def __init__(self, seconds: float = CHECKPOINT_INTERVAL_SECONDS, directory: Path | None = None) -> None:
        self.seconds = seconds
        self.directory = directory

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.strategy.checkpoint_io = CheckpointFiles()
        # Lightning's SIGTERM handler broadcasts to the other ranks asynchronously, which can hang them, and it stops
        # only training. No hook runs between its installation and the first data, so it is replaced beforehand.
        trainer._signal_connector._sigterm_notifier_fn = _exit_without_saving  # type: ignore[method-assign]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._received_signal = 0
        self._last_save_time = time.monotonic()
        # Lightning restores the previous handlers when the run ends.
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, self._request_stop)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not _is_resumable(trainer):
            return
        is_locally_due = time.monotonic() - self._last_save_time >= self.seconds
        signal_number, is_due = _reduce_max(trainer, self._received_signal, is_locally_due)
        if signal_number or is_due:
            self._save_checkpoint(trainer)
        if signal_number:
            _exit_after_saving(trainer, signal_number)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and _is_resumable(trainer):
            self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_checkpoint(trainer)
        if signal_number := _reduce_max(trainer, self._received_signal)[0]:
            _exit_after_saving(trainer, signal_number)

    def _request_stop(self, signal_number: int, frame: object) -> None:
        self._received_signal = signal_number
        # A second Ctrl-C does not wait for the step to end.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            directory = self.directory or get_run_directory(trainer)
            trainer.save_checkpoint(f"{directory}/{LAST_CHECKPOINT}", weights_only=False)
        self._last_save_time = time.monotonic()


def _reduce_max(trainer: Trainer, *values: int) -> list[int]:
    """Return the maximum of each value over the ranks. A single rank needs no transfer to its device."""
    if trainer.world_size == 1:
        return list(values)
    return trainer.strategy.reduce(torch.tensor(values, device=trainer.strategy.root_device), reduce_op="max").tolist()


def _exit_after_saving(trainer: Trainer, signal_number: int) -> None:
    if trainer.is_global_zero:
        logger.info(
            f"Saved after step {trainer.global_step}. To resume, run it again; fit also needs --ckpt_path last."
        )
    raise SystemExit(128 + signal_number)


def _exit_without_saving(signum: int, _: object) -> None:
    """Handle SIGTERM before the first step and during evaluation, when there is nothing to save."""
    raise SystemExit(128 + signum)


def _is_resumable(trainer: Trainer) -> bool:
    """Lightning runs no hooks for a run that resumes at its end, so the last step is saved only after the export."""
    is_accumulating = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches
    return not (is_accumulating or trainer.should_stop or trainer.global_step == get_step_limit(trainer))
