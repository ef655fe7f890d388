"""A neighborhood graph on surface samples, whose edges are weak where two parts are likely to meet."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.geometry.graphs import label_connected_components, solve_graph_cut
from splatwear.geometry.knn import PointIndex
from splatwear.reconstruction.segmentation.color_model import to_perceptual_color
from splatwear.reconstruction.surface_samples import SurfaceSamples

# A unary score that is large enough to act as a hard constraint in a graph cut.
HARD_CONSTRAINT_SCORE = 20.0
_NEIGHBOR_COUNT = 6
_SMOOTHNESS_WEIGHT = 3.0
# The differences between neighbors at which their affinity falls to 1/e.
_COLOR_SCALE = 4.0
_SLOPE_SCALE = 0.3
_NORMAL_SCALE = 0.7
_MIN_AFFINITY = 0.02
# The affinity across any color change where the features are constant, as they are within one printed fabric.
_SAME_MATERIAL_AFFINITY = 0.15
# Relative to the median gradient, so that it depends on neither the model nor its resolution.
_FEATURE_GRADIENT_SCALE = 1.5


class SurfaceGraph:
    """Connects each sample to its nearest neighbors.

    Args:
        samples: The nodes.
        features: A unit feature vector per sample, if there is a feature model.

    Attributes:
        edges: Pairs of sample indices.
        affinities: Near 1 for an edge within a smooth surface, and near 0 across a color change, a crease or a step.
        shape_affinities: The same without color and features.
        areas: The approximate surface area of each node, in square meters.
    """

    def __init__(self, samples: SurfaceSamples, features: Float[Tensor, "n channels"] | None = None) -> None:
        points, normals, colors = samples.points, samples.normals, to_perceptual_color(samples.colors)
        distances, neighbors = (result[:, 1:] for result in PointIndex(points).query_knn(points, _NEIGHBOR_COUNT + 1))
        starts = torch.arange(len(neighbors)).repeat_interleave(neighbors.shape[1])
        ends = neighbors.flatten()
        depth_steps = ((points[starts] - points[ends]) * (normals[starts] + normals[ends])).sum(1) / 2
        slopes = depth_steps / samples.spacings[starts]
        bends = (normals[starts] - normals[ends]).norm(dim=1)
        shape_affinities = (-(slopes / _SLOPE_SCALE).square() - (bends / _NORMAL_SCALE).square()).exp()
        color_affinities = (-(colors[starts] - colors[ends]).square().sum(1) / _COLOR_SCALE**2).exp()
        self.affinities = _MIN_AFFINITY + shape_affinities * color_affinities
        if features is not None:
            changes = torch.stack([(features[column] - features).norm(dim=1) for column in neighbors.T], 1)
            gradients = (changes / distances.clamp_min(1e-4)).flatten()
            feature_affinities = (-(gradients / (_FEATURE_GRADIENT_SCALE * gradients.median() + 1e-6)).square()).exp()
            self.affinities *= 0.5 + 0.5 * feature_affinities
            self.affinities += _SAME_MATERIAL_AFFINITY * feature_affinities * shape_affinities
        self.shape_affinities = shape_affinities
        self.edges = torch.stack([starts, ends], 1)
        self.areas = torch.pi * distances[:, -1].minimum(2 * samples.spacings).square() / _NEIGHBOR_COUNT

    def solve_cut(
        self, scores: Float[Tensor, " n"], mask: Bool[Tensor, " n"] | None = None, extra_affinity: float = 0.0
    ) -> Bool[Tensor, " n"]:
        """Return the node set that maximizes its total score minus the weighted affinities of the edges that it cuts.

        Args:
            scores: The gain from selecting each node, which may be negative.
            mask: The subgraph to cut. The default is the whole graph.
            extra_affinity: Added across color changes, to keep the boundary short where seams or prints offer detours.
        """
        weights = _SMOOTHNESS_WEIGHT * (self.affinities + extra_affinity * self.shape_affinities)
        if mask is None:
            return solve_graph_cut(scores, self.edges, weights)
        is_active_edge = mask[self.edges].all(1)
        return solve_graph_cut(scores * mask, self.edges[is_active_edge], weights[is_active_edge])

    def label_components(self, mask: Bool[Tensor, " n"], min_affinity: float = 0.0) -> Int[Tensor, " n"]:
        """Return each node's component, connecting `mask` along edges above `min_affinity`. Others are isolated."""
        return label_connected_components(mask, self.edges[self.affinities > min_affinity])

    def measure_components(
        self, components: Int[Tensor, " n"], mask: Bool[Tensor, " n"] | bool = True
    ) -> Float[Tensor, " n"]:
        """Return for each node the area in square meters of the nodes of its component that are in `mask`."""
        return components.bincount(self.areas * mask)[components]

    def dilate(self, mask: Bool[Tensor, " n"], step_count: int = 1) -> Bool[Tensor, " n"]:
        """Return `mask` extended by `step_count` rings of neighbors."""
        neighbors = self.edges[:, 1].view(len(mask), -1)
        for _ in range(step_count):
            mask = mask | mask[neighbors].any(1)
        return mask
