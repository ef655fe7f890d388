"""A refiner loss that also penalizes errors in the image gradients, which keeps collar edges sharp.

python train.py fit --config seamfix.yaml --model.loss examples.custom_loss.EdgeLoss --model.loss.edge 2
"""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from splatwear.datamodules.batches import RefinerBatch
from splatwear.lightning_modules.losses import FixLoss, LossTerms
from splatwear.metrics.perceptual import Perceptual


@dataclass(frozen=True)
class EdgeLoss(FixLoss):
    """`FixLoss` plus an L1 loss on the differences between neighboring pixels.

    Args:
        edge: The weight of that term. Like every field, it becomes a setting under `model.loss`.
    """

    edge: float = 1.0

    def __call__(
        self, prediction: Float[Tensor, "batch 3 h w"], batch: RefinerBatch, perceptual: Perceptual
    ) -> LossTerms:
        total, terms = super().__call__(prediction, batch, perceptual)
        error = (prediction - batch.target) * batch.region
        edge = error.diff(dim=-1).abs().mean() + error.diff(dim=-2).abs().mean()
        # Each term is logged as train/NAME.
        return total + self.edge * edge, terms | {"edge": edge}
