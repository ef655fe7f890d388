"""Fitting a skeleton inside a mesh, and attaching points to its bones."""

import torch

from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.gsreshape.skeleton_fit import BONES, attach_to_bones, fit_skeleton_inside, sample_bone_points
from splatwear.geometry.mesh_to_sdf import compute_mesh_sdf


def compute_bone_lengths(joints):
    return joints[BONES].diff(dim=1).norm(dim=2)


def test_fit_skeleton_inside_moves_protruding_bone_inside_and_preserves_lengths(avatars):
    avatar = avatars(4)
    sdf = compute_mesh_sdf(avatar.mesh, 0.008)
    initial_joints = avatar.joints.clone()
    initial_joints[JOINT["left_wrist"], 2] += 0.045
    fitted_joints = fit_skeleton_inside(initial_joints, sdf)
    assert sdf.sample(sample_bone_points(initial_joints)).max() > 0.005
    assert sdf.sample(sample_bone_points(fitted_joints)).max() < 0
    assert (compute_bone_lengths(fitted_joints) / compute_bone_lengths(initial_joints) - 1).abs().max() < 0.15


def test_attach_to_bones_selects_bone_by_skinning_weight_not_distance():
    joints = load_body_model().template_joints
    hip_position = joints[JOINT["left_hip"]]
    finger_weights = torch.eye(len(joints))[JOINT["left_index2"]]
    bone_joints, _ = attach_to_bones(hip_position[None], finger_weights[None], joints)
    assert bone_joints.tolist() == [[JOINT["left_elbow"], JOINT["left_wrist"]]]
