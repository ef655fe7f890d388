"""Choose the initial poses from which arms, wrists and fingers are fitted, and select among the results."""

import itertools
from dataclasses import replace

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.hands import compute_wrist_axes
from splatwear.body.limbs import Limb, compute_limbs
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.reconstruction.body_fit.arm_solver import (
    ARM_PARAMETER_COUNT,
    ArmFits,
    ArmScene,
    ArmSolver,
    ArmStageConfig,
)
from splatwear.reconstruction.body_fit.limb_search import LimbSearch
from splatwear.reconstruction.surface_samples import SurfaceSamples

_ARM_STAGE = ArmStageConfig(skin_spacing=0.02, skin_scale=0.018)
_HAND_STAGE = ArmStageConfig(skin_spacing=0.011, skin_scale=0.008)
_ARM_REACH_METERS = 0.85
# From the shoulder, the elbow or the wrist.
_HAND_REACH_METERS = 0.24
_PROPOSAL_COUNT = 14
_TWISTS_RADIANS = (-2.4, -1.2, 0.0, 1.2, 2.4)
# Pairs of flexion and deviation.
_WRIST_FLEXIONS_RADIANS = ((-0.8, 0.0), (0.0, 0.0), (0.6, 0.0))
# The distances from the wrist at which skin can belong to the fingers.
_FINGER_RANGE_METERS = (0.08, 0.25)
_SKIN_PATCH_RADIUS_METERS = 0.04
# In units of the shape coefficient, each of which is about 13% of the length of a hand.
_HAND_SIZE_OFFSETS = (0.0, 0.5)
_HAND_SIZE_PRIOR_WEIGHT = 0.2
# The radius of the arm at the elbow, the wrist and the middle of the middle finger.
_FOREARM_RADII_METERS = (0.04, 0.025, 0.012)
# The cost of two forearms that coincide at one pair of probes.
_OVERLAP_COST = 0.6
# In `ArmSolver.joint_indices`.
_ELBOW, _WRIST, _INDEX_KNUCKLE, _MIDDLE_FINGER, _PINKY_KNUCKLE = 2, 3, 4, 8, 10


def search_arms(
    model: BodyModel, body: BodyParameters, search: LimbSearch, samples: SurfaceSamples, is_skin: Bool[Tensor, " n"]
) -> BodyParameters:
    """Return `body` with the best pair of arm poses.

    Each arm is fitted as if the other did not exist, and the pair is selected afterward. Crossed arms cannot be
    corrected one at a time, because each occupies the other's position.

    Args:
        model: The body model of `body`.
        body: A fit whose torso is about right.
        search: Proposes the initial poses.
        samples: The scan's visible surface.
        is_skin: Which of `samples` are skin.
    """
    arms = [limb for limb in compute_limbs(model) if limb.is_arm]
    shoulders = model(body).joints[[arm.joints[0] for arm in arms]]
    scene = ArmScene(model, body, arms, samples, is_skin, _ARM_STAGE, shoulders, _ARM_REACH_METERS)
    solvers, candidates = [ArmSolver(scene, arm) for arm in arms], []
    for solver, arm, other_arm in zip(solvers, arms, arms[::-1], strict=True):
        proposals = [body, *search.propose_poses(body, arm, _PROPOSAL_COUNT, other_arm)]
        parameters = torch.stack([solver.get_parameters(proposal) for proposal in proposals])
        parameters[:, ARM_PARAMETER_COUNT:] = solver.hand.relaxed
        fits = _select_distinct(solver(_vary_wrists(model, arm, parameters, (-0.9, 0.9), ((0.0, 0.0),)), 4), 8, 0.05)
        variants = _vary_wrists(
            model, arm, fits.parameters[:3], _TWISTS_RADIANS, ((-0.6, 0.0), (0.3, -0.5), (0.3, 0.5))
        )
        fits = _select_distinct(solver(torch.cat([fits.parameters, variants]), 4), 10, 0.025)
        candidates.append(solver(fits.parameters, 6))

    left, right = candidates
    # A sample's loss is the product of its losses for the two arms, so they gain nothing from explaining it twice.
    left_costs, right_costs = (fits.costs - fits.sample_losses @ scene.weights for fits in candidates)
    costs = (left.sample_losses * scene.weights) @ right.sample_losses.T + left_costs[:, None] + right_costs
    costs += _OVERLAP_COST * _compute_overlaps(left.joints, right.joints)
    best_pair = divmod(int(costs.argmin()), costs.shape[1])
    for solver, fits, index in zip(solvers, candidates, best_pair, strict=True):
        body = solver.apply_parameters(body, fits.parameters[index])
    return body


