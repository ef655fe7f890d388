"""Splatwear's weights format: safetensors with a JSON header in the metadata, loaded strictly."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_file_exists, write_bytes

FORMAT_VERSION = 1
_HEADER_KEY = "splatwear"


def write_weights(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any], overwrite: bool
) -> None:
    """Write a weights file atomically.

    Args:
        path: The output file.
        kind: The type of content, such as `adapter`, which `read_header` checks.
        tensors: The weights by name, on any device.
        header: JSON-serializable fields to store with `kind` and the format version.
        overwrite: Whether to replace an existing file.
    """
    metadata = {_HEADER_KEY: json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **header})}
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(contiguous, metadata), overwrite)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read all tensors of the safetensors file at `path` onto the CPU."""
    with _open_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


def read_metadata(path: Path) -> dict[str, str]:
    """Read the raw metadata of the safetensors file at `path`."""
    with _open_safetensors(path) as file:
        return file.metadata() or {}


def read_kind(path: Path) -> str | None:
    """Return the `kind` that the file at `path` was written with, or None if it has no Splatwear header."""
    return _parse_header(path).get("kind")


def read_header(path: Path, kind: str, required_fields: set[str]) -> dict[str, Any]:
    """Read the header at `path`. Raise unless it has this `kind`, the current version and all `required_fields`."""
    header = _parse_header(path)
    if header.get("kind") != kind:
        raise SplatwearError(f"{path} is not a Splatwear {kind} file. Pass a file that a training run exported.")
    if (version := header.get("format_version")) != FORMAT_VERSION:
        raise SplatwearError(f"{path} has format version {version}, not {FORMAT_VERSION}. Upgrade Splatwear.")
    if missing := required_fields - header.keys():
        raise SplatwearError(f"The header of {path} is missing {', '.join(sorted(missing))}. Export the file again.")
    return header


def check_same_tensors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], path: Path) -> None:
    """Raise unless `actual`, read from `path`, has exactly the names and shapes of `expected`."""
    common_names = actual.keys() & expected.keys()
    mismatches = {
        "missing": expected.keys() - actual.keys(),
        "unexpected": actual.keys() - expected.keys(),
        "with the wrong shape": {name for name in common_names if actual[name].shape != expected[name].shape},
    }
    summary = "; ".join(f"{len(names)} {label}, such as {min(names)}" for label, names in mismatches.items() if names)
    if summary:
        raise SplatwearError(f"The tensors in {path} do not match the network ({summary}). Use an unmodified copy.")


def _parse_header(path: Path) -> dict[str, Any]:
    """Return the Splatwear header, or an empty dict if it is absent or malformed."""
    try:
        header = json.loads(read_metadata(path).get(_HEADER_KEY, "null"))
    except json.JSONDecodeError:
        return {}
    return header if isinstance(header, dict) else {}


def _open_safetensors(path: Path) -> Any:
    check_file_exists(path)
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise SplatwearError(
            f"{path} is not a valid safetensors file; it may be truncated or a Git LFS pointer. Download it again."
        ) from error
