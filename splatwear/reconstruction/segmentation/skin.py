"""Separate bare skin from everything else, and name its parts.

Lengths are in meters, and color distances are in the units of `to_perceptual_color`.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.regions import compute_cheek_mask
from splatwear.body.skeleton import JOINT, SIDES, get_subtree
from splatwear.reconstruction.segmentation.color_model import compute_color_score, select_skin_candidates
from splatwear.reconstruction.segmentation.scan_context import ScanContext
from splatwear.reconstruction.segmentation.surface_graph import HARD_CONSTRAINT_SCORE

_MIN_NON_SKIN_COLOR_DISTANCE = 2.5
_MAX_HAND_SQUARE_METERS = 0.02
_MAX_PRINT_SQUARE_METERS = 0.04
_MIDRIFF_COLOR_DISTANCE = 4.0
_MIN_MIDRIFF_SQUARE_METERS = 0.025
_FINGER_REACH_METERS = 0.12  # From the knuckle of the middle finger.


def segment_skin(context: ScanContext) -> Bool[Tensor, " n"]:
    """Return a mask of the skin, including the eyes, lips, brows and the inside of the mouth."""
    regions, heights = context.regions, context.projection.heights
    x, y, z = context.eye_offsets.unbind(1)
    is_ear = (regions.head > 0.9) & (x.abs() > 0.07) & (y > -0.05) & (y < 0.025) & (z > -0.12) & (z < -0.06)
    is_cheek = compute_cheek_mask(context.eye_offsets) & (heights.abs() < 0.01)
    cheek_distances = context.compute_shaded_color_distance(select_skin_candidates(context.samples.colors, is_cheek))
    is_midriff = _find_bare_midriff(context, cheek_distances)
    skin_distances, non_skin_distances, is_covered_scalp = _compute_color_distances(
        context, cheek_distances, is_ear, is_midriff
    )
    color_scores = compute_color_score(skin_distances, non_skin_distances.clamp_max(12))

    is_scalp = (regions.head > 0.5) & ((y > 0.04) | ((y > -0.03) & (z < -0.04) & ~is_ear))
    is_example = (heights.abs() < 0.012) & (color_scores > 1) & ((regions.torso < 0.1) | is_midriff) & ~is_scalp
    is_cloth_example = context.is_trunk & (skin_distances > _MIN_NON_SKIN_COLOR_DISTANCE)
    other_similarities = torch.maximum(*map(context.compute_feature_similarity, (is_cloth_example, is_covered_scalp)))
    # Features are blurred over a few centimeters, so only a clear difference counts.
    feature_penalty = (8 * (other_similarities - context.compute_feature_similarity(is_example) - 0.15)).clamp(0, 3)

    is_exposed = ((z > -0.09) & ~(is_scalp & (z < -0.04) & is_covered_scalp.any())) | is_ear
    exposed_prior = 0.7 * (regions.hands + regions.head * is_exposed + 0.5 * regions.neck)
    covered_prior = 0.3 * regions.torso + regions.feet + 2.0 * is_covered_scalp
    # The body fits fingers and ears less closely than the rest.
    distance_penalty = ((heights - 0.012 - 0.03 * regions.hands - 0.01 * is_ear) / 0.01).clamp(0, 2)
    scores = color_scores + exposed_prior - covered_prior - distance_penalty - feature_penalty
    is_crotch = (context.pelvis_offsets.norm(dim=1) < 0.16) & (regions.torso > 0.5) & ~is_midriff
    scores[is_crotch & (_compute_joint_distances(context, "middle1") > _FINGER_REACH_METERS)] = -HARD_CONSTRAINT_SCORE
    is_skin = context.graph.solve_cut(scores)
    is_skin &= is_midriff | ~_find_prints(context, is_skin)

    is_feature = (regions.head > 0.5) & (x.abs() < 0.055) & (z > -0.03) & (y < 0.03) & (heights < 0.008)
    # Teeth have the color of a white shirt, and a head swap would leave them behind with it.
    is_mouth = ~context.samples.visible & (x.abs() < 0.045) & (y < 0.03) & (y > -0.1) & (z > -0.09) & (z < 0.05)
    return is_skin | is_feature | is_mouth


def _find_bare_midriff(context: ScanContext, cheek_distances: Float[Tensor, " n"]) -> Bool[Tensor, " n"]:
    """Return a mask of any large, tight, skin-colored region between a chest and hips of other colors."""
    graph, y = context.graph, context.pelvis_offsets[:, 1]
    is_candidate = context.is_trunk & (cheek_distances < _MIDRIFF_COLOR_DISTANCE) & (context.projection.heights < 0.015)
    for region in (context.eye_offsets[:, 1] > -0.42, y < 0):
        is_candidate &= context.compute_visible_median(cheek_distances, context.is_trunk & region) > 6
    # Stripes and prints have no interior of that size.
    is_interior = ~graph.dilate(~is_candidate) & context.samples.visible
    components = graph.label_components(is_candidate & context.samples.visible)
    return is_candidate & (graph.measure_components(components, is_interior) > _MIN_MIDRIFF_SQUARE_METERS)


def _compute_color_distances(
    context: ScanContext,
    cheek_distances: Float[Tensor, " n"],
    is_ear: Bool[Tensor, " n"],
    is_midriff: Bool[Tensor, " n"],
) -> tuple[Float[Tensor, " n"], Float[Tensor, " n"], Bool[Tensor, " n"]]:
    """Return each sample's color distance to skin and to everything else, and a mask of the hair on the scalp."""
    regions, heights = context.regions, context.projection.heights
    _, y, z = context.eye_offsets.unbind(1)
    skin_distances = cheek_distances

    def discard_if_skin_colored(region: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
        return region & (context.compute_visible_median(cheek_distances, region) > _MIN_NON_SKIN_COLOR_DISTANCE)

    is_covered_scalp = discard_if_skin_colored(context.is_upper_head & (y > 0.03) & (y - z > 0.14))
    is_covered_scalp |= discard_if_skin_colored(context.is_upper_head & (y > -0.02) & (z < -0.14))
    is_toe = discard_if_skin_colored(context.projection.weights[:, get_subtree("left_foot", "right_foot")].sum(1) > 0.5)
    hair_seeds = (is_covered_scalp, context.is_upper_head & ~is_ear & (skin_distances > 12))
    hair_distances = torch.minimum(*map(context.compute_color_distance, hair_seeds))
    # The colors of hair and shoes compete with skin only where hair and shoes can be.
    hair_distances += ((-0.5 - y) / 0.02).clamp(0, 12) * (regions.torso < 0.5)
    shoe_margins = ((_compute_joint_distances(context, "ankle") - 0.12) / 0.02).clamp(0, 12) * (regions.feet < 0.9)
    is_cloth_example = context.is_trunk & ~context.graph.dilate(is_midriff, 2)
    non_skin_distances = context.compute_color_distance(is_cloth_example).minimum(hair_distances)

    # The hands, unless gloved, the ears and the rest of the face have a wider range of skin colors than the cheeks.
    is_facial = (regions.head > 0.5) & (z > -0.04) & (y < 0.05) & (heights.abs() < 0.005)
    for region in (regions.hands > 0.9, is_facial, is_ear):
        is_example = region & (skin_distances < non_skin_distances.clamp_max(10))
        skin_distances = skin_distances.minimum(context.compute_shaded_color_distance(is_example))
    # So do bare limbs, which tan differently.
    is_limb = (regions.left_arm + regions.right_arm + regions.left_leg + regions.right_leg > 0.9) & (heights < 0.012)
    is_example = is_limb & (skin_distances < 0.4 * non_skin_distances.clamp_max(12))
    skin_distances = skin_distances.minimum(context.compute_color_distance(is_example))

    # Between shoes of another color, the skin-colored samples of the toes are the instep.
    is_toe &= (skin_distances > 3) | (context.compute_visible_median(skin_distances, is_toe) < 5)
    shoe_seeds = (is_toe, (regions.feet > 0.9) & (skin_distances > 6))
    shoe_distances = torch.minimum(*map(context.compute_color_distance, shoe_seeds)) + shoe_margins
    return skin_distances, non_skin_distances.minimum(shoe_distances), is_covered_scalp


def label_skin_parts(context: ScanContext, is_skin: Bool[Tensor, " n"]) -> Int[Tensor, " n"]:
    """Return the `Part` that each sample has if it is skin. The hands are found among `is_skin` only."""
    regions, weights = context.regions, context.projection.weights
    part_weights = {
        Part.FACE: regions.head,
        Part.TORSO_SKIN: regions.neck + regions.torso,
        Part.LEFT_ARM: regions.left_arm + weights[:, get_subtree("left_wrist")].sum(1),
        Part.RIGHT_ARM: regions.right_arm + weights[:, get_subtree("right_wrist")].sum(1),
        Part.LEFT_LEG: weights[:, get_subtree("left_hip")].sum(1),
        Part.RIGHT_LEG: weights[:, get_subtree("right_hip")].sum(1),
    }
    parts = torch.tensor(list(part_weights))[torch.stack(list(part_weights.values()), 1).argmax(1)]
    return parts.masked_fill(_segment_hands(context, is_skin), Part.HANDS)


def _segment_hands(context: ScanContext, is_skin: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
    """Return a mask of the hands, whose fingers the fitted body locates only roughly where they touch something."""
    regions, graph = context.regions, context.graph
    knuckle_distances = _compute_joint_distances(context, "middle1")
    is_in_reach = knuckle_distances < _FINGER_REACH_METERS
    # A finger that rests on the body may be nearer to the trunk or a thigh than to the fitted hand. That evidence is
    # weak, so the cut runs along the crease around the fingers.
    arm_weights = regions.left_arm + regions.right_arm
    other_weights = (1 - regions.hands - arm_weights) * torch.where(is_in_reach, 0.1, 3.0)
    scores = 3 * (regions.hands - arm_weights) - other_weights
    # No crease marks the wrist, so there the fitted body decides alone.
    is_wrist = (arm_weights > 0.1) & (arm_weights + regions.hands > 0.9)
    scores[is_wrist] = HARD_CONSTRAINT_SCORE * scores[is_wrist].sign()
    is_hand = graph.solve_cut(scores, is_skin)
    # Small patches of skin around a wrist are the visible parts of a hand that is tucked in, as in crossed arms.
    components = graph.label_components(is_skin)
    is_small = graph.measure_components(components) < _MAX_HAND_SQUARE_METERS
    is_distant = (_compute_joint_distances(context, "wrist") > 0.22) | (regions.head + regions.neck > 0.5)
    return is_hand | (is_skin & is_small & (graph.measure_components(components, is_distant) == 0))


def _find_prints(context: ScanContext, is_skin: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
    """Return a mask of the islands of `is_skin` in a garment: bare skin extends to a head, a hand or an ankle."""
    regions, graph = context.regions, context.graph
    components = graph.label_components(is_skin)
    is_extremity = (regions.head + regions.neck > 0.5) | (_compute_joint_distances(context, "wrist", "ankle") < 0.16)
    is_island = graph.measure_components(components, is_extremity) == 0
    areas = graph.measure_components(components)
    is_on_torso = graph.measure_components(components, regions.torso > 0.5) > 0.9 * areas
    return is_skin & is_island & (areas < torch.where(is_on_torso, _MAX_PRINT_SQUARE_METERS, 0.003))


def _compute_joint_distances(context: ScanContext, *names: str) -> Float[Tensor, " n"]:
    """Return each sample's distance to the nearest left or right joint among `names`."""
    joints = context.body.joints[[JOINT[f"{side}_{name}"] for side in SIDES for name in names]]
    return torch.cdist(context.samples.points, joints).amin(1)
