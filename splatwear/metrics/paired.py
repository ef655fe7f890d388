"""Full-reference metrics of RGB images in [0, 1]. A target with batch size 1 is broadcast over the predictions."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from skimage.metrics import structural_similarity
from torch import Tensor

from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.metrics.mean import MeanScore
from splatwear.metrics.perceptual import Perceptual

Images = Float[Tensor, "#batch 3 h w"]
Masks = Bool[Tensor, "#batch 1 h w"]

_MIN_SKIN_PIXELS = 16


class Psnr(MeanScore):
    """The mean of the per-image PSNR, in dB."""

    higher_is_better = True

    def compute_scores(self, prediction: Images, target: Images) -> Float[Tensor, " batch"]:
        """Return the PSNR of each `prediction` against `target`. It is capped at 100 dB for identical images."""
        return -10 * (prediction.float() - target).square().mean((1, 2, 3)).clamp_min(1e-10).log10()


class Ssim(MeanScore):
    """scikit-image's default SSIM, which Animatable Gaussians reports: a uniform 7x7 window, without the border."""

    higher_is_better = True

    def compute_scores(self, prediction: Images, target: Images) -> Float[Tensor, " batch"]:
        """Return the SSIM of each `prediction` against `target`, computed on the CPU in float64."""
        predictions, targets = torch.broadcast_tensors(prediction.cpu().double(), target.cpu().double())
        scores = [
            structural_similarity(*pair, data_range=1, channel_axis=0)
            for pair in zip(predictions.detach().numpy(), targets.detach().numpy(), strict=True)
        ]
        return torch.tensor(scores, dtype=torch.float32, device=prediction.device)


class Lpips(MeanScore):
    """LPIPS on VGG16, with the same values as the `lpips` package.

    Args:
        perceptual: The network that computes the distances.
        **options: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = False

    def __init__(self, perceptual: Perceptual, **options: Any) -> None:
        super().__init__(**options)
        self.perceptual = perceptual

    def compute_scores(self, prediction: Images, target: Images) -> Float[Tensor, " batch"]:
        """Return the LPIPS distance of each `prediction` to `target`, computed on the metric's device."""
        return self.perceptual(prediction.to(self.device), target.to(self.device)).lpips


class SkinDifference(MeanScore):
    """The CIE76 delta E between the median skin colors of two images, which need not be aligned."""

    higher_is_better = False

    def compute_scores(
        self, prediction: Images, skin: Masks, target: Images, target_skin: Masks
    ) -> Float[Tensor, " batch"]:
        """Return the delta E of each pair, or NaN if either mask has fewer than 16 pixels.

        Args:
            prediction: The images to score.
            skin: The bare skin in `prediction`.
            target: The ground-truth images.
            target_skin: The bare skin in `target`.
        """
        predicted_lab = torch.stack([_compute_median_lab(*pair) for pair in zip(prediction, skin, strict=True)])
        target_lab = torch.stack([_compute_median_lab(*pair) for pair in zip(target, target_skin, strict=True)])
        return (predicted_lab - target_lab).norm(dim=1)


def _compute_median_lab(rgb: Float[Tensor, "3 h w"], mask: Bool[Tensor, "1 h w"]) -> Float[Tensor, "3"]:
    if mask.sum() < _MIN_SKIN_PIXELS:
        return rgb.new_full((3,), torch.nan)
    return convert_rgb_to_lab(rgb[:, mask[0]].T).median(0).values
