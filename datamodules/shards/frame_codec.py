"""Store AvatarVTON's frames in shards.

A sample has three files. `KEY.rgb.png` is the image over black, `KEY.masks.png` has the alpha in its red channel and
the try-on region in its green channel, and `KEY.json` contains the other fields of `Frame`.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from splatwear.datamodules.shards.reader import read_shard
from splatwear.datamodules.shards.writer import write_samples
from splatwear.formats.images import decode_png, encode_png
from splatwear.vton.frames import Frame

_JSON_FIELDS = Frame._fields[2:]  # All but `rgba` and `region`.


def write_frames(path: Path, frames: Iterable[Frame]) -> None:
    """Write the unbatched `frames` as a shard at `path`. Images are quantized to 8 bits."""
    write_samples(path, map(_encode_frame, frames))


def decode_frame(sample: dict[str, Any]) -> Frame:
    """Decode a shard's `sample` to an unbatched frame."""
    masks = decode_png(sample["masks.png"])
    metadata = json.loads(sample["json"])
    rgba = torch.cat([decode_png(sample["rgb.png"]), masks[:1]])
    return Frame(rgba, masks[1:2], *(torch.tensor(metadata[name]) for name in _JSON_FIELDS))


def read_frames(paths: Iterable[Path | str]) -> Iterator[Frame]:
    """Return an iterator over the decoded frames of the shards at `paths`, in order."""
    return (decode_frame(sample) for path in paths for sample in read_shard(str(path)))


def _encode_frame(frame: Frame) -> dict[str, bytes | dict]:
    return {
        "rgb.png": encode_png(frame.rgba[:3]),
        "masks.png": encode_png(torch.cat([frame.rgba[3:], frame.region, 0 * frame.region])),
        "json": {name: getattr(frame, name).tolist() for name in _JSON_FIELDS},
    }
