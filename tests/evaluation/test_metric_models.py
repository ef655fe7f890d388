"""Loading the metrics' networks from randomly initialized checkpoints in their published layouts."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torchvision.models.optical_flow import raft_large

from splatwear.evaluation.metric_models import MetricModels
from splatwear.metrics.similarity import ImagingQuality
from tests.fixtures.image_pairs import PREDICTION, TARGET
from tests.fixtures.tensors import create_noise

TINY_TRANSFORMER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_dino_and_clip_load_strictly_from_hub_directory_layouts(tmp_path):
    torch.manual_seed(0)
    vit = transformers.ViTModel(transformers.ViTConfig(**TINY_TRANSFORMER), add_pooling_layer=False).eval()
    clip_config = transformers.CLIPConfig(text_config=TINY_TRANSFORMER, vision_config=TINY_TRANSFORMER)
    clip = transformers.CLIPModel(clip_config).eval()
    for name, network in {"vit": vit, "clip": clip, "incomplete": vit}.items():
        network.save_pretrained(tmp_path / name)
    weights = load_file(tmp_path / "incomplete/model.safetensors")
    save_file({name: weights[name] for name in sorted(weights)[1:]}, tmp_path / "incomplete/model.safetensors")
    # OpenAI's repository stores its weights in PyTorch's pickle format.
    torch.save(load_file(tmp_path / "clip/model.safetensors"), tmp_path / "clip/pytorch_model.bin")
    (tmp_path / "clip/model.safetensors").unlink()

    models = MetricModels(subject_dino=tmp_path / "vit", clip=tmp_path / "clip", dino=tmp_path / "incomplete")
    assert list(models.missing) == ["dino"]
    assert "is missing 1 weights" in models.missing["dino"]
    image = create_noise(3, 224, 224)
    pixels = transformers.CLIPImageProcessor()(image, do_rescale=False, return_tensors="pt").pixel_values
    expected = clip.visual_projection(clip.vision_model(pixels).pooler_output)[0]
    torch.testing.assert_close(models.loaded["clip"](image), expected / expected.norm(), atol=1e-4, rtol=0)
    assert models.loaded["subject_dino"](create_noise(3, 448, 224)).norm().item() == pytest.approx(1)
    assert "no model of type clip" in MetricModels(clip=tmp_path / "vit").missing["clip"]


def test_raft_loads_torchvision_checkpoint_and_rejects_incomplete_one(tmp_path):
    torch.manual_seed(0)
    weights = raft_large().state_dict()
    torch.save(weights, tmp_path / "raft.pth")
    torch.save(dict(list(weights.items())[1:]), tmp_path / "incomplete.pth")
    assert MetricModels(raft=tmp_path / "raft.pth").loaded["raft"](PREDICTION[0], TARGET[0]).shape == (2, 24, 40)
    assert "cannot be read" in MetricModels(raft=tmp_path / "incomplete.pth").missing["raft"]


def test_musiq_score_matches_pyiqa(tmp_path):
    network = pytest.importorskip("pyiqa.archs.musiq_arch").MUSIQ(pretrained=False).eval()
    torch.save(network.state_dict(), tmp_path / "musiq.pth")
    image = create_noise(1, 3, 96, 64)
    actual = ImagingQuality(MetricModels(musiq=tmp_path / "musiq.pth").loaded["musiq"])(image)
    assert actual.item() == pytest.approx(network(image).item() / 100, abs=1e-6)
