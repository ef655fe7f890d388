"""The output head of a small backbone: pixels marked as artifacts are inpainted from the valid pixels around them."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_LEVEL_COUNT = 3
CONTROL_CHANNELS = 5 + _LEVEL_COUNT


def inpaint_image(
    image: Float[Tensor, "batch 3 h w"], controls: Float[Tensor, "batch controls h w"]
) -> Float[Tensor, "batch 3 h w"]:
    """Blend each pixel with a weighted mean of its neighborhood, by normalized convolution over an image pyramid.

    Args:
        image: RGB in [0, 1].
        controls: The decoder's output. Its channels are an RGB correction to the fill color, the logit that the pixel
            is an artifact, the logit that it is a valid source for other pixels, and the logit of the weight of each
            pyramid level, from fine to coarse.

    Returns:
        The inpainted RGB image, not clamped.
    """
    correction, artifact_logit, source_logit, level_logits = controls.split([3, 1, 1, _LEVEL_COUNT], 1)
    confidence = (3 * (source_logit - artifact_logit)).sigmoid() + 1e-4
    # Three channels of weighted color, and one of the weight that normalizes them.
    pooled = torch.cat([image * confidence, confidence], 1)
    sums = image.new_zeros(())
    for level, level_logit in enumerate(level_logits.split(1, 1)):
        pooled = F.avg_pool2d(pooled, 4, 2, 1)
        sums = sums + F.interpolate(pooled, image.shape[2:], mode="bilinear") * (2 * level_logit - level).sigmoid()
    fill = sums[:, :3] / (sums[:, 3:] + 1e-7) + correction / 2
    return image.lerp(fill, (3 * artifact_logit - 2).sigmoid())
