"""The datamodule of AvatarVTON: a person's own frames, and a teacher's frames of them in a garment."""

import itertools
import math
import random
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.datamodules.base import ShardData
from splatwear.datamodules.frame_cache import SourceFrameCache, TeacherFrameCache, list_frame_ranges
from splatwear.datamodules.shards.frame_codec import decode_frame, read_frames
from splatwear.datamodules.shards.reader import Splits
from splatwear.formats.calibrations import find_calibration
from splatwear.garments.garment import Category, Garment
from splatwear.garments.synthetic_photos import create_synthetic_garment
from splatwear.garments.template import GarmentTemplate
from splatwear.model_zoo.teachers.base import Teacher, TryOnInputs
from splatwear.model_zoo.teachers.folder import MissingImagesError
from splatwear.people.outfit import Fabric, random_outfit
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.sources import find_inputs
from splatwear.reconstruction.subjects import FileSubject, SyntheticSubject
from splatwear.utils.cache import compute_cache_key
from splatwear.utils.errors import SplatwearError, check_range
from splatwear.utils.source_hash import hash_source_code
from splatwear.vton import template_builder
from splatwear.vton.capture_sequence import CaptureFrameSource, find_body_parameters
from splatwear.vton.frame_sources import AvatarFrameSource, FrameSource, SyntheticFrameSource
from splatwear.vton.frames import RING_FRAME_COUNT, Frame
from splatwear.vton.template_builder import TemplateSettings, TrainingInputs

MIN_SOURCE_FRAMES = RING_FRAME_COUNT + 4
_MAX_PCA_POSES = 2000


class TryOnData(ShardData):
    """One person and one garment. A batch has one frame for each branch that is trained.

    Args:
        teacher: The 2D try-on model.
        people: An avatar, anything that can be imported, or a sequence with `smpl_params.npz`; a directory of these;
            or a `FrameSource`. By default it is a synthetic subject.
        person: The zero-based index among the directory's people, or the synthetic subject's seed.
        garment: A product photo, or a `Garment`, which replaces the next three. By default it is a synthetic one.
        category: The kind of garment.
        back: A photo of the garment's back.
        caption: A short description of the garment, for a teacher that reads text.
        branches: Which are trained. The `target` alone reuses the deformer of any `--model.source`.
        size: A frame's height in pixels.
        source_frames: The number of the person's own training frames.
        frames: The number of the teacher's training frames.
        held_out: The number of validation frames of each kind, in other poses and views.
        spacing: Meters between the new garment's Gaussians.
        source_spacing: Meters between the source branch's Gaussians.
        on_pixels: Put one Gaussian on each pixel of the position maps, as the paper does, not evenly on the surface.
        warm_start: Project the first frames onto the templates. Otherwise they start gray, as in the paper.
        detail: How finely a scan is converted into an avatar.
        num_workers: Threads that decode frames.
    """

    def __init__(
        self,
        teacher: Teacher,
        people: Path | FrameSource | None = None,
        person: int = 0,
        garment: Path | Garment | None = None,
        category: Category = "upper",
        back: Path | None = None,
        caption: str | None = None,
        branches: Literal["both", "source", "target"] = "both",
        size: int = 1024,
        source_frames: int = 8000,
        frames: int = 800,
        held_out: int = 32,
        spacing: float = 0.002,
        source_spacing: float = 0.002,
        on_pixels: bool = False,
        warm_start: bool = True,
        detail: Detail = Detail(),  # noqa: B008 (it is frozen)
        num_workers: int = 0,
    ) -> None:
        super().__init__(1, num_workers)
        check_range("size", size, 128, 2048)
        if size % 128:
            raise SplatwearError(f"size must be a multiple of 128, got {size}.")
        check_range("source_frames", source_frames, MIN_SOURCE_FRAMES, 100_000)
        check_range("frames", frames, RING_FRAME_COUNT + 1, 5000)
        check_range("held_out", held_out, 1, 5000)
        check_range("spacing", spacing, 0.001, 0.03)
        check_range("source_spacing", source_spacing, 0.001, 0.03)
        self.teacher = teacher
        self.branches = ("source", "target") if branches == "both" else (branches,)
        self.size = size
        self._open_frame_source = partial(_select_frame_source, people, person, detail)
        self._open_garment = partial(_select_garment, garment, category, back, caption)
        self._is_synthetic = people is None and garment is None
        self._frame_counts = {"source": source_frames, "target": frames}
        self._held_out_count = held_out
        self._source_settings = TemplateSettings(source_spacing, on_pixels, warm_start)
        self._target_settings = TemplateSettings(spacing, on_pixels, warm_start)
        self._splits_by_branch: dict[str, Splits] = {}

    @property
    def is_synthetic(self) -> bool:
        return self._is_synthetic

    @cached_property
    def frame_source(self) -> FrameSource:
        """The person."""
        return self._open_frame_source()

    @cached_property
    def teacher_inputs(self) -> TryOnInputs:
        """The person and the garment, as the teacher receives them."""
        return TryOnInputs(self.frame_source, self._open_garment(), self._target_settings.spacing)

    @cached_property
    def _source_cache(self) -> SourceFrameCache:
        return SourceFrameCache(self.frame_source, self.size)

    @cached_property
    def _teacher_cache(self) -> TeacherFrameCache:
        return TeacherFrameCache(self._source_cache, self.teacher, self.teacher_inputs)

    def setup(self, stage: str) -> None:
        for branch in self.branches:
            self.get_shards(branch)

    def build_splits(self) -> Splits:
        return self.get_shards(self.branches[-1])

    def decode(self, sample: dict[str, Any], rng: random.Random | None) -> Frame:
        return decode_frame(sample)

    def train_dataloader(self) -> Any:
        return {branch: self.create_training_loader(self.get_shards(branch).train) for branch in self.branches}

    def get_shards(self, branch: str) -> Splits:
        """Return the shards of the `source` or `target` branch, which the ranks first write if they are not cached."""
        if branch not in self._splits_by_branch:
            self._splits_by_branch[branch] = self._write_shards(branch)
        return self._splits_by_branch[branch]

    def compute_key(self, branch: str) -> str:
        """Return a key that changes whenever the frames or the template of `branch` would."""
        if branch == "source":
            code = hash_source_code(template_builder.build_source_template)
            return compute_cache_key(code, self._source_cache.key, self._frame_counts[branch], self._source_settings)
        code = hash_source_code(template_builder.build_target_template)
        return compute_cache_key(code, self._teacher_cache.key, self._frame_counts[branch], self._target_settings)

    def load_target_template(self) -> tuple[GarmentTemplate, Avatar]:
        """Return the cached result of `build_target_template`."""
        return template_builder.load_or_build_target_template(self.compute_key("target"), self.build_target_template)

    def build_target_template(self) -> tuple[GarmentTemplate, Avatar]:
        """Return the target's template, and the part of the person that the garment leaves unchanged."""
        return template_builder.build_target_template(
            self.frame_source.person,
            self.teacher_inputs.garment.category,
            self.teacher.build_template(self.teacher_inputs),
            self.teacher.credits,
            partial(self._read_ring, "target"),
            self._target_settings,
        )

    def build_model_inputs(self) -> TrainingInputs:
        """Return what `AvatarVTON.initialize` takes."""
        templates, retained, garment_key = {}, None, None
        target_start: Literal["gray", "projected", "exact"] = "gray"
        if "source" in self.branches:
            templates["source"] = self._load_source_template()
        if "target" in self.branches:
            templates["target"], retained = self.load_target_template()
            garment_key = self.teacher_inputs.garment.key
            if self._target_settings.warm_start:
                target_start = "projected" if self.teacher.build_template(self.teacher_inputs) is None else "exact"
        return TrainingInputs(
            templates=templates,
            retained=retained,
            body=self.frame_source.animator.avatar.body,
            poses={branch: self._compute_poses(count) for branch, count in self._frame_counts.items()},
            frame_count=self._frame_counts["target"],
            frame_height=self.size,
            target_start=target_start,
            person_id=self.frame_source.origin,
            subject_id=compute_cache_key(self.frame_source.origin, garment_key),
        )

    def _write_shards(self, branch: str) -> Splits:
        cache = self._source_cache if branch == "source" else self._teacher_cache
        training = list_frame_ranges(self._frame_counts[branch], held_out=False)
        held_out = list_frame_ranges(self._held_out_count, held_out=True)
        jobs = [partial(cache.get_shard, frames) for frames in training + held_out]
        try:
            paths = [str(path) for path in self.run_build_jobs(jobs, f"Frames of the {branch}")]
        except MissingImagesError:
            # Let the teacher write the inputs of every shard, so that the user runs their model only once.
            for job in jobs:
                with suppress(MissingImagesError):
                    job()
            raise
        self.teacher.unload_model()
        return Splits(paths[: len(training)], paths[len(training) :])

    def _load_source_template(self) -> GarmentTemplate:
        def build_template() -> GarmentTemplate:
            load_ring = partial(self._read_ring, "source")
            return template_builder.build_source_template(self.frame_source.person, load_ring, self._source_settings)

        return template_builder.load_or_build_source_template(self.compute_key("source"), build_template)

    def _read_ring(self, branch: str) -> list[Frame]:
        return list(itertools.islice(read_frames(self.get_shards(branch).train[:1]), RING_FRAME_COUNT))

    def _compute_poses(self, frame_count: int) -> Float[Tensor, "poses entries"]:
        """The articulations of a training set of `frame_count` frames, subsampled to as many as a PCA needs."""
        indices = range(RING_FRAME_COUNT - 1, frame_count, math.ceil(frame_count / _MAX_PCA_POSES))
        poses = (self.frame_source.get_pose(index, frame_count) for index in indices)
        return torch.stack([self.frame_source.animator.rig.compute_articulation(pose).flatten() for pose in poses])


