"""Image metrics inside a masked region. All pixels of the region have equal weight across images, batches and ranks."""

import torch
from jaxtyping import Float
from torch import Tensor
from torchmetrics import Metric

from splatwear.metrics.perceptual import Perceptual


def paste_region(
    inside: Float[Tensor, "*batch 3 h w"], outside: Float[Tensor, "*batch 3 h w"], region: Float[Tensor, "*batch 1 h w"]
) -> Float[Tensor, "*batch 3 h w"]:
    """Blend `inside` over `outside` with the weights in `region`. Where they are 0, `outside` is kept exactly."""
    return region * inside + (1 - region) * outside


class _RegionMean(Metric):
    """The sum of a per-pixel error divided by the total area of the regions."""

    full_state_update = False
    total: Tensor
    pixels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("pixels", torch.tensor(0.0), dist_reduce_fx="sum")

    def sum_errors(self, pasted: Tensor, target: Tensor, region: Tensor) -> Float[Tensor, ""]:
        """Return the error summed over all pixels of the batch. `pasted` equals `target` outside `region`."""
        raise NotImplementedError

    @torch.no_grad()
    def update(
        self,
        prediction: Float[Tensor, "batch 3 h w"],
        target: Float[Tensor, "batch 3 h w"],
        region: Float[Tensor, "batch 1 h w"],
    ) -> None:
        """Accumulate the error of `prediction` against `target` inside `region`. All three are in [0, 1]."""
        self.total += self.sum_errors(paste_region(prediction, target, region), target, region)
        self.pixels += region.sum()

    def compute(self) -> Float[Tensor, ""]:
        """Return the mean error per pixel of the region."""
        return self.total / self.pixels


class RegionPsnr(_RegionMean):
    """The PSNR of the squared error pooled over all images, so that one perfect image does not make it infinite."""

    higher_is_better = True

    def sum_errors(self, pasted: Tensor, target: Tensor, region: Tensor) -> Float[Tensor, ""]:
        """Return the squared error between `pasted` and `target`, averaged over channels and summed over pixels."""
        return (pasted - target).square().mean(1).sum()

    def compute(self) -> Float[Tensor, ""]:
        """Return the PSNR in dB."""
        return -10 * super().compute().log10()


class RegionLpips(_RegionMean):
    """The mean of VGG LPIPS's distance maps over the region. For a region of the whole image, it equals LPIPS.

    Args:
        perceptual: The network that computes the distances.
    """

    higher_is_better = False

    def __init__(self, perceptual: Perceptual) -> None:
        super().__init__()
        self.perceptual = perceptual

    def sum_errors(self, pasted: Tensor, target: Tensor, region: Tensor) -> Float[Tensor, ""]:
        """Return the LPIPS distance map between `pasted` and `target`, summed over `region`."""
        return self.perceptual(pasted, target, region).lpips.sum() * region[0].numel()