def fit_hands(
    model: BodyModel, body: BodyParameters, samples: SurfaceSamples, is_skin: Bool[Tensor, " n"], search_wrists: bool
) -> BodyParameters:
    """Return `body` with refined arms and fitted fingers. Fingers that are not visible become relaxed.

    Args:
        model: The body model of `body`.
        body: A fit whose wrists are at about the right positions.
        samples: The scan's visible surface.
        is_skin: Which of `samples` are skin.
        search_wrists: Whether to try other rotations of the wrists, and a fist, too.
    """
    for arm in (limb for limb in compute_limbs(model) if limb.is_arm):
        solver = ArmSolver(_create_hand_scene(model, body, arm, samples, is_skin), arm)
        parameters = solver.get_parameters(body)[None]
        if search_wrists:
            open_hands = _vary_wrists(model, arm, parameters, _TWISTS_RADIANS, _WRIST_FLEXIONS_RADIANS)
            open_hands = torch.cat([open_hands, _aim_at_unexplained_skin(solver, arm, parameters)])
            open_hands[:, ARM_PARAMETER_COUNT:] = solver.hand.relaxed
            fists = _vary_wrists(model, arm, parameters, _TWISTS_RADIANS, _WRIST_FLEXIONS_RADIANS)
            fists[:, ARM_PARAMETER_COUNT:] = solver.hand.relaxed.lerp(solver.hand.fist, 0.7)
            fits = _select_distinct(solver(torch.cat([parameters, open_hands, fists]), 6), 7, 0.01)
            parameters = _select_distinct(solver(fits.parameters, 14), 1, 0).parameters
        fits = _select_distinct(solver(_vary_fingers(solver, parameters[0]), 6), 3, 0.005)
        body = solver.apply_parameters(body, _select_distinct(solver(fits.parameters, 8), 1, 0).parameters[0])
    return body


def fit_hand_size(
    model: BodyModel, body: BodyParameters, samples: SurfaceSamples, is_skin: Bool[Tensor, " n"]
) -> BodyParameters:
    """Return `body` with the hand size at which the fingers fit best, if `model` has a coefficient for it.

    `BodyFitter` underestimates the size, because it cannot bend the fingers. The arguments are as in `fit_hands`.
    """
    if "hand-scale" not in model.shape_names:
        return body
    direction = torch.eye(len(body.shape))[model.shape_names.index("hand-scale")]
    arms = [limb for limb in compute_limbs(model) if limb.is_arm]
    scenes = [_create_hand_scene(model, body, arm, samples, is_skin) for arm in arms]
    candidates = []
    for offset in _HAND_SIZE_OFFSETS:
        candidate = replace(body, shape=body.shape + offset * direction)
        cost = _HAND_SIZE_PRIOR_WEIGHT * float(candidate.shape @ direction) ** 2
        for scene, arm in zip(scenes, arms, strict=True):
            solver = ArmSolver(scene, arm, candidate.shape)
            fit = solver(solver.get_parameters(body)[None], 10)
            candidate, cost = solver.apply_parameters(candidate, fit.parameters[0]), cost + float(fit.costs)
        candidates.append((cost, candidate))
    return min(candidates, key=lambda pair: pair[0])[1]


def _create_hand_scene(
    model: BodyModel, body: BodyParameters, arm: Limb, samples: SurfaceSamples, is_skin: Bool[Tensor, " n"]
) -> ArmScene:
    joints = model(body).joints[list(arm.joints[:3])]
    return ArmScene(model, body, [arm], samples, is_skin, _HAND_STAGE, joints, _HAND_REACH_METERS)


def _vary_wrists(
    model: BodyModel,
    arm: Limb,
    parameters: Float[Tensor, "b p"],
    twists: tuple[float, ...],
    swings: tuple[tuple[float, float], ...],
) -> Float[Tensor, "variants p"]:
    """Return each of `parameters` with every combination of a forearm twist and a swing of the wrist, in radians."""
    swing_axes = compute_wrist_axes(model, arm.side)[1:]
    elbow_rotations = roma.rotvec_to_rotmat(parameters[:, 6:9])
    flexion_angles = torch.arccos(((elbow_rotations @ arm.lower) @ arm.upper).clamp(-1, 1))
    hinge_vectors = arm.compute_hinge_rotation(flexion_angles)
    variants = []
    for twist, swing in itertools.product(twists, swings):
        variant = parameters.clone()
        # The skeleton has no joint within the forearm, so the elbow and the wrist each take half of its twist.
        half_twist = twist / 2 * arm.lower
        variant[:, 6:9] = roma.rotvec_composition([hinge_vectors, half_twist.expand_as(hinge_vectors)])
        variant[:, 9:12] = roma.rotvec_composition([half_twist, torch.tensor(swing) @ swing_axes])
        variants.append(variant)
    return torch.cat(variants)


