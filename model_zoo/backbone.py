"""Difix's architecture: a VAE with skip connections, and one denoising step on its latent."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, UNet2DConditionModel
from jaxtyping import Float
from torch import Tensor, nn

from splatwear.model_zoo.inpainting_head import CONTROL_CHANNELS, inpaint_image
from splatwear.model_zoo.layers import apply_resnets, upsample_and_convolve
from splatwear.ops.winograd import use_winograd

TIMESTEP = 199
# The signal's fraction of the variance at that timestep, in SD-Turbo's scaled-linear schedule.
_ALPHA_BAR = float((1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000).square())[: TIMESTEP + 1].prod())


class Backbone(nn.Module):
    """Remove rendering artifacts from RGB images in [0, 1], of any size.

    Args:
        vae: Config of diffusers' `AutoencoderKL`.
        unet: Config of diffusers' `UNet2DConditionModel`.
        prompt_tokens: Length of the constant prompt embedding that the UNet attends to.
        skip_gain: Factor on the encoder's features before the skip convolutions (Difix's gamma).
        inpainting: Whether the decoder predicts the controls of `inpaint_image` instead of RGB. Group normalization
            discards absolute color, and a small network would spend all of its training on recovering it.
    """

    def __init__(
        self,
        vae: dict[str, Any],
        unet: dict[str, Any],
        prompt_tokens: int,
        skip_gain: float = 1.0,
        inpainting: bool = False,
    ) -> None:
        super().__init__()
        self.settings = {
            "vae": vae,
            "unet": unet,
            "prompt_tokens": prompt_tokens,
            "skip_gain": skip_gain,
            "inpainting": inpainting,
        }
        self.skip_gain = skip_gain
        self.inpainting = inpainting
        self.vae = AutoencoderKL.from_config({**vae, "out_channels": CONTROL_CHANNELS} if inpainting else vae)
        self.unet = UNet2DConditionModel.from_config(unet)
        self.prompt = nn.Parameter(torch.randn(1, prompt_tokens, self.unet.config.cross_attention_dim))

        widths = self.vae.config.block_out_channels
        down_input_widths = [widths[0], *widths[:-1]]
        up_input_widths = [widths[-1], *widths[:0:-1]]
        self.skips = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 1, bias=False)
            for in_channels, out_channels in zip(reversed(down_input_widths), up_input_widths, strict=True)
        )
        self.stride = 2 ** (len(widths) - 1)
        use_winograd(self.to(memory_format=torch.channels_last))
        if inpainting:
            nn.init.zeros_(self.vae.decoder.conv_out.weight)
            nn.init.zeros_(self.vae.decoder.conv_out.bias)
            # With the default initialization, the untrained UNet's output dominates the skips and training stalls.
            for weight in self.skips.parameters():
                weight.data *= 5

    def forward(self, image: Float[Tensor, "*batch 3 h w"]) -> Float[Tensor, "*batch 3 h w"]:
        """Return the refined `image`, in fp32 and clamped to [0, 1]."""
        height, width = image.shape[-2:]
        padding = (0, -width % self.stride, 0, -height % self.stride)
        padded = F.pad(image.reshape(-1, 3, height, width), padding, mode="replicate")
        latent, skip_features = self._encode_image((padded * 2 - 1).contiguous(memory_format=torch.channels_last))
        decoded = self._decode_latent(self._denoise_latent(latent), skip_features).float()
        refined = inpaint_image(padded.float(), decoded) if self.inpainting else decoded / 2 + 0.5
        refined = refined[..., :height, :width].reshape(image.shape)
        # A straight-through clamp. Otherwise a black hole that is predicted below zero would receive no gradient.
        return refined.detach().clamp(0, 1) + (refined - refined.detach())

    def _encode_image(
        self, image: Float[Tensor, "batch 3 h w"]
    ) -> tuple[Float[Tensor, "batch latent lh lw"], list[Tensor]]:
        """Return the scaled latent of `image`, RGB in [-1, 1], and the input of each down block."""
        encoder = self.vae.encoder
        features = encoder.conv_in(image)
        skip_features = []
        for block in encoder.down_blocks:
            skip_features.append(features)
            features = apply_resnets(block, features)
            for downsampler in block.downsamplers or ():
                features = downsampler(features)
        features = encoder.conv_out(encoder.conv_act(encoder.conv_norm_out(encoder.mid_block(features))))
        # Difix samples the posterior. Its mode makes the output deterministic.
        mode, _ = self.vae.quant_conv(features).chunk(2, dim=1)
        return mode * self.vae.config.scaling_factor, skip_features

    def _denoise_latent(self, latent: Float[Tensor, "batch latent lh lw"]) -> Float[Tensor, "batch latent lh lw"]:
        """Predict the clean latent in one DDPM step, treating the rendering artifacts as the noise."""
        # The UNet would copy a Python integer to the device at every call.
        timestep = torch.full((1,), TIMESTEP, device=latent.device)
        noise = self.unet(latent, timestep, self.prompt.expand(len(latent), -1, -1)).sample
        return (latent - (1 - _ALPHA_BAR) ** 0.5 * noise) / _ALPHA_BAR**0.5

    def _decode_latent(
        self, latent: Float[Tensor, "batch latent lh lw"], skip_features: list[Tensor]
    ) -> Float[Tensor, "batch 3 h w"]:
        decoder = self.vae.decoder
        features = decoder.mid_block(decoder.conv_in(self.vae.post_quant_conv(latent / self.vae.config.scaling_factor)))
        for block, skip, encoder_features in zip(decoder.up_blocks, self.skips, reversed(skip_features), strict=True):
            features = apply_resnets(block, features.add(skip(encoder_features), alpha=self.skip_gain))
            for upsampler in block.upsamplers or ():
                features = upsample_and_convolve(upsampler.conv, features)
        return decoder.conv_out(decoder.conv_act(decoder.conv_norm_out(features)))
