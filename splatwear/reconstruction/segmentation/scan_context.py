"""Per-sample inputs of the segmentation steps: the position on the body, the appearance and the neighbors."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.model import BodyModel, PosedBody
from splatwear.body.regions import compute_region_weights, to_eye_frame
from splatwear.body.skeleton import JOINT
from splatwear.body.transfer import project_to_body
from splatwear.reconstruction.segmentation.color_model import ColorModel, to_perceptual_color
from splatwear.reconstruction.segmentation.surface_graph import SurfaceGraph
from splatwear.reconstruction.surface_samples import SurfaceSamples

_BRIGHTNESS_FACTORS = (0.55, 0.7, 0.85, 1.0, 1.1)
# The color distance added per unit of brightness change. Without it, brown hair would match skin in deep shadow.
_BRIGHTNESS_PENALTY = 7.0
_MAX_FEATURE_EXAMPLES = 256
# The similarity to a class is that to its k-th most similar example, so that a few mislabeled examples have no effect.
_FEATURE_NEIGHBOR_RANK = 4


class ScanContext:
    """Relates samples to a fitted body, and compares their appearance with that of example samples.

    Args:
        model: The body model of `body`.
        body: The fitted body, in the world frame.
        samples: The scan's surface, in the world frame.
        features: A unit feature vector per sample, if there is a feature model.

    Attributes:
        projection: The body's surface under each sample.
        regions: The body regions under each sample.
        eye_offsets: The samples in the frame of `to_eye_frame`, in meters.
        pelvis_offsets: The samples relative to the pelvis, in world axes and meters.
        is_upper_head: A mask of the head above the mouth.
        is_trunk: A mask of the region between the chest and the hips, which is assumed to be clothed.
    """

    def __init__(
        self,
        model: BodyModel,
        body: PosedBody,
        samples: SurfaceSamples,
        features: Float[Tensor, "n channels"] | None = None,
    ) -> None:
        self.model, self.body, self.samples, self.features = model, body, samples, features
        self.graph = SurfaceGraph(samples, features)
        self.projection = project_to_body(model, body, samples.points, samples.normals)
        self.regions = regions = compute_region_weights(self.projection.weights)
        self.eye_offsets = to_eye_frame(body, samples.points)
        self.pelvis_offsets = samples.points - body.joints[JOINT["pelvis"]]
        self.is_upper_head = (regions.head > 0.9) & (self.eye_offsets[:, 1] > -0.05)
        is_torso_or_leg = regions.torso + regions.left_leg + regions.right_leg > 0.9
        self.is_trunk = is_torso_or_leg & (self.eye_offsets[:, 1] < -0.33) & (self.pelvis_offsets[:, 1] > -0.1)
        self._color_model = ColorModel(samples.colors)

    def compute_color_distance(self, is_example: Bool[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Return each sample's color distance to the visible samples in `is_example`."""
        return self._color_model.compute_distance(self._color_model.colors[is_example & self.samples.visible])

    def compute_shaded_color_distance(self, is_example: Bool[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Return the smallest penalized color distance over `_BRIGHTNESS_FACTORS`, ignoring outlier examples."""
        is_example = is_example & self.samples.visible
        rgb, colors = self.samples.colors[is_example], self._color_model.colors[is_example]
        if len(rgb) > 0:
            deviations = (colors - colors.median(0).values).norm(dim=1)
            rgb = rgb[deviations <= deviations.quantile(0.85)]
        distances = []
        for factor in _BRIGHTNESS_FACTORS:
            penalty = _BRIGHTNESS_PENALTY * abs(1 - factor)
            distances.append(self._color_model.compute_distance(to_perceptual_color(rgb * factor)) + penalty)
        return torch.stack(distances).amin(0)

    def compute_feature_similarity(self, is_example: Bool[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Return each sample's cosine similarity to the visible samples in `is_example`, or zeros without features."""
        examples = (is_example & self.samples.visible).nonzero()[:, 0]
        if self.features is None or len(examples) < _FEATURE_NEIGHBOR_RANK:
            return torch.zeros(len(is_example))
        similarities = self.features @ self.features[examples[:: len(examples) // _MAX_FEATURE_EXAMPLES + 1]].T
        group_size = similarities.shape[1] // _FEATURE_NEIGHBOR_RANK
        groups = similarities[:, : group_size * _FEATURE_NEIGHBOR_RANK].unflatten(1, (group_size, -1))
        return groups.amax(1).amin(1)

    def compute_visible_median(self, values: Float[Tensor, " n"], mask: Bool[Tensor, " n"]) -> Float[Tensor, ""]:
        """Return the median of `values` over the visible samples in `mask`. It is NaN if there are none."""
        return values[mask & self.samples.visible].median()
