"""The orientation of Gaussians, and how similarity transforms and mesh deformations move them."""

from dataclasses import replace

import pytest
import roma
import torch
import torch.nn.functional as F

from splatwear.gaussians.face_transform import transform_with_faces
from splatwear.gaussians.gaussians import Gaussians, convert_rotations_to_quats, create_surface_gaussians
from splatwear.geometry.mesh import Mesh
from tests.fixtures.random_geometry import PROPERTY_SEEDS, compute_covariances, sample_gaussians, sample_similarity


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_rotation_round_trip_is_invariant_to_quaternion_sign_and_norm(seed):
    torch.manual_seed(seed)
    angles = torch.cat([torch.tensor([0, 1e-7, torch.pi]), 2 * torch.pi * torch.rand(77)])
    rotations = roma.rotvec_to_rotmat(angles[:, None] * F.normalize(torch.randn(80, 3)))
    quats = convert_rotations_to_quats(rotations) * torch.randn(80, 1)
    torch.testing.assert_close(replace(sample_gaussians(), quats=quats, scales=torch.ones(80, 3)).axes(), rotations)


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_similarity_composes_inverts_and_transforms_covariances(seed):
    torch.manual_seed(seed)
    first, second = sample_similarity(), sample_similarity()
    gaussians = sample_gaussians()
    torch.testing.assert_close(first.compose_with(second)(gaussians.means), second(first(gaussians.means)))
    torch.testing.assert_close(first.invert()(first(gaussians.means)), gaussians.means)
    linear = first.scale * first.rotation
    expected = linear @ compute_covariances(gaussians) @ linear.T
    torch.testing.assert_close(compute_covariances(gaussians.moved(first)), expected)


@pytest.mark.parametrize("seed", range(3))
def test_transform_with_faces_applies_affine_map_of_face(seed):
    torch.manual_seed(seed)
    triangle = Mesh(torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]]), torch.tensor([[0, 1, 2]]))
    linear = roma.random_rotmat() @ torch.tensor([[1.5, 0.3, 0], [0, 0.7, 0], [0, 0, 1]])
    deformed_triangle = triangle.replace_vertices(triangle.vertices @ linear.T + 2)
    original = Gaussians(
        torch.rand(20, 3), torch.randn(20, 4), (torch.rand(20, 3) + 0.1) / 100, torch.ones(20), torch.ones(20, 3)
    )
    actual = transform_with_faces(original, torch.zeros(20).long(), triangle, deformed_triangle)
    torch.testing.assert_close(actual.means, original.means @ linear.T + 2)
    expected_axes = linear @ original.axes()
    torch.testing.assert_close(compute_covariances(actual), expected_axes @ expected_axes.mT, atol=1e-8, rtol=0)


def test_surface_gaussians_have_shortest_axis_along_normal():
    normals = F.normalize(torch.tensor([[0.0, 0, -1], [1, 2, 3], [-1, 0, 0], [1, -1, -2]]))
    axes = create_surface_gaussians(normals, normals, torch.ones(4), torch.ones(4, 3)).axes()
    torch.testing.assert_close((normals[:, None] @ axes)[:, 0].abs(), torch.tensor([0, 0, 0.08]).expand(4, 3))
