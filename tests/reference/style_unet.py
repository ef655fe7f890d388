"""The StyleUNet forward pass as Animatable Gaussians describes it, on the weights of Splatwear's `StyleUNet`.

Nothing is fused: biases, gains and noise are separate operations, and the output is accumulated as Haar subbands.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.model_zoo.avatar_vton.style_unet import Conv, StyleUNet


def run_reference_style_unet(
    network: StyleUNet, image: Float[Tensor, "1 channels h w"], view_cosines: Float[Tensor, "2 1 h w"] | None = None
) -> Float[Tensor, "outputs size both"]:
    """Compute `network(image, view_cosines)`: the front and back maps side by side."""
    style = image.new_ones(len(network.mapping[0]))
    for layer in network.mapping:
        projected = layer[:, :-1] @ style / math.sqrt(len(style)) + layer[:, -1]
        style = F.leaky_relu(0.01 * projected, 0.2) * math.sqrt(2)

    skips = [_apply_conv(network.stem, image, downsample=True)]
    for level in network.encoder:
        from_image, conv, down_conv = level.children()
        image = _blur_maps(image, 1)[..., ::2, ::2]
        features = _apply_conv(conv, skips[-1] + _apply_conv(from_image, image))
        skips.append(_apply_conv(down_conv, features, downsample=True))

    side_maps = []
    for side, stages in enumerate(network.sides):
        features = skips[-1]
        subbands = None
        for index, (fusion, stage) in enumerate(zip(network.fusions, stages.children(), strict=True)):
            up_conv, conv, head = stage.children()
            assert isinstance(up_conv, Conv) and isinstance(conv, Conv) and isinstance(head, Conv)
            if index == len(skips) - 1 and network.view is not None and view_cosines is not None:
                view_features = network.view(view_cosines[side, None])
                features = features + F.interpolate(view_features, scale_factor=2, mode="bilinear")
            features = _apply_conv(fusion, torch.cat([features, skips[-1 - index]], 1) if index else features)

            up_filters = up_conv.compute_filters(style).transpose(0, 1)
            features = 4 * _blur_maps(F.conv_transpose2d(features, up_filters, stride=2), 1)
            height, width = features.shape[2:]
            noise = network.noise[:, :height, :width] * stage.get_parameter("noisiness")[:, None, None]
            features = _apply_bias_and_activation(features + noise[0], up_conv)
            features = F.conv2d(features, conv.compute_filters(style), padding=1)
            features = _apply_bias_and_activation(features + noise[1], conv)

            output = F.conv2d(features, head.compute_filters(style, demodulate=False)) + head.bias[:, None, None]
            subbands = output if subbands is None else output + _upsample_subbands(subbands)
        assert subbands is not None
        side_maps.append(_invert_haar_transform(subbands))
    return torch.cat(side_maps, 3)[0]


def _upsample_subbands(subbands: Tensor) -> Tensor:
    """Reconstruct the image, double its size and return its Haar subbands."""
    image = F.interpolate(_invert_haar_transform(subbands), scale_factor=2, mode="bilinear")
    channel_count = image.shape[1]
    filters = _get_haar_filters(image.device).repeat(channel_count, 1, 1, 1)
    return F.conv2d(image, filters, stride=2, groups=channel_count)


def _invert_haar_transform(subbands: Tensor) -> Tensor:
    channel_count = subbands.shape[1] // 4
    filters = _get_haar_filters(subbands.device).repeat(channel_count, 1, 1, 1)
    return F.conv_transpose2d(subbands, filters, stride=2, groups=channel_count)


def _apply_conv(conv: torch.nn.Module, features: Tensor, downsample: bool = False) -> Tensor:
    """Apply an unmodulated convolution with its bias and activation."""
    assert isinstance(conv, Conv)
    filters = conv.compute_filters()
    if downsample:
        features = F.conv2d(_blur_maps(features, 2), filters, stride=2)
    else:
        features = F.conv2d(features, filters, padding="same")
    return _apply_bias_and_activation(features, conv)


def _apply_bias_and_activation(features: Tensor, conv: Conv) -> Tensor:
    return F.leaky_relu(features + conv.bias[:, None, None], 0.2) * math.sqrt(2)


def _blur_maps(maps: Tensor, padding: int) -> Tensor:
    channel_count = maps.shape[1]
    filters = _get_blur_kernel(maps.device).repeat(channel_count, 1, 1, 1)
    return F.conv2d(maps, filters, padding=padding, groups=channel_count)


@cache
def _get_haar_filters(device: torch.device) -> Tensor:
    filters = [[[1, 1], [1, 1]], [[1, -1], [1, -1]], [[1, 1], [-1, -1]], [[1, -1], [-1, 1]]]
    return torch.tensor(filters, device=device)[:, None] / 2


@cache
def _get_blur_kernel(device: torch.device) -> Tensor:
    taps = torch.tensor([1, 3, 3, 1], device=device) / 8
    return taps.outer(taps)
