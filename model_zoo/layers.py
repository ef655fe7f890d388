"""Equivalents of the VAE's layers that use fewer operations and fewer passes over its large feature maps."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from peft.tuners import lora
from torch import Tensor, nn

from splatwear.ops.dropout import apply_dropout


class ConvLora(lora.Conv2d):
    """peft's convolutional LoRA, without its fp32 copy of the input, and with all scaling applied to the up factor."""

    def forward(self, features: Float[Tensor, "batch c h w"]) -> Float[Tensor, "batch out h w"]:
        """Apply the base convolution and the active LoRAs to `features`."""
        return self.add_update(self.base_layer(features), features)

    def add_update(
        self, output: Float[Tensor, "batch out h w"], features: Float[Tensor, "batch c h w"]
    ) -> Float[Tensor, "batch out h w"]:
        """Add each active LoRA's result for `features` to the base convolution's `output`, in place, and return it."""
        if self.disable_adapters:
            return output
        for name in self.active_adapters:
            dropout = self.lora_dropout[name]
            has_dropout = self.training and isinstance(dropout, nn.Dropout)
            masked, gain = apply_dropout(features, dropout.p) if has_dropout else (features, 1.0)
            up_weight = self.lora_B[name].weight * (gain * self.scaling[name])
            output += F.conv2d(self.lora_A[name](masked), up_weight)
        return output


def apply_resnets(block: Any, features: Float[Tensor, "batch c h w"]) -> Float[Tensor, "batch out h w"]:
    """Apply the resnets of a diffusers VAE `block` to `features`, using in-place operations where autograd allows."""
    for resnet in block.resnets:
        hidden = features
        for norm, conv in ((resnet.norm1, resnet.conv1), (resnet.norm2, resnet.conv2)):
            hidden = norm(hidden)
            hidden = conv(F.silu(hidden, inplace=not hidden.requires_grad))
        features = hidden.add_(features if resnet.conv_shortcut is None else resnet.conv_shortcut(features))
    return features


def upsample_and_convolve(conv: Any, features: Float[Tensor, "batch c h w"]) -> Float[Tensor, "batch c 2*h 2*w"]:
    """Upsample `features` by 2 with nearest neighbors, then apply `conv`, a 3x3 `nn.Conv2d` or `ConvLora`.

    Both steps run as one transposed convolution, which needs 2.25 times fewer multiplications.
    """
    if isinstance(conv, ConvLora):
        # Autocast would upsample in fp32.
        with torch.autocast(features.device.type, enabled=False):
            upsampled = F.interpolate(features, scale_factor=2.0)
        return conv.add_update(upsample_and_convolve(conv.base_layer, features), upsampled)
    # Taps that would read copies of the same input pixel are summed, which gives a 4x4 kernel.
    taps = F.pad(conv.weight.float().flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    taps = taps[..., 1:] + taps[..., :-1]
    return F.conv_transpose2d(features, taps[:, :, 1:] + taps[:, :, :-1], conv.bias, stride=2, padding=1)
