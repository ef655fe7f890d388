"""Forward kinematics and linear blend skinning."""

import pytest
import roma
import torch

from splatwear.body.skeleton import PARENTS
from splatwear.geometry.skinning import Skin, pose_skeleton, skin_points, skin_points_rigidly, unskin_points
from tests.fixtures.random_geometry import PROPERTY_SEEDS


def test_pose_skeleton_matches_sequential_forward_kinematics():
    torch.manual_seed(0)
    joints = torch.randn(55, 3)
    pose = torch.randn(55, 3)
    expected = []
    for joint, parent, rotation in zip(joints, PARENTS, roma.rotvec_to_rotmat(pose), strict=True):
        local_transform = roma.Rigid(rotation, joint - rotation @ joint).to_homogeneous()
        expected.append(local_transform if parent < 0 else expected[parent] @ local_transform)
    torch.testing.assert_close(pose_skeleton(joints, PARENTS, pose), torch.stack(expected), atol=1e-4, rtol=0)


@pytest.fixture(params=PROPERTY_SEEDS)
def skinning_inputs(request):
    """Random joints, points, a pose with small angles, and skinning weights."""
    torch.manual_seed(request.param)
    joints = torch.randn(55, 3)
    points = torch.randn(40, 3)
    pose = 0.1 * torch.randn(55, 3)
    weights = (4 * torch.randn(40, 55)).softmax(1)
    return joints, points, pose, weights


def compute_bone_lengths(joints):
    return (joints[1:] - joints[list(PARENTS[1:])]).norm(dim=1)


def test_skinning_preserves_bone_lengths(skinning_inputs):
    joints, _, pose, _ = skinning_inputs
    posed_joints = skin_points(joints, torch.eye(55), pose_skeleton(joints, PARENTS, pose))
    torch.testing.assert_close(compute_bone_lengths(posed_joints), compute_bone_lengths(joints))


def test_unskin_points_inverts_skin_points(skinning_inputs):
    joints, points, pose, weights = skinning_inputs
    transforms = pose_skeleton(joints, PARENTS, pose)
    torch.testing.assert_close(unskin_points(skin_points(points, weights, transforms), weights, transforms), points)


def create_bend(degrees):
    """Return the transforms of two joints at the origin, of which the second rotates about Z."""
    rotation_vectors = torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, degrees]]).deg2rad()
    return roma.Rigid(roma.rotvec_to_rotmat(rotation_vectors), torch.zeros(2, 3)).to_homogeneous()


@pytest.mark.parametrize("degrees", [30, 70, 100, 150, 179.9, 180])
def test_skin_straightens_joint_without_inflating_it(degrees):
    points = torch.tensor([[0.05, 0.0, 0.0]]).expand(11, 3)
    weights = torch.stack([torch.linspace(0, 1, 11), torch.linspace(1, 0, 11)], 1)
    skin = Skin(points, weights, create_bend(degrees))
    torch.testing.assert_close(skin(create_bend(degrees)), points)
    radii = skin(create_bend(0)).norm(dim=1)
    assert radii.min() > 0.0499
    assert radii.max() < 0.058


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_skin_is_bounded_and_reproduces_given_pose_for_any_weights(seed):
    torch.manual_seed(seed)
    joints = torch.rand(55, 3) / 10
    points = torch.rand(5000, 3) / 10
    weights = (4 * torch.randn(5000, 55)).softmax(1)
    given, other = (pose_skeleton(joints, PARENTS, 2 * torch.randn(55, 3)) for _ in range(2))
    skin = Skin(points, weights, given)
    torch.testing.assert_close(skin(given), points)
    assert skin(other).norm(dim=1).max() < 1.5


def test_root_rotation_moves_points_rigidly(skinning_inputs):
    joints, points, _, weights = skinning_inputs
    pose = torch.zeros(55, 3)
    pose[0] = 2 * torch.randn(3)
    expected = (points - joints[0]) @ roma.rotvec_to_rotmat(pose[0]).T + joints[0]
    torch.testing.assert_close(skin_points(points, weights, pose_skeleton(joints, PARENTS, pose)), expected)


def test_rigid_skinning_preserves_radius_under_twist():
    transforms = torch.eye(4).repeat(2, 1, 1)
    transforms[1, :3, :3] = roma.rotvec_to_rotmat(torch.tensor([0.0, torch.pi / 2, 0.0]))
    actual = skin_points_rigidly(torch.tensor([[1.0, 0.3, 0.0]]), torch.tensor([[0.5, 0.5]]), transforms)
    torch.testing.assert_close(actual, torch.tensor([[0.5**0.5, 0.3, -(0.5**0.5)]]))


@pytest.mark.parametrize("seed", range(5))
def test_rigid_skinning_matches_single_joints_and_is_undone_by_inverse_transforms(seed):
    generator = torch.Generator().manual_seed(seed)
    pose = torch.randn(3, 3, generator=generator) * torch.tensor([[2.0], [0.4], [0.4]])
    transforms = pose_skeleton(torch.randn(3, 3, generator=generator), [-1, 0, 1], pose)
    points = torch.randn(50, 3, generator=generator)
    weights = torch.cat([torch.eye(3), torch.randn(47, 3, generator=generator).softmax(1)])
    skinned = skin_points_rigidly(points, weights, transforms)
    torch.testing.assert_close(skinned[:3], skin_points(points, weights, transforms)[:3])
    torch.testing.assert_close(skin_points_rigidly(skinned, weights, transforms.inverse()), points)
