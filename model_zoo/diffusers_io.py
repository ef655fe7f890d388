"""Strict loading of the components of a diffusers repository.

In every function, `repository` is the Hub repository that error messages name as the source of a valid copy.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import CLIPTokenizer

from splatwear.utils.errors import SplatwearError


def check_files_exist(directory: Path, patterns: Iterable[str], repository: str) -> None:
    """Raise unless each of the glob `patterns` has a match in `directory`."""
    if missing := [pattern for pattern in patterns if not any(directory.glob(pattern))]:
        raise SplatwearError(f"{directory} is missing {', '.join(missing)}. Copy all files of {repository} there.")


def read_config(path: Path, repository: str) -> dict[str, Any]:
    """Parse the JSON config at `path`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise SplatwearError(f"{path} is not valid JSON ({error}). Download it again from {repository}.") from error


def load_tokenizer(directory: Path, repository: str) -> Any:
    """Load the `CLIPTokenizer` in `directory`."""
    try:
        return CLIPTokenizer.from_pretrained(directory)
    # The tokenizers library raises the base `Exception` class.
    except Exception as error:
        raise SplatwearError(
            f"The tokenizer in {directory} cannot be read. Download it again from {repository}."
        ) from error


def load_encoder(model_class: Any, directory: Path, repository: str, dtype: torch.dtype = torch.float32) -> Any:
    """Load a frozen transformers model of `model_class` from `directory`, in `dtype`.

    A missing weight is an error. By default, transformers would initialize it randomly.
    """
    description = f"The {directory.name.replace('_', ' ')} in {directory.parent}"
    remedy = f"Download it again from {repository}."
    try:
        encoder, loading_info = model_class.from_pretrained(
            directory, use_safetensors=True, output_loading_info=True, dtype=dtype
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise SplatwearError(f"{description} cannot be read. {remedy}") from error
    if loading_info["missing_keys"]:
        raise SplatwearError(f"{description} is missing {min(loading_info['missing_keys'])}. {remedy}")
    return encoder.requires_grad_(False)
