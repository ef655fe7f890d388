"""Remeshing, surface sampling and graph cuts."""

import itertools

import pytest
import torch
import trimesh

from splatwear import render
from splatwear.gaussians.gaussians import create_surface_gaussians
from splatwear.geometry.camera import Camera
from splatwear.geometry.graphs import solve_graph_cut
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.remeshing import decimate_mesh, subdivide_mesh, weld_vertices
from splatwear.geometry.sampling import sample_mesh_surface, subsample_points


def convert_trimesh(mesh):
    return Mesh(torch.tensor(mesh.vertices).float(), torch.tensor(mesh.faces))


def is_watertight(mesh):
    return bool((mesh.compute_edges()[1].flatten().bincount() == 2).all())


def test_weld_vertices_makes_triangle_soup_watertight():
    cube = convert_trimesh(trimesh.creation.box())
    welded = weld_vertices(Mesh(cube.get_triangles().flatten(0, 1), torch.arange(36).view(12, 3)))
    assert len(welded.vertices) == 8
    assert is_watertight(welded)


@pytest.mark.parametrize("seed", range(3))
def test_subdivide_mesh_limits_edge_length_and_preserves_watertight_surface(seed):
    torch.manual_seed(seed)
    box = convert_trimesh(trimesh.creation.box(extents=(torch.rand(3) + 0.1).numpy()))
    subdivided, parent_faces = subdivide_mesh(box, 0.15)
    assert is_watertight(subdivided)
    assert subdivided.vertices[subdivided.compute_edges()[0]].diff(dim=1).norm(dim=2).max() <= 0.15
    summed_area_vectors = torch.zeros(12, 3).index_add(0, parent_faces, subdivided.compute_area_vectors())
    torch.testing.assert_close(summed_area_vectors, box.compute_area_vectors())


def test_decimate_mesh_preserves_sphere_radius():
    decimated = decimate_mesh(convert_trimesh(trimesh.creation.icosphere(5)), 2000)
    assert 1000 < len(decimated.faces) <= 2000
    assert (decimated.vertices.norm(dim=1) - 1).abs().max() < 0.01


def test_gaussians_on_subsampled_points_cover_surface():
    spacing = 0.05
    sphere = convert_trimesh(trimesh.creation.icosphere(2))
    candidates = sphere.interpolate_positions(sample_mesh_surface(sphere, 4 / spacing**2))
    points = candidates[subsample_points(candidates, spacing)]
    assert len(points) < len(candidates) / 2
    gaussians = create_surface_gaussians(points, points, torch.full((len(points),), spacing), points)
    image = render(gaussians[points[:, 2] > 0], Camera.orbit(torch.zeros(3), 9.0, size=200, span=1.2))
    assert image.alpha.quantile(0.01) > 0.8


@pytest.mark.parametrize("seed", range(5))
def test_solve_graph_cut_matches_brute_force(seed):
    torch.manual_seed(seed)
    node_scores = torch.randint(-4, 5, (8,)).float()
    edges = torch.randint(8, (14, 2))

    def compute_score(is_selected):
        return node_scores[is_selected].sum() - (is_selected[edges[:, 0]] != is_selected[edges[:, 1]]).sum()

    expected = max(compute_score(torch.tensor(labels)) for labels in itertools.product((False, True), repeat=8))
    assert compute_score(solve_graph_cut(node_scores, edges, torch.ones(len(edges)))) == expected
