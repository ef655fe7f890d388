"""Test loading Difix, and importing and exporting AvatarMix's adapter format, against diffusers and peft."""

import copy
import json
import shutil
import string
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import pytest
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from splatwear import export_weights
from splatwear.model_zoo.avatarmix_format import create_avatarmix_layout
from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.loading import load_adapter, load_backbone
from splatwear.model_zoo.pretrained import Pretrained
from splatwear.model_zoo.refiner import Refiner
from splatwear.utils.errors import SplatwearError
from tests.fixtures.random_difix import DIFIX_SETTINGS
from tests.fixtures.refiners import (
    TINY_UNET_CONFIG,
    TINY_VAE_CONFIG,
    create_perturbed_refiner,
    load_merged_refiner,
    save_adapter,
)
from tests.fixtures.tensors import create_noise

IMAGE = create_noise(1, 3, 16, 24)
VAE_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"
SKIP_GAMMA = 0.7
DIFIX_REVISION = "2b0c6fb5797c26b01154dfdeb19d36e5e2eaf388"
AVATARMIX_METADATA = {
    "format": "avatarmix-refiner-v1",
    "variant": "seamfix",
    "base_model": "nvidia/difix",
    "base_revision": DIFIX_REVISION,
}


class ReferenceDifix(NamedTuple):
    """A directory with the layout of nvidia/difix, and its networks as diffusers and peft modules."""

    directory: Path
    vae: AutoencoderKL
    unet: UNet2DConditionModel
    prompt: Tensor


def create_difix_vae():
    """Return a VAE with Difix's skip convolutions and unmerged LoRA, so that peft names and scales the tensors."""
    vae = AutoencoderKL(**{**TINY_VAE_CONFIG, "layers_per_block": 2})
    for index, channels in enumerate([(16, 16), (12, 16), (8, 16), (8, 12)], start=1):
        vae.decoder.add_module(f"skip_conv_{index}", nn.Conv2d(*channels, 1, bias=False))
    layer_names = [name for name, layer in vae.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    target_modules = [name for name in layer_names if name.startswith("decoder.")]
    assert len(target_modules) == 43
    config = LoraConfig(r=4, target_modules=target_modules, init_lora_weights=False)
    return inject_adapter_in_model(config, vae, "vae_skip")


@pytest.fixture(scope="module")
def difix(tmp_path_factory):
    """A tiny `ReferenceDifix` with random weights."""
    directory = tmp_path_factory.mktemp("difix")
    torch.manual_seed(0)
    vae = create_difix_vae()
    unet = UNet2DConditionModel(**TINY_UNET_CONFIG)
    letter_tokens = [letter + suffix for letter in string.ascii_lowercase for suffix in ("", "</w>")]
    tokens = ["<|startoftext|>", "<|endoftext|>", *letter_tokens]
    tokenizer = CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)}, merges=[], model_max_length=77
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = CLIPTextModel(CLIPTextConfig(vocab_size=len(tokens), bos_token_id=0, eos_token_id=1, **sizes))
    for name, component in {"vae": vae, "unet": unet, "tokenizer": tokenizer, "text_encoder": encoder}.items():
        component.save_pretrained(directory / name)
    skip_settings = {"lora_rank": 4, "gamma": SKIP_GAMMA, "ignore_skip": False}
    (directory / "vae/config.json").write_text(json.dumps({**vae.config, **skip_settings}))

    with torch.no_grad():
        prompt = encoder(tokenizer("remove degradation", padding="max_length", return_tensors="pt").input_ids)[0]
    return ReferenceDifix(directory, vae, unet, prompt)


@pytest.fixture
def difix_copy(difix, tmp_path):
    """A copy of the directory of `difix` that a test may modify."""
    return shutil.copytree(difix.directory, tmp_path / "copy")


@torch.no_grad()
def compute_reference_output(difix):
    """Refine `IMAGE` with the forward passes of diffusers and peft. Hooks add the skip connections."""
    vae = copy.deepcopy(difix.vae)
    skip_features = []
    for block in vae.encoder.down_blocks:
        block.register_forward_pre_hook(lambda _, inputs: skip_features.append(inputs[0]))
    for index, block in enumerate(vae.decoder.up_blocks, start=1):
        skip = vae.decoder.get_submodule(f"skip_conv_{index}")
        block.register_forward_pre_hook(
            lambda _, inputs, skip=skip: (inputs[0] + skip(SKIP_GAMMA * skip_features.pop()),)
        )
    scheduler = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False)
    latent = vae.encode(IMAGE * 2 - 1).latent_dist.mode() * 0.18215
    denoised = scheduler.step(difix.unet(latent, 199, difix.prompt).sample, 199, latent).pred_original_sample
    return (vae.decode(denoised / 0.18215).sample / 2 + 0.5).clamp(0, 1)


def create_avatarmix_reference(difix):
    """Return a copy of `difix` with AvatarMix's peft adapters, and views of the tensors that its files contain.

    As in AvatarMix's code, both decoder adapters are active with a scale of 0.5.
    """
    reference = copy.deepcopy(difix)
    vae, unet = reference.vae, reference.unet
    decoder_modules = [name for name, layer in vae.named_modules() if isinstance(layer, LoraLayer)]
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=4, target_modules=decoder_modules), vae, "vae_swapfix")
    attention_modules = ["to_q", "to_k", "to_v", "to_out.0"]
    inject_adapter_in_model(LoraConfig(r=8, lora_alpha=8, target_modules=attention_modules), unet, "unet_swapfix")
    for layer in map(vae.get_submodule, decoder_modules):
        layer.set_adapter(["vae_skip", "vae_swapfix"])
        for name in layer.active_adapters:
            layer.set_scale(name, 0.5)
    weights = dict(vae.named_parameters("pipe_vae")) | dict(unet.named_parameters("pipe_unet"))
    return reference, {name: weight.data for name, weight in weights.items() if "lora_" in name or "skip_conv" in name}


