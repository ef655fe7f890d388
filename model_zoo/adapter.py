"""A trained refiner adapter, independent of any network instance, and its serialization."""

import operator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.pretrained import Pretrained, Provenance
from splatwear.model_zoo.weights_io import check_same_tensors, read_header, read_tensors, write_weights
from splatwear.utils.cache import hash_file
from splatwear.utils.errors import check_choice, check_range, wrap_read_errors

Variant = Literal["seamfix", "fullbodyfix"]
# Width and height of the paper's training images, in pixels.
PAPER_SIZES: dict[Variant, tuple[int, int]] = {"seamfix": (512, 512), "fullbodyfix": (488, 896)}
# LoRA scales (alpha / rank). The paper does not give them; these are from its released code.
UNET_SCALE = 1.0
DECODER_SCALE = 0.5

_FILE_KIND = "adapter"
_ATTENTION_SUFFIXES = (".to_q", ".to_k", ".to_v", ".to_out.0")
_DECODER_SUFFIXES = (".conv_in", ".conv1", ".conv2", ".conv_shortcut", ".conv", ".conv_out", *_ATTENTION_SUFFIXES)
_NON_HEADER_FIELDS = {"tensors", "digest"}


@dataclass(frozen=True, eq=False)
class Adapter:
    """The weights and metadata that specialize a backbone as SeamFix or FullbodyFix.

    Args:
        tensors: The LoRA factors and the skip convolutions' weights, by parameter name in the backbone.
        variant: Which of AvatarMix's two refiners this is.
        size: Width and height of the training images, in pixels.
        backbone: The `Provenance` fields of the backbone that it was trained on.
        unet_rank: Rank of the LoRA on the UNet's attention layers.
        decoder_rank: Rank of the LoRA on the VAE's decoder.
        source: Description of how it was trained.
        licence: License of the weights.
        scores: Metrics on held-out subjects, by the names that training logs.
        digest: SHA-256 of the file that it was read from, or empty if it was not read from a file.
    """

    tensors: dict[str, Tensor]
    variant: Variant
    size: tuple[int, int]
    backbone: dict[str, str]
    unet_rank: int
    decoder_rank: int
    source: str
    licence: str
    scores: dict[str, float] = field(default_factory=dict)
    digest: str = ""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the adapter file at `path` and validate its header. `check_compatible` validates the tensors."""
        field_names = {entry.name for entry in fields(cls)} - _NON_HEADER_FIELDS
        header = read_header(path, _FILE_KIND, field_names)
        with wrap_read_errors(path):
            check_choice(f"variant in {path}", header["variant"], PAPER_SIZES)
            width, height = header["size"] = tuple(map(operator.index, header["size"]))
            for name, value in {"width": width, "height": height}.items():
                check_range(f"{name} in {path}", value, 8, 4096)
            for name in ("unet_rank", "decoder_rank"):
                check_range(f"{name} in {path}", operator.index(header[name]), 1, 4096)
            header["backbone"] = {key: str(header["backbone"][key]) for key in Provenance._fields}
        return cls(read_tensors(path), **{name: header[name] for name in field_names}, digest=hash_file(path))

    def save(self, path: Path, overwrite: bool = False) -> None:
        """Write the adapter to `path` as safetensors. An existing file is an error unless `overwrite` is set."""
        field_names = [entry.name for entry in fields(self) if entry.name not in _NON_HEADER_FIELDS]
        header = {name: getattr(self, name) for name in field_names}
        write_weights(path, _FILE_KIND, self.tensors, header, overwrite)

    def check_compatible(self, pretrained: Pretrained, path: Path) -> None:
        """Raise unless the adapter was trained on `pretrained` and has exactly the tensors that its ranks imply.

        Args:
            pretrained: The backbone that the adapter is to be applied to.
            path: The adapter's file, for error messages.
        """
        pretrained.provenance.check_matches(self.backbone, str(path))
        backbone = pretrained.backbone
        expected: dict[str, Tensor] = dict(backbone.skips.named_parameters("skips"))
        for layer in find_lora_layers(backbone):
            rank = self.unet_rank if layer.startswith("unet.") else self.decoder_rank
            placeholders = create_lora_placeholders(backbone.get_parameter(f"{layer}.weight"), rank)
            expected.update(zip(get_lora_names(layer), placeholders, strict=True))
        check_same_tensors(self.tensors, expected, path)


def find_lora_layers(backbone: Backbone) -> dict[str, float]:
    """Return the LoRA scale of each adapted layer of `backbone`, by name: the UNet's attention and the VAE decoder."""
    names = [name for name, _ in backbone.named_modules()]
    unet_layers = [name for name in names if name.startswith("unet.") and name.endswith(_ATTENTION_SUFFIXES)]
    decoder_layers = [name for name in names if name.startswith("vae.decoder.") and name.endswith(_DECODER_SUFFIXES)]
    return dict.fromkeys(unet_layers, UNET_SCALE) | dict.fromkeys(decoder_layers, DECODER_SCALE)


def get_lora_names(layer: str, adapter_name: str = "default") -> tuple[str, str]:
    """Return peft's parameter names for the down (A) and up (B) factors of the LoRA `adapter_name` on `layer`."""
    return f"{layer}.lora_A.{adapter_name}.weight", f"{layer}.lora_B.{adapter_name}.weight"


def create_lora_placeholders(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Create meta tensors with the shapes of the down and up factors of a LoRA of `rank` on `weight`."""
    down_shape = (rank, *weight.shape[1:])
    up_shape = (len(weight), rank, *[1] * (weight.ndim - 2))
    return torch.empty(down_shape, device="meta"), torch.empty(up_shape, device="meta")


def compute_lora_update(down: Tensor, up: Tensor) -> Tensor:
    """Compute the unscaled weight update `up @ down`. It is exact for convolutions too, since `up` is 1x1."""
    return (up.flatten(1) @ down.flatten(1)).view(len(up), *down.shape[1:])
