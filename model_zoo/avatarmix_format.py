"""Conversion to and from `avatarmix-refiner-v1`, the format of the adapters that AvatarMix's authors released.

AvatarMix's decoder applies two LoRAs: Difix's own (`vae_skip`, whose weights the file replaces) at half of its usual
scale, and a new one (`vae_swapfix`). Splatwear's backbone has Difix's LoRA merged in at full scale. A file is therefore
read as one decoder LoRA of three times the rank, which subtracts Difix's LoRA and adds the file's two.
"""

import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from splatwear.model_zoo.adapter import (
    DECODER_SCALE,
    Adapter,
    Variant,
    compute_lora_update,
    create_lora_placeholders,
    find_lora_layers,
    get_lora_names,
)
from splatwear.model_zoo.difix import DIFIX_LORA_SCALE
from splatwear.model_zoo.pretrained import Pretrained
from splatwear.model_zoo.registry import DIFIX, load_registry
from splatwear.model_zoo.weights_io import check_same_tensors, read_metadata, read_tensors
from splatwear.utils.cache import hash_file
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import write_bytes

_FORMAT_NAME = "avatarmix-refiner-v1"
# The format stores neither ranks nor scales.
_UNET_RANKS: dict[Variant, int] = {"seamfix": 8, "fullbodyfix": 16}
_DECODER_RANK = 4
_DECODER_LORA_SCALES = {"vae_skip": 1.0, "vae_swapfix": 0.5}
# Width and height, in pixels.
_IMAGE_SIZES: dict[Variant, tuple[int, int]] = {"seamfix": (512, 512), "fullbodyfix": (448, 896)}


def is_avatarmix_file(path: Path) -> bool:
    """Return whether the metadata of the safetensors file at `path` declares AvatarMix's format."""
    return read_metadata(path).get("format") == _FORMAT_NAME


def read_avatarmix_file(path: Path, difix: Pretrained) -> Adapter:
    """Read the AvatarMix file at `path` as an equivalent adapter for `difix`, the loaded `nvidia/difix` backbone."""
    metadata = read_metadata(path)
    tensors = read_tensors(path)
    variant = next((name for name in _UNET_RANKS if name == metadata.get("variant")), None)
    if variant is None:
        raise SplatwearError(
            f"variant in {path} must be one of {', '.join(_UNET_RANKS)}, got {metadata.get('variant')!r}."
        )
    base_model = f"{metadata.get('base_model')}@{metadata.get('base_revision')}"
    if base_model != f"{DIFIX}@{load_registry()[DIFIX].revision}" or not difix.merged_lora:
        raise SplatwearError(f"{path} was trained on the backbone {base_model}, not on this {difix.provenance.name}.")
    check_same_tensors(tensors, create_avatarmix_layout(difix, variant), path)

    def get_factors(layer: str, lora_name: str) -> tuple[Tensor, Tensor]:
        down, up = (tensors[key].float() for key in _get_stored_lora_names(layer, lora_name))
        return down, up

    converted: dict[str, Tensor] = {}
    for layer in find_lora_layers(difix.backbone):
        if layer.startswith("unet."):
            down, up = get_factors(layer, "unet_swapfix")
        else:
            terms = [(difix.merged_lora[layer], -DIFIX_LORA_SCALE)]
            terms += [(get_factors(layer, name), scale) for name, scale in _DECODER_LORA_SCALES.items()]
            down = torch.cat([down for (down, _), _ in terms])
            up = torch.cat([up * scale / DECODER_SCALE for (_, up), scale in terms], 1)
        converted.update(zip(get_lora_names(layer), (down, up), strict=True))
    for layer in _list_skip_layers(difix):
        update = sum(
            scale * compute_lora_update(*get_factors(layer, name)) for name, scale in _DECODER_LORA_SCALES.items()
        )
        converted[f"{layer}.weight"] = tensors[f"{_to_stored_name(layer)}.base_layer.weight"].float() + update
    return Adapter(
        tensors=converted,
        variant=variant,
        size=_IMAGE_SIZES[variant],
        backbone=difix.provenance._asdict(),
        unet_rank=_UNET_RANKS[variant],
        decoder_rank=3 * _DECODER_RANK,
        source=f"A file in AvatarMix's format ({_FORMAT_NAME})",
        licence=f"Non-commercial. {difix.provenance.licence}",
        digest=hash_file(path),
    )


