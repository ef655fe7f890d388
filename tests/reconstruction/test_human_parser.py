"""Labeling a scan's parts with the votes of a 2D human parser."""

import pytest
import torch
from transformers import SegformerConfig, SegformerForSemanticSegmentation, SegformerImageProcessor

from splatwear.avatar.parts import Part
from splatwear.body.registry import load_body_model
from splatwear.people.dressing import built_in_person
from splatwear.reconstruction.segmentation.human_parser import MultiViewHumanParser
from splatwear.reconstruction.segmentation.part_labels import label_parts_by_votes
from splatwear.reconstruction.surface_samples import sample_surface
from splatwear.rendering.meshes import MeshRenderer

ATR_CLASS_NAMES = [
    *("Background", "Hat", "Hair", "Sunglasses", "Upper-clothes", "Skirt", "Pants", "Dress", "Belt"),
    *("Left-shoe", "Right-shoe", "Face", "Left-leg", "Right-leg", "Left-arm", "Right-arm", "Bag", "Scarf"),
]
# The category of each `Part`: 0 is skin, 1 hair, 2 upper garment, 3 lower garment, 4 shoes and 5 object.
PART_CATEGORIES = torch.tensor([0, 1, 0, 0, 0, 0, 0, 0, 2, 3, 4, 5])


@pytest.fixture(scope="module")
def subject():
    return built_in_person(2)


@pytest.fixture(scope="module")
def visible_samples(subject):
    samples = sample_surface(MeshRenderer(subject.scan), 0.012)
    return samples.select(samples.visible)


def save_constant_parser(directory, class_name):
    """Save a tiny SegFormer that predicts `class_name` at every pixel."""
    config = SegformerConfig(
        id2label=dict(enumerate(ATR_CLASS_NAMES)),
        hidden_sizes=[8] * 4,
        num_attention_heads=[1] * 4,
        depths=[1] * 4,
        decoder_hidden_size=8,
    )
    network = SegformerForSemanticSegmentation(config)
    network.decode_head.classifier.bias.data[ATR_CLASS_NAMES.index(class_name)] = 9
    network.save_pretrained(directory)
    SegformerImageProcessor(size=64).save_pretrained(directory)


def test_parser_votes_determine_part_labels(tmp_path, subject, visible_samples):
    model = load_body_model()
    save_constant_parser(tmp_path, "Pants")
    votes = MultiViewHumanParser(str(tmp_path), MeshRenderer(subject.scan)).compute_votes(visible_samples)
    parts = label_parts_by_votes(model, model(subject.body), visible_samples, votes)
    assert (parts == Part.LOWER_GARMENT).float().mean() > 0.99


def test_label_parts_smooths_noisy_votes(subject, visible_samples):
    model = load_body_model()
    expected = subject.face_parts[visible_samples.faces]
    generator = torch.Generator().manual_seed(0)
    is_corrupted = torch.rand(len(expected), generator=generator) < 0.25
    random_categories = torch.randint(5, expected.shape, generator=generator)
    categories = torch.where(is_corrupted, random_categories, PART_CATEGORIES[expected])
    actual = label_parts_by_votes(model, model(subject.body), visible_samples, 2 * torch.eye(6)[categories])
    assert (actual == expected).float().mean() > 0.95
