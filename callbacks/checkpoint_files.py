"""Checkpoint files: written atomically, versioned, and read with `weights_only`."""

import io
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from splatwear.callbacks.run_directory import stage_run_directory
from splatwear.utils.errors import SplatwearError, check_format_version
from splatwear.utils.files import check_file_exists, is_url, write_atomically

FORMAT_VERSION = 1
LAST_CHECKPOINT = "checkpoints/last.ckpt"
_VERSION_KEY = "splatwear_format_version"
_READ_ERRORS = (
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    LookupError,
    AttributeError,
    ValueError,
)


class CheckpointFiles(TorchCheckpointIO):
    """Replaces Lightning's writer, which moves a file from the temporary directory and can leave it truncated."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        # ModelCheckpoint's state is the run's absolute paths, which no other run needs and a shared file would leak.
        states = {key: state for key, state in checkpoint.get("callbacks", {}).items() if "ModelCheckpoint" not in key}
        content = io.BytesIO()
        torch.save(checkpoint | {"callbacks": states, _VERSION_KEY: FORMAT_VERSION}, content)
        directory, name = os.path.split(path)
        with (
            stage_run_directory(directory) as local_directory,
            write_atomically(local_directory / name) as temporary,
            temporary.open("wb") as file,
        ):
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = True) -> dict[str, Any]:
        return read_checkpoint(path)


def read_checkpoint(path: Path | str) -> dict[str, Any]:
    """Read and verify the checkpoint at a local `path` or an fsspec URL. Its tensors are on the CPU."""
    if is_url(path):
        filesystem, remote_path = fsspec.url_to_fs(path)
        file: Any = io.BytesIO(filesystem.cat_file(remote_path))
    else:
        check_file_exists(Path(path))
        file = Path(path).open("rb")  # noqa: SIM115 (closed below)
    try:
        with file:
            # PyTorch writes checksums, but does not verify them.
            if (corrupt_member := zipfile.ZipFile(file).testzip()) is not None:
                raise zipfile.BadZipFile(corrupt_member)
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        # A Trainer without `with_safeguards` writes the same layout, but no version.
        check_format_version(path, checkpoint.get(_VERSION_KEY, 1), FORMAT_VERSION)
        checkpoint["state_dict"]
    except _READ_ERRORS as error:
        raise SplatwearError(
            f"{path} is damaged, or contains more than tensors and primitive values. "
            "Pass a file from a run's checkpoints directory."
        ) from error
    return checkpoint


def last_checkpoint(trainer: Trainer) -> Path | str | None:
    """Return the newest checkpoint among the runs of the same name as `trainer`'s. In an object store, it is a URL."""
    return find_last_checkpoint(str(getattr(trainer.logger, "root_dir", None) or trainer.default_root_dir))


def find_last_checkpoint(root: str) -> Path | str | None:
    """Return the newest checkpoint of the run in the directory or URL `root`, or of the runs directly below it."""
    patterns = LAST_CHECKPOINT, f"*/{LAST_CHECKPOINT}"
    if is_url(root):
        filesystem, remote_root = fsspec.url_to_fs(root)
        names = [name for pattern in patterns for name in filesystem.glob(f"{remote_root}/{pattern}")]
        return filesystem.unstrip_protocol(max(names, key=filesystem.modified)) if names else None
    paths = [path for pattern in patterns for path in Path(root).glob(pattern)]
    return max(paths, key=lambda path: (path.stat().st_mtime_ns, path), default=None)
