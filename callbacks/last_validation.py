"""Validate a run's final weights."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from splatwear.lightning_modules.training_length import get_step_limit


class ValidateAtLastStep(Callback):
    """Validate at the last step, even if it is not a multiple of `val_check_interval`."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Request a stop at the step limit."""
        # Lightning validates before a requested stop, but not when it reaches the step limit.
        if trainer.global_step == get_step_limit(trainer):
            trainer.should_stop = True
