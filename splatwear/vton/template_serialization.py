"""Encoding garment templates as tensors, so that a checkpoint can contain them.

Per-Gaussian parameters are valid only for the same Gaussians, and rebuilding a template on another machine or with
another version could position those differently.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch

from splatwear.avatar.avatar import Avatar, encode_avatar
from splatwear.garments.template import GarmentTemplate


def encode_template(template: GarmentTemplate) -> dict[str, Any]:
    """Return the checkpoint entry of `template`: its avatar file as a uint8 tensor, and its trainable count."""
    content = bytearray(encode_avatar(template.avatar, "The garment template's"))
    return {"avatar": torch.frombuffer(content, dtype=torch.uint8), "new": template.trainable_count}


def decode_template(encoded: dict[str, Any]) -> GarmentTemplate:
    """Restore a template from `encoded`, which `encode_template` returned."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "template.avatar"
        path.write_bytes(encoded["avatar"].cpu().numpy().tobytes())
        return GarmentTemplate(Avatar.load(path), encoded["new"])
