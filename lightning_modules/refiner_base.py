"""The base of the modules that train a refiner: the loss, the validation metrics and the optimizer."""

import torch
from jaxtyping import Float
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torchmetrics import Metric

from splatwear.datamodules.batches import RefinerBatch
from splatwear.lightning_modules.compilable import CompilableModule
from splatwear.lightning_modules.extra_metrics import ExtraMetrics
from splatwear.lightning_modules.losses import LossTerms, RefinerLoss
from splatwear.lightning_modules.training_length import compute_cosine_decay
from splatwear.metrics.perceptual import Perceptual
from splatwear.metrics.region import RegionLpips, RegionPsnr, paste_region

_METRIC_PREFIXES = ("perceptual.", "scores.", "extra_metrics.")


class RefinerModuleBase(CompilableModule):
    """Train a network to refine the region of a `RefinerBatch`, and score it beside its baselines.

    A subclass defines `forward`, and adds baselines through `score_prefixes` and `compute_candidates`.
    """

    score_prefixes: tuple[str, ...] = ("", "input_")

    def __init__(
        self,
        perceptual: Perceptual,
        loss: RefinerLoss,
        learning_rate: float,
        warmup_steps: int,
        compile: bool,
        metrics: dict[str, Metric] | None,
    ) -> None:
        super().__init__(compile)
        self.perceptual = perceptual
        self.loss = loss
        self.learning_rate = learning_rate
        self.warmup_steps = warmup_steps
        self.scores = nn.ModuleDict()
        for prefix in self.score_prefixes:
            self.scores.update({f"{prefix}psnr": RegionPsnr(), f"{prefix}lpips": RegionLpips(perceptual)})
        self.extra_metrics = ExtraMetrics(metrics)

    def compute_candidates(self, batch: RefinerBatch) -> dict[str, Float[Tensor, "batch 3 h w"]]:
        """Return the images to score, by the prefix of their metrics' names. The refined ones have no prefix."""
        return {"": self(batch.degraded), "input_": batch.degraded}

    def compute_loss(self, batch: RefinerBatch) -> LossTerms:
        """Return the training loss of `batch` and its unweighted terms."""
        return self.loss(self(batch.degraded), batch, self.perceptual)

    def training_step(self, batch: RefinerBatch) -> Float[Tensor, ""]:
        total, terms = self.get_compiled(self.compute_loss)(batch)
        self.log("train/loss", total, prog_bar=True)
        self.log_dict({f"train/{name}": term for name, term in terms.items()})
        return total

    def validation_step(self, batch: RefinerBatch) -> None:
        candidates, batch_size = self.compute_candidates(batch), len(batch.target)
        for prefix, images in candidates.items():
            for name in (f"{prefix}psnr", f"{prefix}lpips"):
                metric = self.scores.get_submodule(name)
                assert isinstance(metric, RegionPsnr | RegionLpips)
                metric.update(images, batch.target, batch.region)
                self.log(f"val/{name}", metric, prog_bar=name == "psnr", batch_size=batch_size)
        self.log_dict(self.extra_metrics.update_all(candidates[""], batch.target, batch.region), batch_size=batch_size)

    def test_step(self, batch: RefinerBatch) -> None:
        self.validation_step(batch)

    def predict_step(self, batch: RefinerBatch) -> Float[Tensor, "batch 3 h w"]:
        """Nothing supervises the network outside the region, so the input is kept there."""
        return paste_region(self(batch.degraded), batch.degraded, batch.region)

    def create_optimizer(self, weights: list[nn.Parameter], fused: bool) -> torch.optim.Optimizer:
        """Return the optimizer of `weights`, with its fused implementation if `fused`."""
        return torch.optim.AdamW(weights, lr=self.learning_rate, fused=fused, foreach=not fused)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        def compute_factor(step: int) -> float:
            decay = compute_cosine_decay(self.trainer, step, self.warmup_steps)
            return step / self.warmup_steps if step < self.warmup_steps else decay

        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = self.create_optimizer(weights, self.can_fuse_optimizer())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        for name in self._get_frozen_weights():
            del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict) -> None:
        # Filling in only the frozen weights keeps the load strict about the trained ones.
        checkpoint["state_dict"].update(self._get_frozen_weights())

    def _get_frozen_weights(self) -> dict[str, Tensor]:
        """Return the pretrained weights, which every start reloads. Difix's would add gigabytes to a checkpoint."""
        return {
            name: tensor
            for name, tensor in self.state_dict(keep_vars=True).items()
            if name.startswith(_METRIC_PREFIXES) or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
        }
