"""Gaussians that are bound to the faces of a deforming mesh."""

import torch

from splatwear.gaussians.face_transform import transform_with_faces
from splatwear.gaussians.gaussians import create_surface_gaussians
from splatwear.gaussians.mesh_binding import MeshBinding
from splatwear.geometry.mesh import Mesh


def compute_covariances(gaussians):
    return gaussians.axes() @ gaussians.axes().mT


def test_mesh_binding_matches_per_face_affine_transform_under_similarity(avatars):
    avatar = avatars(0)
    orthogonal = torch.linalg.qr(torch.randn(3, 3, generator=torch.Generator().manual_seed(0))).Q
    rotation = orthogonal * orthogonal.det()
    mesh = avatar.mesh.replace_vertices(1.5 * avatar.mesh.vertices @ rotation + 2)

    actual = MeshBinding(avatar.gaussians, avatar.gaussian_faces, avatar.mesh)(avatar.gaussians, mesh.vertices)
    expected = transform_with_faces(avatar.gaussians, avatar.gaussian_faces, avatar.mesh, mesh)
    covariance_errors = (compute_covariances(actual) - compute_covariances(expected)).flatten(1).norm(dim=1)
    assert (actual.means - expected.means).norm(dim=1).quantile(0.99) < 1e-4
    assert (covariance_errors / expected.scales.square().sum(1)).quantile(0.99) < 0.01


def test_large_gaussian_grows_by_at_most_one_centimeter():
    mesh = Mesh(0.01 * torch.eye(3), torch.tensor([[0, 1, 2]]))
    stretched = mesh.replace_vertices(100 * mesh.vertices)
    faces = torch.zeros(1, dtype=torch.int64)
    gaussians = create_surface_gaussians(
        mesh.compute_face_centers(), mesh.compute_face_normals(), torch.tensor([0.1]), torch.ones(1, 3)
    )
    bound = MeshBinding(gaussians, faces, mesh)(gaussians, stretched.vertices)
    transformed = transform_with_faces(gaussians, faces, mesh, stretched)
    for result in (bound, transformed):
        torch.testing.assert_close(result.scales.max(), gaussians.scales.max() + 0.01)
