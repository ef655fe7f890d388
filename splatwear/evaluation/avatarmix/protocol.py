"""AvatarMix's evaluation (Sec. 4.1 and B.3), extended with ground-truth metrics for swaps that have a ground truth."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

from splatwear.evaluation.avatarmix.cases import MAX_PAIRS, create_synthetic_swaps, read_swaps, sample_swaps
from splatwear.evaluation.avatarmix.methods import ABLATIONS, ALL_VARIANTS, AvatarKind, SwapVariants
from splatwear.evaluation.avatarmix.scene import (
    YAW_STEP_DEGREES,
    SwapScene,
    TurntableRenderer,
    encode_cameras,
    extract_shape,
)
from splatwear.evaluation.external_methods import describe_missing_masks, load_external_methods
from splatwear.evaluation.frames import EvaluationFrame
from splatwear.evaluation.metric_models import DISABLED, MetricModels
from splatwear.evaluation.protocol import Case, Method, MetricSpec, Protocol, Samples, Scores
from splatwear.evaluation.published_results import AVATARMIX_QUESTIONS, AVATARMIX_RESULTS
from splatwear.evaluation.scorer import GROUND_TRUTH, PAIRED_METRICS, SKIN_METRIC, WARP_METRICS, FrameScorer
from splatwear.metrics.perceptual import VGG16
from splatwear.metrics.shape import GirthError, SurfaceDistance
from splatwear.model_zoo.avatar_refiner import AvatarRefiner
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.utils.cache import compute_cache_key
from splatwear.utils.errors import SplatwearError, check_choice, check_range
from splatwear.utils.files import write_bytes
from splatwear.utils.progress import track_progress

_DEFAULT_SYNTHETIC_PAIR_COUNT = 3
_DEFAULT_SYNTHETIC_DETAIL = Detail(steps=20)
# Only views at multiples of this yaw are compared with the ground truth, because LPIPS is slow.
_GROUND_TRUTH_STEP_DEGREES = 60
_TURNTABLE_SECONDS = 6
_DINO_DEFINITION = (
    "Cosine similarity of DINO's class tokens for {}, each masked on gray and cropped to a 224 px square."
)
_METRICS = (
    MetricSpec(
        "target_dino",
        "Editing-target DINO",
        True,
        3,
        _DINO_DEFINITION.format("the clothed body and the model's"),
        network="dino",
    ),
    MetricSpec(
        "head_dino",
        "Head-and-neck DINO",
        True,
        3,
        _DINO_DEFINITION.format("the head and neck and the user's"),
        network="dino",
    ),
    *WARP_METRICS,
    *PAIRED_METRICS,
    MetricSpec(
        "surface_mm",
        "Surface, mm",
        False,
        1,
        "Mean distance to the ground-truth surface below the head, after alignment by translation.",
        requirement=GROUND_TRUTH,
    ),
    MetricSpec(
        "girth_percent",
        "Girth error, %",
        False,
        1,
        "Mean relative error of the chest, waist and hip circumferences.",
        requirement=GROUND_TRUTH,
    ),
    SKIN_METRIC,
)


class AvatarMixProtocol(Protocol):
    """Scores outfit swaps. Without `people` or `swaps` it uses synthetic pairs, which have a ground truth.

    Args:
        people: A directory of scans or avatars. Pairs are sampled from the subjects that training on it holds out.
        split: A file with the names of the held-out `people`, as in training. By default a quarter are held out.
        everyone: Sample pairs from all `people`, for weights that were trained on other subjects.
        swaps: A CSV file with the columns `user`, `model` and, optionally, `truth`.
        pairs: The number of pairs. The default is 3 synthetic ones, one per eligible subject, or every row of `swaps`.
        views: How many of the 36 views to score; a divisor of 36. Warping always uses the view 10 degrees further.
        size: Image width and height in pixels.
        seed: Selects the synthetic pairs, or the pairs of `people`.
        methods: The methods to score, by their names in `ABLATIONS`. The default is all.
        images: Directories with other methods' images.
        seamfix: SeamFix's weights, as for `mix`.
        fullbodyfix: FullbodyFix's weights, as for `mix`.
        backbone: A local copy of the adapters' backbone.
        dino: The weights for the DINO similarities: a Hub repository, a local copy, or `none`.
        vgg: The weights for LPIPS, in the same forms.
        raft: The weights for the warping RMSE with RAFT, in the same forms.
        detail: The settings with which subjects are converted to avatars.
    """

    title = "AvatarMix"
    sample_name = "yaw"
    metrics = _METRICS
    published_results = AVATARMIX_RESULTS
    questions = AVATARMIX_QUESTIONS
    study_references = ("user", "outfit")

    def __init__(
        self,
        people: Path | str | None = None,
        split: Path | str | None = None,
        everyone: bool = False,
        swaps: Path | str | None = None,
        pairs: int | None = None,
        views: int = 36,
        size: int = 512,
        seed: int = 0,
        methods: Sequence[str] | None = None,
        images: Sequence[Path | str] = (),
        seamfix: str | Path = "seamfix-compact",
        fullbodyfix: str | Path = "fullbodyfix-compact",
        backbone: str | None = None,
        dino: str | Path = "facebook/dinov2-small",
        vgg: str | Path = VGG16,
        raft: str | Path = DISABLED,
        detail: Detail | None = None,
    ) -> None:
        check_range("pairs", 1 if pairs is None else pairs, 1, MAX_PAIRS)
        check_range("size", size, 64, 2048)
        check_range("seed", seed, 0, 10_000)
        check_choice("views", str(views), [str(count) for count in range(1, 37) if 36 % count == 0])
        for name in methods or ():
            check_choice("methods", name, ABLATIONS)
        if (people is not None and swaps is not None) or (split is not None and everyone):
            raise SplatwearError("Pass at most one of --people and --swaps, and at most one of --split and --everyone.")
        if people is None and (split is not None or everyone):
            raise SplatwearError("--split and --everyone select among a directory's subjects. Pass --people too.")

        self._is_synthetic = people is None and swaps is None
        detail = detail or (_DEFAULT_SYNTHETIC_DETAIL if self._is_synthetic else Detail())
        if people is not None:
            selected_swaps = sample_swaps(Path(people), Path(split) if split else None, everyone, pairs, seed, detail)
        elif swaps is not None:
            selected_swaps = read_swaps(Path(swaps), detail)[:pairs]
        else:
            selected_swaps = create_synthetic_swaps(pairs or _DEFAULT_SYNTHETIC_PAIR_COUNT, seed, detail)
        self._swap_by_case = {f"{ordinal:03}": swap for ordinal, swap in enumerate(selected_swaps, 1)}
        self.cases = []
        for name, swap in self._swap_by_case.items():
            key = compute_cache_key([subject and subject.key for subject in swap])
            self.cases.append(Case(name, {"user": swap.user.name, "model": swap.model.name}, key))

        self._size = size
        self.sample_indices = range(0, 360, 360 // views)
        rendered_yaws = sorted({(yaw + step) % 360 for yaw in self.sample_indices for step in (0, YAW_STEP_DEGREES)})
        self._external_methods = load_external_methods(images, self.cases, rendered_yaws, against="avatar")
        specs = {name: spec for name, spec in ABLATIONS.items() if methods is None or name in methods}
        variants = ALL_VARIANTS if any(spec.is_refined for spec in specs.values()) else ()
        weights = dict(zip(variants, (seamfix, fullbodyfix), strict=False))
        self._refiner = AvatarRefiner(weights, backbone)
        adapters = {variant: self._refiner.get_adapter(variant) for variant in weights}
        adapters_key = compute_cache_key([adapter.digest for adapter in adapters.values()])
        self.methods = [
            Method(name, spec.label, adapters_key if spec.is_refined else "", spec.against)
            for name, spec in specs.items()
        ]
        self.methods += [external.method for external in self._external_methods.values()]
        self.networks = MetricModels(dino=dino, vgg=vgg, raft=raft)

        self.references = {"user": "User", "outfit": "Model", "answer": "Ground truth"}
        self.study_methods = ["avatar", *(self._external_methods or ("no_gsreshape", "no_skin_tone", "unrefined"))]
        self.frames_per_second = views / _TURNTABLE_SECONDS
        self.settings = {"views": views, "size": size, "detail": asdict(detail)}
        if people:
            selection = "everyone" if everyone else f"held out by {split or 'default'}"
        else:
            selection = "by seed" if self._is_synthetic else "as listed"
        self.metadata = {
            "people": "built-in" if self._is_synthetic else str(people or swaps),
            "chosen": selection,
            "seed": seed,
            "weights": {
                variant: {"name": str(name), "sha256": adapters[variant].digest, "backbone": adapters[variant].backbone}
                for variant, name in weights.items()
            },
        }
        self.notes = [
            "The paper scores refined 2D images. The final 3D avatar is the output of mix --refine full.",
            "Editing-target DINO is 1 for the unchanged model, so it penalizes a correct body shape and skin tone.",
            "Read consistency together with fidelity: a uniformly gray avatar is perfectly consistent.",
            f"Scored views at multiples of {_GROUND_TRUTH_STEP_DEGREES} degrees are compared with the ground truth.",
            *describe_missing_masks(self._external_methods.values()),
        ]
        if swaps is not None and any(swap.ground_truth for swap in selected_swaps):
            self.notes.append(
                "An imported ground truth is positioned by its body fit, so PSNR, SSIM and LPIPS include that error."
            )
        if swaps is not None or everyone:
            self.notes.append("No split held these subjects out. The refiners may have been trained on them.")

    def score_case(
        self, case: Case, methods: Sequence[Method], out: Path, get_image_directory: Callable[[str], Path]
    ) -> dict[str, Samples]:
        """Score `methods` on the swap's ring of views. See `Protocol.score_case`."""
        scene = SwapScene(self._swap_by_case[case.name], self._size)
        self._write_inputs(scene, out / "inputs" / case.name)
        variants = SwapVariants(scene, self._refiner)
        user_renderer = TurntableRenderer(scene.user, scene.cameras)
        truth_renderer = None if scene.ground_truth is None else TurntableRenderer(scene.ground_truth, scene.cameras)
        method_names = [method.name for method in methods]
        ablation_names = [name for name in method_names if name in ABLATIONS]
        externals = {name: self._external_methods[name] for name in method_names if name in self._external_methods}
        # An external image without masks uses those of the unrefined composition.
        mask_sources = ["unrefined"] if any(external.is_missing_masks for external in externals.values()) else []

        def render_and_save(yaw: int) -> dict[str, EvaluationFrame]:
            references = ["model"] if yaw in self.sample_indices else []
            frames = variants.render_frames([*ablation_names, *mask_sources, *references], yaw)
            for name in method_names:
                if name in externals:
                    frames[name] = externals[name].read_frame(case, yaw, [self._size] * 2, lambda: frames["unrefined"])
                frames[name].save(get_image_directory(name), yaw)
            return frames

        shape_scores = self._score_shapes(scene, variants, ablation_names)
        samples: dict[str, Samples] = {name: {} for name in method_names}
        # Each view is rendered once. Yaw 0 is retained because it follows the last view; any other is needed only in
        # two consecutive iterations.
        frames_by_yaw = {0: render_and_save(0)}
        for yaw in track_progress(self.sample_indices, "Scoring views"):
            next_yaw = (yaw + YAW_STEP_DEGREES) % 360
            frames_by_yaw = {
                angle: frames_by_yaw[angle] if angle in frames_by_yaw else render_and_save(angle)
                for angle in dict.fromkeys((0, yaw, next_yaw))
            }
            model_frame = frames_by_yaw[yaw]["model"]
            user_frame, _ = user_renderer(yaw)
            scorer = FrameScorer({name: frames_by_yaw[yaw][name] for name in method_names}, self.networks)
            scorer.add_similarity("target_dino", "dino", "rest", model_frame.rgb, model_frame.rest)
            scorer.add_similarity("head_dino", "dino", "region", user_frame.rgb, user_frame.region)
            scorer.add_warp_errors(frames_by_yaw[next_yaw])
            user_frame.save(get_image_directory("user"), yaw)
            model_frame.save(get_image_directory("outfit"), yaw)
            if truth_renderer is not None:
                truth_frame, _ = truth_renderer(yaw)
                truth_frame.save(get_image_directory("answer"), yaw)
                if yaw % _GROUND_TRUTH_STEP_DEGREES == 0:
                    scorer.add_paired_scores(truth_frame, truth_frame.person | model_frame.person)
                    scorer.add_skin_difference(truth_frame)
            for name, scores in scorer.scores.items():
                samples[name][yaw] = scores | shape_scores.get(name, {})
        return samples

    def _write_inputs(self, scene: SwapScene, directory: Path) -> None:
        """Write what another method needs to render the same views: the cameras, and any synthetic input avatars."""
        write_bytes(directory / "cameras.json", encode_cameras(scene.cameras), overwrite=True)
        if self._is_synthetic:
            scene.user.save(directory / "user.avatar", overwrite=True)
            scene.model.save(directory / "model.avatar", overwrite=True)

    @staticmethod
    def _score_shapes(scene: SwapScene, variants: SwapVariants, method_names: Sequence[str]) -> dict[str, Scores]:
        """Return each method's 3D metrics, or an empty mapping if the swap has no ground truth."""
        if scene.ground_truth is None:
            return {}
        target = extract_shape(scene.ground_truth)

        @cache
        def score_shape(kind: AvatarKind) -> Scores:
            prediction = extract_shape(variants.get_renderer(kind).avatar, aligned_to=target)
            metrics = {"surface_mm": SurfaceDistance(), "girth_percent": GirthError()}
            return {name: float(metric.compute_scores([prediction], [target])) for name, metric in metrics.items()}

        kinds = {name: ABLATIONS[name].avatar_kind for name in method_names}
        # The refiners change only colors, so the final avatar has the shape of the composed one.
        return {name: score_shape("composed" if kind == "final" else kind) for name, kind in kinds.items()}
