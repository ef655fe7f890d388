"""Resolve a name to weights: a registry entry, a file, a directory, a training run or a Hub repository."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml

from splatwear.utils.cache import hash_file
from splatwear.utils.errors import SplatwearError
from splatwear.utils.hub import download_repository, resolve_weights

COMPACT = "compact"
DIFIX = "nvidia/difix"
# The name of each kind of weights file in a run directory or a Hub repository.
FILE_NAMES = {
    "adapter": "adapter.safetensors",
    "backbone": "compact.safetensors",
    "seamfix": "seamfix.safetensors",
    "fullbodyfix": "fullbodyfix.safetensors",
}
_PACKAGE_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class RegistryEntry:
    """One model in `zoo.yaml`.

    Args:
        name: Registry key. For a model on the Hub, it is the repository ID.
        architecture: Description of the network.
        data: Description of the training data.
        licence: License of the weights.
        note: Purpose and limitations, for the model card.
        backbone: For an adapter, the name of the backbone that it was trained on.
        revision: Pinned commit of the Hub repository, or None for a model that is bundled with the package.
        files: Glob patterns of the files to download from the repository.
        sha256: Checksum of the bundled file or of the first of `files`. None disables verification.
        scores: Metrics on held-out subjects, by the names that training logs.
    """

    name: str
    architecture: str
    data: str
    licence: str
    note: str
    backbone: str | None = None
    revision: str | None = None
    files: list[str] = field(default_factory=list)
    sha256: str | None = None
    scores: dict[str, float] = field(default_factory=dict)

    def resolve_path(self, option: str) -> Path:
        """Return the bundled file or the downloaded directory, after verifying its checksum.

        Args:
            option: The command-line option that accepts a local copy, for the error message if the download fails.
        """
        if self.revision is None:
            path = weights_file = _PACKAGE_DIRECTORY / "weights" / f"{self.name}.safetensors"
        else:
            path = download_repository(self.name, self.files, option, self.revision)
            weights_file = path / self.files[0]
        if self.sha256 not in (None, hash_file(weights_file)):
            raise SplatwearError(
                f"{weights_file} does not match the checksum of {self.name}. Download or install it again."
            )
        return path


@cache
def load_registry() -> dict[str, RegistryEntry]:
    """Return the entries of `zoo.yaml`, by name."""
    models = yaml.safe_load((_PACKAGE_DIRECTORY / "zoo.yaml").read_bytes())
    return {name: RegistryEntry(name, **properties) for name, properties in models.items()}


def locate_weights(name: str | Path, option: str) -> Path:
    """Return the local file or directory for a name, downloading it if necessary.

    Args:
        name: A registry name, a local path or `owner/name[@revision]`, tried in that order. A `Path` is never a
            registry name.
        option: The command-line option that `name` was passed to, for error messages.
    """
    if isinstance(name, str) and name in load_registry():
        return load_registry()[name].resolve_path(option)
    return resolve_weights(str(name), [*FILE_NAMES.values(), *load_registry()[DIFIX].files], option)


def find_weights_file(path: Path, *kinds: str) -> Path:
    """Select one weights file.

    Args:
        path: A file, which is returned unchanged, or a directory to search.
        kinds: Keys of `FILE_NAMES`, in order of preference. If the directory has none of these files, it must have
            exactly one safetensors file, at its top level or else in its `version_*` subdirectories.
    """
    if not path.is_dir():
        return path
    candidates = [file for kind in kinds if (file := path / FILE_NAMES[kind]).is_file()][:1]
    candidates = candidates or sorted(path.glob("*.safetensors")) or sorted(path.glob("version_*/*.safetensors"))
    if len(candidates) != 1:
        names = "".join(f"; {file.relative_to(path)}" for file in candidates[:5])
        raise SplatwearError(f"{path} contains {len(candidates)} weights files{names}. Pass the path of one file.")
    return candidates[0]
