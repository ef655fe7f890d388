"""An on-disk cache whose entries are keyed by a hash of their inputs."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from splatwear.utils.files import check_local_path, write_atomically


def get_cache_directory() -> Path:
    """Return `SPLATWEAR_CACHE` if it is set, and otherwise Splatwear's directory in the user's cache."""
    check_local_path(directory := Path(os.environ.get("SPLATWEAR_CACHE") or platformdirs.user_cache_dir("splatwear")))
    return directory


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_cache_key(*inputs: object) -> str:
    """Return a hash of the JSON-serializable `inputs`, as 24 hexadecimal digits."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def get_or_build_cached(name: str, build: Callable[[Path], object]) -> Path:
    """Return the path of a cache entry, and build the entry first if it is missing.

    Args:
        name: The entry's path relative to the cache directory.
        build: Writes a file or a directory at the path that it is given. Only one process calls it; the others wait.
    """
    path = get_cache_directory() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with write_atomically(path, sole_writer=True) as temporary_path:
                    build(temporary_path)
    return path
