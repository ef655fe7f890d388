"""Subjects: lazily built avatars that are cached on disk by content, so that each is built at most once."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path

from splatwear.avatar.avatar import Avatar, encode_avatar
from splatwear.avatar.serialization import is_avatar_file
from splatwear.formats.calibrations import find_calibration, has_arbitrary_scale, is_capture_sequence
from splatwear.formats.images import encode_png
from splatwear.formats.thuman import find_thuman_fit
from splatwear.people.dressing import built_in_person
from splatwear.reconstruction.alignment.world_alignment import MAX_HEIGHT_METERS, MIN_HEIGHT_METERS
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.avatar_builder import (
    build_avatar_from_labelled_scan,
    build_avatar_from_source,
    get_default_body_model,
)
from splatwear.reconstruction.body_fit.constraints import BodyConstraints
from splatwear.reconstruction.fit_preview import render_fit_preview
from splatwear.reconstruction.segmentation.labeller import list_labeller_files
from splatwear.reconstruction.sources import list_source_files, read_source
from splatwear.utils.cache import compute_cache_key, get_cache_directory, get_or_build_cached, hash_file
from splatwear.utils.errors import SplatwearError, check_range
from splatwear.utils.files import write_bytes
from splatwear.utils.progress import get_logger
from splatwear.utils.source_hash import hash_source_code

logger = get_logger(__name__)

_AVATAR_FILENAME = "person.avatar"
_PREVIEW_FILENAME = "fit.png"


class Subject(ABC):
    """One person in one outfit, from which an avatar can be loaded."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The display name, for logs and reports."""

    @property
    @abstractmethod
    def origin(self) -> str:
        """An identifier of the input data alone, independent of code and settings, so it can be stored or be a seed."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The cache key, which changes whenever the avatar would."""

    @abstractmethod
    def load_avatar(self) -> Avatar:
        """Return the avatar, building it first if necessary."""

    @property
    def is_cached(self) -> bool:
        """Whether an earlier call has built the avatar."""
        return (get_cache_directory() / self._cache_entry_name).exists()

    @property
    def _cache_entry_name(self) -> str:
        return f"avatars/{self.key}"

    def _get_or_build_directory(self, build_avatar: Callable[[Path], Avatar]) -> Path:
        """Return this subject's cache directory. On a miss, `build_avatar` receives it and may add files to it."""

        def write_avatar(directory: Path) -> None:
            logger.info(f"Building an avatar of {self.name}.")
            build_avatar(directory).save(directory / _AVATAR_FILENAME)

        return get_or_build_cached(self._cache_entry_name, write_avatar)


@dataclass(frozen=True)
class SyntheticSubject(Subject):
    """A procedurally generated subject.

    Args:
        seed: The argument of `built_in_person`.
        detail: Gaussian density and optimization steps.
    """

    seed: int
    detail: Detail = field(default_factory=Detail)

    @property
    def name(self) -> str:
        return f"synthetic subject {self.seed}"

    @property
    def origin(self) -> str:
        # This exact string is stored in try-on weights and seeds random choices, so it must not change.
        return f"built-in person {self.seed}"

    @property
    def key(self) -> str:
        return compute_cache_key(hash_source_code(type(self)), self.seed, astuple(self.detail))

    def load_avatar(self) -> Avatar:
        directory = self._get_or_build_directory(
            lambda _: build_avatar_from_labelled_scan(built_in_person(self.seed), self.detail)
        )
        return Avatar.load(directory / _AVATAR_FILENAME)


@dataclass(frozen=True, eq=False)
class InMemorySubject(Subject):
    """An existing `avatar` that need not have a file. It is identified by the hash of its serialized bytes."""

    avatar: Avatar

    @property
    def name(self) -> str:
        return "the avatar"

    @cached_property
    def origin(self) -> str:
        return hashlib.sha256(encode_avatar(self.avatar, "The avatar's")).hexdigest()

    @property
    def key(self) -> str:
        return compute_cache_key(hash_source_code(type(self)), self.origin)

    def load_avatar(self) -> Avatar:
        return self.avatar


