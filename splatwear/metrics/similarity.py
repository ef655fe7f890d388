"""Metrics based on pretrained networks: AvatarMix's DINO similarities (B.3), AvatarVTON's CLIP and VBench (IV-A3)."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from splatwear.geometry.views import resize_image
from splatwear.metrics.crops import CropBox
from splatwear.metrics.features import INPUT_SIZE
from splatwear.metrics.mean import MeanScore


def crop_masked_region(rgb: Float[Tensor, "3 h w"], mask: Bool[Tensor, "1 h w"]) -> Float[Tensor, "3 side side"]:
    """Crop `rgb` to a square around `mask` and resize it to `INPUT_SIZE`.

    Pixels outside the mask become mid-gray, against which dark hair and clothes keep their outline.
    """
    return resize_image(CropBox.from_mask(mask, aspect=1).crop((rgb - 0.5) * mask), INPUT_SIZE, INPUT_SIZE) + 0.5


class _NetworkScore(MeanScore):
    """Base class of scores that apply a network to each image.

    Args:
        network: Maps one RGB image in [0, 1] to an embedding or a score.
        **options: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = True

    def __init__(self, network: nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.network = network

    def _apply_network(self, images: Iterable[Float[Tensor, "3 h w"]]) -> Float[Tensor, "batch ..."]:
        return torch.stack([self.network(image) for image in images])


class RegionSimilarity(_NetworkScore):
    """The cosine similarity between the embeddings of two masked regions. `network` is an `Embedder`."""

    def compute_scores(
        self,
        images: Float[Tensor, "batch 3 h w"],
        masks: Bool[Tensor, "batch 1 h w"],
        references: Float[Tensor, "#batch 3 rh rw"],
        reference_masks: Bool[Tensor, "#batch 1 rh rw"],
    ) -> Float[Tensor, " batch"]:
        """Return the similarity of each image to its reference.

        Args:
            images: RGB images in [0, 1].
            masks: The region to embed in each image.
            references: RGB images in [0, 1]. A single reference is broadcast over the batch.
            reference_masks: The region to embed in each reference.
        """
        embeddings = self._apply_network(map(crop_masked_region, images, masks, strict=True))
        reference_embeddings = self._apply_network(map(crop_masked_region, references, reference_masks, strict=True))
        return (embeddings * reference_embeddings).sum(1)


class SubjectConsistency(_NetworkScore):
    """VBench's Subject Consistency. `network` is an `Embedder`, and each update takes one video."""

    def compute_scores(self, video: Float[Tensor, "frames 3 h w"]) -> Float[Tensor, " later_frames"]:
        """Score each frame of `video` after the first.

        The score is the mean of the frame's cosine similarities to the previous frame and to the first frame, each
        clamped to be non-negative.
        """
        size = [INPUT_SIZE * side // min(video.shape[2:]) for side in video.shape[2:]]
        embeddings = self._apply_network(F.interpolate(video, size, mode="bilinear"))
        similarity_to_previous = (embeddings[1:] * embeddings[:-1]).sum(1).clamp_min(0)
        similarity_to_first = (embeddings[1:] * embeddings[:1]).sum(1).clamp_min(0)
        return (similarity_to_previous + similarity_to_first) / 2


class ImagingQuality(_NetworkScore):
    """VBench's Imaging Quality. `network` is a `Musiq`."""

    def compute_scores(self, frames: Float[Tensor, "batch 3 h w"]) -> Float[Tensor, " batch"]:
        """Return the MUSIQ score of each of `frames`, divided by 100."""
        return self._apply_network(frames) / 100
