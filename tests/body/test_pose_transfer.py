"""Transferring a pose between skeletons."""

import pytest
import torch

from splatwear.body.pose_transfer import transfer_pose
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT, PARENTS
from splatwear.geometry.skinning import pose_skeleton, transform_points
from splatwear.people.dressing import random_pose


def pose_joints(rest_joints, pose):
    return transform_points(rest_joints, pose_skeleton(rest_joints, PARENTS, pose))


@pytest.mark.parametrize("seed", range(3))
def test_transfer_pose_matches_joint_positions_across_rest_poses(seed):
    source_joints = load_body_model().template_joints
    rest_rotations = torch.zeros(len(source_joints), 3)
    rest_rotations[[JOINT["left_shoulder"], JOINT["right_elbow"], JOINT["left_hip"]]] = torch.tensor([0.2, 0.1, 0.7])
    target_joints = pose_joints(source_joints, rest_rotations)

    source_transforms = pose_skeleton(source_joints, PARENTS, random_pose(seed))
    expected = transform_points(source_joints, source_transforms)
    actual = pose_joints(target_joints, transfer_pose(source_transforms[:, :3, :3], source_joints, target_joints))
    end_effectors = [JOINT[name] for name in ("left_wrist", "right_wrist", "left_ankle", "head")]
    torch.testing.assert_close(actual[end_effectors], expected[end_effectors], atol=1e-4, rtol=0)
