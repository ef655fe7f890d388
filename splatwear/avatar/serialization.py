"""The container of an `.avatar` file: safetensors with a versioned JSON header. See docs/avatar-file.md."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_file_exists

FORMAT_VERSION = 2
_HEADER_KEY = "splatwear.avatar"


class AvatarRecord(NamedTuple):
    """The JSON `header` and the named `tensors` of an `.avatar` file."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]


def is_avatar_file(path: Path) -> bool:
    """Return whether `path` has the suffix `.avatar`, in any case. The file need not exist."""
    return path.suffix.lower() == ".avatar"


def encode_record(record: AvatarRecord, error_prefix: str) -> bytes:
    """Serialize a record, whose header must include its format `version`.

    Args:
        record: The header and the tensors, which may be on any device.
        error_prefix: The text that precedes a tensor's name in an error message, such as "The avatar's".

    Raises:
        SplatwearError: A tensor contains NaN or infinite values.
    """
    # safetensors rejects tensors that share memory, so each is copied.
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in record.tensors.items()
    }
    _check_finite(tensors, error_prefix)
    return safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(record.header)})


@contextmanager
def open_record(path: Path) -> Iterator[AvatarRecord]:
    """Read the `.avatar` file at `path`, and yield its record with float32 and int64 tensors.

    Decode the record inside the `with` block, where a missing key or an invalid value is reported as a damaged file.

    Raises:
        SplatwearError: The file is missing, is damaged or has a newer format version.
    """
    check_file_exists(path)
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            if header["version"] > FORMAT_VERSION:
                raise SplatwearError(
                    f"{path} has format version {header['version']}, but the latest supported version is "
                    f"{FORMAT_VERSION}. Upgrade Splatwear."
                )
            stored_tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors = {
            name: tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64, copy=True)
            for name, tensor in stored_tensors.items()
        }
        _check_finite(tensors, f"{path} is damaged: its")
        yield AvatarRecord(header, tensors)
    except (SafetensorError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise SplatwearError(
            f"{path} is damaged or is not an avatar ({type(error).__name__}: {error}). Import the scan again."
        ) from error


def _check_finite(tensors: dict[str, Tensor], error_prefix: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise SplatwearError(f"{error_prefix} {name} tensor contains NaN or infinite values.")
