"""Download, upload and convert weights: `splatwear zoo`."""

from dataclasses import replace
from pathlib import Path

import huggingface_hub

from splatwear.model_zoo.adapter import Adapter
from splatwear.model_zoo.avatarmix_format import write_avatarmix_file
from splatwear.model_zoo.loading import load_adapter, load_backbone
from splatwear.model_zoo.model_card import format_model_card
from splatwear.model_zoo.registry import FILE_NAMES, RegistryEntry, find_weights_file, load_registry, locate_weights
from splatwear.model_zoo.weights_io import read_header, read_kind
from splatwear.utils.cache import hash_file
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_output_path

_MODEL_CARD_NOTE = "Trained with Splatwear, which loads it by this repository's name."


def pull_weights(name: str) -> Path:
    """Download weights into huggingface_hub's cache for offline use, and return their local path.

    Args:
        name: A name from the zoo, or a Hub repository as `owner/name[@revision]`.
    """
    return locate_weights(name, "the option that selects the weights")


def push_weights(weights: str | Path, repository: str, public: bool = False, overwrite: bool = False) -> str:
    """Upload an adapter or a compact backbone with a model card to the Hugging Face Hub, and return the commit hash.

    Args:
        weights: A name from the zoo, a file, a directory, a run or a Hub repository.
        repository: The destination, as `owner/name`. It is created if it does not exist.
        public: Create a public repository, or allow the upload to one. By default the repository must be private.
        overwrite: Replace the weights and the model card if the repository already contains them.
    """
    path = find_weights_file(locate_weights(weights, "zoo push"), "adapter", "backbone")
    if (kind := str(read_kind(path))) not in ("adapter", "backbone"):
        raise SplatwearError(f"{path} is not a Splatwear adapter or backbone. Pass one that a training run exported.")
    entry = replace(_get_or_create_entry(path, kind), name=repository)
    hub = huggingface_hub.HfApi()
    files = {FILE_NAMES[kind]: path.read_bytes(), "README.md": format_model_card(entry).encode()}
    try:
        repository = hub.create_repo(repository, private=not public, exist_ok=True).repo_id
        # An existing repository keeps its visibility, regardless of `private`.
        if not public and not hub.model_info(repository).private:
            raise SplatwearError(
                f"{repository} is public. Pass --public to upload there, or choose another repository."
            )
        if not overwrite and (existing_files := files.keys() & hub.list_repo_files(repository)):
            raise SplatwearError(
                f"{repository} already contains {min(existing_files)}. Choose another repository or pass --overwrite."
            )
        operations = [huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()]
        return hub.create_commit(repository, operations, commit_message=f"Add a Splatwear {kind}").oid
    except SplatwearError:
        raise
    # huggingface_hub propagates its HTTP library's exceptions, which have no base class in common with its own.
    except Exception as error:
        raise SplatwearError(
            f"Could not upload to {repository} ({type(error).__name__}). Check the name, and log in with hf auth login."
        ) from error


def export_weights(weights: str | Path, out: Path | str, backbone: str | None = None, overwrite: bool = False) -> None:
    """Write a Difix adapter in the format that AvatarMix's published code reads.

    Args:
        weights: A name from the zoo, a file, a directory, a run or a Hub repository.
        out: The output file, which must end in `.safetensors`.
        backbone: A local copy of the adapter's backbone.
        overwrite: Replace `out` if it exists.
    """
    check_output_path(out := Path(out), overwrite, ".safetensors")
    adapter, pretrained = load_adapter(weights, lambda backbone_name: load_backbone(backbone or backbone_name))
    write_avatarmix_file(adapter, pretrained, out, overwrite)


def _get_or_create_entry(path: Path, kind: str) -> RegistryEntry:
    """Return the zoo's entry with the checksum of `path`, or create an entry from the file's header."""
    digest = hash_file(path)
    if matches := [entry for entry in load_registry().values() if entry.sha256 == digest]:
        return matches[0]
    if kind == "backbone":
        header = read_header(path, kind, {"source", "licence"})
        return RegistryEntry(
            path.name,
            "A small backbone with Difix's architecture",
            header["source"],
            header["licence"],
            _MODEL_CARD_NOTE,
            sha256=digest,
            scores=header.get("scores", {}),
        )
    adapter = Adapter.load(path)
    return RegistryEntry(
        path.name,
        f"{adapter.variant} adapter, with LoRAs of rank {adapter.unet_rank} and {adapter.decoder_rank}",
        adapter.source,
        f"{adapter.licence} for the backbone; the terms of the training data may also apply",
        _MODEL_CARD_NOTE,
        f"{adapter.backbone['name']} (digest {adapter.backbone['digest'][:12]})",
        sha256=digest,
        scores=adapter.scores,
    )
