"""A minimal progress report for training inside another command."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from splatwear.lightning_modules.training_length import get_step_limit
from splatwear.utils.progress import get_logger, track_progress

logger = get_logger(__name__)


class StepProgress(Callback):
    """Log that the part `name` is being trained, and show a bar of its optimizer steps unless Lightning shows one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step_limit = get_step_limit(trainer)
        logger.info(
            f"Training the {self._name} {'until max_time' if step_limit is None else f'for {step_limit} steps'}."
        )
        is_shown = step_limit is not None and trainer.progress_bar_callback is None
        self._steps = track_progress(range(trainer.global_step, step_limit or 0), "Training") if is_shown else iter(())

    def on_before_optimizer_step(self, *_: Any) -> None:
        next(self._steps, None)

    def on_train_end(self, *_: Any) -> None:
        list(self._steps)  # Exhausting the iterator closes the bar.
