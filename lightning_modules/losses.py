"""The refiners' training loss, and the weights of AvatarVTON's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.datamodules.batches import RefinerBatch, crop_to_region
from splatwear.metrics.perceptual import Perceptual
from splatwear.metrics.region import paste_region

# The loss to minimize, and its unweighted terms by the names that they are logged under.
type LossTerms = tuple[Float[Tensor, ""], dict[str, Float[Tensor, ""]]]


class RefinerLoss(ABC):
    """The base of a refiner's loss. A config names a subclass by its `class_path`."""

    @abstractmethod
    def __call__(
        self, prediction: Float[Tensor, "batch 3 h w"], batch: RefinerBatch, perceptual: Perceptual
    ) -> LossTerms:
        """Return the loss of `prediction`, RGB in [0, 1], against `batch.target`, and the terms to log."""


@dataclass(frozen=True)
class FixLoss(RefinerLoss):
    """L2 + LPIPS + Gram between the target, and the target with the prediction pasted into the region.

    The default weights are those of AvatarMix's code, whose means also run over all pixels and not the region's.

    Args:
        l2: The weight of the mean squared error.
        lpips: The weight of LPIPS.
        gram: The weight of the Gram term. If this and `lpips` are 0, VGG16 is not run.
        window: The side in pixels of a random square on the region, to which LPIPS and Gram are limited for speed.
    """

    l2: float = 1.0
    lpips: float = 1.0
    gram: float = 0.5
    window: int | None = None

    def __call__(
        self, prediction: Float[Tensor, "batch 3 h w"], batch: RefinerBatch, perceptual: Perceptual
    ) -> LossTerms:
        pasted = paste_region(prediction, batch.target, batch.region)
        l2 = F.mse_loss(pasted, batch.target)
        if not (self.lpips or self.gram):
            return self.l2 * l2, {"l2": l2}
        images = [pasted, batch.target]
        if self.window is not None:
            images = crop_to_region(images, batch.region, self.window, batch.crop_quantile)
        lpips, gram = (distance.mean() for distance in perceptual(*images))
        return self.l2 * l2 + self.lpips * lpips + self.gram * gram, {"l2": l2, "lpips": lpips, "gram": gram}


@dataclass(frozen=True)
class TryOnLoss:
    """The weights of AvatarVTON's Eq. 4, which the paper omits. L1, a mean over the region's box, has weight 1.

    Args:
        lpips: The weight of LPIPS.
        drift: The weight of the flows' mean squared length, as it acts on the garment.
        shift: The weight of the Gaussians' mean distance from the template, in meters.
        deformation: The weight of the deformer's mean squared output, which keeps static offsets in the branches.
        adversarial: The weight of the generator's loss. If it is 0, there is no discriminator.
        adversarial_start: The fraction of training before the generator's loss is applied.
        window: The side in pixels of the random square that LPIPS and the discriminator see.
    """

    lpips: float = 0.1
    drift: float = 0.08
    shift: float = 0.005
    deformation: float = 1e-3
    adversarial: float = 0.01
    adversarial_start: float = 0.25
    window: int = 256
