"""IDM-VTON as published, with a full uncached pass for each frame. It shares no code with Splatwear's pipeline."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor2_0, IPAdapterAttnProcessor2_0
from jaxtyping import Float
from safetensors.torch import load_file
from torch import Tensor
from transformers import (
    CLIPImageProcessor,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    CLIPVisionModelWithProjection,
)

_NEGATIVE_PROMPT = "monochrome, lowres, bad anatomy, worst quality, low quality"


class ReferenceIdm:
    """The published inference pipeline, assembled from stock diffusers and transformers modules.

    Args:
        directory: A model in the layout of the Hub repository.
        steps: Number of denoising steps.
        device: "cpu", or "cuda", on which all networks but the VAE run in fp16.
    """

    def __init__(self, directory: Path, steps: int, device: str = "cpu") -> None:
        self.device = device
        self.dtype = torch.float16 if device == "cuda" else torch.float32
        # A queue of the garment UNet's self-attention inputs, in execution order.
        self.garment_features: list[Tensor] = []
        self.scheduler = DDPMScheduler.from_pretrained(directory / "scheduler")
        self.scheduler.set_timesteps(steps)
        self.vae = AutoencoderKL.from_pretrained(directory / "vae").to(device)
        self.tokenizers = [CLIPTokenizer.from_pretrained(directory / name) for name in ("tokenizer", "tokenizer_2")]
        self.text_encoders = [
            CLIPTextModel.from_pretrained(directory / "text_encoder").to(device, self.dtype),
            CLIPTextModelWithProjection.from_pretrained(directory / "text_encoder_2").to(device, self.dtype),
        ]
        image_encoder = CLIPVisionModelWithProjection.from_pretrained(directory / "image_encoder")
        self.image_encoder = image_encoder.to(device, self.dtype)

        config = json.loads((directory / "unet_encoder/config.json").read_text())
        with torch.device(device):
            self.garment_unet = UNet2DConditionModel(**config | {"addition_embed_type": None})
            self.unet = UNet2DConditionModel(**config, in_channels=13)
        weights = load_file(directory / "unet_encoder/diffusion_pytorch_model.safetensors")
        self.garment_unet.load_state_dict({name: weights[name] for name in weights if "add_embedding" not in name})
        for name, module in self.garment_unet.named_modules():
            if "transformer_blocks" in name and name.endswith("norm1"):
                module.register_forward_hook(lambda _, __, output: self.garment_features.append(output))
        # The published garment UNet stops before its last block.
        self.garment_unet.up_blocks[-1].forward = lambda hidden_states, **_: hidden_states
        self.garment_unet.conv_norm_out = None
        self.garment_unet.conv_out = torch.nn.Identity()

        weights = torch.load(directory / "unet/diffusion_pytorch_model.bin", weights_only=True)
        self.resampler_weights = {
            name.split(".", 1)[1]: weights.pop(name).to(device, self.dtype)
            for name in list(weights)
            if name.startswith("encoder_hid_proj")
        }
        for name, layer in list(self.unet.named_modules()):
            if name.endswith("attn1"):
                layer.set_processor(self._apply_joint_attention)
            elif name.endswith("attn2"):
                layer.set_processor(IPAdapterAttnProcessor2_0(layer.inner_dim, layer.cross_attention_dim, [16]))
        self.unet.load_state_dict({name.replace("_ip.", "_ip.0."): value for name, value in weights.items()})
        for unet in (self.unet, self.garment_unet):
            torch.nn.Module.to(unet.eval(), device, self.dtype)

    @torch.no_grad()
    def __call__(
        self,
        person: Float[Tensor, "3 h w"],
        mask: Float[Tensor, "1 h w"],
        densepose: Float[Tensor, "3 h w"],
        garment: Float[Tensor, "3 h w"],
        caption: str,
        guidance: float = 2.0,
        seed: int = 42,
    ) -> Float[Tensor, "3 h w"]:
        """Return the decoded try-on image on the CPU, without compositing it over `person`. Colors are in [0, 1].

        Args:
            person: The image of the person.
            mask: 1 where `person` is inpainted.
            densepose: The person's DensePose visualization.
            garment: The garment photo.
            caption: A description of the garment, such as "red shirt".
            guidance: The classifier-free guidance scale.
            seed: Seeds the VAE's samples and the diffusion noise.
        """
        negative_prompt, negative_pooled = self._encode_text(_NEGATIVE_PROMPT)
        positive_prompt, positive_pooled = self._encode_text("model is wearing a " + caption)
        garment_prompt, _ = self._encode_text("a photo of " + caption)
        pixels = CLIPImageProcessor()(garment, do_rescale=False, return_tensors="pt").pixel_values
        pixels = pixels.to(self.device, self.dtype)
        patch_features = [
            self.image_encoder(image, output_hidden_states=True).hidden_states[-2]
            for image in (torch.zeros_like(pixels), pixels)
        ]
        prompts = torch.cat([negative_prompt, positive_prompt]), [self._resample_patches(torch.cat(patch_features))]
        height, width = person.shape[1:]
        time_ids = torch.tensor([[height, width, 0, 0, height, width]] * 2, device=self.device)
        conditioning = {"text_embeds": torch.cat([negative_pooled, positive_pooled]), "time_ids": time_ids}

        garment_latent = self._encode_latent(garment * 2 - 1, torch.Generator().manual_seed(seed)).to(self.dtype)
        generator = torch.Generator().manual_seed(seed)
        masked_latent = self._encode_latent((person * 2 - 1) * (mask < 0.5), generator)
        pose_latent = self._encode_latent(densepose * 2 - 1, generator)
        latent = torch.randn(pose_latent.shape, generator=generator).to(pose_latent)
        latent_mask = (mask[None, :, ::8, ::8] >= 0.5).to(pose_latent)
        for timestep in self.scheduler.timesteps:
            self.garment_unet(garment_latent, timestep, garment_prompt)  # Its hooks fill `garment_features`.
            inputs = torch.cat([latent, latent_mask, masked_latent, pose_latent], 1).to(self.dtype)
            noise = self.unet(torch.cat([inputs] * 2), timestep, prompts, added_cond_kwargs=conditioning).sample.float()
            guided_noise = noise[:1] + guidance * (noise[1:] - noise[:1])
            latent = self.scheduler.step(guided_noise, timestep, latent, generator=generator).prev_sample
        return (self.vae.decode(latent / self.vae.config.scaling_factor).sample[0] / 2 + 0.5).clamp(0, 1).cpu()

    def _apply_joint_attention(self, layer: Any, person_tokens: Tensor, **_: Any) -> Tensor:
        """Attend over the person's and the garment's tokens. The unconditional batch half has zero garment tokens."""
        garment_tokens = self.garment_features.pop(0)
        tokens = torch.cat([person_tokens, torch.cat([torch.zeros_like(garment_tokens), garment_tokens])], 1)
        return AttnProcessor2_0()(layer, tokens)[:, : person_tokens.shape[1]]

    def _encode_latent(self, image: Tensor, generator: torch.Generator) -> Tensor:
        """Sample a scaled latent for `image`, which is in [-1, 1]."""
        posterior = self.vae.encode(image[None].to(self.device)).latent_dist
        return posterior.sample(generator) * self.vae.config.scaling_factor

    def _encode_text(self, text: str) -> tuple[Tensor, Tensor]:
        """Return both encoders' concatenated penultimate hidden states, and the second encoder's pooled embedding."""
        hidden_states = []
        for tokenizer, encoder in zip(self.tokenizers, self.text_encoders, strict=True):
            tokens = tokenizer(text, padding="max_length", max_length=77, truncation=True, return_tensors="pt")
            output = encoder(tokens.input_ids.to(self.device), output_hidden_states=True)
            hidden_states.append(output.hidden_states[-2])
        return torch.cat(hidden_states, -1), output[0]

    def _resample_patches(self, patches: Tensor) -> Tensor:
        """Reduce the CLIP patch features of two images to 16 prompt tokens each, with IP-Adapter's resampler."""
        weights = self.resampler_weights

        def apply_linear(name: str, tokens: Tensor) -> Tensor:
            return F.linear(tokens, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

        def apply_norm(name: str, tokens: Tensor) -> Tensor:
            return F.layer_norm(tokens, tokens.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

        patches = apply_linear("proj_in", patches)
        latents = weights["latents"].repeat(2, 1, 1)
        for layer in (f"layers.{index}" for index in range(4)):
            normalized_latents = apply_norm(f"{layer}.0.norm2", latents)
            context = torch.cat([apply_norm(f"{layer}.0.norm1", patches), normalized_latents], 1)
            queries = apply_linear(f"{layer}.0.to_q", normalized_latents)
            keys, values = apply_linear(f"{layer}.0.to_kv", context).chunk(2, -1)
            heads = zip(queries.split(64, -1), keys.split(64, -1), values.split(64, -1), strict=True)
            attended = torch.cat([(q @ k.mT / 8).softmax(-1) @ v for q, k, v in heads], -1)
            latents = latents + apply_linear(f"{layer}.0.to_out", attended)
            hidden = F.gelu(apply_linear(f"{layer}.1.1", apply_norm(f"{layer}.1.0", latents)))
            latents = latents + apply_linear(f"{layer}.1.3", hidden)
        return apply_norm("norm_out", apply_linear("proj_out", latents))
