"""Store the refiners' training pairs in shards.

A sample has the files `KEY.degraded.png`, `KEY.target.png`, `KEY.region.png` and `KEY.json`.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from splatwear.datamodules.batches import RefinerBatch
from splatwear.datamodules.shards.writer import write_samples
from splatwear.formats.images import decode_png, encode_png
from splatwear.utils.errors import SplatwearError

_IMAGE_EXTENSIONS = ("degraded.png", "target.png", "region.png")


def write_pair_shard(path: Path, pairs: Iterable[tuple[RefinerBatch, dict[str, Any]]]) -> None:
    """Write a shard at `path`. Each of `pairs` is an unbatched pair and its JSON-serializable metadata."""
    write_samples(path, (_encode_pair(pair, metadata) for pair, metadata in pairs))


def decode_pair(sample: dict[str, Any]) -> RefinerBatch:
    """Decode a shard's `sample` to an unbatched pair. Raise `SplatwearError` if an image is missing or invalid."""
    try:
        degraded, target, region = (decode_png(sample[extension]) for extension in _IMAGE_EXTENSIONS)
        if not degraded.shape == target.shape == region.shape:
            raise ValueError("its images differ in size")
    except (KeyError, OSError, ValueError) as error:
        raise SplatwearError(
            f"Sample {sample['__key__']} of {sample['__url__']} is not a valid pair ({error!r}). Write the shard again."
        ) from error
    return RefinerBatch(degraded, target, region[:1])


def _encode_pair(pair: RefinerBatch, metadata: dict[str, Any]) -> dict[str, bytes | dict]:
    images = map(encode_png, (pair.degraded, pair.target, pair.region))
    return {"json": metadata, **dict(zip(_IMAGE_EXTENSIONS, images, strict=True))}
