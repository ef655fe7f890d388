"""A global search for a scan's up axis, facing direction and pose."""

import math
from dataclasses import replace
from typing import NamedTuple

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.parts import SKIN, is_part_in
from splatwear.body.limbs import Limb, compute_limbs
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.skeleton import JOINT
from splatwear.geometry.sampling import subsample_points
from splatwear.geometry.similarity import Similarity
from splatwear.reconstruction.body_fit.arm_search import fit_hands, search_arms
from splatwear.reconstruction.body_fit.coarse_parts import estimate_coarse_parts
from splatwear.reconstruction.body_fit.face_search import FaceMatch
from splatwear.reconstruction.body_fit.limb_search import LimbSearch
from splatwear.reconstruction.body_fit.prior import BODY_JOINT_COUNT
from splatwear.reconstruction.body_fit.solver import COARSE, MEDIUM, BodyFit, BodyFitter
from splatwear.reconstruction.surface_samples import SurfaceSamples

# The forward pitch of the torso, the thighs and the shins in each initial posture. The first is upright.
_INITIAL_POSTURES_RADIANS = ((0.0, 0.02, -0.02), (0.35, 0.8, -0.4), (0.5, 1.6, -0.6), (0.8, 0.2, -0.1))
# The range of standing heights for which a posture is tried.
_MIN_STATURE_METERS = 1.35
_MAX_STATURE_METERS = 2.15
_MAX_COARSE_CANDIDATES = 14
_MAX_REFINED_CANDIDATES = 4
# A candidate whose coarse cost exceeds the best one's by this factor is not refined.
_MAX_COST_RATIO = 1.6
# A principal axis that is farther than this from every coordinate axis is tried as the up axis too.
_MIN_TILT_RADIANS = math.radians(10)
_SEARCH_SPACING_METERS = 0.014
# The arms are searched a second time if the first search moves a joint by more than this.
_MAX_CONVERGED_DISPLACEMENT_METERS = 0.025


class _Candidate(NamedTuple):
    """A body fitted to `samples`, which are the scan's samples after `rotation`."""

    fit: BodyFit
    rotation: Float[Tensor, "3 3"]
    samples: SurfaceSamples


def find_torso_pose(model: BodyModel, samples: SurfaceSamples) -> tuple[Float[Tensor, "3 3"], BodyParameters]:
    """Find the up axis of a scan, and a fit of its torso and legs. The head and the arms may be wrong.

    Args:
        model: The body model to fit.
        samples: The scan's visible surface in meters, in any orientation.

    Returns:
        A rotation that makes the person about upright, and the body in the rotated frame.
    """
    samples = samples.select(subsample_points(samples.points, _SEARCH_SPACING_METERS))
    best = _refine_best_candidates(model, _fit_initial_candidates(model, samples))
    return best.rotation, best.fit.body


def find_head_and_limb_poses(
    model: BodyModel, samples: SurfaceSamples, body: BodyParameters, face: FaceMatch
) -> BodyParameters:
    """Fit the head to a located face, and use its skin color to fit the limbs and the hands.

    Args:
        model: The body model of `body`.
        samples: The scan's visible surface in meters, with Y about up.
        body: A fit of the torso, as from `find_torso_pose`.
        face: The scan's face.
    """
    posed_body = model(body)
    parts = estimate_coarse_parts(model, posed_body, samples, face)
    is_skin = is_part_in(parts, *SKIN)
    fitter = BodyFitter(model, samples, MEDIUM, posed_body.joints[JOINT["head"]], parts, face)
    search = LimbSearch(fitter)
    fit = fitter(_aim_head(model, body, face), 6)
    for leg in (limb for limb in compute_limbs(model) if not limb.is_arm):
        fit = _search_limb(search, fit, leg, 3)
    body = fitter(search_arms(model, fit.body, search, samples, is_skin), 6).body
    displacements = (model(body).joints - model(fit.body).joints)[:BODY_JOINT_COUNT].norm(dim=1)
    if displacements.max() > _MAX_CONVERGED_DISPLACEMENT_METERS:
        # The torso had filled some of the arms' volume, and now leaves room for other poses.
        body = fitter(search_arms(model, body, search, samples, is_skin), 4).body
    return fit_hands(model, body, samples, is_skin, search_wrists=True)


