"""Ray tracing textured meshes that are loaded from GLB files."""

import pytest
import torch
import trimesh

from splatwear import Camera
from splatwear.formats.scans import read_scan
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.scans import FRONT_CAMERA, sample_quadrants
from tests.fixtures.textured_quads import create_textured_quad


def create_renderer_from_glb(scene, directory):
    """Save the trimesh `scene` as a GLB file in `directory`, and return a renderer of the scan that is read from it."""
    path = directory / "a scan é.GLB"
    path.write_bytes(scene.export(file_type="glb"))
    return MeshRenderer(read_scan(path))


@pytest.mark.parametrize("material_options", [{}, {"baseColorFactor": [1, 1, 1, 1]}], ids=["no_factor", "unit_factor"])
def test_texture_preserves_orientation_and_brightness(tmp_path, material_options):
    image = create_renderer_from_glb(create_textured_quad(**material_options), tmp_path).render(FRONT_CAMERA)
    assert sample_quadrants(image.rgb) == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]]


def test_alpha_mask_reveals_translated_node_behind_it(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(create_textured_quad(alphaMode="MASK"))
    scene.add_geometry(create_textured_quad(), transform=trimesh.transformations.translation_matrix([1, -1, -1]))
    renderer = create_renderer_from_glb(scene, tmp_path)
    is_rear_face = renderer.mesh.compute_face_centers()[:, 2:] < 0
    image = renderer.render(FRONT_CAMERA, labels=is_rear_face.float())
    assert sample_quadrants(image.rgb)[3] == [1, 0, 0]
    assert sample_quadrants(image.depth) == [[4], [4], [4], [5]]
    assert sample_quadrants(image.labels) == [[0], [0], [0], [1]]


def test_ray_hits_project_onto_pixel_centers(tmp_path):
    renderer = create_renderer_from_glb(create_textured_quad(), tmp_path)
    camera = Camera.orbit(torch.zeros(3), 2.0, 55, 25, 37)
    hits = renderer.trace_rays(camera)
    expected = torch.cat([hits.covered.nonzero().flip(1) + 0.5, hits.depths[:, None]], 1)
    assert len(expected) > 500
    actual = camera.project(renderer.mesh.interpolate_positions(hits.points))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_render_bytes_matches_render_without_supersampling(tmp_path):
    renderer = create_renderer_from_glb(create_textured_quad(alphaMode="MASK"), tmp_path)
    camera = Camera.orbit(torch.zeros(3), 4.0, 40, 25, 37)
    expected = renderer.render(camera, supersampling=1)
    rgba, depth = map(torch.from_numpy, renderer.render_bytes(camera))
    torch.testing.assert_close(rgba.permute(2, 0, 1) / 255, torch.cat(expected[:2]), atol=0.51 / 255, rtol=0)
    torch.testing.assert_close(depth, expected.depth[0].where(expected.alpha[0] > 0, torch.inf))
