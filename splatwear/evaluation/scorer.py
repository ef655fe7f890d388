"""The metrics that both protocols use, computed for all methods' frames of one view in a batch."""

import math
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from splatwear.evaluation.frames import EvaluationFrame
from splatwear.evaluation.metric_models import MetricModels
from splatwear.evaluation.protocol import MetricSpec, Scores
from splatwear.metrics.crops import CropBox
from splatwear.metrics.paired import Lpips, Psnr, SkinDifference, Ssim
from splatwear.metrics.perceptual import Perceptual
from splatwear.metrics.similarity import ImagingQuality, RegionSimilarity, SubjectConsistency
from splatwear.metrics.warping import FlowWarpRmse, GeometryWarpRmse
from splatwear.utils.device import get_compute_device

_CROP_MARGIN_FRACTION = 0.03
_MIN_CROP_PIXELS = 16

# The value of `MetricSpec.requirement` for a metric that compares with the ground truth.
GROUND_TRUTH = "a ground truth"
_PAIRED_DEFINITION = (
    "against the ground-truth image: RGB in [0, 1] over black, cropped to the person's bounding box with a "
    f"{_CROP_MARGIN_FRACTION:.0%} margin."
)
PAIRED_METRICS = (
    MetricSpec("psnr", "PSNR", True, 2, f"In dB, {_PAIRED_DEFINITION}", requirement=GROUND_TRUTH),
    MetricSpec(
        "ssim", "SSIM", True, 3, f"With scikit-image's defaults, {_PAIRED_DEFINITION}", requirement=GROUND_TRUTH
    ),
    MetricSpec(
        "lpips", "LPIPS", False, 3, f"With VGG16, {_PAIRED_DEFINITION}", network="vgg", requirement=GROUND_TRUTH
    ),
)
SKIN_METRIC = MetricSpec(
    "skin_delta_e", "Skin ΔE", False, 1, "CIE76 between the median colors of bare skin.", requirement=GROUND_TRUTH
)
WARP_METRICS = (
    MetricSpec(
        "warp_rmse_tvl1",
        "Warp RMSE, TV-L1",
        False,
        4,
        "The error between an image and the next one, warped onto it by optical flow at 256 px: "
        "each pixel's RMSE over RGB in [0, 1], averaged over the person.",
    ),
    MetricSpec("warp_rmse_raft", "Warp RMSE, RAFT", False, 4, "The same, with RAFT's optical flow.", network="raft"),
    MetricSpec(
        "warp_rmse_geometry",
        "Warp RMSE, geometry",
        False,
        4,
        "The same at full resolution, warped by the avatar's exact geometry, over the pixels visible in both images.",
        requirement="known geometry",
    ),
)


