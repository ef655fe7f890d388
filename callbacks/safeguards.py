"""The callbacks that every run needs, whether the command line or Python builds its Trainer."""

from collections.abc import Sequence

from lightning import Callback

from splatwear.callbacks.finite_check import StopIfNotFinite
from splatwear.callbacks.model_inputs import InitializeModel
from splatwear.callbacks.periodic_checkpoint import CHECKPOINT_INTERVAL_SECONDS, PeriodicCheckpoint
from splatwear.callbacks.seed import SeedEachBatch


def with_safeguards(
    callbacks: Sequence[Callback], checkpoint_seconds: float | None = CHECKPOINT_INTERVAL_SECONDS
) -> list[Callback]:
    """Return `callbacks`, after any missing ones for model initialization, seeding, the finite check and checkpoints.

    To resume from Python: `trainer.fit(module, datamodule=data, ckpt_path=last_checkpoint(trainer))`.

    Args:
        checkpoint_seconds: The interval between checkpoints, or None for a Trainer with `enable_checkpointing=False`.
    """
    required = [InitializeModel(), SeedEachBatch(), StopIfNotFinite()]
    if checkpoint_seconds is not None:
        required.append(PeriodicCheckpoint(checkpoint_seconds))
    missing = [each for each in required if not any(isinstance(given, type(each)) for given in callbacks)]
    return [*missing, *callbacks]
