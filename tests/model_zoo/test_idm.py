"""Test IDM-VTON's pipeline against the reference implementation, and the loading of its weights."""

import shutil
from fractions import Fraction
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import load_file, save_file

from splatwear.model_zoo.idm import pipeline
from splatwear.model_zoo.idm.pipeline import IdmVton
from splatwear.model_zoo.idm.unets import build_garment_unet, build_try_on_unet
from splatwear.utils.errors import SplatwearError
from tests.fixtures.random_idm import SDXL_CONFIG, compute_ip_adapter_shapes, create_tryon_unet_config, write_tiny_idm
from tests.fixtures.tensors import create_noise
from tests.reference.idm import ReferenceIdm

UNET_WEIGHTS = "unet/diffusion_pytorch_model.bin"
VAE_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"
STEP_COUNT = 3
GARMENT = 0.25 + create_noise(3, 128, 96) / 2
CAPTION = "red shirt"
PEOPLE, DENSEPOSES = create_noise(2, 2, 3, 128, 96, seed=1)
MASKS = torch.zeros(2, 1, 128, 96)
MASKS[0, :, 21:90, 13:70] = MASKS[1, :, 50:, 30:] = 1
INPUTS = PEOPLE, MASKS, DENSEPOSES
IS_MASKED = MASKS.expand_as(PEOPLE) > 0


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    return write_tiny_idm(tmp_path_factory.mktemp("idm"))


@pytest.fixture
def weights_copy(weights_directory, tmp_path):
    """A copy of `weights_directory` that a test may modify."""
    return shutil.copytree(weights_directory, tmp_path / "copy")


def create_pipeline(directory, **settings):
    """Return an `IdmVton` with the weights in `directory` and with `GARMENT` as its garment."""
    idm = IdmVton(str(directory), steps=STEP_COUNT, **settings)
    idm.wear(GARMENT, CAPTION)
    return idm


def scale_vae_tensor(directory, tensor_name, factor):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / VAE_WEIGHTS).items()}
    tensors[tensor_name] *= factor
    save_file(tensors, directory / VAE_WEIGHTS)


@pytest.mark.parametrize("settings", [{}, {"guidance": 3.5, "seed": 7}], ids=["default", "guidance-and-seed"])
@pytest.mark.parametrize("low_memory", [False, True])
def test_output_matches_reference_inside_mask_and_input_outside(weights_directory, settings, low_memory):
    reference = ReferenceIdm(weights_directory, STEP_COUNT)
    expected = torch.stack([reference(*frame, GARMENT, CAPTION, **settings) for frame in zip(*INPUTS, strict=True)])
    actual = create_pipeline(weights_directory, low_memory=low_memory, **settings)(*INPUTS)
    assert expected[IS_MASKED].std() > 0.05
    torch.testing.assert_close(actual[IS_MASKED], expected[IS_MASKED], atol=2e-5, rtol=0)
    assert torch.equal(actual[~IS_MASKED], PEOPLE[~IS_MASKED])


@pytest.mark.parametrize("low_memory", [False, True])
def test_garment_features_are_cached_and_output_is_independent_of_batch(weights_directory, monkeypatch, low_memory):
    compute_features = Mock(wraps=pipeline.compute_garment_features)
    monkeypatch.setattr(pipeline, "compute_garment_features", compute_features)
    idm = create_pipeline(weights_directory, low_memory=low_memory)
    assert torch.equal(idm(*INPUTS)[1:], idm(*(images[1:] for images in INPUTS)))
    assert compute_features.call_count == STEP_COUNT


def test_changing_garment_or_image_size_invalidates_cache(weights_directory):
    idm = IdmVton(str(weights_directory), steps=STEP_COUNT)
    idm.wear(create_noise(3, 40, 30), "a very long caption " * 20)
    previous_output = idm(*INPUTS)
    idm.wear(GARMENT, CAPTION)
    assert idm(*(images[..., :72, :40] for images in INPUTS)).shape == (2, 3, 72, 40)
    output = idm(*INPUTS)
    assert torch.equal(output, create_pipeline(weights_directory)(*INPUTS))
    assert (output - previous_output).abs().max() > 1e-3


def test_padded_batches_match_single_frames(weights_directory):
    idm = create_pipeline(weights_directory)
    inputs = [torch.cat([images, images.flip(3)])[:3] for images in INPUTS]
    expected = idm(*inputs)
    idm._batch_size = 2
    torch.testing.assert_close(idm(*inputs), expected, atol=2e-5, rtol=0)


