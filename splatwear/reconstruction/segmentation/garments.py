"""Divide clothing into the upper garment, the lower garment and shoes.

Lengths are in meters, and color distances are in the units of `to_perceptual_color`.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.skeleton import JOINT, SIDES, get_subtree
from splatwear.reconstruction.segmentation.color_model import compute_color_score
from splatwear.reconstruction.segmentation.scan_context import ScanContext
from splatwear.reconstruction.segmentation.surface_graph import HARD_CONSTRAINT_SCORE

# A skirt with the same fabric as the chest is part of a dress.
_SAME_FABRIC_COLOR_DISTANCE = 1.5
_OTHER_FABRIC_COLOR_DISTANCE = 5.0
_MAX_BORDER_HEIGHT_METERS = -0.07  # Relative to the pelvis.
_MIN_SEAM_AFFINITY = 0.75
_HEM_AFFINITY = 0.1
_SHADING_COLOR_SCORE = 0.6
_BELT_SCORE = -0.3
_SECTION_COUNT = 33  # From the hips to the ankles.
_MID_THIGH_SECTION = 8
_MIN_PROTRUSION_METERS = 0.06
# In a skirt, the cloth between the legs protrudes at least this fraction as far as the cloth over them.
_MIN_PROTRUSION_RATIO = 0.7


def label_garments(context: ScanContext, is_cloth: Bool[Tensor, " n"]) -> Int[Tensor, " n"]:
    """Return the `Part` that each sample has if it is a garment or a shoe, which those in `is_cloth` are."""
    regions = context.regions
    is_leg = is_cloth & (regions.left_leg + regions.right_leg > 0.9) & (context.pelvis_offsets[:, 1] < -0.25)
    is_shoe = _segment_shoes(context, is_cloth, is_leg)
    is_upper = _segment_upper_garment(context, is_cloth & ~is_shoe, is_leg & ~is_shoe)
    is_sock = _find_socks(context, is_cloth & ~is_upper & ~is_shoe, is_shoe, is_upper)
    return torch.where(is_upper, Part.UPPER_GARMENT, Part.LOWER_GARMENT).masked_fill(is_shoe | is_sock, Part.SHOES)


def _segment_shoes(
    context: ScanContext, is_cloth: Bool[Tensor, " n"], is_leg: Bool[Tensor, " n"]
) -> Bool[Tensor, " n"]:
    """Return a mask of the shoes among `is_cloth`, given the cloth on the legs, `is_leg`."""
    feet_weights, y = context.regions.feet, context.pelvis_offsets[:, 1]
    shoe_distances = context.compute_color_distance(is_cloth & (feet_weights > 0.98))
    # A boot covers the shin, so a shin that resembles the toes more than the knees is no example of trousers.
    is_toe = is_cloth & (context.projection.weights[:, get_subtree("left_foot", "right_foot")].sum(1) > 0.3)
    knee_distances = context.compute_color_distance(is_leg & (y > -0.58))
    is_leg = is_leg & (compute_color_score(context.compute_color_distance(is_toe), knee_distances) < 0.3)
    scores = compute_color_score(shoe_distances, context.compute_color_distance(is_leg)) + 2 * feet_weights - 1
    is_loose = (context.projection.heights > 0.06) & (context.samples.points[:, 1] > 0.04)
    scores[(y > -0.5) | is_loose] = -HARD_CONSTRAINT_SCORE
    return context.graph.solve_cut(scores, is_cloth, _HEM_AFFINITY)


def _segment_upper_garment(
    context: ScanContext, is_cloth: Bool[Tensor, " n"], is_leg: Bool[Tensor, " n"]
) -> Bool[Tensor, " n"]:
    """Return a mask of the top, dress or coat among `is_cloth`, given the cloth on the legs, `is_leg`."""
    regions, y = context.regions, context.pelvis_offsets[:, 1]
    leg_weights = regions.left_leg + regions.right_leg + regions.feet
    is_chest = is_cloth & (regions.torso > 0.9) & (y > 0.2)
    chest_distances = context.compute_color_distance(is_chest)
    # A coat's tail covers the thighs, so the chest's fabric is no example of trousers that differ from it lower down.
    if context.compute_visible_median(chest_distances, is_leg & (y < -0.55)) > _OTHER_FABRIC_COLOR_DISTANCE:
        is_leg = is_leg & (chest_distances > _SAME_FABRIC_COLOR_DISTANCE)
    leg_distances = context.compute_color_distance(is_leg)
    color_scores = compute_color_score(chest_distances, leg_distances)
    feature_scores = context.compute_feature_similarity(is_chest) - context.compute_feature_similarity(is_leg)
    # A hem can be anywhere between the waist and the crotch, so there the cut is free to follow it. For the same
    # reason, the small color scores that shading causes on a suit are dropped.
    height_prior = ((y - y.clamp(-0.15, 0.08)) / 0.2 + y / 1.5).clamp(-3, 3)
    scores = F.softshrink(color_scores, _SHADING_COLOR_SCORE) + feature_scores + height_prior
    # A band at the waist that resembles neither garment is a belt, which belongs to the lower one.
    is_belt = (y > 0) & (y < 0.17) & (chest_distances.minimum(leg_distances) > 2 * _SAME_FABRIC_COLOR_DISTANCE)
    scores[is_belt] = scores[is_belt].clamp_max(_BELT_SCORE)

    is_thigh = is_cloth & (leg_weights > 0.9) & (y < -0.15) & (y > -0.3)
    is_skirt, is_below_skirt = _find_skirt(context, is_cloth & (leg_weights + regions.torso > 0.5) & (y < 0.1))
    has_one_fabric = context.compute_visible_median(chest_distances, is_thigh) < _SAME_FABRIC_COLOR_DISTANCE
    if is_skirt.any() and (has_one_fabric or _has_sewn_border(context, scores, is_cloth, is_skirt)):
        scores = _compute_dress_scores(context, is_skirt, is_below_skirt)
    # Cloth on an arm is a sleeve, unless it is near the hips or a hand and has the color of the trousers.
    is_arm = regions.torso + leg_weights < 0.5
    may_be_trousers = (context.pelvis_offsets.norm(dim=1) < 0.28) | (regions.hands > 0.5)
    sleeve_scores = scores.maximum(color_scores + 1 - regions.hands).where(may_be_trousers, HARD_CONSTRAINT_SCORE)
    return context.graph.solve_cut(sleeve_scores.where(is_arm, scores), is_cloth, _HEM_AFFINITY)


def _compute_dress_scores(
    context: ScanContext, is_skirt: Bool[Tensor, " n"], is_below_skirt: Bool[Tensor, " n"]
) -> Float[Tensor, " n"]:
    """Return scores that are positive on a dress or coat, and negative on the trousers or tights under it."""
    trouser_distances = context.compute_color_distance(is_below_skirt).clamp_max(_OTHER_FABRIC_COLOR_DISTANCE)
    is_dress = is_skirt & context.samples.visible & (trouser_distances > 2 * _SAME_FABRIC_COLOR_DISTANCE)
    is_dress |= context.pelvis_offsets[:, 1] > -0.2
    scores = compute_color_score(context.compute_color_distance(is_dress), trouser_distances)
    # Where the colors are alike, what bridges the legs or is far from them belongs to the dress.
    scores += 1.0 * (is_skirt | (context.projection.heights > 0.04)) - 0.5
    return scores.masked_fill(is_dress, HARD_CONSTRAINT_SCORE)


def _has_sewn_border(
    context: ScanContext,
    upper_scores: Float[Tensor, " n"],
    is_cloth: Bool[Tensor, " n"],
    is_skirt: Bool[Tensor, " n"],
) -> bool:
    """Return whether the chest's fabric ends below the hips at a flat seam, whereas a top would end at a step."""
    graph = context.graph
    starts, ends = graph.edges.T
    is_upper = graph.solve_cut(upper_scores, is_cloth, _HEM_AFFINITY)
    is_boundary = (is_skirt & context.samples.visible)[graph.edges].all(1) & (is_upper[starts] != is_upper[ends])
    is_low = context.pelvis_offsets[starts[is_boundary], 1].median() < _MAX_BORDER_HEIGHT_METERS
    return bool(is_low and graph.shape_affinities[is_boundary].median() > _MIN_SEAM_AFFINITY)