def write_avatarmix_file(adapter: Adapter, difix: Pretrained, path: Path, overwrite: bool = False) -> None:
    """Write an adapter in AvatarMix's format.

    Args:
        adapter: An adapter with the paper's ranks for its variant.
        difix: The loaded `nvidia/difix` backbone, which `adapter` was trained on.
        path: The output file.
        overwrite: Whether to replace an existing file.
    """
    unet_rank = _UNET_RANKS[adapter.variant]
    if not difix.merged_lora or (adapter.unet_rank, adapter.decoder_rank) != (unet_rank, _DECODER_RANK):
        raise SplatwearError(
            f"AvatarMix's format supports {adapter.variant} only on {DIFIX} with unet_rank {unet_rank} and "
            f"decoder_rank {_DECODER_RANK}, got {difix.provenance.name} with ranks {adapter.unet_rank} and "
            f"{adapter.decoder_rank}."
        )
    # The skip convolutions' full weights are stored, so their LoRAs remain zero.
    layout = create_avatarmix_layout(difix, adapter.variant)
    stored = {name: torch.zeros(placeholder.shape) for name, placeholder in layout.items()}
    for layer in find_lora_layers(difix.backbone):
        down, up = (adapter.tensors[name] for name in get_lora_names(layer))
        if layer.startswith("unet."):
            loras = {"unet_swapfix": (down, up)}
        else:
            difix_down, difix_up = difix.merged_lora[layer]
            loras = {
                "vae_skip": (difix_down, difix_up * DIFIX_LORA_SCALE / _DECODER_LORA_SCALES["vae_skip"]),
                "vae_swapfix": (down, up * DECODER_SCALE / _DECODER_LORA_SCALES["vae_swapfix"]),
            }
        for name, factors in loras.items():
            stored.update(zip(_get_stored_lora_names(layer, name), factors, strict=True))
    for layer in _list_skip_layers(difix):
        stored[f"{_to_stored_name(layer)}.base_layer.weight"] = adapter.tensors[f"{layer}.weight"]
    metadata = {
        "format": _FORMAT_NAME,
        "variant": adapter.variant,
        "base_model": DIFIX,
        "base_revision": str(load_registry()[DIFIX].revision),
    }
    contiguous = {name: tensor.float().contiguous() for name, tensor in stored.items()}
    write_bytes(path, safetensors.torch.save(contiguous, metadata), overwrite)


def create_avatarmix_layout(difix: Pretrained, variant: Variant) -> dict[str, Tensor]:
    """Return tensors with the names and shapes that a `variant` file for `difix` must contain. Ignore their values."""
    layout: dict[str, Tensor] = {}
    for layer in (*find_lora_layers(difix.backbone), *_list_skip_layers(difix)):
        weight = difix.backbone.get_parameter(f"{layer}.weight")
        if layer.startswith("unet."):
            ranks = {"unet_swapfix": _UNET_RANKS[variant]}
        else:
            ranks = dict.fromkeys(_DECODER_LORA_SCALES, _DECODER_RANK)
        for name, rank in ranks.items():
            layout.update(zip(_get_stored_lora_names(layer, name), create_lora_placeholders(weight, rank), strict=True))
        if layer.startswith("skips."):
            layout[f"{_to_stored_name(layer)}.base_layer.weight"] = weight
    return layout


def _list_skip_layers(difix: Pretrained) -> list[str]:
    return [f"skips.{index}" for index in range(len(difix.backbone.skips))]


def _to_stored_name(layer: str) -> str:
    """Convert a layer's name in `Backbone` to its name in AvatarMix's files."""
    return "pipe_" + re.sub(r"^skips\.(\d)", lambda match: f"vae.decoder.skip_conv_{int(match[1]) + 1}", layer)


def _get_stored_lora_names(layer: str, lora_name: str) -> tuple[str, str]:
    return get_lora_names(_to_stored_name(layer), lora_name)
