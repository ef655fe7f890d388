"""Cleaning a scan and aligning it to the world frame."""

from dataclasses import replace

import pytest
import roma
import torch

from splatwear import SplatwearError
from splatwear.body.registry import load_body_model
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.geometry.similarity import Similarity
from splatwear.people.dressing import built_in_person, dress, random_outfit, random_person
from splatwear.people.poses import hard_pose
from splatwear.reconstruction.alignment.mesh_cleanup import clean_scan
from splatwear.reconstruction.alignment.orientation import estimate_upright_rotation
from splatwear.reconstruction.alignment.scale import check_body_size, is_normalized
from splatwear.reconstruction.alignment.source_alignment import AlignedSource, align_source, remove_floor_scraps
from splatwear.reconstruction.alignment.world_alignment import align_to_world
from splatwear.reconstruction.body_fit.pose_search import transform_body
from splatwear.reconstruction.sources import Source, read_source
from splatwear.reconstruction.surface_samples import sample_surface
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.scans import save_ply


@pytest.fixture(scope="module")
def subject():
    return built_in_person(2)


@pytest.fixture(scope="module")
def scan(subject):
    return subject.scan


def create_rotation(degrees):
    return roma.rotvec_to_rotmat(torch.tensor(degrees).float().deg2rad())


def compute_angle_degrees(rotation):
    return roma.rotmat_to_rotvec(rotation).norm().rad2deg()