def test_difix_with_merged_lora_matches_reference(difix):
    actual = Refiner(str(difix.directory))(IMAGE)
    torch.testing.assert_close(actual, compute_reference_output(difix), atol=1e-4, rtol=0)


def test_adapter_trained_on_local_copy_loads_on_pinned_download(difix, difix_copy, tmp_path, monkeypatch):
    requests = []

    def record_download(repository, revision, **_):
        requests.append((repository, revision))
        return difix.directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", record_download)
    _, pretrained = load_adapter(save_adapter(Refiner(str(difix_copy)), tmp_path / "adapter.safetensors"))
    assert "non-commercial" in pretrained.provenance.licence
    assert requests == [("nvidia/difix", DIFIX_REVISION)]


@pytest.mark.parametrize(
    ("file_name", "tensor_name"),
    [
        (VAE_WEIGHTS, "encoder.conv_in.weight"),
        (VAE_WEIGHTS, "decoder.skip_conv_2.lora_B"),
        ("unet/diffusion_pytorch_model.safetensors", "conv_out.bias"),
        ("text_encoder/model.safetensors", "final_layer_norm.weight"),
    ],
)
def test_difix_with_missing_tensor_is_rejected(difix_copy, file_name, tensor_name):
    path = difix_copy / file_name
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if tensor_name not in name}, path)
    with pytest.raises(SplatwearError, match=tensor_name.removesuffix(".lora_B")):
        load_backbone(str(difix_copy))


def test_git_lfs_pointer_is_rejected(difix_copy):
    (difix_copy / VAE_WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SplatwearError, match=f"{VAE_WEIGHTS} is not a valid safetensors file.*Git LFS pointer"):
        load_backbone(str(difix_copy))


def test_download_error_names_repository_and_option(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_connection_error)
    with pytest.raises(SplatwearError, match=r"nvidia/difix.*pass its path to --model\.refiner\.backbone"):
        Refiner("nvidia/difix")


def test_imported_avatarmix_adapter_matches_reference(difix, tmp_path):
    reference, adapter_tensors = create_avatarmix_reference(difix)
    for tensor in adapter_tensors.values():
        tensor += 0.05 * torch.randn_like(tensor)
    save_file(adapter_tensors, tmp_path / "seamfix.safetensors", AVATARMIX_METADATA)
    expected = compute_reference_output(reference)
    assert (expected - compute_reference_output(difix)).abs().max() > 0.05
    torch.testing.assert_close(load_merged_refiner(tmp_path, str(difix.directory))(IMAGE), expected, atol=1e-4, rtol=0)


def test_exported_adapter_reproduces_output_in_reference(difix, tmp_path):
    refiner = create_perturbed_refiner(str(difix.directory), unet_rank=8)
    output_path = tmp_path / "avatarmix.safetensors"
    export_weights(save_adapter(refiner, tmp_path / "splatwear.safetensors"), output_path, str(difix.directory))
    reference, adapter_tensors = create_avatarmix_reference(difix)
    exported_tensors = load_file(output_path)
    assert exported_tensors.keys() == adapter_tensors.keys()
    for name, tensor in adapter_tensors.items():
        tensor.copy_(exported_tensors[name])
    torch.testing.assert_close(compute_reference_output(reference), refiner(IMAGE), atol=1e-4, rtol=0)
    with safe_open(output_path, "pt") as file:
        assert file.metadata() == AVATARMIX_METADATA


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"variant": "fullbodyfix"}, "with the wrong shape, such as pipe_unet"),
        ({"base_revision": "0" * 40}, "was trained on the backbone nvidia/difix@0{40}"),
    ],
    ids=["rank", "backbone"],
)
def test_avatarmix_adapter_of_different_rank_or_backbone_is_rejected(difix, tmp_path, metadata, message):
    _, adapter_tensors = create_avatarmix_reference(difix)
    save_file(adapter_tensors, tmp_path / "adapter.safetensors", AVATARMIX_METADATA | metadata)
    with pytest.raises(SplatwearError, match=message):
        load_merged_refiner(tmp_path / "adapter.safetensors", str(difix.directory))


def test_export_weights_rejects_adapter_of_compact_backbone(tmp_path):
    with pytest.raises(SplatwearError, match="only on nvidia/difix"):
        export_weights("seamfix-compact", tmp_path / "out.safetensors")


@pytest.mark.parametrize(("variant", "parameter_count"), [("seamfix", 3_199_288), ("fullbodyfix", 4_859_192)])
def test_full_size_avatarmix_layout_has_released_tensor_and_parameter_counts(variant, parameter_count):
    with torch.device("meta"):
        layout = create_avatarmix_layout(Pretrained(Backbone(**DIFIX_SETTINGS), None, {}), variant)
    assert len(layout) == 432
    assert sum(tensor.numel() for tensor in layout.values()) == parameter_count
