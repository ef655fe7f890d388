"""Find WebDataset shards, and read their samples in any order."""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import webdataset
from webdataset.tariterators import group_by_keys, tar_file_expander

from splatwear.datamodules.shards.index import END_OF_TAR, ShardIndex, read_index
from splatwear.datamodules.shards.storage import list_shards, open_stream, read_range, read_with_retries
from splatwear.utils.cache import compute_cache_key, get_cache_directory, get_or_build_cached
from splatwear.utils.errors import SplatwearError

# This file exists in a directory while `splatwear pairs` renames its shards to their final names.
INCOMPLETE_MARKER = ".unfinished"


class Splits(NamedTuple):
    """The paths or URLs of the training shards and of the held-out shards."""

    train: list[str]
    val: list[str]


class Shard:
    """Random access to the encoded samples of the shard at the path or URL `url`.

    A sample is a dict that maps each file's extension to its bytes, with WebDataset's `__key__` and `__url__`. Each
    access is one range read, verified against the index's checksum. If the server ignores ranges, the shard is
    downloaded to the cache once.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.index = read_with_retries(url, self._read_index)
        if not self.index.checksums:
            raise SplatwearError(f"The shard {url} is empty. Write it again.")
        self._cache_entry_name = f"downloads/{compute_cache_key(url, self.index)}.tar"

    def __len__(self) -> int:
        return len(self.index.checksums)

    def __getitem__(self, sample_index: int) -> dict[str, Any]:
        return read_with_retries(self.url, partial(self._read_sample, sample_index))

    def _read_index(self) -> ShardIndex:
        with open_stream(self.url) as file:
            return read_index(file, self.url)

    def _read_sample(self, sample_index: int) -> dict[str, Any]:
        cached_path = get_cache_directory() / self._cache_entry_name
        try:
            return self._read_sample_from(str(cached_path) if cached_path.exists() else self.url, sample_index)
        except ValueError, tarfile.TarError:
            # Restoring a corrupt shard changes neither its index nor the cache key, so the copy must be evicted.
            cached_path.unlink(missing_ok=True)
            raise

    def _read_sample_from(self, source_url: str, sample_index: int) -> dict[str, Any]:
        start, end = self.index.offsets[sample_index : sample_index + 2]
        content = read_range(source_url, start, end)
        if len(content) > self.index.offsets[-1]:
            # The server sent the whole shard, and would do so again for every sample.
            shard_content = content
            content = shard_content[start:end]
            get_or_build_cached(self._cache_entry_name, lambda path: path.write_bytes(shard_content))
        files = tar_file_expander([{"url": self.url, "stream": io.BytesIO(content + END_OF_TAR)}])
        sample: dict[str, Any] = next(group_by_keys(files), {})
        checksum = sum(zlib.crc32(value) for value in sample.values() if isinstance(value, bytes))
        if checksum != self.index.checksums[sample_index]:
            raise ValueError(f"sample {sample_index} is corrupt")
        return sample


def read_shard(url: str) -> Iterator[dict[str, Any]]:
    """Return an iterator over the encoded samples of the shard at the path or URL `url`, in order."""
    shard = Shard(url)
    return (shard[sample_index] for sample_index in range(len(shard)))


def find_shards(location: str) -> Splits:
    """Return the shards named `train-*` and `val-*` at `location`. Raise `SplatwearError` unless both kinds exist.

    Args:
        location: A local directory, a directory in an object store, or a brace pattern of paths or URLs.
    """
    if Path(location).is_dir():
        if Path(location, INCOMPLETE_MARKER).exists():
            raise SplatwearError(f"Writing the shards in {location} was interrupted. Run splatwear pairs again.")
        urls = [str(path) for path in sorted(Path(location).glob("*.tar"))]
    elif "://" in location and not re.search(r"\.tar\b", location):
        urls = read_with_retries(location, partial(list_shards, location))
    else:
        try:
            urls = webdataset.shardlists.expand_urls(location)
        except (ValueError, AssertionError) as error:
            raise SplatwearError(
                f"{location} is neither a directory nor a brace pattern ({error}). Check the path."
            ) from error
    splits = Splits(*([url for url in urls if Path(url).name.startswith(f"{split}-")] for split in Splits._fields))
    if not all(splits):
        raise SplatwearError(
            f"{location} must contain both train-*.tar and val-*.tar shards. "
            "Pass a directory that splatwear pairs wrote."
        )
    return splits
