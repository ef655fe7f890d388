"""Stop a run that has diverged, before its weights are saved."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from splatwear.datamodules.base import ShardData
from splatwear.utils.errors import SplatwearError


class StopIfNotFinite(Callback):
    """Raise `SplatwearError` on every rank when a loss or a gradient is NaN or infinite, and name the samples."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Reset the sums. A batch may have several backward passes and optimizer steps."""
        self._loss_sum = self._gradient_norm_sum = torch.zeros((), device=pl_module.device)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Add `loss` to the batch's sum."""
        self._loss_sum = self._loss_sum + loss.detach().sum()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Add the norm of the dense gradients of `optimizer` to the batch's sum, unless a gradient scaler is active."""
        # In fp16, gradients occasionally overflow by design, and the scaler skips those steps.
        if getattr(trainer.precision_plugin, "scaler", None) is None:
            gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
            dense_gradients = [gradient for gradient in gradients if gradient is not None and not gradient.is_sparse]
            self._gradient_norm_sum = self._gradient_norm_sum + torch.nn.utils.get_total_norm(dense_gradients)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Gather the sums of all ranks, and raise if any is not finite."""
        sums_by_rank = torch.zeros(trainer.world_size, 2, device=pl_module.device)
        sums_by_rank[trainer.global_rank] = torch.stack([self._loss_sum, self._gradient_norm_sum])
        sums_by_rank = trainer.strategy.reduce(sums_by_rank, reduce_op="sum").cpu()
        if sums_by_rank.isfinite().all():
            return
        # A non-finite loss on one rank propagates to every rank's gradients, so the losses are searched first.
        column, failed_rank = (~sums_by_rank.isfinite()).T.nonzero()[0].tolist()
        quantity = ("loss", "gradient")[column]
        data = getattr(trainer, "datamodule", None)
        own_samples = " and ".join(data.list_current_samples()) if isinstance(data, ShardData) else f"batch {batch_idx}"
        failed_samples = trainer.strategy.broadcast(own_samples, failed_rank)
        raise SplatwearError(
            f"The {quantity} is not finite on {failed_samples}. "
            "Check that data, lower the learning rate, or pass --trainer.precision 32-true. No checkpoint is affected."
        )
