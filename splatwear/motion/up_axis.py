"""Estimate the up axis of a clip, and rotate the clip to the Y-up world frame."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.body.skeleton import JOINT
from splatwear.motion.clip import Clip

AXES = dict(zip(("x", "y", "z", "-x", "-y", "-z"), torch.cat([torch.eye(3), -torch.eye(3)]), strict=True))
# The performer is upright along an axis if the cosine between the body's up direction and that axis exceeds this.
_MIN_UPRIGHT_COSINE = 0.6
# An estimated up direction snaps to a coordinate axis if their cosine exceeds this.
_MIN_SNAP_COSINE = 0.96


def find_nearest_axis(direction: Float[Tensor, "3"]) -> str:
    """Return the key of the axis in `AXES` that is closest to `direction`."""
    return max(AXES, key=lambda name: float(AXES[name] @ direction))


def _compute_body_up_directions(clip: Clip) -> Float[Tensor, "frames 3"]:
    """Return the normalized mean of the Y axes of the pelvis, chest and ankles in each frame."""
    joints = [JOINT[name] for name in ("pelvis", "spine3", "left_ankle", "right_ankle")]
    return F.normalize(clip.rotations[:, joints, :, 1].sum(1))


def is_ever_upright(clip: Clip, axis: str) -> bool:
    """Return whether the performer is upright along `axis`, a key of `AXES`, in at least one frame of `clip`."""
    return bool((_compute_body_up_directions(clip) @ AXES[axis]).max() > _MIN_UPRIGHT_COSINE)


def estimate_up_axis(clip: Clip) -> Float[Tensor, "3"]:
    """Return the performer's mean up direction in `clip` as a unit vector, snapped to a coordinate axis if it is close.

    The world frame of a capture is defined by its cameras, so it may be tilted arbitrarily.
    """
    mean_direction = F.normalize(_compute_body_up_directions(clip).sum(0), dim=0)
    axis = AXES[find_nearest_axis(mean_direction)]
    return axis if axis @ mean_direction > _MIN_SNAP_COSINE else mean_direction


def rotate_to_y_up(clip: Clip, up: Float[Tensor, "3"]) -> Clip:
    """Rotate `clip` so that the unit vector `up` becomes +Y. A Y-up clip is unchanged; a Z-up clip rotates about X."""
    horizontal_axis = min(AXES.values(), key=lambda axis: abs(float(axis @ up)))
    forward = F.normalize(torch.linalg.cross(horizontal_axis, up), dim=0)
    world_from_clip = torch.stack([torch.linalg.cross(up, forward), up, forward])
    hip_trajectory = None if clip.hip_trajectory is None else clip.hip_trajectory @ world_from_clip.T
    return replace(clip, rotations=world_from_clip @ clip.rotations, hip_trajectory=hip_trajectory)
