"""Pretraining of the `compact` backbone, which substitutes for Difix on a CPU."""

from pathlib import Path

from jaxtyping import Float
from timm.optim import Muon
from torch import Tensor, nn
from torchmetrics import Metric

from splatwear.lightning_modules.losses import FixLoss, RefinerLoss
from splatwear.lightning_modules.refiner_base import RefinerModuleBase
from splatwear.metrics.perceptual import Perceptual
from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.compact import save_compact

_MAX_NARROW_CHANNELS = 8


class BackbonePretraining(RefinerModuleBase):
    """Train every weight of a new backbone to remove splat artifacts.

    Args:
        backbone: The network to train.
        perceptual: The VGG16 behind LPIPS and the Gram term.
        loss: The weights of the loss terms, or a loss of your own.
        licence: The license to record in the exported file.
        learning_rate: Muon's peak learning rate, which then decays along a cosine.
        warmup_steps: The steps over which the learning rate first rises.
        compile: Whether to train under `torch.compile`. Compiling takes minutes, so it suits long runs.
        metrics: Further validation metrics by name. Each is updated with the refined image and the target.
    """

    def __init__(
        self,
        backbone: Backbone,
        perceptual: Perceptual,
        loss: FixLoss | RefinerLoss,
        licence: str = "Apache-2.0",
        learning_rate: float = 1e-3,
        warmup_steps: int = 100,
        compile: bool = False,
        metrics: dict[str, Metric] | None = None,
    ) -> None:
        super().__init__(perceptual, loss, learning_rate, warmup_steps, compile, metrics)
        self.backbone = backbone
        self.license = licence

    def forward(self, degraded: Float[Tensor, "*batch 3 h w"]) -> Float[Tensor, "*batch 3 h w"]:
        """Refine `degraded`, RGB in [0, 1]."""
        return self.backbone(degraded)

    def create_optimizer(self, weights: list[nn.Parameter], fused: bool) -> Muon:
        """From random weights, Muon converges much faster than AdamW, which narrow layers keep. Neither is fused."""
        wide = [weight for weight in weights if not _is_narrow(weight)]
        narrow = [weight for weight in weights if _is_narrow(weight)]
        groups = [{"params": wide}, {"params": narrow, "use_fallback": True}]
        return Muon(groups, self.learning_rate, momentum=0.92, nesterov=True, betas=(0.9, 0.99))

    def export(self, directory: Path, source: str, scores: dict[str, float]) -> Path:
        """Write the backbone into `directory`, and return the file's path."""
        path = directory / "compact.safetensors"
        save_compact(self.backbone, path, source, self.license, scores, overwrite=True)
        return path


def _is_narrow(weight: Tensor) -> bool:
    return weight.ndim == 1 or min(weight.shape[:2]) <= _MAX_NARROW_CHANNELS
