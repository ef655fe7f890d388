"""Train AvatarVTON as `tryon` and `evaluate` do: a person's source branch once, and then a target for each garment."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar
from splatwear.callbacks.step_progress import StepProgress
from splatwear.callbacks.try_on import render_teacher_preview
from splatwear.datamodules.try_on import MIN_SOURCE_FRAMES, TryOnData, open_frame_source
from splatwear.garments.garment import Garment
from splatwear.lightning_modules.avatar_vton import AvatarVTON
from splatwear.model_zoo.teachers.base import Teacher, TryOnInputs
from splatwear.model_zoo.teachers.folder import Folder
from splatwear.model_zoo.teachers.warp import Warp
from splatwear.reconstruction.appearance.detail import Detail, get_detail
from splatwear.reconstruction.sources import resolve_single_input
from splatwear.reconstruction.subjects import InMemorySubject, SyntheticSubject
from splatwear.training.config import TrainingConfig
from splatwear.training.process_state import isolate_seeding, propagate_keyboard_interrupt, suppress_lightning_output
from splatwear.training.runner import TrainingRun
from splatwear.training.tryon_config import create_teacher, describe_settings, load_tryon_config
from splatwear.utils.cache import compute_cache_key, get_cache_directory, get_or_build_cached
from splatwear.utils.errors import check_range
from splatwear.utils.files import write_bytes
from splatwear.utils.progress import get_logger
from splatwear.utils.source_hash import hash_source_code
from splatwear.vton.frame_sources import AvatarFrameSource, FrameSource, SyntheticFrameSource
from splatwear.vton.frames import RING_FRAME_COUNT
from splatwear.vton.templates import split_template

logger = get_logger(__name__)

PersonLike = Avatar | Path | str | FrameSource
# The `warp` teacher's frames agree with each other, so its target needs only a fraction of the steps.
_WARP_STEP_DIVISOR = 8
# A single scan has no pose-dependent folds, so its source needs only a fraction of the steps and frames.
_STATIC_STEP_DIVISOR = 4
_STATIC_FRAME_DIVISOR = 2


class FittingRoom:
    """One person, whose source branch and deformer are trained once, for any number of garments.

    Args:
        person: An avatar, anything that can be imported, a captured sequence with `smpl_params.npz`, or the seed of a
            synthetic subject.
        teacher: `warp`, `idm`, a directory for another model's images, or a `Teacher`. By default it is the config's.
        teacher_weights: A local copy of IDM-VTON.
        steps: Training steps for each garment; by default the config's, or an eighth of that for `warp`. With 0
            nothing is trained, which gives a preview.
        profile: `paper`, `cpu`, `quick`, or `auto` to choose by the hardware.
        configs: Files of changes to `avatarvton.yaml`.
        teacher_dresscode_weights: A local copy of IDM-VTON-DC, whose UNet dresses the `lower` and `dress` categories.
        overrides: Settings by their command-line names, such as `{"data.size": 256}`, which override `configs`.
    """

    def __init__(
        self,
        person: PersonLike | int,
        teacher: Teacher | Path | str | None = None,
        teacher_weights: str | None = None,
        steps: int | None = None,
        profile: str = "auto",
        configs: Sequence[Path | str] = (),
        teacher_dresscode_weights: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        check_range("steps", steps or 0, 0, 10**7)
        self.config = load_tryon_config(profile, configs, overrides or {})
        self.teacher = create_teacher(self.config.parsed, teacher, teacher_weights, teacher_dresscode_weights)
        self.takes_one_garment = isinstance(self.teacher, Folder)
        self._is_shortened = steps is None and isinstance(self.teacher, Warp)
        self.step_count = self._scale_steps(_WARP_STEP_DIVISOR if self._is_shortened else 1) if steps is None else steps
        self._frame_source = _open_person(person, self.config.parsed)

    def dress(
        self, garment: Garment, sheet: Path | None = None, save: Callable[[Avatar], object] = lambda _: None
    ) -> Avatar:
        """Return the person in `garment`.

        Args:
            sheet: Where to write a preview of the teacher's frames, before any training.
            save: Called with the result. The checkpoint is kept until it returns.
        """
        garment.photos  # noqa: B018 (a bad photo is rejected before any slow work)
        config = self._configure_target(garment)
        data = config.instantiate("data")
        if sheet is not None and (self.step_count or not isinstance(self.teacher, Warp)):
            write_bytes(sheet, render_teacher_preview(data), overwrite=True)
            logger.info(f"The teacher's frames are shown in {sheet}")
        if not self.step_count:
            template, retained = data.load_target_template()
            body = self._frame_source.animator.avatar.body
            avatar = Animator(split_template(template)[0].concatenate(retained)).posed(body.pose, body.translation)
            save(avatar)
            return avatar
        key = self._compute_branch_key(config, "target")
        config = config.replace({"model.init_args.source": self._get_source_weights()})
        with self._train_branch(config, "target", key) as module:
            save(avatar := module.bake_avatar())
        return avatar

    def prepare(self) -> None:
        """Build the person's avatar now, so that an error in it is not attributed to a garment."""
        self._frame_source.animator  # noqa: B018

    def key(self, garment: Garment) -> str:
        """Identify the inputs and settings of the result for `garment`. An upgrade of Splatwear does not change it."""
        teacher_key = self.teacher.compute_key(TryOnInputs(self._frame_source, garment, 0.0))
        settings = describe_settings(self.config.parsed)
        return compute_cache_key(self._frame_source.origin, garment.key, teacher_key, settings, self.step_count)

    def create_datamodule(self, garment: Garment) -> TryOnData:
        """Return the data that the target branch for `garment` is trained on."""
        return self._configure_target(garment).instantiate("data")

    def compute_training_key(self, garment: Garment) -> str:
        """Return a key that changes with the inputs, the settings and the code of the result for `garment`."""
        return self._compute_branch_key(self._configure_target(garment), "target")

    def _scale_steps(self, divisor: int) -> int:
        """Divide `max_steps`, unless it is -1 because `max_time` or `max_epochs` limits the run."""
        max_steps = self.config.parsed["trainer.max_steps"]
        return max_steps if max_steps < 0 else math.ceil(max_steps / divisor)

    def _configure_branch(self, branch: str, step_count: int) -> TrainingConfig:
        source_frames = self.config.parsed["data.init_args.source_frames"]
        if not self._frame_source.has_cloth_dynamics:
            source_frames = max(source_frames // _STATIC_FRAME_DIVISOR, MIN_SOURCE_FRAMES)
        data = {
            "branches": branch,
            "people": self._frame_source,
            "teacher": self.teacher,
            "source_frames": source_frames,
        }
        values = {f"data.init_args.{name}": value for name, value in data.items()}
        return self.config.for_training.replace(values | {"trainer.max_steps": step_count})

    def _configure_target(self, garment: Garment) -> TrainingConfig:
        frames = self.config.parsed["data.init_args.frames"]
        # An external model must receive the same frames for a preview as for training.
        if not self.takes_one_garment and (self._is_shortened or not self.step_count):
            frames = min(frames, 2 * RING_FRAME_COUNT if self.step_count else RING_FRAME_COUNT + 1)
        values = {"data.init_args.garment": garment, "data.init_args.frames": frames}
        return self._configure_branch("target", self.step_count).replace(values)

    def _get_source_weights(self) -> Path | None:
        """Return the weights that the target starts from, training them first if they are not cached."""
        parsed = self.config.parsed
        if not parsed["model.init_args.architecture.deformer"]:
            return None
        if parsed["model.init_args.source"] is not None or parsed["data.init_args.branches"] == "target":
            return parsed["model.init_args.source"]
        step_count = self._scale_steps(1 if self._frame_source.has_cloth_dynamics else _STATIC_STEP_DIVISOR)
        config = self._configure_branch("source", step_count)
        key = self._compute_branch_key(config, "source")

        def train_source(path: Path) -> None:
            logger.info(f"Training the source branch of {self._frame_source.name}, which is then cached.")
            with self._train_branch(config, "source", key) as module:
                module.save_weights(path)

        return get_or_build_cached(f"people/{key}.safetensors", train_source)

    def _compute_branch_key(self, config: TrainingConfig, branch: str) -> str:
        data = config.instantiate("data")
        code = hash_source_code(TrainingRun, type(data), *self.config.parsed.list_classes("model"))
        counts = config["trainer.max_steps"], config["data.init_args.source_frames"]
        return compute_cache_key(code, branch, data.compute_key(branch), describe_settings(self.config.parsed), counts)

    @contextmanager
    def _train_branch(self, config: TrainingConfig, branch: str, key: str) -> Iterator[AvatarVTON]:
        """Train or resume, and yield the module. Its checkpoint is deleted once the block has saved the result."""
        directory = get_cache_directory() / "unfinished" / key
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")), isolate_seeding():
            with suppress_lightning_output(), propagate_keyboard_interrupt():
                run = TrainingRun(config.replace({"ckpt_path": "last"}), [StepProgress(branch)], directory)
                run.execute()
            yield run.model.eval().to(run.trainer.strategy.root_device)
            shutil.rmtree(directory, ignore_errors=True)


def _open_person(person: PersonLike | int, config: TrainingConfig) -> FrameSource:
    if isinstance(person, FrameSource):
        return person
    if isinstance(person, Avatar):
        return AvatarFrameSource(InMemorySubject(person))
    detail = Detail(**vars(config["data.init_args.detail"]))
    if isinstance(person, int):
        return SyntheticFrameSource(SyntheticSubject(person, detail))
    # Unless the config says otherwise, a scan gets the same avatar, and the same cache entry, as from `import`.
    detail = get_detail("standard") if detail == Detail() else detail
    return open_frame_source(resolve_single_input(Path(person)), detail)
