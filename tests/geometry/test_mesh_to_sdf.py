"""Signed distance fields of meshes that need not be watertight."""

import pytest
import torch

from splatwear.geometry.collision import find_intersecting_faces
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.mesh_to_sdf import compute_mesh_sdf
from tests.fixtures.spheres import create_sphere_mesh


@pytest.mark.parametrize("defect", ["none", "inverted_normals", "hole", "crack", "self_intersection"])
def test_mesh_sdf_sign_is_robust_to_mesh_defects(defect):
    sphere = create_sphere_mesh()
    face_heights = sphere.compute_face_centers()[:, 1]
    upper_half = sphere.select_faces(face_heights > 0)[0]
    lower_half = sphere.select_faces(face_heights <= 0)[0]
    mesh = {
        "none": sphere,
        "inverted_normals": Mesh(sphere.vertices, sphere.faces.flip(1)),
        "hole": sphere.select_faces(face_heights > -0.08)[0],
        "crack": Mesh.concatenate([upper_half.replace_vertices(upper_half.vertices + 0.002), lower_half]),
        "self_intersection": Mesh.concatenate([sphere, create_sphere_mesh(0.05, (0.055, 0, 0))]),
    }[defect]

    sdf = compute_mesh_sdf(mesh, 0.008)
    directions = create_sphere_mesh(1, subdivisions=1).vertices
    assert (sdf.sample(torch.cat([torch.zeros(1, 3), 0.06 * directions])) < 0).all()
    assert (sdf.sample(0.125 * directions) > 0).all()
    assert len(find_intersecting_faces(sdf.extract_surface())) == 0


def test_mesh_sdf_preserves_narrow_gap_between_components():
    sdf = compute_mesh_sdf(Mesh.concatenate([create_sphere_mesh(), create_sphere_mesh(center=(0.22, 0, 0))]), 0.008)
    assert sdf.sample(torch.tensor([[0.11, 0, 0]])) > 0
