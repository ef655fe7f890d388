"""The base class of the refiners' datamodules, which decodes and augments image pairs."""

import random
from typing import Any

import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import rotate

from splatwear.datamodules.base import ShardData
from splatwear.datamodules.batches import RefinerBatch, crop_to_region
from splatwear.datamodules.shards.pair_codec import decode_pair

_ROTATION_PROBABILITY = 0.7
_MAX_ROTATION_DEGREES = 45.0


class RefinerDataBase(ShardData):
    """Training pairs are randomly rotated and cropped. Held-out pairs are not augmented.

    Args:
        crop: The side of the training crops in pixels; null trains on full images.
        clean_share: The fraction of training pairs whose input is replaced by the target.
    """

    uses_rotation = True

    def __init__(self, batch_size: int, num_workers: int, crop: int | None = None, clean_share: float = 0.0) -> None:
        super().__init__(batch_size, num_workers)
        self.crop = crop
        self.clean_share = clean_share

    def decode(self, sample: dict[str, Any], rng: random.Random | None) -> RefinerBatch:
        pair = decode_pair(sample)
        if rng is None:
            return pair
        degraded, target, region = pair.degraded, pair.target, pair.region
        if rng.random() < self.clean_share:
            degraded = target
        if self.uses_rotation and rng.random() < _ROTATION_PROBABILITY:
            degrees = rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES)
            degraded, target, region = (
                rotate(image, degrees, InterpolationMode.BILINEAR) for image in (degraded, target, region)
            )
            region = region.round()
        if self.crop is not None:
            images = [degraded[None], target[None], region[None]]
            crops = crop_to_region(images, region[None], self.crop, torch.tensor(rng.random()))
            degraded, target, region = (crop[0] for crop in crops)
        size = torch.tensor(pair.get_uncropped_size())
        return RefinerBatch(degraded, target, region, torch.tensor(rng.random()), size)
