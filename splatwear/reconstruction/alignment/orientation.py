"""Find the rotation after which a person stands upright and faces +Z, from the soles and the fitted body."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from scipy.spatial import ConvexHull
from torch import Tensor

from splatwear.body.model import PosedBody
from splatwear.body.skeleton import JOINT, SIDES

# An estimate within these angles of one of the file's axes confirms that axis, so that a scan which is already aligned
# keeps its orientation exactly. The angles are the accuracy of the estimates.
_TILT_TOLERANCE_RADIANS = math.radians(2.5)
_YAW_TOLERANCE_RADIANS = math.radians(8)
# The center of mass is within these angles of the vertical through the feet.
_MAX_STANDING_LEAN_RADIANS = math.radians(8)
_MAX_CROUCHING_LEAN_RADIANS = math.radians(30)
# The two estimates of the up direction agree if they differ by less than this angle and this fraction of the tilt.
_MAX_DISAGREEMENT_RADIANS = math.radians(6)
_MAX_DISAGREEMENT_FRACTION = 0.7
# A crouching person's hips are closer to the ankles than this fraction of the length of the legs.
_MAX_CROUCHING_LEG_EXTENSION = 0.85
# The weight rests at this fraction of the distance from an ankle to the toes.
_SUPPORT_FRACTION = 0.3
# A foot that is higher than the other by this much carries no weight.
_MIN_RAISED_FOOT_METERS = 0.12
# The scan's points within this distance of an ankle or a toe joint belong to a foot.
_FOOT_RADIUS_METERS = 0.15


def estimate_upright_rotation(body: PosedBody, points: Float[Tensor, "n 3"]) -> Float[Tensor, "3 3"]:
    """Return the rotation from the frame of a scan's file to the world frame.

    Args:
        body: A body that is fitted to the scan, in the file's orientation.
        points: The scan's surface in the same frame, in meters.
    """
    up = estimate_up_direction(body, points)
    forward = estimate_forward_direction(body, up)
    if _compute_angle(forward, axis := _find_nearest_axis(forward)) < _YAW_TOLERANCE_RADIANS:
        forward = axis
    left = F.normalize(torch.linalg.cross(up, forward), dim=0)
    return torch.stack([left, up, torch.linalg.cross(left, up)])


def estimate_up_direction(body: PosedBody, points: Float[Tensor, "n 3"]) -> Float[Tensor, "3"]:
    """Return the normal of the floor on which the scan with the surface `points` and the fitted `body` would balance.

    There are two estimates: the direction from the feet to the center of mass, and the normal of the feet's convex
    hull below it. The first errs if the person leans, and the second if a heel is raised or a sole is missing.
    """
    hips, knees, ankles, toes = (
        body.joints[[JOINT[f"{side}_{name}"] for side in SIDES]] for name in ("hip", "knee", "ankle", "foot")
    )
    center_of_mass = _compute_center_of_mass(body)
    supports = ankles.lerp(toes, _SUPPORT_FRACTION)
    foot_heights = supports @ F.normalize(body.joints[JOINT["neck"]] - supports.mean(0), dim=0)
    is_planted = foot_heights < foot_heights.min() + _MIN_RAISED_FOOT_METERS
    support = supports[is_planted].mean(0)
    balance_axis = F.normalize(center_of_mass - support, dim=0)

    sole_normal = balance_axis
    foot_joints = torch.cat([ankles[is_planted], toes[is_planted]])
    foot_points = points[torch.cdist(points, foot_joints).amin(1) < _FOOT_RADIUS_METERS]
    if len(foot_points) > 3:
        planes = torch.from_numpy(ConvexHull(foot_points.numpy(), qhull_options="QJ").equations).float()
        slopes = -planes[:, :3] @ balance_axis
        depths = -(planes[:, :3] @ support + planes[:, 3]) / slopes
        sole_normal = -planes[depths.where(slopes > 0, torch.inf).argmin(), :3]

    extensions = (hips - ankles).norm(dim=1) / ((hips - knees).norm(dim=1) + (knees - ankles).norm(dim=1))
    is_crouching = extensions.max() < _MAX_CROUCHING_LEG_EXTENSION
    max_lean = _MAX_CROUCHING_LEAN_RADIANS if is_crouching else _MAX_STANDING_LEAN_RADIANS
    file_axis = _find_nearest_axis(balance_axis)
    if min(_compute_angle(file_axis, estimate) for estimate in (balance_axis, sole_normal)) < _TILT_TOLERANCE_RADIANS:
        return file_axis
    tilt, disagreement = _compute_angle(file_axis, balance_axis), _compute_angle(sole_normal, balance_axis)
    if not is_crouching and disagreement < min(_MAX_DISAGREEMENT_FRACTION * tilt, _MAX_DISAGREEMENT_RADIANS):
        return F.normalize(2 * sole_normal + balance_axis, dim=0)
    if tilt < max_lean:
        return file_axis
    return sole_normal if is_crouching and disagreement < max_lean else balance_axis


def estimate_forward_direction(body: PosedBody, up: Float[Tensor, "3"]) -> Float[Tensor, "3"]:
    """Return the mean direction, perpendicular to `up`, that the hips and the shoulders of `body` face."""
    lefts = torch.stack(
        [body.joints[JOINT[f"left_{name}"]] - body.joints[JOINT[f"right_{name}"]] for name in ("hip", "shoulder")]
    )
    return F.normalize(torch.linalg.cross(F.normalize(lefts).sum(0), up), dim=0)


def _compute_center_of_mass(body: PosedBody) -> Float[Tensor, "3"]:
    """Return the centroid of the volume of `body`, as a sum of signed tetrahedra."""
    triangles = body.mesh.get_triangles() - body.joints[0]
    volumes = triangles.det()
    return body.joints[0] + volumes @ triangles.sum(1) / (4 * volumes.sum())


def _find_nearest_axis(direction: Float[Tensor, "3"]) -> Float[Tensor, "3"]:
    index = direction.abs().argmax()
    return torch.eye(3)[index] * direction[index].sign()


def _compute_angle(first: Float[Tensor, "3"], second: Float[Tensor, "3"]) -> float:
    """Return the angle between two unit vectors, in radians."""
    return float((first @ second).clamp(-1, 1).acos())