def _aim_at_unexplained_skin(solver: ArmSolver, arm: Limb, parameters: Float[Tensor, "1 p"]) -> Float[Tensor, "b p"]:
    """Return twists of the pose `parameters` whose hand points at the largest nearby patch of skin that it misses."""
    scene, fit = solver.scene, solver(parameters, 0)
    offsets = scene.points - fit.joints[0, _WRIST]
    distances = offsets.norm(dim=1)
    is_candidate = scene.is_skin & (distances > _FINGER_RANGE_METERS[0]) & (distances < _FINGER_RANGE_METERS[1])
    is_candidate &= offsets @ (fit.joints[0, _WRIST] - fit.joints[0, _ELBOW]) > 0
    if not is_candidate.any():
        return parameters[:0]
    offsets, residuals = offsets[is_candidate], (scene.weights * fit.sample_losses[0].square())[is_candidate]
    target = offsets[((torch.cdist(offsets, offsets) < _SKIN_PATCH_RADIUS_METERS).float() @ residuals).argmax()]
    hand_axis = solver.wrist_axes[0]
    variants = _vary_wrists(scene.model, arm, parameters, _TWISTS_RADIANS, ((0.0, 0.0),))
    for variant in variants:
        forearm_rotation = scene.model(solver.apply_parameters(scene.body, variant)).posed_from_rest[arm.joints[1]]
        current = roma.rotvec_to_rotmat(variant[9:12]) @ hand_axis
        expected = F.normalize(target @ forearm_rotation[:3, :3], dim=0)
        swing = F.normalize(torch.linalg.cross(current, expected), dim=0) * (current @ expected).clamp(-1, 1).acos()
        variant[9:12] = roma.rotvec_composition([swing, variant[9:12]])
    return variants


def _vary_fingers(solver: ArmSolver, parameters: Float[Tensor, " p"]) -> Float[Tensor, "variants p"]:
    """Return `parameters`, and copies with other flexions of the fingers, and other directions of thumb and hand."""
    hand = solver.hand
    angles = parameters[ARM_PARAMETER_COUNT:]
    variants = [angles, *(hand.relaxed.lerp(hand.fist, fraction) for fraction in (-0.15, 0.4, 0.9))]
    thumb_indices = hand.is_thumb_base.nonzero()[:2, 0]
    for thumb_angles in itertools.product((-0.5, 0.5), repeat=2):
        variants.append(angles.index_copy(0, thumb_indices, torch.tensor(thumb_angles)))
    arms = [parameters[:ARM_PARAMETER_COUNT]] * len(variants)
    # Each finger may be matched to its neighbor.
    for deviation in (-0.3, 0.3):
        wrist = roma.rotvec_composition([parameters[9:12], deviation * solver.wrist_axes[2]])
        arms.append(torch.cat([parameters[:9], wrist]))
        variants.append(hand.relaxed)
    return torch.cat([torch.stack(arms), torch.stack(variants)], 1)


def _select_distinct(fits: ArmFits, count: int, min_distance: float) -> ArmFits:
    """Return up to `count` of `fits`, best first, of which any two differ by `min_distance` meters at some joint."""
    joints = fits.joints[:, [_ELBOW, _WRIST, _INDEX_KNUCKLE, _MIDDLE_FINGER, _PINKY_KNUCKLE]]
    distances = (joints[:, None] - joints).norm(dim=3).amax(2)
    selected: list[int] = []
    for index in fits.costs.argsort(stable=True).tolist():
        if len(selected) < count and (distances[index, selected] >= min_distance).all():
            selected.append(index)
    return fits.select(torch.tensor(selected))


def _compute_overlaps(left: Float[Tensor, "a joints 3"], right: Float[Tensor, "b joints 3"]) -> Float[Tensor, "a b"]:
    """Return the summed relative overlap of spheres along the forearm and the hand, for each pair of arms."""

    def interpolate_probes(values: Float[Tensor, "n 3 c"]) -> Float[Tensor, "n 12 c"]:
        return F.interpolate(values.mT, 12, mode="linear", align_corners=True).mT

    radii = interpolate_probes(torch.tensor(_FOREARM_RADII_METERS)[None, :, None])[0]
    left_probes, right_probes = (
        interpolate_probes(joints[:, [_ELBOW, _WRIST, _MIDDLE_FINGER]]) for joints in (left, right)
    )
    distances = torch.cdist(left_probes[:, None], right_probes[None])
    return (1 - distances / (radii + radii.T)).clamp_min(0).sum((2, 3))
