"""Retarget a clip to an avatar with a different body shape and rest pose."""

import roma
import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.body.pose_transfer import compute_bone_offsets, compute_rest_joints, transfer_pose
from splatwear.body.skeleton import JOINT, SIDES, get_subtree
from splatwear.motion.clip import Clip, compute_joint_positions, compute_world_rotations
from splatwear.motion.motion import Motion
from splatwear.motion.shoulders import redistribute_shoulder_rotation

_HIP_JOINTS = [JOINT[f"{side}_hip"] for side in SIDES]
_LEG_JOINTS = [[JOINT[f"{side}_{joint}"] for joint in ("hip", "knee", "ankle")] for side in SIDES]
_ANKLE_JOINTS = [leg[-1] for leg in _LEG_JOINTS]
_MAX_POINTS_PER_FOOT = 300
# The thickness of soft tissue between a joint and the floor that it rests on.
_JOINT_RADIUS_METERS = 0.02
# The height of a planted foot varies by about this much in motion capture data.
_FLOOR_TOLERANCE_METERS = 0.03


def retarget_clip(clip: Clip, avatar: Avatar) -> Motion:
    """Retarget the Y-up `clip` to `avatar`.

    The limbs point in the same directions as the performer's, the hip trajectory is scaled by the ratio of the leg
    lengths, and the body touches the floor (y = 0) except in frames where the performer is airborne.
    """
    rest_joints = compute_rest_joints(avatar.body)
    poses = transfer_pose(clip.rotations, clip.rest_joints, rest_joints)
    if not torch.equal(clip.rest_joints, rest_joints):
        poses = redistribute_shoulder_rotation(poses, rest_joints)
    poses[:, list(clip.static_joints)] = avatar.body.pose[list(clip.static_joints)]
    rotations = compute_world_rotations(roma.rotvec_to_rotmat(poses))
    joints = compute_joint_positions(compute_bone_offsets(rest_joints)[None], rotations)

    if clip.hip_trajectory is None:
        trajectory = torch.zeros(len(poses), 3)
    else:
        trajectory = clip.hip_trajectory * _sum_leg_lengths(rest_joints) / _sum_leg_lengths(clip.rest_joints)
    translations = trajectory - trajectory[0] + avatar.joints[_HIP_JOINTS].mean(0) - joints[:, _HIP_JOINTS].mean(1)
    min_heights = _compute_min_heights(avatar, rotations, joints) + translations[:, 1]
    airborne_heights = (min_heights - min_heights.quantile(0.2) - _FLOOR_TOLERANCE_METERS).relu()
    translations[:, 1] += (0 if clip.hip_trajectory is None else airborne_heights) - min_heights
    return Motion(poses, translations, clip.fps)


def _sum_leg_lengths(joints: Float[Tensor, "joints 3"]) -> Float[Tensor, ""]:
    return joints[torch.tensor(_LEG_JOINTS)].diff(dim=1).norm(dim=2).sum()


def _compute_min_heights(
    avatar: Avatar, world_rotations: Float[Tensor, "frames joints 3 3"], joints: Float[Tensor, "frames joints 3"]
) -> Float[Tensor, " frames"]:
    """Return the height of the lowest foot vertex or joint in each frame. A hem may hang lower."""
    heights = [joints[..., 1] - _JOINT_RADIUS_METERS]
    avatar_rotations = compute_world_rotations(roma.rotvec_to_rotmat(avatar.body.pose)[None])[0]
    for side, ankle in zip(SIDES, _ANKLE_JOINTS, strict=True):
        is_foot = avatar.weights[:, get_subtree(f"{side}_ankle")].sum(1) > 0.5
        local_points = (avatar.mesh.vertices[is_foot] - avatar.joints[ankle]) @ avatar_rotations[ankle]
        local_points = local_points[:: len(local_points) // _MAX_POINTS_PER_FOOT + 1]
        heights.append(world_rotations[:, ankle, 1] @ local_points.T + joints[:, ankle, 1:2])
    return torch.cat(heights, 1).amin(1)
