"""IDM-VTON's two UNets as diffusers' `UNet2DConditionModel`, with the state-dict keys of their checkpoints."""

import inspect
from functools import partial
from typing import Any

from diffusers import UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention
from jaxtyping import Float
from torch import Tensor, nn

from splatwear.model_zoo.idm.attention import GarmentAttention, PromptAttention
from splatwear.model_zoo.idm.resampler import Resampler

# The input of each self-attention layer of the garment UNet, by the layer's name.
GarmentFeatures = dict[str, Float[Tensor, "1 tokens width"]]

# diffusers' attribute names for the two attention layers of a transformer block.
_SELF_ATTENTION = "attn1"
_CROSS_ATTENTION = "attn2"


def build_try_on_unet(config: dict[str, Any]) -> UNet2DConditionModel:
    """Create the UNet that denoises the person, with its resampler and attention processors, from its `config.json`."""
    # diffusers does not support this `encoder_hid_dim_type`. With None, it never calls `encoder_hid_proj` itself.
    unet = _build_unet(config, encoder_hid_dim=None, encoder_hid_dim_type=None)
    unet.encoder_hid_proj = Resampler(config["encoder_hid_dim"], config["cross_attention_dim"])
    for layer in _find_layers(unet, _SELF_ATTENTION).values():
        layer.set_processor(GarmentAttention())
    for layer in _find_layers(unet, _CROSS_ATTENTION).values():
        layer.set_processor(PromptAttention(layer))
    return unet


def build_garment_unet(config: dict[str, Any]) -> UNet2DConditionModel:
    """Create the UNet that encodes the garment, without SDXL's size embedding, from its `config.json`."""
    return _build_unet(config, addition_embed_type=None)


def remove_output_layers(unet: UNet2DConditionModel) -> UNet2DConditionModel:
    """Remove, in place, all layers after the garment `unet`'s last block with attention. Its output is never used."""
    del unet.up_blocks[-1]
    unet.up_blocks[-1].upsamplers = None
    unet.conv_norm_out = None
    unet.conv_out = nn.Identity()
    return unet


def compute_garment_features(
    unet: UNet2DConditionModel,
    latent: Float[Tensor, "1 4 lh lw"],
    timestep: Float[Tensor, ""],
    prompt: Float[Tensor, "1 tokens features"],
) -> GarmentFeatures:
    """Run the garment UNet once, and return the inputs of its self-attention layers.

    Args:
        unet: The garment UNet.
        latent: The garment image's scaled VAE latent, without noise.
        timestep: The denoising step that the features are for.
        prompt: The caption's text tokens.
    """
    features: GarmentFeatures = {}

    def record_input(name: str, _: Attention, inputs: tuple[Tensor]) -> None:
        features[name] = inputs[0]

    layers = _find_layers(unet, _SELF_ATTENTION).items()
    hooks = [layer.register_forward_pre_hook(partial(record_input, name)) for name, layer in layers]
    try:
        unet(latent, timestep, prompt)
    finally:
        for hook in hooks:
            hook.remove()
    return features


def set_garment_features(unet: UNet2DConditionModel, features: GarmentFeatures | None) -> None:
    """Cache the try-on `unet`'s key and value projections of one step's `features`. None releases them."""
    for name, layer in _find_layers(unet, _SELF_ATTENTION).items():
        layer.processor.set_garment(layer, None if features is None else features[name].to(layer.to_k.weight))


def set_prompts(
    unet: UNet2DConditionModel, text: Float[Tensor, "2 tokens features"], patches: Float[Tensor, "2 patches width"]
) -> None:
    """Cache the try-on `unet`'s keys and values for the caption's `text` tokens and the garment's CLIP `patches`."""
    image = unet.encoder_hid_proj(patches)
    for layer in _find_layers(unet, _CROSS_ATTENTION).values():
        layer.processor.set_prompts(layer, text, image)


def compile_transformer_blocks(unet: UNet2DConditionModel) -> None:
    """Compile each transformer block of `unet` in place.

    SDXL's 70 blocks have only two shapes, so this takes far less time than compiling the whole UNet.
    """
    for module in unet.modules():
        if isinstance(module, BasicTransformerBlock):
            module.compile(dynamic=False)


def _find_layers(unet: UNet2DConditionModel, suffix: str) -> dict[str, Attention]:
    return {name: layer for name, layer in unet.named_modules() if name.endswith(suffix)}


def _build_unet(config: dict[str, Any], **overrides: None) -> UNet2DConditionModel:
    # The published configs also contain training settings, which the constructor does not accept.
    parameters = inspect.signature(UNet2DConditionModel).parameters
    return UNet2DConditionModel(**{name: value for name, value in (config | overrides).items() if name in parameters})
