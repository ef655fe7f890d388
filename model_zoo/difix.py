"""Load `nvidia/difix` into diffusers' standard classes, without running the repository's custom code."""

import re
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import CLIPTextModel

from splatwear.model_zoo.adapter import compute_lora_update, get_lora_names
from splatwear.model_zoo.diffusers_io import check_files_exist, load_encoder, load_tokenizer, read_config
from splatwear.model_zoo.pretrained import Pretrained, Provenance, assemble_backbone
from splatwear.model_zoo.registry import DIFIX, load_registry
from splatwear.model_zoo.weights_io import read_tensors
from splatwear.utils.cache import compute_cache_key, hash_file
from splatwear.utils.errors import SplatwearError

# Alpha / rank of the LoRA in Difix's VAE. Difix uses rank 4 and peft's default alpha of 8.
DIFIX_LORA_SCALE = 2.0

_PROMPT = "remove degradation"
_VAE_WEIGHTS_FILE = "vae/diffusion_pytorch_model.safetensors"
_UNET_WEIGHTS_FILE = "unet/diffusion_pytorch_model.safetensors"


def load_difix(directory: Path) -> Pretrained:
    """Load the backbone from `directory`, a local copy of the Hub repository, in fp32 on the CPU."""
    check_files_exist(directory, load_registry()[DIFIX].files, DIFIX)
    vae_config = read_config(directory / "vae/config.json", DIFIX)
    # `AutoencoderKL` does not have these settings of Difix's custom VAE class.
    gamma = vae_config.pop("gamma", 1.0)
    ignore_skip = vae_config.pop("ignore_skip", False)
    vae_config.pop("lora_rank", None)
    prompt = _embed_prompt(directory)
    settings = {
        "vae": vae_config,
        "unet": read_config(directory / "unet/config.json", DIFIX),
        "prompt_tokens": prompt.shape[1],
        "skip_gain": 0.0 if ignore_skip else gamma,
    }
    vae_tensors, lora_factors = _read_merged_vae(directory / _VAE_WEIGHTS_FILE)
    unet_tensors = {f"unet.{name}": tensor for name, tensor in read_tensors(directory / _UNET_WEIGHTS_FILE).items()}
    tensors = {"prompt": prompt, **vae_tensors, **unet_tensors}
    digest = compute_cache_key(hash_file(directory / _VAE_WEIGHTS_FILE), hash_file(directory / _UNET_WEIGHTS_FILE))
    provenance = Provenance(DIFIX, digest, f"https://huggingface.co/{DIFIX}", load_registry()[DIFIX].licence)
    return Pretrained(assemble_backbone(settings, tensors, directory), provenance, lora_factors)


def _embed_prompt(directory: Path) -> Float[Tensor, "1 tokens features"]:
    """Embed Difix's prompt. It is constant, so the text encoder runs once and is then released."""
    tokenizer = load_tokenizer(directory / "tokenizer", DIFIX)
    encoder = load_encoder(CLIPTextModel, directory / "text_encoder", DIFIX)
    tokens = tokenizer(_PROMPT, padding="max_length", max_length=encoder.config.max_position_embeddings)
    with torch.no_grad():
        return encoder(torch.tensor([tokens.input_ids])).last_hidden_state


def _read_merged_vae(path: Path) -> tuple[dict[str, Tensor], dict[str, tuple[Tensor, Tensor]]]:
    """Read the VAE's weights and merge Difix's LoRA into them, which freezes it (AvatarMix, Sec. 3.3) at no cost.

    Returns:
        The merged weights by their names in `Backbone`, and the LoRA's down and up factors by layer.
    """
    tensors = read_tensors(path)
    lora_factors = {}
    for name in [name for name in tensors if name.endswith(".base_layer.weight")]:
        layer = name.removesuffix(".base_layer.weight")
        factor_names = get_lora_names(layer, "vae_skip")
        if not tensors.keys() >= set(factor_names):
            raise SplatwearError(f"{path} is missing the vae_skip LoRA of {layer}. Download it again from {DIFIX}.")
        down, up = (tensors.pop(factor_name).float() for factor_name in factor_names)
        lora_factors[f"vae.{layer}"] = down, up
        tensors[name] = tensors[name] + DIFIX_LORA_SCALE * compute_lora_update(down, up)
    merged = {_to_backbone_name(name.replace(".base_layer", "")): tensor for name, tensor in tensors.items()}
    return merged, lora_factors


def _to_backbone_name(vae_name: str) -> str:
    """Convert a parameter's name in Difix's VAE to its name in `Backbone`."""
    match = re.fullmatch(r"decoder\.skip_conv_(\d)\.weight", vae_name)
    return f"skips.{int(match[1]) - 1}.weight" if match else f"vae.{vae_name}"