def transform_body(model: BodyModel, body: BodyParameters, transform: Similarity) -> BodyParameters:
    """Apply the rigid `transform` to `body`, a body of `model`, by changing its root rotation and translation."""
    pelvis = model(body).joints[0]
    pose = body.pose.clone()
    pose[0] = roma.rotmat_to_rotvec(transform.rotation @ roma.rotvec_to_rotmat(pose[0]))
    return replace(body, pose=pose, translation=body.translation + transform(pelvis) - pelvis)


def _fit_initial_candidates(model: BodyModel, samples: SurfaceSamples) -> list[_Candidate]:
    """Fit every initial body coarsely for every plausible up direction, and return the results best first."""
    directions = torch.eye(3)[[1, 2, 0]]
    principal_axis = torch.linalg.eigh(samples.points.T.cov())[1][:, -1]
    if principal_axis.abs().max() < math.cos(_MIN_TILT_RADIANS):
        directions = torch.cat([directions, principal_axis[None]])
    low, high = (samples.points @ directions.T).aminmax(dim=0)
    candidates = []
    for direction in directions[high - low > 0.7 * (high - low).max()]:
        for up in (direction, -direction):
            left = F.normalize(torch.linalg.cross(up, torch.eye(3)[(up.abs().argmax() + 1) % 3]), dim=0)
            rotation = torch.stack([left, up, torch.linalg.cross(left, up)])
            upright_samples = samples.rotate(rotation)
            fitter = BodyFitter(model, upright_samples, COARSE)
            candidates += [
                (_Candidate(fitter(body, 2), rotation, upright_samples), fitter)
                for body in _create_initial_bodies(fitter)
            ]
    candidates.sort(key=lambda pair: pair[0].fit.cost)
    return sorted(
        (
            candidate._replace(fit=fitter(candidate.fit.body, 4))
            for candidate, fitter in candidates[:_MAX_COARSE_CANDIDATES]
        ),
        key=lambda candidate: candidate.fit.cost,
    )


def _refine_best_candidates(model: BodyModel, candidates: list[_Candidate]) -> _Candidate:
    """Run a limb search on the first few distinct `candidates`, and return the best result."""
    refined: list[_Candidate] = []
    visited: list[_Candidate] = []
    # Candidates with the same up direction have the same rotation object, and reuse one search.
    searches: dict[int, LimbSearch] = {}
    for candidate in candidates:
        if len(refined) == _MAX_REFINED_CANDIDATES or candidate.fit.cost > _MAX_COST_RATIO * candidates[0].fit.cost:
            break
        body, rotation = candidate.fit.body, candidate.rotation
        if any(other.rotation is rotation and _is_similar_pose(body, other.fit.body) for other in visited):
            continue
        visited.append(candidate)
        if id(rotation) not in searches:
            head_position = model(body).joints[JOINT["head"]]
            searches[id(rotation)] = LimbSearch(BodyFitter(model, candidate.samples, MEDIUM, head_position))
        search = searches[id(rotation)]
        fit = search.fitter(body, 3)
        limbs = compute_limbs(model)
        for left_limb, right_limb in (limbs[:2], limbs[2:]):
            # The right limb may still occupy the left one's position.
            fit = _search_limb(search, _search_limb(search, fit, left_limb, 1, right_limb), right_limb, 1)
        refined.append(candidate._replace(fit=fit))
    return min(refined, key=lambda candidate: candidate.fit.cost)


def _aim_head(model: BodyModel, body: BodyParameters, face: FaceMatch) -> BodyParameters:
    """Return `body` with the neck and the head rotated so that the head has the orientation of `face`."""
    rotation = model(body).posed_from_rest[JOINT["spine3"], :3, :3].T @ face.transform.rotation
    pose = body.pose.clone()
    pose[[JOINT["neck"], JOINT["head"]]] = torch.tensor([[0.3], [0.7]]) * roma.rotmat_to_rotvec(rotation)
    return replace(body, pose=pose)