@dataclass(frozen=True)
class FileSubject(Subject):
    """An avatar file, which is loaded as is, or any input that can be imported.

    Args:
        path: An avatar file, a mesh file, a splat file or a capture.
        detail: Gaussian density and optimization steps.
        body_model: The body model's name. None selects `get_default_body_model`.
        height: The person's height from floor to crown as posed, in meters, for an input without metric scale.
        frame: The frame index in a capture sequence.
        labels: A file with one `Part` per vertex or Gaussian.
        parser: The model that labels the parts if there are no `labels`, as in `PartLabeller`.
        constraints: The person's sex and tape measurements, which bind the body fit.
    """

    path: Path
    detail: Detail = field(default_factory=Detail)
    body_model: str | None = None
    height: float | None = None
    frame: int = 0
    labels: Path | None = None
    parser: str | None = None
    constraints: BodyConstraints = field(default_factory=BodyConstraints)

    def __post_init__(self) -> None:
        if self.height is not None:
            check_range("height", self.height, MIN_HEIGHT_METERS, MAX_HEIGHT_METERS)
        if self.labels is not None and self.parser is not None:
            raise SplatwearError("Pass --labels or --parser, not both.")
        import_options = (self.height, self.labels, self.parser, self.body_model, *astuple(self.constraints))
        if self.is_avatar and any(option is not None for option in import_options):
            raise SplatwearError(
                f"{self.path} is already an avatar. "
                "To change --height, --labels, --parser, --body-model, --sex or a measurement, import its scan again."
            )
        if self.frame and not is_capture_sequence(self.path):
            raise SplatwearError(f"{self.path} is not a capture sequence. Omit --frame.")

    @property
    def name(self) -> str:
        return self.path.absolute().name

    @property
    def is_avatar(self) -> bool:
        """Whether `path` is an avatar file, which needs no import."""
        return is_avatar_file(self.path)

    @cached_property
    def origin(self) -> str:
        digests = [hash_file(path) for path in list_source_files(self.path, self.frame)]
        return digests[0] if len(digests) == 1 else compute_cache_key(digests)

    @cached_property
    def key(self) -> str:
        has_thuman_fit = find_thuman_fit(self.path) is not None
        body_model = self.body_model or get_default_body_model(has_thuman_fit, self.constraints.sex)
        if self.is_avatar:
            labeling_files = []
        else:
            labeling_files = list_labeller_files(self.parser) if self.labels is None else [self.labels]
        digests = [hash_file(path) for path in labeling_files]
        settings = (astuple(self.detail), body_model, self.height, self.constraints.sex)
        return compute_cache_key(
            hash_source_code(type(self)), self.origin, settings, self.constraints.get_measurements(), digests
        )

    def load_avatar(self) -> Avatar:
        if self.is_avatar:
            return Avatar.load(self.path)
        return Avatar.load(self._get_or_build_directory(self._import_avatar) / _AVATAR_FILENAME)

    def load_fit_preview(self) -> bytes:
        """Return the image from `render_fit_preview` as a PNG, importing the input first if it is not cached."""
        return (self._get_or_build_directory(self._import_avatar) / _PREVIEW_FILENAME).read_bytes()

    def _import_avatar(self, directory: Path) -> Avatar:
        """Build the avatar, and write its preview image to `directory`."""
        calibration = find_calibration(self.path)
        if self.height is None and calibration and has_arbitrary_scale(calibration):
            raise SplatwearError(
                f"{self.path} was calibrated by structure from motion, so it has no metric scale. "
                "Pass the person's height in meters to splatwear import --height."
            )
        try:
            source = read_source(self.path, self.frame, self.labels)
            avatar, scan = build_avatar_from_source(
                source, self.body_model, self.height, self.detail, self.parser, self.constraints
            )
        except SplatwearError as error:
            raise SplatwearError(str(error) if str(self.path) in str(error) else f"{self.path}: {error}") from error
        write_bytes(directory / _PREVIEW_FILENAME, encode_png(render_fit_preview(scan, avatar)))
        return avatar
