"""Read bytes from paths and URLs. This uses fsspec, because WebDataset's own opener passes URLs to a shell."""

import time
from collections.abc import Callable
from typing import IO

import fsspec
from fsspec.implementations.http import HTTPFileSystem

from splatwear.utils.errors import SplatwearError

RETRY_DELAYS_SECONDS = (0.1, 0.5, 2.0, 8.0)  # One delay before each retry.


def open_stream(url: str) -> IO[bytes]:
    """Open the path or URL `url` for sequential reading."""
    filesystem, path = _resolve_url(url)
    # With block_size=0, HTTP uses one request without ranges, which every server supports.
    return filesystem.open(path, "rb", block_size=0)


def read_range(url: str, start: int, end: int) -> bytes:
    """Return the bytes [`start`, `end`) of the file at `url`, or the whole file if its server ignores ranges."""
    filesystem, path = _resolve_url(url)
    if isinstance(filesystem, HTTPFileSystem):
        # With `start` and `end`, fsspec would discard the response of a server that ignores ranges.
        return filesystem.cat_file(path, headers={"Range": f"bytes={start}-{end - 1}"})
    return filesystem.cat_file(path, start=start, end=end)


def list_shards(directory_url: str) -> list[str]:
    """Return the sorted URLs of the `*.tar` files in the object store's directory `directory_url`."""
    filesystem, path = _resolve_url(directory_url)
    return [filesystem.unstrip_protocol(name) for name in sorted(filesystem.glob(f"{path.rstrip('/')}/*.tar"))]


def read_with_retries[T](url: str, read: Callable[[], T]) -> T:
    """Return the result of `read`, and convert its final failure to a `SplatwearError` that names the shard.

    Args:
        url: The shard's path or URL. Only a URL is retried, after each of `RETRY_DELAYS_SECONDS`.
        read: Reads from `url`. It is not retried after a `SplatwearError`, `MemoryError` or `ImportError`.
    """
    remaining_delays = list(RETRY_DELAYS_SECONDS if "://" in url else ())
    while True:
        try:
            return read()
        except SplatwearError, MemoryError:
            raise
        except Exception as error:  # Each store's client has its own exception types.
            if not remaining_delays or isinstance(error, ImportError):
                cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
                raise SplatwearError(
                    f"The shard {url} cannot be read ({cause}). Check its path, or write it again."
                ) from error
            time.sleep(remaining_delays.pop(0))


def _resolve_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the filesystem of `url` and the path within it. A string without `://` is a literal local path."""
    return fsspec.url_to_fs(url) if "://" in url else (fsspec.filesystem("file"), url)
