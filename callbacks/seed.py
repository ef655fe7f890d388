"""Seed each training batch, so that a resumed run samples the same random numbers as an uninterrupted one."""

import random
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from splatwear.datamodules.base import get_run_seed


class SeedEachBatch(Callback):
    """Reseed PyTorch before each training batch, so that checkpoints need no generator state."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Derive the seed from the run's seed, the batch's index in the whole run, and the rank."""
        rng = random.Random(f"{get_run_seed()} {trainer.fit_loop.total_batch_idx} {trainer.global_rank}")
        torch.manual_seed(rng.getrandbits(63))