def _find_socks(
    context: ScanContext, is_lower: Bool[Tensor, " n"], is_shoe: Bool[Tensor, " n"], is_upper: Bool[Tensor, " n"]
) -> Bool[Tensor, " n"]:
    """Return a mask of the components of `is_lower` that adjoin a shoe and end on the bare leg: socks and boots."""
    graph = context.graph
    components = graph.label_components(is_lower)
    is_attached = graph.dilate(is_upper, 2) | (context.pelvis_offsets[:, 1] > -0.4)
    adjoins_shoe = graph.measure_components(components, graph.dilate(is_shoe)) > 0
    return is_lower & adjoins_shoe & (graph.measure_components(components, is_attached) == 0)


def _find_skirt(
    context: ScanContext, is_leg_cloth: Bool[Tensor, " n"]
) -> tuple[Bool[Tensor, " n"], Bool[Tensor, " n"]]:
    """Return masks of `is_leg_cloth` above and below the hem of cloth that bridges the legs, or two empty masks."""
    legs = [[JOINT[f"{side}_{name}"] for name in ("hip", "knee", "ankle")] for side in SIDES]
    joints = context.body.joints[torch.tensor(legs)].mT
    left, right = F.interpolate(joints, _SECTION_COUNT, mode="linear", align_corners=True).mT
    centers, lateral = (left + right) / 2, F.normalize(left - right)
    forward = F.normalize(torch.linalg.cross(torch.gradient(centers, dim=0)[0], lateral))
    sections = torch.cdist(context.samples.points, centers).argmin(1)
    offsets = context.samples.points - centers[sections]
    protrusions = (offsets * forward[sections]).sum(1)
    is_midline = (offsets * lateral[sections]).sum(1).abs() < 0.01

    def compute_max_protrusions(mask: Bool[Tensor, " n"]) -> Float[Tensor, "sections 2"]:
        bins = 2 * sections[mask] + (protrusions[mask] > 0)
        return torch.zeros(2 * _SECTION_COUNT).scatter_reduce(0, bins, protrusions[mask].abs(), "amax").view(-1, 2)

    midline_protrusions = compute_max_protrusions(is_leg_cloth & is_midline)
    if midline_protrusions[_MID_THIGH_SECTION].min() < _MIN_PROTRUSION_METERS:
        return torch.zeros_like(is_leg_cloth), torch.zeros_like(is_leg_cloth)
    is_bridged = midline_protrusions > _MIN_PROTRUSION_RATIO * compute_max_protrusions(is_leg_cloth)
    # The last bridged section may contain the hem and what is below it.
    hem_section = _MID_THIGH_SECTION + is_bridged[_MID_THIGH_SECTION + 1 :].any(1).cumprod(0).sum()
    is_on_leg = context.projection.heights < 0.04
    return is_leg_cloth & (sections < hem_section), is_leg_cloth & (sections > hem_section + 1) & is_on_leg
