"""Test the refiner's backbone, its adapters and their files."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import yaml
from diffusers import DDPMScheduler
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from splatwear import render
from splatwear.datamodules.augmentations import add_artifacts
from splatwear.editing.portrait import create_portrait_camera
from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.inpainting_head import CONTROL_CHANNELS, inpaint_image
from splatwear.model_zoo.loading import load_adapter, load_backbone
from splatwear.model_zoo.merged import MergedRefiner
from splatwear.model_zoo.refiner import Refiner
from splatwear.training.profiles import CONFIG_DIRECTORY
from splatwear.utils.errors import SplatwearError
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.refiners import (
    TINY_UNET_CONFIG,
    TINY_VAE_CONFIG,
    create_perturbed_refiner,
    load_merged_refiner,
    save_adapter,
    write_tiny_backbone,
)
from tests.fixtures.tensors import create_noise

IMAGE = create_noise(1, 3, 16, 24)
REFINE_SCRIPT = """
import sys
import torch
from tests.fixtures.refiners import load_merged_refiner
from tests.fixtures.tensors import create_noise

adapter_path, backbone_path, output_path = sys.argv[1:]
torch.save(load_merged_refiner(adapter_path, backbone_path)(create_noise(1, 3, 16, 24)), output_path)
"""


@pytest.fixture(scope="module")
def backbone_path(tmp_path_factory):
    return write_tiny_backbone(tmp_path_factory.mktemp("weights") / "tiny.safetensors")


@pytest.fixture
def refiner(backbone_path):
    return create_perturbed_refiner(backbone_path)


@pytest.fixture
def adapter_path(refiner, tmp_path):
    return save_adapter(refiner, tmp_path / "adapter.safetensors")


def test_packaged_backbone_matches_compact_config():
    config = yaml.safe_load((CONFIG_DIRECTORY / "compact.yaml").read_bytes())
    expected_settings = config["model"]["init_args"]["backbone"]["init_args"]
    assert expected_settings.items() <= load_backbone("compact").backbone.settings.items()


def test_packaged_backbone_reduces_artifacts_on_unseen_subject(avatars):
    avatar = avatars(4)
    generator = torch.Generator().manual_seed(0)
    cameras = [create_portrait_camera(avatar, yaw, 0, 128) for yaw in range(0, 360, 30)]
    target = torch.stack([render(avatar.gaussians, camera).rgb for camera in cameras])
    degraded = torch.stack(
        [render(add_artifacts(avatar.gaussians, camera, 0.1, generator), camera).rgb for camera in cameras]
    )
    refined = Refiner("compact").eval()(degraded)
    assert (refined - target).square().mean() < 0.75 * (degraded - target).square().mean()


@pytest.mark.parametrize("shape", [(3, 13, 21), (2, 3, 40, 24)], ids=str)
def test_refiner_preserves_shape_and_clamps_output(refiner, shape):
    refined = refiner(2 * create_noise(*shape) - 0.5)
    assert refined.shape == shape
    assert (refined.min(), refined.max()) == (0, 1)


def test_backbone_propagates_gradient_through_clamped_pixels():
    backbone = Backbone(TINY_VAE_CONFIG, TINY_UNET_CONFIG, prompt_tokens=2, inpainting=True)
    bias = torch.nn.init.constant_(backbone.vae.decoder.conv_out.bias, -1)
    (backbone(torch.zeros(1, 3, 16, 16)) - 0.5).square().mean().backward()
    assert (bias.grad[:3] < 0).all()


def test_denoise_latent_matches_one_sd_turbo_scheduler_step(refiner):
    scheduler = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False)
    backbone = refiner.backbone
    latent = create_noise(1, 4, 4, 4)
    step = scheduler.step(backbone.unet(latent, 199, backbone.prompt).sample, 199, latent)
    torch.testing.assert_close(backbone._denoise_latent(latent), step.pred_original_sample)


def test_disable_adapter_temporarily_matches_untrained_refiner(refiner, backbone_path):
    with_adapter = refiner(IMAGE)
    with refiner.disable_adapter():
        without_adapter = refiner(IMAGE)
    torch.testing.assert_close(without_adapter, Refiner(backbone_path)(IMAGE))
    assert (with_adapter - without_adapter).abs().max() > 0.01
    assert torch.equal(refiner(IMAGE), with_adapter)


def test_only_lora_and_skip_weights_get_gradients_after_disable_adapter(refiner):
    with refiner.disable_adapter():
        pass
    refiner(IMAGE).sum().backward()
    trained_names = {name for name, weight in refiner.named_parameters() if weight.grad is not None}
    lora_names = {name for name in trained_names if "lora_" in name}
    assert trained_names == {f"backbone.{name}" for name in refiner.get_adapter_weights()}
    assert {name.split(".")[1] for name in lora_names} == {"unet", "vae"}
    assert trained_names - lora_names == {f"backbone.skips.{index}.weight" for index in range(4)}
    assert not any("encoder" in name for name in trained_names)


@pytest.mark.slow
def test_saved_adapter_reproduces_output_when_merged_in_new_process(refiner, adapter_path, backbone_path, tmp_path):
    output_path = tmp_path / "output.pt"
    command = [sys.executable, "-c", REFINE_SCRIPT, adapter_path, backbone_path, output_path]
    subprocess.run(command, check=True, cwd=REPOSITORY_ROOT)
    torch.testing.assert_close(torch.load(output_path), refiner(IMAGE), atol=1e-4, rtol=0)


def test_saved_adapter_reproduces_output_exactly_when_unmerged(refiner, adapter_path, backbone_path):
    assert torch.equal(Refiner(backbone_path, str(adapter_path), unet_rank=2).eval()(IMAGE), refiner(IMAGE))


def test_merged_refiner_switches_between_adapters_of_different_ranks(backbone_path, tmp_path):
    pretrained = load_backbone(backbone_path)
    refiners = {rank: create_perturbed_refiner(backbone_path, rank, seed=rank) for rank in (8, 16)}
    adapters = {
        rank: load_adapter(save_adapter(refiner, tmp_path / f"{rank}.safetensors"), lambda _: pretrained)[0]
        for rank, refiner in refiners.items()
    }
    refiners[None] = Refiner(backbone_path)
    merged = MergedRefiner(pretrained)
    outputs = {}
    for rank in (None, 8, 16, 8, None):
        merged.use(adapters.get(rank))
        assert torch.equal(outputs.setdefault(rank, merged(IMAGE)), merged(IMAGE))
        torch.testing.assert_close(outputs[rank], refiners[rank](IMAGE), atol=1e-4, rtol=0)
    assert (outputs[8] - outputs[16]).abs().max() > 0.01


def test_merged_refiner_raises_on_overflow(refiner, backbone_path, tmp_path):
    torch.nn.init.constant_(refiner.backbone.skips[0].weight, 3e38)
    merged = load_merged_refiner(save_adapter(refiner, tmp_path / "overflow.safetensors"), backbone_path)
    with pytest.raises(SplatwearError, match="overflowed"):
        merged(IMAGE)


def test_truncated_adapter_is_rejected(adapter_path, backbone_path):
    adapter_path.write_bytes(adapter_path.read_bytes()[:-100])
    with pytest.raises(SplatwearError, match=r"adapter\.safetensors is not a valid safetensors file"):
        load_merged_refiner(adapter_path, backbone_path)


def test_adapter_is_rejected_on_different_backbone(adapter_path, tmp_path):
    with pytest.raises(SplatwearError, match="was trained on the backbone"):
        load_merged_refiner(adapter_path, write_tiny_backbone(tmp_path / "other.safetensors", seed=1))


def test_adapter_is_rejected_at_different_rank(adapter_path, backbone_path):
    with pytest.raises(SplatwearError, match="unet_rank 2, not 8"):
        Refiner(backbone_path, str(adapter_path))


def test_adapter_with_renamed_tensor_is_rejected(adapter_path, backbone_path, tmp_path):
    tensors = load_file(adapter_path)
    tensors["renamed"] = tensors.pop("skips.0.weight")
    with safe_open(adapter_path, "pt") as file:
        save_file(tensors, tmp_path / "modified.safetensors", file.metadata())
    with pytest.raises(SplatwearError, match=r"1 missing, such as skips\.0\.weight; 1 unexpected"):
        load_merged_refiner(tmp_path / "modified.safetensors", backbone_path)


@pytest.mark.parametrize(
    "invalid_fields",
    [{"size": None}, {"size": [0, 0]}, {"backbone": {}}, {"unet_rank": "8"}, {"variant": []}],
    ids=["null-size", "zero-size", "empty-backbone", "string-rank", "list-variant"],
)
def test_adapter_with_invalid_header_is_rejected(adapter_path, backbone_path, tmp_path, invalid_fields):
    adapter, _ = load_adapter(adapter_path, lambda _: load_backbone(backbone_path))
    replace(adapter, **invalid_fields).save(tmp_path / "invalid.safetensors")
    with pytest.raises(SplatwearError, match=r"invalid\.safetensors"):
        load_merged_refiner(tmp_path / "invalid.safetensors", backbone_path)


def test_inpaint_image_fills_masked_pixels_from_neighbors_and_preserves_others():
    image = torch.tensor([0.8, 0.5, 0.3]).view(1, 3, 1, 1).repeat(1, 1, 32, 32)
    mask = torch.zeros(1, 1, 32, 32)
    mask[..., 12:18, 12:18] = 1
    controls = torch.zeros(1, CONTROL_CHANNELS, 32, 32)
    controls[:, 3:4] = 20 * mask - 10
    torch.testing.assert_close(inpaint_image(image * (1 - mask), controls), image, atol=1e-3, rtol=0)
