"""Move part of each shoulder's rotation to the collar and elbow, so that linear blend skinning pinches the arm less."""

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.body.skeleton import JOINT, SIDES

# The collarbone rises by this fraction of the arm's elevation beyond the onset, measured from hanging straight down.
_COLLAR_ELEVATION_FRACTION = 0.33
_COLLAR_ONSET_RADIANS = 1.05
# The fraction of the upper arm's twist that is moved to the elbow.
_ELBOW_TWIST_FRACTION = 0.35


def redistribute_shoulder_rotation(
    poses: Float[Tensor, "frames joints 3"], rest_joints: Float[Tensor, "joints 3"]
) -> Float[Tensor, "frames joints 3"]:
    """Raise the collars with the arms, which many captures omit, and move part of the upper arms' twist to the elbows.

    The directions of the arm bones and the world rotations of the hands do not change.

    Args:
        poses: Parent-relative axis-angle rotations.
        rest_joints: Joint positions in the rest pose, Y up.

    Returns:
        A copy of `poses` with new collar, shoulder and elbow rotations.
    """
    poses = poses.clone()
    for side, side_sign in zip(SIDES, (1.0, -1.0), strict=True):
        joints = [JOINT[f"{side}_{name}"] for name in ("collar", "shoulder", "elbow")]
        collar, shoulder, elbow = roma.rotvec_to_rotmat(poses[:, joints]).unbind(1)
        collarbone_axis, arm_axis = F.normalize(rest_joints[joints].diff(dim=0))

        arm_elevation = (-(collar @ shoulder @ arm_axis)[:, 1]).clamp(-1, 1).acos()
        target_elevation = _COLLAR_ELEVATION_FRACTION * (arm_elevation - _COLLAR_ONSET_RADIANS)
        current_elevation = (collar @ collarbone_axis)[:, 1].clamp(-1, 1).asin() - collarbone_axis[1].asin()
        added_elevation = (target_elevation - current_elevation).relu().minimum(target_elevation.relu())
        raised_collar = roma.rotvec_to_rotmat(added_elevation[:, None] * torch.tensor([0.0, 0.0, side_sign])) @ collar
        shoulder = raised_collar.mT @ collar @ shoulder

        # The sine of the twist, unlike its angle, is continuous at 180 degrees.
        quaternions = roma.rotmat_to_unitquat(shoulder)
        twist_sine = 2 * (quaternions[:, :3] @ arm_axis) * quaternions[:, 3]
        elbow_twist = roma.rotvec_to_rotmat(_ELBOW_TWIST_FRACTION * torch.pi / 2 * twist_sine[:, None] * arm_axis)
        rotations = torch.stack([raised_collar, shoulder @ elbow_twist.mT, elbow_twist @ elbow], 1)
        poses[:, joints] = roma.rotmat_to_rotvec(rotations)
    return poses
