"""The anatomical degrees of freedom of a hand, and a Gaussian model of how they vary together."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.body.model import BodyModel
from splatwear.body.skeleton import FINGERS, JOINT

# For the three joints of a finger, from the knuckle to the tip.
_RELAXED_FLEXION_RADIANS = (0.15, 0.25, 0.15)
_FIST_FLEXION_RADIANS = (1.2, 1.5, 0.9)
_MIN_FLEXION_RADIANS = (-0.6, -0.3, -0.3)
_MAX_FLEXION_RADIANS = 1.7
_MAX_SPREAD_RADIANS = 0.5
_MAX_THUMB_BASE_RADIANS = 1.0


class HandSpace(NamedTuple):
    """The hinge angles of one hand, in radians. A joint's rotation vector is the sum of its angles times their axes.

    Args:
        joints: The joint that each angle rotates.
        axes: The unit axis of each angle, in the rest pose.
        relaxed: The angles of a relaxed hand, which are the mean.
        fist: The angles of a closed hand.
        covariance: The covariance of the angles. Fingers tend to flex together, and so do the joints of one finger.
        limits: The minimum and the maximum of each angle.
        is_thumb_base: 1 for the three angles of the thumb's first joint, and otherwise 0.
    """

    joints: Int[Tensor, " angles"]
    axes: Float[Tensor, "angles 3"]
    relaxed: Float[Tensor, " angles"]
    fist: Float[Tensor, " angles"]
    covariance: Float[Tensor, "angles angles"]
    limits: Float[Tensor, "2 angles"]
    is_thumb_base: Float[Tensor, " angles"]


class _Hinge(NamedTuple):
    """One angle of a `HandSpace`. `std` is the part of its variation that is independent of the other angles."""

    joint: int
    axis: Float[Tensor, "3"]
    relaxed: float
    fist: float
    std: float
    minimum: float
    maximum: float


def compute_wrist_axes(model: BodyModel, side: str) -> Float[Tensor, "3 3"]:
    """Return the unit axes of twist, flexion and deviation of the wrist on `side`, as rows, in the rest pose."""
    wrist, index, middle, pinky = (
        model.template_joints[JOINT[f"{side}_{name}"]] for name in ("wrist", "index1", "middle1", "pinky1")
    )
    twist = F.normalize(middle - wrist, dim=0)
    flexion = _orthonormalize(pinky - index if side == "left" else index - pinky, twist)
    return torch.stack([twist, flexion, torch.linalg.cross(twist, flexion)])


def compute_hand_space(model: BodyModel, side: str) -> HandSpace:
    """Return the degrees of freedom of the hand of `model` on `side`, which is `left` or `right`."""
    positions = model.template_joints
    knuckle_axis = compute_wrist_axes(model, side)[1]
    chains = {finger: [JOINT[f"{side}_{finger}{bone}"] for bone in (1, 2, 3)] for finger in FINGERS}
    directions = {name: F.normalize(positions[chain[1]] - positions[chain[0]], dim=0) for name, chain in chains.items()}
    hinges = []
    for finger in FINGERS[:-1]:
        chain, flexion_axis = chains[finger], _orthonormalize(knuckle_axis, directions[finger])
        spread_axis = torch.linalg.cross(directions[finger], flexion_axis)
        # The rotation that makes the finger parallel to the middle finger.
        closed = float(torch.linalg.cross(directions[finger], directions["middle"]) @ spread_axis)
        hinges.append(
            _Hinge(chain[0], spread_axis, 0.6 * closed, closed, 0.1, -_MAX_SPREAD_RADIANS, _MAX_SPREAD_RADIANS)
        )
        for joint, relaxed, fist, minimum in zip(
            chain, _RELAXED_FLEXION_RADIANS, _FIST_FLEXION_RADIANS, _MIN_FLEXION_RADIANS, strict=True
        ):
            hinges.append(_Hinge(joint, flexion_axis, relaxed, fist, 0.1, minimum, _MAX_FLEXION_RADIANS))

    # The thumb flexes toward the base of the little finger.
    thumb = chains["thumb"]
    toward_pinky = positions[chains["pinky"][0]] - positions[thumb[1]]
    thumb_axis = F.normalize(torch.linalg.cross(positions[thumb[2]] - positions[thumb[1]], toward_pinky), dim=0)
    base_axis = _orthonormalize(thumb_axis, directions["thumb"])
    base_axes = (base_axis, torch.linalg.cross(directions["thumb"], base_axis), directions["thumb"])
    for axis, std in zip(base_axes, (0.35, 0.35, 0.15), strict=True):
        hinges.append(_Hinge(thumb[0], axis, 0.0, 0.0, std, -_MAX_THUMB_BASE_RADIANS, _MAX_THUMB_BASE_RADIANS))
    hinges += [_Hinge(joint, thumb_axis, 0.0, 0.4, 0.25, -0.6, 1.2) for joint in thumb[1:]]

    joints = torch.tensor([hinge.joint for hinge in hinges])
    relaxed, fist, stds, minima, maxima = torch.tensor([hinge[2:] for hinge in hinges]).T
    closing = fist - relaxed
    is_knuckle = torch.isin(joints, torch.tensor([chain[0] for chain in chains.values()]))
    finger_masks = [torch.isin(joints, torch.tensor(chain)) for chain in chains.values()]
    is_spread = (minima == -_MAX_SPREAD_RADIANS).float()
    factors = torch.stack(
        [
            0.35 * closing,
            0.25 * closing * is_knuckle,
            0.25 * closing * ~is_knuckle,
            0.6 * fist * is_spread,
            *(0.15 * closing * mask for mask in finger_masks),
        ]
    )
    covariance = factors.T @ factors + stds.square().diag()
    axes = torch.stack([hinge.axis for hinge in hinges])
    return HandSpace(
        joints, axes, relaxed, fist, covariance, torch.stack([minima, maxima]), (joints == thumb[0]).float()
    )


def _orthonormalize(vector: Float[Tensor, "3"], direction: Float[Tensor, "3"]) -> Float[Tensor, "3"]:
    """Return the unit vector along the component of `vector` that is perpendicular to the unit `direction`."""
    return F.normalize(vector - (vector @ direction) * direction, dim=0)