def _create_initial_bodies(fitter: BodyFitter) -> list[BodyParameters]:
    """Return each plausible initial posture, scaled to the scan's height, at each of eight yaw angles."""
    model = fitter.sparse_body.model
    points = fitter.samples.points
    template_heights = model.template.vertices[:, 1]
    template_stature = float(template_heights.max() - template_heights.min())
    scan_height = float(points[:, 1].max() - points[:, 1].min()) - 0.03
    # The derivative of the stature with respect to each shape coefficient.
    stature_gradient = (
        model.shape_directions[:, template_heights.argmax(), 1]
        - model.shape_directions[:, template_heights.argmin(), 1]
    )
    bodies = []
    for posture_index, posture in enumerate(_INITIAL_POSTURES_RADIANS):
        body = replace(model.create_neutral_parameters(), pose=_create_posture(model, *posture))
        posed_heights = model(body).mesh.vertices[:, 1]
        stature = template_stature * scan_height / float(posed_heights.max() - posed_heights.min())
        # A scan that is too tall for every posture has raised arms, so the upright posture has no upper limit.
        if stature > _MIN_STATURE_METERS and (stature < _MAX_STATURE_METERS or posture_index == 0):
            shape = stature_gradient / stature_gradient.square().sum() * (min(stature, 1.95) - template_stature)
            body = replace(body, shape=shape)
            for yaw_index in range(8):
                yaw_rotation = roma.rotvec_to_rotmat(torch.eye(3)[1] * yaw_index * math.pi / 4)
                rotated = transform_body(model, body, Similarity(yaw_rotation))
                offset = _estimate_floor_position(points) - _estimate_floor_position(model(rotated).mesh.vertices)
                bodies.append(replace(rotated, translation=rotated.translation + offset))
    return bodies


def _create_posture(
    model: BodyModel, torso_pitch: float, thigh_pitch: float, shin_pitch: float
) -> Float[Tensor, "joints 3"]:
    """Return a symmetric pose with lowered arms and level feet. The angles are in radians."""
    pose = model.create_neutral_parameters().pose
    pose[JOINT["pelvis"], 0] = torso_pitch
    pose[[JOINT["left_ankle"], JOINT["right_ankle"]], 0] = shin_pitch
    for limb in compute_limbs(model):
        pitches = (-0.05, 0.3) if limb.is_arm else (thigh_pitch + torso_pitch, shin_pitch + torso_pitch)
        lateral = math.copysign(0.25 if limb.is_arm else 0.07, limb.upper[0])
        directions = torch.tensor([(lateral, -math.cos(pitch), math.sin(pitch)) for pitch in pitches])
        pose[list(limb.joints[:2])] = limb.aim_bones(*directions)
    return pose


def _estimate_floor_position(points: Float[Tensor, "n 3"]) -> Float[Tensor, "3"]:
    """Return the point on the floor below the shoulders."""
    low, high = points[:, 1].aminmax()
    center = points[((points[:, 1] - low) / (high - low) - 0.72).abs() < 0.12].median(0).values
    return torch.stack([center[0], low, center[2]])


def _is_similar_pose(first: BodyParameters, second: BodyParameters) -> bool:
    joints = [JOINT[name] for name in ("pelvis", "left_knee", "right_knee")]
    return bool(roma.rotvec_geodesic_distance(first.pose[joints], second.pose[joints]).max() < 0.6)


def _search_limb(
    search: LimbSearch, fit: BodyFit, limb: Limb, proposal_count: int, ignored_limb: Limb | None = None
) -> BodyFit:
    """Refit `proposal_count` proposals for `limb`, and return the best of these and the refitted `fit`."""
    bodies = [fit.body, *search.propose_poses(fit.body, limb, proposal_count, ignored_limb)]
    return min((search.fitter(body, 4) for body in bodies), key=lambda result: result.cost)
