"""SeamFix and FullbodyFix, which refine renders of a composed avatar (AvatarMix, Sec. 3.3)."""

from pathlib import Path

from jaxtyping import Float
from torch import Tensor
from torchmetrics import Metric

from splatwear.datamodules.batches import RefinerBatch
from splatwear.lightning_modules.losses import FixLoss, RefinerLoss
from splatwear.lightning_modules.refiner_base import RefinerModuleBase
from splatwear.metrics.perceptual import Perceptual
from splatwear.model_zoo.adapter import PAPER_SIZES, Variant
from splatwear.model_zoo.custom_refiner import RefinerNetwork
from splatwear.model_zoo.refiner import Refiner


class AdapterTraining(RefinerModuleBase):
    """Train a refiner on double-swap pairs.

    Args:
        refiner: A frozen backbone with its adapter, or a network of your own.
        perceptual: The VGG16 behind LPIPS and the Gram term.
        loss: The weights of the loss terms, or a loss of your own.
        learning_rate: AdamW's peak learning rate, which then decays along a cosine.
        warmup_steps: The steps over which the learning rate first rises.
        compile: Whether to train under `torch.compile`. Compiling takes minutes, so it suits long runs.
        metrics: Further validation metrics by name. Each is updated with the refined image and the target.
    """

    score_prefixes = (*RefinerModuleBase.score_prefixes, "backbone_", "clean_")
    variant: Variant

    def __init__(
        self,
        refiner: Refiner | RefinerNetwork,
        perceptual: Perceptual,
        loss: FixLoss | RefinerLoss,
        learning_rate: float = 5e-4,
        warmup_steps: int = 0,
        compile: bool = False,
        metrics: dict[str, Metric] | None = None,
    ) -> None:
        super().__init__(perceptual, loss, learning_rate, warmup_steps, compile, metrics)
        self.refiner = refiner
        self._image_size: tuple[int, int] | None = None

    def forward(self, degraded: Float[Tensor, "*batch 3 h w"]) -> Float[Tensor, "*batch 3 h w"]:
        """Refine `degraded`, RGB in [0, 1]."""
        return self.refiner(degraded)

    def training_step(self, batch: RefinerBatch) -> Float[Tensor, ""]:
        self._image_size = self._image_size or batch.get_uncropped_size()
        if isinstance(self.refiner, Refiner):
            self.refiner.convert_frozen_weights(self.device)
        return super().training_step(batch)

    def compute_candidates(self, batch: RefinerBatch) -> dict[str, Float[Tensor, "batch 3 h w"]]:
        """Add the refined target, which should stay unchanged, and the output of any backbone without its adapter."""
        candidates = super().compute_candidates(batch) | {"clean_": self(batch.target)}
        if isinstance(self.refiner, Refiner):
            with self.refiner.disable_adapter():
                candidates["backbone_"] = self(batch.degraded)
        return candidates

    def export(self, directory: Path, source: str, scores: dict[str, float]) -> Path:
        """Write the weights into `directory`, in the form that `mix` and `refine` load, and return the file's path."""
        size = self._image_size or PAPER_SIZES[self.variant]
        return self.refiner.export(directory, self.variant, size, source, scores)

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        super().on_save_checkpoint(checkpoint)
        if isinstance(self.refiner, Refiner):
            checkpoint["backbone"] = self.refiner.provenance._asdict()

    def on_load_checkpoint(self, checkpoint: dict) -> None:
        if "backbone" in checkpoint and isinstance(self.refiner, Refiner):
            self.refiner.provenance.check_matches(checkpoint["backbone"], "The checkpoint")
        super().on_load_checkpoint(checkpoint)

    def _get_frozen_weights(self) -> dict[str, Tensor]:
        """Exclude a custom network's, which its constructor may not reproduce, as with a moving average."""
        weights = super()._get_frozen_weights()
        if isinstance(self.refiner, RefinerNetwork):
            return {name: tensor for name, tensor in weights.items() if not name.startswith("refiner.")}
        return weights


class SeamFix(AdapterTraining):
    """Refines the neck and hair in portraits."""

    variant = "seamfix"


class FullbodyFix(AdapterTraining):
    """Refines clothes and skin in full-body images."""

    variant = "fullbodyfix"