def create_floor(corners):
    """Return a white quadrilateral with `corners`."""
    return Scan.from_vertex_colors(Mesh(corners, torch.tensor([[0, 1, 2], [0, 2, 3]])), torch.ones(4, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rotation", "units_per_meter", "offset"),
    [
        ([[1, 0, 0], [0, 0, -1], [0, 1, 0]], 1000, 0),
        ([[-1, 0, 0], [0, 1, 0], [0, 0, -1]], 100, 0),
        ([[0, 0, 1], [0, -1, 0], [1, 0, 0]], 1, 10),
    ],
    ids=["z_up_millimeters", "backward_centimeters", "upside_down_translated"],
)
def test_align_to_world_is_invariant_to_units_axes_and_winding(scan, rotation, units_per_meter, offset):
    vertices = scan.mesh.vertices
    stored_vertices = vertices @ torch.tensor(rotation).float().T * units_per_meter + offset
    stored_scan = replace(scan, mesh=Mesh(stored_vertices, scan.mesh.faces.flip(1)))
    # Only a scan that is far from the origin is centered horizontally.
    horizontal_center = (vertices.amin(0) + vertices.amax(0)) / 2 * torch.tensor([1, 0, 1])
    expected = vertices - horizontal_center if offset else vertices
    actual = align_to_world(stored_scan, load_body_model()).transform(stored_vertices)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_align_to_world_requires_height_for_unit_height_scan(scan):
    normalized = scan.replace_vertices(scan.mesh.vertices / scan.mesh.vertices[:, 1].max())
    with pytest.raises(SplatwearError, match="--height"):
        align_to_world(normalized, load_body_model())
    aligned_vertices = align_to_world(normalized, load_body_model(), 1.55).transform(normalized.mesh.vertices)
    assert aligned_vertices[:, 1].max() == pytest.approx(1.55)


@pytest.mark.parametrize("seed", [1, 3])
def test_leveling_does_not_rotate_crouching_subject_on_level_floor(seed):
    subject = dress(random_person(seed), random_outfit(seed), hard_pose("crouch", seed))
    assert estimate_upright_rotation(load_body_model()(subject.body), subject.scan.mesh.vertices).equal(torch.eye(3))


@pytest.mark.parametrize("degrees", [(6, 0, 0), (0, 0, -12), (0, 20, 0), (100, 50, -30)], ids=str)
def test_upright_rotation_removes_tilt_and_yaw(subject, degrees):
    model, transform = load_body_model(), Similarity(create_rotation(degrees))
    body = model(transform_body(model, subject.body, transform))
    rotation = estimate_upright_rotation(body, transform(subject.scan.mesh.vertices))
    assert compute_angle_degrees(rotation @ transform.rotation) < 3


@pytest.mark.slow
def test_align_to_world_finds_oblique_scan_and_scales_it_to_height(scan):
    stored_rotation = create_rotation((35, 60, 10))
    stored_scan = scan.replace_vertices(0.37 * scan.mesh.vertices @ stored_rotation.T)
    transform = align_to_world(stored_scan, load_body_model(), 1.7).transform
    assert compute_angle_degrees(transform.rotation @ stored_rotation) < 4
    assert transform(stored_scan.mesh.vertices)[:, 1].aminmax() == pytest.approx((0, 1.7), abs=1e-4)


def test_mesh_normalized_to_two_units_requires_height(tmp_path, scan):
    low, high = scan.mesh.vertices.aminmax(dim=0)
    normalized = scan.replace_vertices((2 * scan.mesh.vertices - low - high) / (high - low).max())
    with pytest.raises(SplatwearError, match=r"normalized.*--height"):
        align_source(read_source(save_ply(normalized, tmp_path / "a.ply")), load_body_model())


def test_is_normalized_detects_unit_sphere_but_not_metric_scan(scan):
    centered = scan.mesh.vertices - scan.mesh.vertices.mean(0)
    assert is_normalized(centered / centered.norm(dim=1).max())
    assert not is_normalized(centered)
    assert not is_normalized(scan.mesh.vertices)


def test_body_size_check_distinguishes_tall_person_from_enlarged_scan():
    check_body_size(2.02, 1.0)
    check_body_size(1.45, 0.86)
    for stature, face_scale in ((2.1, 1.1), (1.8, 1.2), (1.3, 0.75)):
        with pytest.raises(SplatwearError, match=r"implausible.*--height"):
            check_body_size(stature, face_scale)


def test_floor_scraps_are_removed_and_shoes_are_kept(subject):
    vertices = subject.scan.mesh.vertices
    # One scrap has a corner under a shoe, and the other lies apart.
    square = torch.tensor([[0, 0, 0], [0.2, 0, 0], [0.2, 0, 0.2], [0, 0, 0.2]])
    ankle = load_body_model()(subject.body).joints[7] * torch.tensor([1, 0, 1])
    scraps = [create_floor(square + corner) for corner in (ankle, torch.tensor([-0.5, 0, 0]))]
    scan = Scan.concatenate([subject.scan, *scraps])
    source = Source(scan, torch.arange(len(scan.mesh.vertices)))
    cleaned = remove_floor_scraps(AlignedSource(source, subject.body, sample_surface(MeshRenderer(scan), 0.04))).source
    is_scrap = cleaned.parts >= len(vertices)
    assert torch.cdist(cleaned.scan.mesh.vertices[is_scrap], vertices).amin(1).max() < 0.03
    torch.testing.assert_close(cleaned.scan.mesh.vertices[~is_scrap], vertices[cleaned.parts[~is_scrap]])
    assert (~is_scrap).sum() > 0.999 * len(subject.scan.mesh.faces.unique())


def test_clean_scan_removes_tilted_floor(scan):
    floor = create_floor(torch.tensor([[-1.0, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1]]))
    scene, rotation = Scan.concatenate([scan, floor]), create_rotation((25, 0, 15))
    cleaned = clean_scan(scene.replace_vertices(scene.mesh.vertices @ rotation.T))
    bounds = (cleaned.mesh.vertices @ rotation).aminmax(dim=0)
    torch.testing.assert_close(bounds, scan.mesh.vertices.aminmax(dim=0), atol=0.01, rtol=0)


def test_clean_scan_removes_and_logs_floor_fragments_and_degenerate_faces(scan, caplog):
    corners = torch.tensor([[-1.0, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1]])
    faces = torch.tensor([[0, 1, 2], [0, 2, 3]])
    floor = Mesh(corners - torch.tensor([0, 0.001, 0]), faces)
    fragment = Mesh(0.05 * corners + 3, faces)
    degenerate = Mesh(0 * corners, faces)
    clutter = [Scan.from_vertex_colors(mesh, torch.ones(4, 3)) for mesh in (floor, fragment, degenerate)]
    cleaned = clean_scan(Scan.concatenate([scan, *clutter]))
    assert " with zero area, " in caplog.text
    assert " of floor, 2 in disconnected fragments" in caplog.text
    expected_bounds = scan.mesh.vertices.aminmax(dim=0)
    torch.testing.assert_close(cleaned.mesh.vertices.aminmax(dim=0), expected_bounds, atol=0.01, rtol=0)
    assert len(cleaned.mesh.faces) > 0.97 * len(scan.mesh.faces)


def test_clean_scan_rejects_two_subjects(scan):
    translated = scan.replace_vertices(scan.mesh.vertices + torch.tensor([2.0, 0, 0]))
    with pytest.raises(SplatwearError, match=r"several large, separate objects.*one person"):
        clean_scan(Scan.concatenate([scan, translated]))
