"""The compact backbone format: one fp16 safetensors file with the architecture in its header."""

from pathlib import Path

from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.pretrained import Pretrained, Provenance, assemble_backbone
from splatwear.model_zoo.registry import COMPACT
from splatwear.model_zoo.weights_io import read_header, read_tensors, write_weights
from splatwear.utils.cache import hash_file

_FILE_KIND = "backbone"


def save_compact(
    backbone: Backbone, path: Path, source: str, license_name: str, scores: dict[str, float], overwrite: bool = False
) -> None:
    """Write a backbone's settings and its weights in fp16.

    Args:
        backbone: The network to save.
        path: The output file.
        source: Description of how it was trained.
        license_name: License of the weights.
        scores: Metrics on held-out subjects, by the names that training logs.
        overwrite: Whether to replace an existing file.
    """
    tensors = {name: tensor.half() for name, tensor in backbone.state_dict().items()}
    header = {"settings": backbone.settings, "source": source, "licence": license_name, "scores": scores}
    write_weights(path, _FILE_KIND, tensors, header, overwrite)


def load_compact(path: Path) -> Pretrained:
    """Load the backbone that `save_compact` wrote to `path`, in fp32 on the CPU."""
    header = read_header(path, _FILE_KIND, {"settings", "source", "licence"})
    provenance = Provenance(COMPACT, hash_file(path), header["source"], header["licence"])
    return Pretrained(assemble_backbone(header["settings"], read_tensors(path), path), provenance, {})
