"""The residuals and Jacobians of GSReshape's energies."""

import numpy as np
import pytest
import roma
import torch

from splatwear.body.registry import load_body_model
from splatwear.editing.gsreshape.energies import AreaCollapseEnergy, DrapeDirectionEnergy, FitEnergy, SurfaceEnergy
from splatwear.editing.surface_layers import BodySurface
from tests.fixtures.spheres import create_sphere_mesh


def create_fit_energy(mesh, weights):
    return FitEnergy(mesh, weights, BodySurface(load_body_model().create_neutral_parameters()), 2, None)


def create_active_area_collapse_energy(mesh, _weights):
    """Use an enlarged rest shape, so that the faces of `mesh` count as collapsed."""
    return AreaCollapseEnergy(mesh.replace_vertices(2.5 * mesh.vertices))


@pytest.mark.parametrize(
    "create_energy",
    [SurfaceEnergy, DrapeDirectionEnergy, create_active_area_collapse_energy, create_fit_energy],
    ids=["surface", "drape_direction", "area_collapse", "fit"],
)
def test_energy_jacobian_matches_finite_differences(create_energy):
    mesh = create_sphere_mesh(0.25, (0, 0.3, 0), subdivisions=1)
    energy = create_energy(mesh, torch.ones(len(mesh.vertices)))
    rng = np.random.default_rng(0)
    points = mesh.vertices.double().numpy() + 0.005 * rng.normal(size=mesh.vertices.shape)
    direction = rng.normal(size=points.shape)

    analytic = energy.linearize(points) @ direction.ravel()
    numeric = (
        energy.compute_residuals(points + 1e-7 * direction) - energy.compute_residuals(points - 1e-7 * direction)
    ) / 2e-7
    assert np.abs(analytic).max() > 0.01
    np.testing.assert_allclose(analytic, numeric, atol=1e-5)


def test_surface_energy_is_invariant_to_rigid_transform():
    mesh = create_sphere_mesh()
    transformed = mesh.vertices @ roma.rotvec_to_rotmat(torch.tensor([0.3, 1.0, -0.5])).T + 0.4
    residuals = SurfaceEnergy(mesh, torch.ones(len(transformed))).compute_residuals(transformed.double().numpy())
    assert np.abs(residuals).max() < 1e-6
