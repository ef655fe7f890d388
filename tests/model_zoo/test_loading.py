"""Test loading weights by registry name, from a file and from a directory."""

import pytest
import torch
from safetensors.torch import load_file

from splatwear import SplatwearError, pull_weights
from splatwear.cli.main import main
from splatwear.metrics import perceptual
from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.compact import save_compact
from splatwear.model_zoo.loading import load_adapter, load_backbone
from splatwear.model_zoo.refiner import Refiner
from splatwear.model_zoo.registry import load_registry
from tests.fixtures.refiners import TINY_UNET_CONFIG, TINY_VAE_CONFIG, save_adapter, write_tiny_backbone
from tests.fixtures.tensors import create_noise


def test_load_backbone_rejects_unknown_name():
    with pytest.raises(SplatwearError, match="no weights named compcat"):
        load_backbone("compcat")


def test_load_backbone_rejects_incomplete_directory(tmp_path):
    (tmp_path / "unet").mkdir()
    with pytest.raises(SplatwearError, match=r"is missing vae/config\.json"):
        load_backbone(str(tmp_path))


def test_load_backbone_rejects_adapter_file(tmp_path):
    refiner = Refiner(write_tiny_backbone(tmp_path / "tiny.safetensors"))
    adapter_path = save_adapter(refiner, tmp_path / "adapter.safetensors")
    with pytest.raises(SplatwearError, match="not a Splatwear backbone file"):
        load_backbone(str(adapter_path))


def test_compact_backbone_round_trips_through_fp16_file(tmp_path):
    torch.manual_seed(0)
    backbone = Backbone(TINY_VAE_CONFIG, TINY_UNET_CONFIG, prompt_tokens=2)
    path = tmp_path / "compact.safetensors"
    save_compact(backbone, path, "a test", "CC0-1.0", {})
    assert {tensor.dtype for tensor in load_file(path).values()} == {torch.float16}
    image = create_noise(1, 3, 16, 24)
    torch.testing.assert_close(load_backbone(str(path)).backbone(image), backbone(image), atol=5e-3, rtol=0)


def test_load_adapter_rejects_directory_with_several_runs(tmp_path):
    for run_name in ("version_0", "version_1"):
        (tmp_path / run_name).mkdir()
        (tmp_path / run_name / "adapter.safetensors").touch()
    with pytest.raises(SplatwearError, match=r"2 weights files.*version_0"):
        load_adapter(tmp_path)


@pytest.mark.parametrize("name", ["timm/vgg16.tv_in1k", "facebook/dinov2-small"])
def test_pull_weights_downloads_pinned_revision(name):
    assert pull_weights(name).name == load_registry()[name].revision


def test_registry_and_perceptual_pin_same_vgg16_revision():
    assert load_registry()[perceptual.VGG16].revision == perceptual.VGG16_REVISION


def test_packaged_weights_are_small_and_match_registry_scores():
    packaged_entries = [entry for entry in load_registry().values() if entry.revision is None]
    assert sum(pull_weights(entry.name).stat().st_size for entry in packaged_entries) < 25e6
    adapter_entries = [entry for entry in packaged_entries if entry.backbone]
    assert adapter_entries
    for entry in adapter_entries:
        scores = load_adapter(entry.name)[0].scores
        torch.testing.assert_close(entry.scores, {name: scores[name] for name in entry.scores}, atol=0, rtol=0.01)


def test_zoo_list_prints_each_registry_entry(capsys):
    main(["zoo", "list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(load_registry())


def test_packaged_file_with_wrong_checksum_is_rejected(monkeypatch):
    monkeypatch.setattr("splatwear.model_zoo.registry.hash_file", lambda _: "other")
    with pytest.raises(SplatwearError, match="does not match the checksum of compact"):
        load_backbone("compact")