def open_frame_source(path: Path, detail: Detail) -> FrameSource:
    """Return the frames of the captured sequence, avatar or importable file at `path`."""
    if find_body_parameters(path):
        return CaptureFrameSource(path, detail)
    return AvatarFrameSource(FileSubject(path, detail))


def _select_frame_source(people: Path | FrameSource | None, index: int, detail: Detail) -> FrameSource:
    if people is None:
        return SyntheticFrameSource(SyntheticSubject(index, detail))
    if isinstance(people, FrameSource):
        return people
    path = Path(people).expanduser()
    paths = list(find_inputs(path)) if path.is_dir() and not find_calibration(path) else [path]
    if not 0 <= index < len(paths):
        raise SplatwearError(f"{path} contains {len(paths)} people, so it has no person {index}, counted from 0.")
    return open_frame_source(paths[index], detail)


def _select_garment(
    garment: Path | Garment | None, category: Category, back: Path | None, caption: str | None
) -> Garment:
    if isinstance(garment, Garment):
        return garment
    if garment is not None:
        return Garment(Path(garment).expanduser(), category, back and Path(back).expanduser(), caption=caption)
    stripes = Fabric("stripes", (0.93, 0.91, 0.86), (0.15, 0.25, 0.5), 0.05)
    bottom: Any = {"dress": "dress", "lower": "skirt", "upper": "trousers"}[category]
    outfit = replace(random_outfit(0), neckline="v", sleeves="short", bottom=bottom, tucked=False)
    return create_synthetic_garment(replace(outfit, upper_fabric=stripes, lower_fabric=stripes), category)
