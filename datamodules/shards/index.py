"""The index of a shard: each sample's byte range and checksum, which allow random access."""

import json
import tarfile
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import IO, NamedTuple

from webdataset.tariterators import base_plus_ext

from splatwear.utils.errors import check_format_version

FORMAT_VERSION = 1
END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_INDEX_MEMBER_NAME = "__splatwear__"  # WebDataset's readers skip names of this form.


class ShardIndex(NamedTuple):
    """The byte ranges and checksums of a shard's samples. The field names are keys of the stored index.

    Attributes:
        offsets: Sample i occupies the bytes from `offsets[i]` up to `offsets[i + 1]`.
        checksums: For each sample, the sum of the CRC-32s of its files.
    """

    offsets: list[int]
    checksums: list[int]

    def encode_tar_member(self) -> bytes:
        """Return the index as a tar member to prepend to the samples. Stored offsets are relative to its end."""
        content = json.dumps({"format_version": FORMAT_VERSION, **self._asdict()}).encode()
        member = tarfile.TarInfo(_INDEX_MEMBER_NAME)
        member.size = len(content)
        padding = bytes(-len(content) % tarfile.BLOCKSIZE)
        return member.tobuf() + content + padding


def read_index(file: IO[bytes], url: str) -> ShardIndex:
    """Return a shard's index, with offsets from the start of the file.

    A shard that another tool wrote has no stored index, so it is read to its end to compute one.

    Args:
        file: The shard, positioned at its start. It need not be seekable.
        url: The shard's path or URL, for error messages.

    Raises:
        ValueError: The shard is truncated, or the files of a sample are not contiguous.
        SplatwearError: The stored index has an unsupported format version.
    """
    stream = _TailTrackingStream(file)
    with tarfile.open(fileobj=stream, mode="r|") as tar:  # type: ignore[call-overload]
        files = ((member, tar.extractfile(member).read()) for member in tar if member.isfile())
        if (first_file := next(files, None)) is None:
            return ShardIndex([0], [])
        first_member, first_content = first_file
        if first_member.name == _INDEX_MEMBER_NAME:
            header = json.loads(first_content)
            check_format_version(f"The shard {url}", header["format_version"], FORMAT_VERSION)
            index = ShardIndex([tar.offset + offset for offset in header["offsets"]], header["checksums"])
            if (getattr(file, "size", None) or index.offsets[-1]) < index.offsets[-1]:
                raise ValueError("it is truncated")
            return index
        start_offsets, checksums = _scan_samples(chain([first_file], files))
        end_offset = tar.offset
    while stream.read(tarfile.RECORDSIZE):
        pass
    if stream.byte_count < end_offset + len(END_OF_TAR) or stream.tail != END_OF_TAR:
        raise ValueError("it is truncated")
    return ShardIndex([*start_offsets, end_offset], checksums)


def _scan_samples(files: Iterator[tuple[tarfile.TarInfo, bytes]]) -> tuple[list[int], list[int]]:
    """Group `files` by WebDataset key, and return the samples' start offsets and checksums."""
    start_offset_by_key: dict[str, int] = {}
    checksums = []
    current_key = None
    for member, content in files:
        if (key := base_plus_ext(member.name)[0]) is None:
            continue
        if key != current_key:
            if start_offset_by_key.setdefault(key, member.offset) != member.offset:
                raise ValueError(f"the files of sample {key} are not contiguous")
            checksums.append(0)
            current_key = key
        checksums[-1] += zlib.crc32(content)
    return list(start_offset_by_key.values()), checksums


class _TailTrackingStream:
    """Count the bytes read from `file` and keep the last ones, to verify the end-of-archive marker.

    `tarfile` does not distinguish a truncation between two members from the end of the archive.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.byte_count = 0
        self.tail = b""

    def read(self, size: int) -> bytes:
        """Read up to `size` bytes."""
        content = self._file.read(size)
        self.byte_count += len(content)
        self.tail = (self.tail + content)[-len(END_OF_TAR) :]
        return content
