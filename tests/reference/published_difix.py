"""The refiner and its loss as AvatarMix's code computes them, on the same weights as Splatwear's."""

from copy import deepcopy
from typing import Any

import lpips
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from jaxtyping import Float
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel

from splatwear.metrics.perceptual import LPIPS_WEIGHTS_PATH, Perceptual
from splatwear.model_zoo.adapter import Adapter
from splatwear.model_zoo.backbone import Backbone

_TIMESTEP = 199
_UNET_LORA_MODULES = ["to_q", "to_k", "to_v", "to_out.0"]
_VAE_LORA_PATTERN = r"decoder\..*(conv_in|conv_out|conv1|conv2|conv_shortcut|\.conv|to_q|to_k|to_v|to_out\.0|skips\.\d)"


class PublishedDifix(nn.Module):
    """Difix with unmerged PEFT adapters, and a text encoder that runs for every image.

    Args:
        backbone: Supplies the weights. Its UNet's are shared, which halves the memory. Its prompt embedding is
            overwritten with the output of this model's random text encoder.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        _, token_count, width = backbone.prompt.shape
        text_config = CLIPTextConfig(
            num_hidden_layers=23,
            hidden_act="gelu",
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=max(1, width // 64),
        )
        with backbone.prompt.device:
            self.text_encoder = CLIPTextModel(text_config)
            self.tokens = nn.Buffer(torch.arange(token_count)[None])
        with torch.device("meta"):
            self.vae = AutoencoderKL.from_config(backbone.settings["vae"])
            self.unet = UNet2DConditionModel.from_config(backbone.settings["unet"])
        backbone.unet.to(memory_format=torch.contiguous_format)
        self.unet.load_state_dict(backbone.unet.state_dict(), assign=True)
        self.vae.load_state_dict(deepcopy(backbone.vae.state_dict()), assign=True)
        self.vae.decoder.skips = deepcopy(backbone.skips)
        self.vae.to(memory_format=torch.contiguous_format)
        self.requires_grad_(False)
        backbone.prompt.data = self.text_encoder(self.tokens)[0]

        unet_lora = LoraConfig(r=8, lora_alpha=8, lora_dropout=0.1, target_modules=_UNET_LORA_MODULES)
        vae_lora = LoraConfig(r=4, lora_alpha=2, lora_dropout=0.1, target_modules=_VAE_LORA_PATTERN)
        inject_adapter_in_model(unet_lora, self.unet)
        inject_adapter_in_model(LoraConfig(r=4, target_modules=_VAE_LORA_PATTERN), self.vae, "vae_skip")
        inject_adapter_in_model(vae_lora, self.vae)
        for layer in self.vae.modules():
            if isinstance(layer, LoraLayer):
                layer.set_adapter(["vae_skip", "default"])
        self.vae.decoder.skips.requires_grad_(True)
        self.scheduler = DDPMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False)

    def load_adapter(self, adapter: Adapter) -> None:
        """Copy `adapter`'s tensors into the LoRA layers and the skip convolutions."""
        for name, tensor in adapter.tensors.items():
            target_name = f"vae.decoder.{name.replace('.weight', '.base_layer.weight')}" if "skips" in name else name
            self.get_parameter(target_name).data.copy_(tensor)

    def forward(self, image: Float[Tensor, "batch 3 h w"]) -> Float[Tensor, "batch 3 h w"]:
        """Refine `image` in one denoising step. The input and the output are RGB in [0, 1]."""
        prompt = self.text_encoder(self.tokens)[0]
        self.scheduler.set_timesteps(timesteps=[_TIMESTEP])
        skip_features: list[Tensor] = []
        hooks = [
            block.register_forward_pre_hook(lambda _, inputs: skip_features.append(inputs[0]))
            for block in self.vae.encoder.down_blocks
        ]
        for block, skip_conv in zip(self.vae.decoder.up_blocks, self.vae.decoder.skips, strict=True):

            def add_skip_features(_: nn.Module, inputs: tuple, conv: nn.Module = skip_conv) -> tuple:
                return inputs[0] + conv(skip_features.pop()), *inputs[1:]

            hooks.append(block.register_forward_pre_hook(add_skip_features))
        # The posterior's mode replaces a sample, so that the result can be compared with Splatwear's.
        latent = self.vae.encode(image * 2 - 1).latent_dist.mode() * self.vae.config.scaling_factor
        predicted_noise = self.unet(latent, _TIMESTEP, prompt).sample
        denoised = self.scheduler.step(predicted_noise, _TIMESTEP, latent).pred_original_sample
        decoded = self.vae.decode(denoised / self.vae.config.scaling_factor).sample
        for hook in hooks:
            hook.remove()
        refined = decoded.float() / 2 + 0.5
        # The clamp has a straight-through gradient, as in Splatwear, so that the gradients can be compared too.
        return refined + (refined.clamp(0, 1) - refined).detach()


class PublishedLoss(nn.Module):
    """The sum of MSE, LPIPS and a Gram term that runs a second VGG16. Both VGG16s have `perceptual`'s weights."""

    def __init__(self, perceptual: Perceptual) -> None:
        super().__init__()
        self.lpips: Any = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
        self.lpips.load_state_dict(load_file(LPIPS_WEIGHTS_PATH), strict=False)
        self.lpips.net.load_state_dict(perceptual.vgg.state_dict())
        self.vgg = nn.Sequential(*deepcopy(list(self.lpips.net.children())), nn.MaxPool2d(2))
        self.requires_grad_(False)

    def forward(
        self,
        prediction: Float[Tensor, "batch 3 h w"],
        target: Float[Tensor, "batch 3 h w"],
        region: Float[Tensor, "batch 1 h w"],
    ) -> Float[Tensor, ""]:
        """Return the loss of `prediction`, composited over `target` by the mask `region`. Colors are in [0, 1]."""
        composite = region * prediction + (1 - region) * target
        composite_gram, target_gram = self._compute_gram_matrix(composite), self._compute_gram_matrix(target)
        lpips_distance = self.lpips(composite, target, normalize=True).mean()
        return F.mse_loss(composite, target) + lpips_distance + 0.5 * F.mse_loss(composite_gram, target_gram)

    def _compute_gram_matrix(self, image: Tensor) -> Tensor:
        features = self.vgg(self.lpips.scaling_layer(image * 2 - 1)).flatten(2)
        return features @ features.mT / features[0].numel()
