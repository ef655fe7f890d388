"""The length and progress of a run, whether `max_steps`, `max_epochs` or `max_time` limits it."""

import math

from lightning import Trainer
from lightning.pytorch.callbacks import Timer

from splatwear.utils.errors import SplatwearError


def get_step_limit(trainer: Trainer) -> int | None:
    """Return the number of optimizer steps in the run, or None if neither steps nor finite epochs limit it."""
    step_count = trainer.estimated_stepping_batches
    return int(step_count) if 0 <= step_count < math.inf else None


def get_time_budget(trainer: Trainer) -> tuple[float, float] | None:
    """Return the seconds elapsed and the seconds remaining under `max_time`, or None if it is not set."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Timer) and (remaining := callback.time_remaining()) is not None:
            return callback.time_elapsed(), remaining
    return None


def compute_progress(trainer: Trainer, step: int, first_step: int = 0) -> float:
    """Return the fraction of the run that is complete at `step`, in [0, 1]. Call it on every rank.

    With a step limit, the fraction counts steps from `first_step`. Otherwise it is the fraction of `max_time`.
    """
    if (step_limit := get_step_limit(trainer)) is not None:
        return min(max(step - first_step, 0) / max(step_limit - first_step, 1), 1.0)
    if (budget := get_time_budget(trainer)) is None:
        raise SplatwearError(
            "The training stream is infinite, so the learning rate schedule has no length. Set --trainer.max_steps, "
            "--trainer.max_time, or --trainer.max_epochs with --trainer.limit_train_batches."
        )
    elapsed, remaining = budget
    # The ranks' clocks differ, and different learning rates would make their weights diverge.
    return trainer.strategy.broadcast(elapsed / (elapsed + remaining) if remaining > 0 else 1.0)


def compute_cosine_decay(trainer: Trainer, step: int, first_step: int) -> float:
    """Return a factor that falls from 1 at `first_step` to 0 at the end of the run."""
    return (1 + math.cos(math.pi * compute_progress(trainer, step, first_step))) / 2
