"""Locate pretrained weights on the Hugging Face Hub or in a local copy."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils.tqdm import tqdm

from splatwear.utils.errors import SplatwearError

_REPOSITORY_PATTERN = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?", re.ASCII)
_MAX_ETAG_TIMEOUT_SECONDS = 24 * 3600


class _DelayedProgressBar(tqdm):
    """A progress bar that appears only after one second, so that cached files show none."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1.0})


def resolve_weights(name: str, files: Sequence[str], option: str) -> Path:
    """Return `name` if it is an existing local path, and otherwise download it with `download_repository`.

    Args:
        name: A file, a directory, or a Hub repository as `owner/name[@revision]`.
        files: Glob patterns of the files to download.
        option: The command-line option that `name` came from, for error messages.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.exists():
        return path
    match = _REPOSITORY_PATTERN.fullmatch(name)
    # A mistyped local path must not be sent to the Hub.
    if match is None or path.suffix == ".safetensors" or path.parent.is_dir():
        raise SplatwearError(
            f"There are no weights named {name}. Pass a name from splatwear zoo list, a file, a directory "
            f"or a Hub repository (owner/name) to {option}."
        )
    return download_repository(match["repository"], files, option, match["revision"])


def download_repository(repository: str, files: Sequence[str], option: str, revision: str | None = None) -> Path:
    """Download files of a Hub repository into huggingface_hub's cache, and return the snapshot's directory.

    Args:
        repository: The repository, as `owner/name`.
        files: Glob patterns of the files to download.
        option: The command-line option that accepts a local copy instead, for the error message.
        revision: A commit, branch or tag. The default is the main branch.
    """
    # Users disable this timeout by setting it very high, but above 24 days the HTTP client's poll call overflows. The
    # `etag_timeout` argument cannot limit it, because the environment variable takes precedence.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)
    try:
        directory = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=list(files), tqdm_class=_DelayedProgressBar
        )
    # huggingface_hub propagates its HTTP library's exceptions, which have no base class in common with its own.
    except Exception as error:
        raise SplatwearError(
            f"Could not download {repository} ({type(error).__name__}). "
            f"Copy that Hugging Face repository to a directory and pass its path to {option}."
        ) from error
    return Path(directory)
