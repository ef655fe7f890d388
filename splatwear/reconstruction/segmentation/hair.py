"""Separate hair and headwear from garments. Lengths are in meters."""

import torch
from jaxtyping import Bool
from torch import Tensor

from splatwear.geometry.knn import compute_nearest_distance
from splatwear.reconstruction.segmentation.color_model import compute_color_score
from splatwear.reconstruction.segmentation.scan_context import ScanContext
from splatwear.reconstruction.segmentation.surface_graph import HARD_CONSTRAINT_SCORE

_MAX_HAIR_LENGTH_METERS = 0.8
_MAX_STRAND_SQUARE_METERS = 0.006


def segment_hair(context: ScanContext, is_non_skin: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
    """Return a mask of the hair among `is_non_skin`: the region that is connected to the scalp or the beard.

    Where neither colors nor features distinguish it from the clothes, it ends at about the chin.
    """
    regions, graph = context.regions, context.graph
    x, y, z = context.eye_offsets.unbind(1)
    is_beard = (regions.head > 0.9) & (x.abs() < 0.06) & (y > -0.12) & (z > -0.02)
    is_seed = (context.is_upper_head | is_beard) & is_non_skin
    hair_distances = context.compute_color_distance(is_seed)
    hair_similarities = context.compute_feature_similarity(is_seed)

    # Long hair covers the upper back and the chest, so they give examples of cloth only where they do not resemble it.
    height = context.pelvis_offsets[:, 1]
    is_sleeve = (regions.left_arm + regions.right_arm > 0.9) & (context.eye_offsets.norm(dim=1) > 0.3)
    is_belly = context.is_trunk & (height > 0.1) & ((z > -0.1) | (height < 0.2)) & (y < -0.45)
    is_cloth = (is_sleeve | is_belly) & is_non_skin
    is_hair_colored = hair_distances < context.compute_color_distance(is_cloth) - 1
    has_hair_features = hair_similarities > context.compute_feature_similarity(is_cloth) + 0.2
    is_cloth |= context.is_trunk & is_non_skin & (height > 0.1) & ~graph.dilate(is_hair_colored | has_hair_features, 2)

    color_scores = compute_color_score(hair_distances, context.compute_color_distance(is_cloth).clamp_max(10))
    feature_scores = (5 * (hair_similarities - context.compute_feature_similarity(is_cloth) - 0.1)).clamp(-1.5, 1.5)
    below_chin = ((-0.11 - y) / 0.1).clamp(-1, 2)
    scores = color_scores + feature_scores - 0.3 * below_chin - 0.3 + 0.7 * regions.head
    is_on_limb = (regions.head + regions.neck + regions.torso < 0.3) & (context.projection.heights < 0.02)
    scores -= 1.0 * is_on_limb
    scores[(y < -_MAX_HAIR_LENGTH_METERS) | (x.abs() > 0.3)] = -HARD_CONSTRAINT_SCORE
    scores[is_seed] = HARD_CONSTRAINT_SCORE
    is_hair = graph.solve_cut(scores, is_non_skin)
    is_hair &= graph.measure_components(graph.label_components(is_hair), is_seed) > 0

    # Strands are often disconnected fragments, so small hair-colored components next to the hair are added to it.
    for _ in range(2):
        components = graph.label_components(is_non_skin & ~is_hair, 0.1)
        is_small = graph.measure_components(components) < _MAX_STRAND_SQUARE_METERS
        is_fragment = is_non_skin & ~is_hair & is_small & (color_scores > 0) & (scores > -0.5)
        gaps = compute_nearest_distance(context.eye_offsets[is_hair], context.eye_offsets[is_fragment], 0.03)
        fragments = components[is_fragment]
        is_hair[is_fragment] = gaps.isfinite() & torch.isin(fragments, fragments[gaps < 0.01])
    return is_hair
