"""The directory of a run's results, which is local or in an object store."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec
from lightning import Trainer

from splatwear.utils.files import is_url, write_bytes


def get_run_directory(trainer: Trainer) -> str:
    """Return a path or an fsspec URL. Call it on every rank: Lightning broadcasts the name from rank zero."""
    return str(trainer.log_dir or trainer.default_root_dir)


@contextmanager
def stage_run_directory(run_directory: str) -> Iterator[Path]:
    """Yield a local directory to write into. For a URL it is temporary, and is uploaded if the block succeeds."""
    if not is_url(run_directory):
        yield Path(run_directory)
        return
    filesystem, root = fsspec.url_to_fs(run_directory)
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
        for path in filter(Path.is_file, Path(name).rglob("*")):
            destination = f"{root}/{path.relative_to(name).as_posix()}"
            filesystem.makedirs(destination.rpartition("/")[0], exist_ok=True)
            filesystem.put_file(str(path), destination)


def write_run_file(run_directory: str, name: str, content: bytes) -> None:
    """Write `content` atomically to the relative path `name`, replacing any earlier file."""
    with stage_run_directory(run_directory) as directory:
        write_bytes(directory / name, content, overwrite=True)
