"""AvatarVTON's evaluation (Sec. IV-A3, Tables I and II), on a motion that training never saw."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from splatwear.avatar.avatar import Avatar
from splatwear.evaluation.avatar_vton.cases import MAX_CASES, TryOnCase, create_case, create_synthetic_cases, read_cases
from splatwear.evaluation.avatar_vton.sequence import FPS, EvaluationSequence
from splatwear.evaluation.avatarmix.scene import encode_cameras
from splatwear.evaluation.external_methods import describe_missing_masks, load_external_methods
from splatwear.evaluation.frames import EvaluationFrame
from splatwear.evaluation.metric_models import DISABLED, MetricModels
from splatwear.evaluation.protocol import Case, Method, MetricSpec, Protocol, Samples
from splatwear.evaluation.published_results import AVATARVTON_QUESTIONS, AVATARVTON_RESULTS
from splatwear.evaluation.scorer import PAIRED_METRICS, WARP_METRICS, FrameScorer
from splatwear.formats.images import encode_png
from splatwear.garments.garment import Category
from splatwear.metrics.perceptual import VGG16
from splatwear.motion.presets import PRESETS
from splatwear.training.fitting_room import FittingRoom
from splatwear.training.profiles import CONFIG_DIRECTORY, PROFILES
from splatwear.utils.cache import compute_cache_key, hash_file
from splatwear.utils.errors import SplatwearError, check_choice, check_range
from splatwear.utils.files import check_file_exists, write_bytes
from splatwear.utils.progress import track_progress

_DEFAULT_CASE_COUNT = 2
_METHOD_LABELS = {"avatar": "AvatarVTON", "teacher": "The teacher alone", "person": "The person, unchanged"}
_ABLATION_LABELS = {
    "baseline": "Baseline",
    "no_nld": "No NLD",
    "no_rfr": "No RFR",
    "no_adversarial": "No adversarial loss",
}
_COSINE = "The cosine similarity of the garment's photo and {}, each cropped onto gray at 224 px."
_VBENCH = "VBench's: each frame's mean cosine similarity to the previous frame and to the first."
_METRICS = (
    *PAIRED_METRICS,
    MetricSpec("clip", "CLIP", True, 4, _COSINE.format("the person"), "clip"),
    MetricSpec("clip_garment", "CLIP, garment", True, 4, _COSINE.format("the try-on's region"), "clip"),
    MetricSpec("garment_dino", "Garment DINO", True, 3, _COSINE.format("the try-on's region"), "dino"),
    MetricSpec("subject_consistency", "Subject Consistency", True, 4, _VBENCH, "subject_dino"),
    MetricSpec("imaging_quality", "Imaging Quality", True, 4, "VBench's: MUSIQ's score, divided by 100.", "musiq"),
    *WARP_METRICS,
)


class AvatarVTONProtocol(Protocol):
    """Without `person` or `tryons`, it uses synthetic subjects, whose teacher degrades frames of the ground truth.

    Each try-on is trained by `FittingRoom`, exactly as `tryon` trains it.

    Args:
        person: As for `tryon`, as are `garment`, `category`, `back`, `profile` and `configs`.
        avatar: The finished try-on of these, or its run's directory. Without it, one is trained.
        worn: Whether the photo shows what the person wears, which makes the person the ground truth.
        tryons: A CSV file with the columns `person` and `garment`, and any of `category`, `back`, `avatar` and `worn`.
        cases: The number of cases. By default it is 2 synthetic ones, or the whole list.
        ablations: Also train and score the ablations of the paper's Table II.
        methods: The rows to compute. By default, all.
        teacher: For the user's own people. By default it is the profile's.
        steps: Replaces the config's `max_steps`, and is each target's number of steps.
        size: Replaces the config's frame height in pixels.
        motion: A preset, which repeats, or a file. Its first `frames` frames at 8 fps are scored.
        seed: Selects the synthetic subjects, and seeds training.
        images: Directories of other methods' images.
        dino: A Hub repository, a local copy or `none`, as are the networks after it.
    """

    title, sample_name, metrics, published_results, questions = (
        "AvatarVTON",
        "frame",
        _METRICS,
        AVATARVTON_RESULTS,
        AVATARVTON_QUESTIONS,
    )
    study_references, frames_per_second = ("input", "garment"), FPS

    def __init__(
        self,
        person: Path | str | None = None,
        garment: Path | str | None = None,
        category: Category = "upper",
        back: Path | str | None = None,
        avatar: Path | str | None = None,
        worn: bool = False,
        tryons: Path | str | None = None,
        cases: int | None = None,
        ablations: bool = False,
        methods: Sequence[str] | None = None,
        teacher: Literal["warp", "idm"] | None = None,
        profile: str = "auto",
        configs: Sequence[Path | str] = (),
        steps: int | None = None,
        size: int | None = None,
        motion: Path | str = "turn",
        frames: int = 32,
        seed: int = 0,
        images: Sequence[Path | str] = (),
        dino: str | Path = "facebook/dinov2-small",
        subject_dino: str | Path = "facebook/dino-vitb16",
        clip: str | Path = "openai/clip-vit-base-patch32",
        musiq: str | Path = "chaofengc/IQA-PyTorch-Weights",
        vgg: str | Path = VGG16,
        raft: str | Path = DISABLED,
    ) -> None:
        check_range("cases", 1 if cases is None else cases, 1, MAX_CASES)
        check_range("steps", 1 if steps is None else steps, 1, 10**7)
        check_range("frames", frames, 2, 999)
        check_range("seed", seed, 0, 10_000)
        check_choice("profile", profile, PROFILES)
        check_choice("teacher", teacher or "warp", ("warp", "idm"))
        labels = _METHOD_LABELS | (_ABLATION_LABELS if ablations else {})
        for name in methods or ():
            check_choice("method" if ablations else "Without --ablations, method", name, labels)
        if str(motion) not in PRESETS:
            check_file_exists(Path(motion))
        if person is not None and garment is not None and tryons is None:
            back_path, avatar_path = (None if path is None else Path(path) for path in (back, avatar))
            selected = [create_case(Path(person), Path(garment), category, back_path, avatar_path, worn)]
        elif any((person, garment, back, avatar, worn)):
            raise SplatwearError("Pass --person and --garment together for one try-on, or --tryons alone for a list.")
        elif tryons is not None:
            selected = read_cases(Path(tryons), category)[:cases]
        elif teacher is not None:
            raise SplatwearError("Synthetic subjects have their own teacher. --teacher needs --person and --garment.")
        else:
            selected = create_synthetic_cases(cases or _DEFAULT_CASE_COUNT, seed)
        self._try_ons = {f"{index:03}": try_on for index, try_on in enumerate(selected, 1)}
        self.cases = [Case(name, each.get_input_names(), each.compute_key()) for name, each in self._try_ons.items()]
        self.sample_indices = range(frames)
        self._motion = motion
        self._external_methods = load_external_methods(images, self.cases, self.sample_indices, against="avatar")

        overrides = {"seed_everything": seed, "trainer.max_steps": steps, "data.size": size}
        self._overrides = {name: value for name, value in overrides.items() if value is not None}
        self._configs = list(configs)
        self._create_room = partial(FittingRoom, teacher=teacher, steps=steps, profile=profile)
        room = self._open_room(selected[0])
        # A config names a teacher's weights or images only by their path, so their content enters through its key.
        teacher_key = room.teacher.compute_key(room.create_datamodule(selected[0].garment).teacher_inputs)
        self.methods = [
            Method(name, label, _compute_method_key(name, teacher_key), None if name == "avatar" else "avatar")
            for name, label in labels.items()
            if methods is None or name in methods
        ] + [external.method for external in self._external_methods.values()]
        self.networks = MetricModels(dino=dino, subject_dino=subject_dino, clip=clip, musiq=musiq, vgg=vgg, raft=raft)
        self.references = {"input": "Person", "garment": "Garment", "answer": "Ground truth"}
        self.study_methods = ["avatar", *(self._external_methods or ("teacher", "baseline"))]
        self.settings = {
            "motion": str(motion) if str(motion) in PRESETS else hash_file(Path(motion)),
            "frames": frames,
            "frames_per_second": FPS,
            "size": room.config.parsed["data.init_args.size"],
            "steps": room.step_count,
            "seed": seed,
            "teacher": type(room.teacher).__name__,
            "recipe": [f"{path.name}, SHA-256 {hash_file(path)}" for path in room.config.files],
        }
        avatars = {f"case {name}": try_on.avatar for name, try_on in self._try_ons.items() if try_on.avatar}
        self.metadata = {
            "people": str(person or tryons or "built-in"),
            "weights": {name: {"name": str(path), "sha256": hash_file(path)} for name, path in avatars.items()},
        }
        self.notes = [
            "Each try-on is scored as its baked avatar, in poses that it was not trained on.",
            "Read consistency together with fidelity: the unchanged person is consistent too.",
            *describe_missing_masks(self._external_methods.values()),
        ]
        if isinstance(selected[0].person, int):
            self.notes.append("The teacher is the ground truth with random warps and flicker, not a 2D try-on model.")

    def score_case(
        self, case: Case, methods: Sequence[Method], out: Path, get_image_directory: Callable[[str], Path]
    ) -> dict[str, Samples]:
        try_on = self._try_ons[case.name]
        data = self._open_room(try_on).create_datamodule(try_on.garment)
        frame_count = len(self.sample_indices)
        sequence = EvaluationSequence(data.teacher, data.teacher_inputs, data.size, self._motion, frame_count)
        photo = try_on.garment.photos[0]
        write_bytes(get_image_directory("garment") / "000.png", encode_png(photo[:3]))
        self._write_poses_and_cameras(sequence, out / "inputs" / case.name)
        videos = {method.name: self._render_method(method.name, case, sequence, out) for method in methods}
        frames_by_time = (dict(zip(videos, frames, strict=True)) for frames in zip(*videos.values(), strict=True))
        consecutive = itertools.pairwise(itertools.chain(frames_by_time, [{}]))
        samples: dict[str, Samples] = {name: {} for name in videos}
        first_and_previous: list[torch.Tensor] = []
        indices = track_progress(self.sample_indices, "Scoring frames")
        for index, (frames, next_frames) in zip(indices, consecutive, strict=True):
            scorer, person = FrameScorer(frames, self.networks), sequence.render_person(index)
            person.save(get_image_directory("input"), index)
            if try_on.worn or isinstance(try_on.person, int):
                ground_truth = person if try_on.worn else sequence.render_ground_truth(index)
                ground_truth.save(get_image_directory("answer"), index)
                scorer.add_paired_scores(ground_truth, ground_truth.person | person.person)
            for metric, network in {"clip": "clip", "clip_garment": "clip", "garment_dino": "dino"}.items():
                mask_name: Any = "person" if metric == "clip" else "region"
                scorer.add_similarity(metric, network, mask_name, photo[:3], photo[3:] > 0.5)
            scorer.add_vbench_scores(first_and_previous)
            first_and_previous = [*first_and_previous[:1], scorer.stack_field("rgb")]
            if next_frames:
                scorer.add_warp_errors(next_frames)
            for name, frame in frames.items():
                frame.save(get_image_directory(name), index)
                samples[name][index] = scorer.scores[name]
        return samples

    def _open_room(self, try_on: TryOnCase, method: str = "avatar") -> FittingRoom:
        configs = [*self._configs, *_list_ablation_configs(method)]
        overrides = self._overrides | try_on.get_config_overrides()
        return self._create_room(try_on.person, configs=configs, overrides=overrides)

    def _render_method(
        self, method: str, case: Case, sequence: EvaluationSequence, out: Path
    ) -> Iterator[EvaluationFrame]:
        if method in self._external_methods:
            external, shape = self._external_methods[method], (sequence.camera.height, sequence.camera.width)
            return (
                external.read_frame(case, index, shape, partial(sequence.render_person, index))
                for index in self.sample_indices
            )
        if method == "teacher":
            return sequence.render_teacher_frames()
        if method == "person":
            return map(sequence.render_person, self.sample_indices)
        try_on = self._try_ons[case.name]
        given_path = try_on.avatar if method == "avatar" else None
        avatar = Avatar.load(given_path or self._get_or_train_avatar(method, case, out / "runs" / case.name))
        if not sequence.matches_body(avatar):
            raise SplatwearError(
                f"{given_path} has another body than {try_on.person}. Pass the person it was made from."
            )
        return sequence.render_avatar_frames(avatar)

    def _get_or_train_avatar(self, method: str, case: Case, directory: Path) -> Path:
        """Return the avatar's file. Scoring other frames or metrics does not repeat the training."""
        try_on = self._try_ons[case.name]
        room = self._open_room(try_on, method)
        key = compute_cache_key(case.key, room.compute_training_key(try_on.garment))
        if not (path := directory / f"{method}-{key}.avatar").exists():
            room.dress(try_on.garment, save=lambda avatar: avatar.save(path))
        return path

    def _write_poses_and_cameras(self, sequence: EvaluationSequence, directory: Path) -> None:
        """Write what another method needs to render the same frames."""
        poses = [{"pose": pose.tolist(), "translation": translation.tolist()} for pose, translation in sequence.poses]
        write_bytes(directory / "poses.json", json.dumps(poses).encode(), overwrite=True)
        cameras = dict.fromkeys(self.sample_indices, sequence.camera)
        write_bytes(directory / "cameras.json", encode_cameras(cameras), overwrite=True)


def _compute_method_key(method: str, teacher_key: object) -> str:
    return compute_cache_key(teacher_key, [hash_file(path) for path in _list_ablation_configs(method)])


def _list_ablation_configs(method: str) -> list[Path]:
    return [CONFIG_DIRECTORY / f"ablations/{method.replace('_', '-')}.yaml"] if method in _ABLATION_LABELS else []
