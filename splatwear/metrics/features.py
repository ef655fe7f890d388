"""Pretrained networks that embed or score a single image. Loading fails if any weight is missing from the file."""

import hashlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from splatwear.utils.errors import SplatwearError, wrap_read_errors

# Side length of the embedders' inputs, in pixels.
INPUT_SIZE = 224
_IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP_MEAN_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_MAX_CACHED_EMBEDDINGS = 4096
_MUSIQ_MAX_SIDE_PIXELS = 512


class Embedder(nn.Module):
    """Base class of frozen networks that map an image to a unit vector. Recent results are cached by image content.

    Args:
        network: The pretrained network.
        mean_std: Per-channel mean and standard deviation with which inputs are normalized.
    """

    def __init__(self, network: nn.Module, mean_std: tuple[tuple[float, ...], ...]) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.mean_std = nn.Buffer(torch.tensor(mean_std)[..., None, None], persistent=False)
        self._cache: dict[tuple[torch.Size, bytes], Tensor] = {}

    def compute_embedding(self, pixels: Float[Tensor, "1 3 h w"]) -> Float[Tensor, "1 d"]:
        """Return the embedding, of any length, of `pixels` that are already normalized with `mean_std`."""
        raise NotImplementedError

    @torch.no_grad()
    def forward(self, image: Float[Tensor, "3 h w"]) -> Float[Tensor, " d"]:
        """Return the unit-length embedding of the RGB `image` in [0, 1], on the CPU."""
        key = image.shape, hashlib.sha256(image.detach().float().cpu().numpy().tobytes()).digest()
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHED_EMBEDDINGS:
                del self._cache[next(iter(self._cache))]
            mean, std = self.mean_std
            embedding = self.compute_embedding(((image.to(mean) - mean) / std)[None])
            self._cache[key] = F.normalize(embedding.float())[0].cpu()
        return self._cache[key]


class DinoEmbedder(Embedder):
    """Embeds an image as the final, layer-normalized class token of DINO or DINOv2.

    Args:
        directory: A local model in the layout of `transformers`.
    """

    def __init__(self, directory: Path) -> None:
        from transformers import Dinov2Model, ViTModel

        is_dino_v1 = _read_model_type(directory, "vit", "dinov2") == "vit"
        if is_dino_v1:
            network = _load_pretrained(ViTModel, directory, add_pooling_layer=False)
        else:
            network = _load_pretrained(Dinov2Model, directory)
        super().__init__(network, _IMAGENET_MEAN_STD)
        self._forward_options = {"interpolate_pos_encoding": True} if is_dino_v1 else {}

    def compute_embedding(self, pixels: Float[Tensor, "1 3 h w"]) -> Float[Tensor, "1 d"]:
        """Return the class token of `pixels`."""
        return self.network(pixels, **self._forward_options).last_hidden_state[:, 0]


class ClipEmbedder(Embedder):
    """Embeds an image with CLIP's vision model and projection.

    Args:
        directory: A local model in the layout of `transformers`.
    """

    def __init__(self, directory: Path) -> None:
        from transformers import CLIPModel

        _read_model_type(directory, "clip")
        model = _load_pretrained(CLIPModel, directory)
        super().__init__(nn.ModuleList([model.vision_model, model.visual_projection]), _CLIP_MEAN_STD)

    def compute_embedding(self, pixels: Float[Tensor, "1 3 h w"]) -> Float[Tensor, "1 d"]:
        """Return the projected image embedding of `pixels`."""
        vision_model, projection = self.network.children()
        return projection(vision_model(pixels, interpolate_pos_encoding=True).pooler_output)


class Musiq(nn.Module):
    """The MUSIQ no-reference image quality model, with VBench's preprocessing.

    Args:
        path: One of pyiqa's MUSIQ checkpoints.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.network = import_musiq_class()(pretrained=False).requires_grad_(False).eval()
        with wrap_read_errors(path):
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.network.load_state_dict({name.removeprefix("module."): tensor for name, tensor in state.items()})

    def forward(self, image: Float[Tensor, "3 h w"]) -> Float[Tensor, ""]:
        """Return the quality score, from 0 to 100, of the RGB `image` in [0, 1]."""
        scale = min(1, _MUSIQ_MAX_SIDE_PIXELS / max(image.shape[1:]))
        resized = F.interpolate(image[None], [int(side * scale) for side in image.shape[1:]], mode="bilinear")
        return self.network(resized.to(next(self.parameters()))).reshape(()).cpu()


def import_musiq_class() -> Any:
    """Return pyiqa's MUSIQ class, or raise a `SplatwearError` if that optional package is not installed."""
    try:
        from pyiqa.archs.musiq_arch import MUSIQ
    except ImportError as error:
        raise SplatwearError(
            "MUSIQ requires pyiqa, which has a non-commercial license: pip install 'splatwear[musiq]'."
        ) from error
    return MUSIQ


def _read_model_type(directory: Path, *expected_types: str) -> str:
    """Return the `model_type` of the config in `directory`, which must be one of `expected_types`."""
    from transformers import PretrainedConfig

    with wrap_read_errors(directory):
        model_type = PretrainedConfig.get_config_dict(directory, local_files_only=True)[0].get("model_type")
    if model_type not in expected_types:
        raise SplatwearError(
            f"{directory} contains no model of type {' or '.join(expected_types)}. Pass a directory that does."
        )
    return model_type


def _load_pretrained(model_class: Any, directory: Path, **options: Any) -> Any:
    """Load a `transformers` model, and raise an error instead of initializing missing weights randomly."""
    with wrap_read_errors(directory):
        network, loading_info = model_class.from_pretrained(
            directory, local_files_only=True, dtype=torch.float32, output_loading_info=True, **options
        )
    if missing := sorted(loading_info["missing_keys"]):
        raise SplatwearError(f"{directory} is missing {len(missing)} weights, such as {missing[0]}. Copy it again.")
    return network