def test_full_size_unets_have_published_tensor_shapes():
    with torch.device("meta"):
        try_on_unet = build_try_on_unet(create_tryon_unet_config(SDXL_CONFIG, 1280))
        garment_unet = build_garment_unet(SDXL_CONFIG)
        inpainting_unet = UNet2DConditionModel(**SDXL_CONFIG, in_channels=13)
        sdxl_unet = UNet2DConditionModel(**SDXL_CONFIG)
    shapes = {name: tensor.shape for name, tensor in try_on_unet.state_dict().items()}
    inpainting_shapes = {name: tensor.shape for name, tensor in inpainting_unet.state_dict().items()}
    assert shapes == inpainting_shapes | compute_ip_adapter_shapes(inpainting_unet, 1280)
    assert shapes["conv_in.weight"] == (320, 13, 3, 3)
    assert shapes["down_blocks.1.attentions.0.transformer_blocks.0.attn2.processor.to_k_ip.weight"] == (640, 2048)
    assert shapes["encoder_hid_proj.layers.3.0.to_kv.weight"] == (2560, 1280)
    assert sum(name.endswith("to_v_ip.weight") for name in shapes) == 70
    assert round(try_on_unet.num_parameters() / 1e7) == 299
    assert round(sum(weight.numel() for weight in try_on_unet.encoder_hid_proj.parameters()) / 1e6) == 83
    assert sdxl_unet.num_parameters() == 2_567_463_684
    unused_names = {f"add_embedding.linear_{layer}.{name}" for layer in (1, 2) for name in ("weight", "bias")}
    assert garment_unet.state_dict().keys() == sdxl_unet.state_dict().keys() - unused_names


def test_caller_autocast_does_not_change_vae_precision(weights_copy):
    scale_vae_tensor(weights_copy, "decoder.conv_in.weight", 1e6)
    idm = create_pipeline(weights_copy)
    with torch.autocast("cpu", torch.float16):
        output = idm(*INPUTS)
    assert output[IS_MASKED].std() > 0.05


def test_non_finite_output_raises(weights_copy):
    scale_vae_tensor(weights_copy, "decoder.conv_out.bias", float("inf"))
    with pytest.raises(SplatwearError, match="overflowed"):
        create_pipeline(weights_copy)(*INPUTS)


@pytest.mark.parametrize(
    ("modify_tensors", "message"),
    [
        (lambda tensors: tensors.pop("encoder_hid_proj.latents"), "missing, such as encoder_hid_proj.latents"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected, such as extra"),
        (lambda tensors: tensors.update({"conv_in.bias": torch.ones(1)}), "wrong shape, such as conv_in.bias"),
        (lambda tensors: tensors.update(extra=Fraction(1)), "contains only tensors"),
    ],
    ids=["missing", "unexpected", "wrong-shape", "pickled-object"],
)
def test_modified_checkpoint_is_rejected(weights_copy, modify_tensors, message):
    tensors = torch.load(weights_copy / UNET_WEIGHTS)
    modify_tensors(tensors)
    torch.save(tensors, weights_copy / UNET_WEIGHTS)
    with pytest.raises(SplatwearError, match=message):
        IdmVton(str(weights_copy))


@pytest.mark.parametrize(
    "file_name",
    [
        UNET_WEIGHTS,
        VAE_WEIGHTS,
        "unet/config.json",
        "image_encoder/model.safetensors",
        "scheduler/scheduler_config.json",
    ],
)
def test_truncated_or_missing_file_is_rejected(weights_copy, file_name):
    path = weights_copy / file_name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SplatwearError, match=path.parent.name.replace("_", ".")):
        IdmVton(str(weights_copy))
    path.unlink()
    with pytest.raises(SplatwearError, match=f"is missing {file_name}"):
        IdmVton(str(weights_copy))


def test_download_error_names_repository_and_option(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=ConnectionError))
    with pytest.raises(SplatwearError, match=r"yisol/IDM-VTON.*--teacher-weights"):
        IdmVton()


def test_zero_steps_are_rejected(weights_directory):
    with pytest.raises(SplatwearError, match=r"steps must be in \[1, 250\], got 0"):
        IdmVton(str(weights_directory), steps=0)


def test_call_without_garment_is_rejected(weights_directory):
    with pytest.raises(SplatwearError, match="wear first"):
        IdmVton(str(weights_directory))(*INPUTS)


def test_width_not_divisible_by_vae_stride_is_rejected(weights_directory):
    with pytest.raises(SplatwearError, match="multiples of 8"):
        create_pipeline(weights_directory)(*(images[..., 1:] for images in INPUTS))


def test_published_repositories_are_downloaded_at_pinned_revisions(weights_directory, monkeypatch):
    requests = {}

    def record_download(repository, revision, allow_patterns, **_):
        requests[repository] = revision, UNET_WEIGHTS in allow_patterns
        return weights_directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", record_download)
    IdmVton(dresscode_weights="yisol/IDM-VTON-DC")
    assert requests == {
        "yisol/IDM-VTON": ("585a32e74aee241cbc0d0cc3ab21392ca58c916a", False),
        "yisol/IDM-VTON-DC": ("0fcf915a04a97a353678e2f17f89587127fce7f0", True),
    }


def test_dresscode_weights_replace_only_try_on_unet(weights_directory, weights_copy, tmp_path):
    tensors = torch.load(weights_copy / UNET_WEIGHTS)
    torch.save(tensors | {"conv_out.bias": tensors["conv_out.bias"] + 1}, weights_copy / UNET_WEIGHTS)
    (tmp_path / "dresscode/unet").mkdir(parents=True)
    shutil.copy(weights_copy / UNET_WEIGHTS, tmp_path / "dresscode" / UNET_WEIGHTS)
    output = create_pipeline(weights_directory, dresscode_weights=tmp_path / "dresscode")(*INPUTS)
    assert torch.equal(output, create_pipeline(weights_copy)(*INPUTS))
    assert not torch.equal(output, create_pipeline(weights_directory)(*INPUTS))
