"""Path validation, and atomic writes that never expose a partial file."""

import errno
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from splatwear.utils.errors import SplatwearError


def is_url(location: Path | str) -> bool:
    """Whether `location` starts with a URL scheme. `Path` has already collapsed `s3://bucket` to `s3:/bucket`."""
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", str(location)) is not None


def check_local_path(path: Path) -> None:
    """Reject a URL, which would otherwise become a local directory named after its scheme."""
    if is_url(path):
        raise SplatwearError(f"{path} is a URL, but this output must be a local path. Write it locally and upload it.")


def check_file_exists(path: Path) -> None:
    """Raise `SplatwearError` unless `path` is a file."""
    if not path.is_file():
        raise SplatwearError(f"{path} is not a file. Check the path.")


def check_writable(path: Path, overwrite: bool) -> None:
    """Raise `SplatwearError` if `path` is a URL or a directory, or if it exists and `overwrite` is false.

    Call it before slow work as well, to fail early.
    """
    check_local_path(path)
    if path.is_dir():
        raise SplatwearError(f"{path} is a directory. Pass a file path as the output.")
    if path.exists() and not overwrite:
        raise SplatwearError(f"{path} already exists. Choose another name or pass --overwrite.")


@contextmanager
def write_atomically(path: Path, sole_writer: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write a file or a directory to, and rename it to `path` if the block succeeds.

    Args:
        path: The destination. Its parent directories are created.
        sole_writer: No other process writes `path` concurrently. The temporary name is then deterministic, so the
            partial output of a killed process is removed by the next attempt.
    """
    check_local_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    token = uuid.uuid5(uuid.NAMESPACE_URL, ascii(path.name)) if sole_writer else uuid.uuid4()
    temporary_path = path.with_name(f".{token.hex}.partial")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SplatwearError(f"{path} was not written ({error.strerror}). Free some space and run again.") from error
    finally:
        _remove_path(temporary_path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, overwrite: bool = False) -> None:
    """Write `content` to `path` atomically. An existing file requires `overwrite`."""
    check_writable(path, overwrite)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def check_output_path(path: Path, overwrite: bool, *suffixes: str) -> None:
    """Run `check_writable`, and require `path` to end in one of the lowercase `suffixes`, in any letter case."""
    if path.suffix.lower() not in suffixes:
        raise SplatwearError(f"{path} must end in {' or '.join(suffixes)}, which selects the output format.")
    check_writable(path, overwrite)


def read_text(path: Path) -> str:
    """Read `path` as UTF-8 with an optional BOM. Invalid bytes, as in old exporters' comments, become surrogates."""
    return path.read_text("utf-8-sig", "surrogateescape")
