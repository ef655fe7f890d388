"""Select the source of an import's part labels."""

import json
import os
from pathlib import Path

from jaxtyping import Int
from torch import Tensor

from splatwear.avatar.avatar import Attribution
from splatwear.body.model import BodyModel, PosedBody
from splatwear.reconstruction.segmentation.human_parser import MultiViewHumanParser, get_parser_directory
from splatwear.reconstruction.segmentation.label_transfer import select_nodes, transfer_labels
from splatwear.reconstruction.segmentation.part_labels import label_parts, label_parts_by_votes
from splatwear.reconstruction.segmentation.surface_features import (
    FEATURE_MODEL_TYPES,
    SurfaceFeatures,
)
from splatwear.reconstruction.sources import Source
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.rendering.meshes import MeshRenderer
from splatwear.utils.errors import wrap_read_errors
from splatwear.utils.hub import download_repository

# The value of `parser` that selects no network.
NO_PARSER = "none"
_PARSER_VARIABLE = "SPLATWEAR_PARSER"
DEFAULT_FEATURE_MODEL = "facebook/dinov2-small"
_DEFAULT_FEATURE_MODEL_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_DEFAULT_FEATURE_MODEL_FILES = ("config.json", "model.safetensors")
_DEFAULT_FEATURE_MODEL_CREDIT = Attribution("DINOv2", f"https://huggingface.co/{DEFAULT_FEATURE_MODEL}", "Apache-2.0")
# The width of a feature on the scan, for imports at this sample spacing or a finer one.
_MIN_PATCH_METERS = 0.025
_FULL_DETAIL_SPACING_METERS = 0.005


class PartLabeller:
    """Labels surface samples of one source. A network runs once, in the constructor, however often it is called.

    Args:
        source: One person, in the world frame. If it has `parts`, they are used and `parser` is ignored.
        renderer: Renders `source.scan`.
        model: The body model of the bodies that are passed to `__call__`.
        parser: None for the features of `DEFAULT_FEATURE_MODEL`, "none" for only color and geometry, or the Hub name
            or directory of a DINOv2 model or of a human parser. `SPLATWEAR_PARSER` overrides None.
        spacing: The import's `Detail.spacing`, in meters. Above 5 mm, the features are coarser and cost less.

    Attributes:
        credits: The network that is used, if any.
    """

    def __init__(
        self,
        source: Source,
        renderer: MeshRenderer,
        model: BodyModel,
        parser: str | None,
        spacing: float = _FULL_DETAIL_SPACING_METERS,
    ) -> None:
        self._source = source
        self._model = model
        self._features: SurfaceFeatures | None = None
        self._human_parser: MultiViewHumanParser | None = None
        self.credits: tuple[Attribution, ...] = ()
        parser = _resolve_parser(parser)
        if source.parts is not None or parser == NO_PARSER:
            return
        directory = _get_model_directory(parser)
        patch_meters = _MIN_PATCH_METERS * max(1.0, spacing / _FULL_DETAIL_SPACING_METERS) ** 1.5
        if parser is None:
            self._features = SurfaceFeatures(directory, renderer, patch_meters)
            self.credits = (_DEFAULT_FEATURE_MODEL_CREDIT,)
        elif _read_model_type(directory, parser) in FEATURE_MODEL_TYPES:
            self._features = SurfaceFeatures(directory, renderer, patch_meters)
            self.credits = (Attribution(Path(parser).name, "a feature model named by the user", "its own"),)
        else:
            self._human_parser = MultiViewHumanParser(parser, renderer)
            self.credits = (Attribution(Path(parser).name, "a human parser named by the user", "its own"),)

    def __call__(self, body: PosedBody, samples: SurfaceSamples) -> Int[Tensor, " n"]:
        """Return the `Part` of each of `samples`, given a `body` that is fitted to the source."""
        if self._source.parts is not None:
            mesh = self._source.scan.mesh
            corners = mesh.faces[samples.faces]
            corner_distances = (mesh.vertices[corners] - samples.points[:, None]).norm(dim=2)
            return self._source.parts[corners.gather(1, corner_distances.argmin(1, keepdim=True))[:, 0]]
        nodes = select_nodes(samples)
        if self._human_parser is not None:
            parts = label_parts_by_votes(self._model, body, nodes, self._human_parser.compute_votes(nodes))
        else:
            features = None if self._features is None else self._features.compute_features(nodes)
            parts = label_parts(self._model, body, nodes, features)
        return transfer_labels(nodes, parts, samples)


def list_labeller_files(parser: str | None) -> list[Path]:
    """Return the model files that `PartLabeller` reads for `parser`, for a cache key. They are downloaded if necessary.

    The list is empty only for "none", so the files' digests also identify the method.
    """
    if (parser := _resolve_parser(parser)) == NO_PARSER:
        return []
    directory = _get_model_directory(parser)
    if parser is None:
        return [directory / name for name in _DEFAULT_FEATURE_MODEL_FILES]
    _read_model_type(directory, parser)
    return sorted(filter(Path.is_file, directory.iterdir()))


def _resolve_parser(parser: str | None) -> str | None:
    return parser or os.environ.get(_PARSER_VARIABLE) or None


def _get_model_directory(parser: str | None) -> Path:
    if parser is not None:
        return get_parser_directory(parser)
    option = f"import --parser, or to {_PARSER_VARIABLE} for any command. The value {NO_PARSER} needs no model"
    return download_repository(
        DEFAULT_FEATURE_MODEL, _DEFAULT_FEATURE_MODEL_FILES, option, _DEFAULT_FEATURE_MODEL_REVISION
    )


def _read_model_type(directory: Path, parser: str) -> str | None:
    """Return the `model_type` in the config of the `transformers` model in `directory`, which `parser` names."""
    with wrap_read_errors(f"The parser {parser}"):
        return json.loads((directory / "config.json").read_bytes()).get("model_type")
