"""A backbone with trained weights, and the provenance of those weights."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.weights_io import check_same_tensors
from splatwear.utils.errors import SplatwearError, wrap_read_errors


class Provenance(NamedTuple):
    """The identity of a backbone's weights, which adapters store in their header.

    Args:
        name: `nvidia/difix` or `compact`.
        digest: Hash of the weight files' content, so that a copy at another path is recognized as the same model.
        source: URL of the weights, or a description of how they were trained.
        licence: License of the weights.
    """

    name: str
    digest: str
    source: str
    licence: str

    def check_matches(self, stored: dict[str, str], description: str) -> None:
        """Raise if weights were trained on another backbone. They might load, but would produce incorrect images.

        Args:
            stored: The provenance fields that were stored with the weights.
            description: Identifies the weights in the error message.
        """
        if stored["digest"] != self.digest:
            raise SplatwearError(
                f"{description} was trained on the backbone {stored['name']} ({stored['digest'][:12]}), not on "
                f"{self.name} ({self.digest[:12]}). Pass that backbone, or train again."
            )


class Pretrained(NamedTuple):
    """A loaded backbone.

    Args:
        backbone: The network.
        provenance: The identity of its weights.
        merged_lora: The down and up factors, by layer, of a LoRA that was distributed with the backbone and is already
            merged into its weights. Only Difix has one.
    """

    backbone: Backbone
    provenance: Provenance
    merged_lora: dict[str, tuple[Tensor, Tensor]]


def assemble_backbone(settings: dict[str, Any], tensors: dict[str, Tensor], path: Path) -> Backbone:
    """Create an fp32 backbone from stored weights, skipping random initialization.

    Args:
        settings: Keyword arguments of `Backbone`.
        tensors: Its complete state dict.
        path: The file or directory that both were read from, for error messages.
    """
    with wrap_read_errors(path), torch.device("meta"):
        backbone = Backbone(**settings)
    check_same_tensors(tensors, backbone.state_dict(), path)
    backbone.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    return backbone.to(memory_format=torch.channels_last)
