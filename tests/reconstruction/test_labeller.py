"""Selecting the method of labeling with the `parser` argument."""

from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import Dinov2Config, Dinov2Model, Dinov2WithRegistersConfig, Dinov2WithRegistersModel

from splatwear import SplatwearError, model_zoo
from splatwear.avatar.parts import Part
from splatwear.body.registry import load_body_model
from splatwear.people.dressing import built_in_person
from splatwear.reconstruction.segmentation.labeller import PartLabeller, list_labeller_files
from splatwear.reconstruction.segmentation.surface_features import SurfaceFeatures
from splatwear.reconstruction.sources import Source
from splatwear.reconstruction.surface_samples import sample_surface
from splatwear.rendering.meshes import MeshRenderer

SPACING_METERS = 0.014
COARSE_PATCH_METERS = 0.08
TINY_OPTIONS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}


@pytest.fixture(scope="module")
def subject():
    return built_in_person(2)


@pytest.fixture(scope="module")
def samples(subject):
    samples = sample_surface(MeshRenderer(subject.scan), SPACING_METERS)
    return samples.select(samples.visible)


@pytest.fixture
def failing_hub(monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail_download)


def create_labeller(subject, parser, parts=None):
    source = Source(subject.scan, parts)
    return PartLabeller(source, MeshRenderer(subject.scan), load_body_model(), parser, SPACING_METERS)


def compute_accuracy(labeller, subject, samples):
    actual = labeller(load_body_model()(subject.body), samples)
    return (actual == subject.face_parts[samples.faces]).float().mean()


def test_default_labels_with_pinned_dinov2_and_credits_it(subject, samples):
    labeller = create_labeller(subject, None)
    assert compute_accuracy(labeller, subject, samples) > 0.96
    assert [(credit.name, credit.licence) for credit in labeller.credits] == [("DINOv2", "Apache-2.0")]
    zoo = yaml.safe_load((Path(model_zoo.__file__).parent / "zoo.yaml").read_text())
    assert {path.parent.name for path in list_labeller_files(None)} == {zoo["facebook/dinov2-small"]["revision"]}


def test_dinov2_features_match_same_part_on_other_side_of_body(subject, samples):
    directory = list_labeller_files(None)[0].parent
    features = SurfaceFeatures(directory, MeshRenderer(subject.scan), COARSE_PATCH_METERS).compute_features(samples)
    parts = subject.face_parts[samples.faces]
    is_left = samples.points[:, 0] > 0
    matches = (features[is_left][::10] @ features[~is_left].T).argmax(1)
    is_garment = parts[is_left][::10] >= Part.UPPER_GARMENT
    assert (parts[~is_left][matches] == parts[is_left][::10])[is_garment].float().mean() > 0.9


def test_none_needs_no_download(subject, samples, failing_hub):
    labeller = create_labeller(subject, "none")
    assert compute_accuracy(labeller, subject, samples) > 0.96
    assert labeller.credits == ()
    assert list_labeller_files("none") == []


def test_user_labels_need_no_download(subject, samples, failing_hub):
    labeller = create_labeller(subject, None, torch.full((len(subject.scan.mesh.vertices),), Part.OBJECT))
    assert (labeller(load_body_model()(subject.body), samples) == Part.OBJECT).all()


def test_failed_download_names_model_and_alternatives(subject, failing_hub):
    with pytest.raises(SplatwearError, match=r"facebook/dinov2-small.*--parser.*SPLATWEAR_PARSER"):
        create_labeller(subject, None)


@pytest.mark.parametrize(
    ("model_class", "config_class"),
    [(Dinov2Model, Dinov2Config), (Dinov2WithRegistersModel, Dinov2WithRegistersConfig)],
)
def test_local_dinov2_directory_is_feature_model(tmp_path, subject, failing_hub, model_class, config_class):
    model_class(config_class(**TINY_OPTIONS)).save_pretrained(tmp_path)
    assert create_labeller(subject, str(tmp_path)).credits[0].source == "a feature model named by the user"
    assert tmp_path / "model.safetensors" in list_labeller_files(str(tmp_path))


def test_feature_model_with_missing_tensor_is_rejected(tmp_path, subject):
    Dinov2Model(Dinov2Config(**TINY_OPTIONS)).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["layernorm.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SplatwearError, match=r"layernorm\.bias is missing"):
        create_labeller(subject, str(tmp_path))


def test_directory_without_model_is_rejected(tmp_path):
    with pytest.raises(SplatwearError, match=r"The parser .*config\.json"):
        list_labeller_files(str(tmp_path))
