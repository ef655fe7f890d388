"""Body regions, which are defined by the skeleton and skinning weights so that they apply to all body models."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.model import PosedBody
from splatwear.body.skeleton import JOINT, get_subtree


class RegionWeights(NamedTuple):
    """Each point's total skinning weight in each region. A point's weights sum to 1."""

    head: Float[Tensor, " n"]
    neck: Float[Tensor, " n"]
    torso: Float[Tensor, " n"]
    left_arm: Float[Tensor, " n"]
    right_arm: Float[Tensor, " n"]
    hands: Float[Tensor, " n"]
    left_leg: Float[Tensor, " n"]
    right_leg: Float[Tensor, " n"]
    feet: Float[Tensor, " n"]


def _get_joint_indices(*names: str) -> list[int]:
    return [JOINT[name] for name in names]


# In the order of the fields of `RegionWeights`.
_REGION_JOINTS = (
    get_subtree("head"),
    _get_joint_indices("neck"),
    _get_joint_indices("pelvis", "spine1", "spine2", "spine3", "left_collar", "right_collar"),
    _get_joint_indices("left_shoulder", "left_elbow"),
    _get_joint_indices("right_shoulder", "right_elbow"),
    get_subtree("left_wrist", "right_wrist"),
    _get_joint_indices("left_hip", "left_knee"),
    _get_joint_indices("right_hip", "right_knee"),
    get_subtree("left_ankle", "right_ankle"),
)


def compute_region_weights(weights: Float[Tensor, "n joints"]) -> RegionWeights:
    """Sum the skinning `weights` over the joints of each region."""
    return RegionWeights(*(weights[:, joints].sum(1) for joints in _REGION_JOINTS))


def to_joint_frame(body: PosedBody, joint: str, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    """Transform world-space `points` to the frame of the named `joint` of `body`.

    In the rest pose, this frame's x axis points to the person's left, y up and z forward.
    """
    return (points - body.joints[JOINT[joint]]) @ body.posed_from_rest[JOINT[joint], :3, :3]


def to_eye_frame(body: PosedBody, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    """Transform world-space `points` to the axes of the head joint of `body`, with the origin between the eyes.

    That landmark is the one on which body models agree best.
    """
    eye_midpoint = body.joints[_get_joint_indices("left_eye", "right_eye")].mean(0, keepdim=True)
    head_points = to_joint_frame(body, "head", torch.cat([eye_midpoint, points]))
    return head_points[1:] - head_points[0]


def compute_cheek_mask(eye_frame_points: Float[Tensor, "n 3"]) -> Bool[Tensor, " n"]:
    """Return a mask of the `eye_frame_points` on the cheeks and nose, which hair, beards and hoods leave uncovered."""
    x, y, z = eye_frame_points.unbind(1)
    return (x.abs() < 0.055) & (y < -0.015) & (y > -0.045) & (z > -0.01) & (z < 0.07)