class FrameScorer:
    """Accumulates the scores of one view. A metric whose network is not loaded is skipped.

    Args:
        frames: Each method's frame of the view, by method name. All have the same size.
        networks: The metrics' networks.

    Attributes:
        scores: The finite scores that have been added so far, by method name.
    """

    def __init__(self, frames: Mapping[str, EvaluationFrame], networks: MetricModels) -> None:
        self._frames = frames
        self._networks = networks.loaded
        self.scores: dict[str, Scores] = {name: {} for name in frames}
        self._rgb = self.stack_field("rgb")

    def stack_field(self, field: str) -> Shaped[Tensor, "methods channels h w"]:
        """Stack the `EvaluationFrame` attribute `field` over the methods."""
        return torch.stack([getattr(frame, field) for frame in self._frames.values()])

    def add_similarity(
        self,
        metric: str,
        network: str,
        mask_field: str,
        reference_rgb: Float[Tensor, "3 h w"],
        reference_mask: Bool[Tensor, "1 h w"],
    ) -> None:
        """Add the feature similarity between a masked region of each frame and a masked reference image.

        Args:
            metric: The name to store the scores under.
            network: The `MetricModels` setting of the feature extractor.
            mask_field: The `EvaluationFrame` attribute that masks each frame.
            reference_rgb: The reference image, as RGB in [0, 1].
            reference_mask: The region of `reference_rgb` to compare.
        """
        if network in self._networks:
            similarity = RegionSimilarity(self._networks[network])
            masks = self.stack_field(mask_field)
            self._record_scores(
                metric, similarity.compute_scores(self._rgb, masks, reference_rgb[None], reference_mask[None])
            )

    def add_paired_scores(self, ground_truth: EvaluationFrame, crop_mask: Bool[Tensor, "1 h w"]) -> None:
        """Add PSNR, SSIM and LPIPS against `ground_truth`, on the bounding box of `crop_mask`.

        `crop_mask` must not depend on any method, or the methods' scores would not be comparable.
        """
        box = CropBox.from_mask(crop_mask, margin=_CROP_MARGIN_FRACTION)
        box = box._replace(width=max(box.width, _MIN_CROP_PIXELS), height=max(box.height, _MIN_CROP_PIXELS))
        predictions = box.crop(self._rgb)
        target = box.crop(ground_truth.rgb[None])
        self._record_scores("psnr", Psnr().compute_scores(predictions, target))
        self._record_scores("ssim", Ssim().compute_scores(predictions, target))
        if isinstance(perceptual := self._networks.get("vgg"), Perceptual):
            self._record_scores("lpips", Lpips(perceptual).to(get_compute_device()).compute_scores(predictions, target))

    def add_skin_difference(self, ground_truth: EvaluationFrame) -> None:
        """Add the color difference between each frame's bare skin and that of `ground_truth`."""
        differences = SkinDifference().compute_scores(
            self._rgb, self.stack_field("skin"), ground_truth.rgb[None], ground_truth.skin[None]
        )
        self._record_scores(SKIN_METRIC.name, differences)

    def add_vbench_scores(self, earlier_rgb: Sequence[Float[Tensor, "methods 3 h w"]]) -> None:
        """Add VBench's Subject Consistency and Imaging Quality.

        Args:
            earlier_rgb: Starts with the video's first frame and ends with the previous one; the network has cached the
                features of both. It is empty for the first frame, which has no Subject Consistency.
        """
        if earlier_rgb and "subject_dino" in self._networks:
            consistency = SubjectConsistency(self._networks["subject_dino"])
            videos = torch.stack([*earlier_rgb, self._rgb], 1)
            last_frame_scores = [consistency.compute_scores(video)[-1] for video in videos]
            self._record_scores("subject_consistency", torch.stack(last_frame_scores))
        if "musiq" in self._networks:
            self._record_scores("imaging_quality", ImagingQuality(self._networks["musiq"]).compute_scores(self._rgb))

    def add_warp_errors(self, next_frames: Mapping[str, EvaluationFrame]) -> None:
        """Add the warping RMSEs between each method's frame and its frame in `next_frames`."""
        next_rgb = torch.stack([next_frames[name].rgb for name in self._frames])
        self._record_scores(
            "warp_rmse_tvl1", FlowWarpRmse().compute_scores(self._rgb, next_rgb, self.stack_field("person"))
        )
        if "raft" in self._networks:
            raft_rmse = FlowWarpRmse(self._networks["raft"])
            self._record_scores(
                "warp_rmse_raft", raft_rmse.compute_scores(self._rgb, next_rgb, self.stack_field("person"))
            )
        # A frame without geometry gets zeros, so it has no valid pixel and therefore no score.
        zeros = torch.zeros_like(self._rgb[0])
        motion = torch.stack([zeros if frame.motion is None else frame.motion for frame in self._frames.values()])
        next_depths = (next_frames[name].depth for name in self._frames)
        next_depth = torch.stack([zeros[:1] if depth is None else depth for depth in next_depths])
        self._record_scores(
            "warp_rmse_geometry", GeometryWarpRmse().compute_scores(self._rgb, next_rgb, motion, next_depth)
        )

    def _record_scores(self, metric: str, values: Float[Tensor, " methods"]) -> None:
        """Store each method's value of `metric`, unless it is NaN or infinite."""
        for scores, value in zip(self.scores.values(), values.tolist(), strict=True):
            if math.isfinite(value):
                scores[metric] = value
