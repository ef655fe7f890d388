"""Generating the labeled scans of synthetic subjects."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from splatwear.avatar.parts import BODY_SKIN, HEAD, Part, is_part_in
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.geometry.skinning import skin_points
from splatwear.people.dressing import built_in_person, dress, random_outfit, random_person, random_pose
from splatwear.people.outfit import Bottom, Fabric, Neckline, Pattern, Sleeves
from splatwear.people.person import HairStyle
from splatwear.rendering.meshes import MeshRenderer

RED = (1.0, 0.0, 0.0)
GREEN = (0.0, 1.0, 0.0)
BLUE = (0.0, 0.0, 1.0)
REST_POSE = torch.zeros(55, 3)


def create_outfit(seed=0, **overrides):
    return replace(random_outfit(seed), **overrides)


def create_stride_pose():
    pose = random_pose(0)
    for joint, angle in {"left_hip": -0.45, "right_hip": 0.3, "left_knee": 0.2, "right_knee": 0.4}.items():
        pose[JOINT[joint], 0] = angle
    return pose


def trace_views(subject):
    """Yield the renderer, the camera and the ray hits of four views around `subject`, starting at the front."""
    renderer = MeshRenderer(subject.scan)
    for yaw in (10, 100, 190, 280):
        camera = fit_camera_to_points(subject.scan.mesh.vertices, yaw, size=384)
        yield renderer, camera, renderer.trace_rays(camera)


def test_scan_is_deterministic_for_seed():
    first = built_in_person(3).scan
    second = dress(random_person(3), random_outfit(3), random_pose(3)).scan
    assert torch.equal(first.mesh.vertices, second.mesh.vertices)
    assert torch.equal(first.vertex_colors, second.vertex_colors)
    for first_material, second_material in zip(first.materials, second.materials, strict=True):
        assert torch.equal(first_material.texture, second_material.texture)


def test_seeds_cover_every_style_and_skin_tone():
    people = [random_person(seed) for seed in range(200)]
    outfits = [random_outfit(seed) for seed in range(200)]
    assert {person.hair_style for person in people} == set(get_args(HairStyle))
    assert {outfit.upper_fabric.pattern for outfit in outfits} == set(get_args(Pattern))
    for field, literal_type in (("neckline", Neckline), ("sleeves", Sleeves), ("bottom", Bottom)):
        assert {getattr(outfit, field) for outfit in outfits} == set(get_args(literal_type)) - {"coat"}
    skin_red_values = [person.skin[0] for person in people]
    assert min(skin_red_values) < 0.42
    assert max(skin_red_values) > 0.92


@pytest.mark.parametrize(("seed", "hair_style"), list(enumerate(get_args(HairStyle))))
def test_scan_is_valid_grounded_and_aligned_with_body_model(seed, hair_style):
    subject = dress(replace(random_person(seed), hair_style=hair_style), random_outfit(seed), random_pose(seed))
    mesh = subject.scan.mesh
    assert mesh.vertices[:, 1].min() == 0
    assert 1.45 < mesh.vertices[:, 1].max() < 2.1
    assert len(subject.face_parts) == len(mesh.faces) < 80_000
    assert subject.scan.uvs.isfinite().all()
    assert subject.scan.vertex_colors.isfinite().all()
    assert subject.weights.min() >= 0
    torch.testing.assert_close(subject.weights.sum(1), torch.ones(len(mesh.vertices)))
    assert (subject.face_parts == Part.HAIR).any() == (hair_style != "bald")

    body_mesh = load_body_model()(subject.body).mesh
    face_vertices = mesh.select_faces(subject.face_parts == Part.FACE)[0].vertices[::20]
    closest_points = body_mesh.interpolate_positions(body_mesh.find_closest_points(face_vertices))
    assert (closest_points - face_vertices).norm(dim=1).max() < 1e-4


def test_head_and_body_do_not_depend_on_outfit():
    first = dress(random_person(1), create_outfit(0, neckline="collar", bottom="trousers"), random_pose(1))
    second = dress(random_person(1), create_outfit(1, neckline="scoop", bottom="dress"), random_pose(1))
    assert torch.equal(first.body.shape, second.body.shape)
    assert torch.equal(first.body.translation, second.body.translation)
    first_head, first_indices = first.scan.mesh.select_faces(is_part_in(first.face_parts, *HEAD))
    second_head, second_indices = second.scan.mesh.select_faces(is_part_in(second.face_parts, *HEAD))
    torch.testing.assert_close(first_head.vertices, second_head.vertices)
    torch.testing.assert_close(first.scan.vertex_colors[first_indices], second.scan.vertex_colors[second_indices])


def test_skinning_weights_map_rest_scan_to_posed_scan():
    rest = dress(random_person(2), create_outfit(bottom="shorts"), REST_POSE)
    posed = dress(random_person(2), create_outfit(bottom="shorts"), create_stride_pose())
    posed_from_rest = load_body_model()(posed.body).posed_from_rest
    actual = skin_points(rest.scan.mesh.vertices - rest.body.translation, rest.weights, posed_from_rest)
    torch.testing.assert_close(actual, posed.scan.mesh.vertices)


@pytest.mark.parametrize("bottom", get_args(Bottom))
def test_part_labels_match_rendered_colors(bottom):
    fabrics = {"upper_fabric": Fabric("plain", RED, RED, 0.05), "lower_fabric": Fabric("plain", GREEN, GREEN, 0.05)}
    outfit = create_outfit(
        bottom=bottom, tucked=False, shoes=BLUE, soles=BLUE, neckline="v", sleeves="short", **fabrics
    )
    subject = dress(random_person(4), outfit, random_pose(4))
    for renderer, _, hits in trace_views(subject):
        colors = renderer.sample_colors(hits.points)[0]
        parts = subject.face_parts[hits.points.faces]
        for channel, part in enumerate((Part.UPPER_GARMENT, Part.LOWER_GARMENT, Part.SHOES)):
            assert torch.equal(colors[:, channel] == colors.sum(1), parts == part)
    x = subject.scan.mesh.compute_face_centers()[:, 0]
    assert x[subject.face_parts == Part.LEFT_ARM].min() > 0 > x[subject.face_parts == Part.RIGHT_ARM].max()


def test_motif_appears_only_on_front():
    outfit = create_outfit(upper_fabric=Fabric("motif", RED, GREEN, 0.05), neckline="crew", bottom="trousers", grain=0)
    subject = dress(random_person(0), outfit, REST_POSE)
    motif_pixel_counts = []
    for renderer, _, hits in trace_views(subject):
        is_upper_garment = subject.face_parts[hits.points.faces] == Part.UPPER_GARMENT
        green_values = renderer.sample_colors(hits.points)[0][is_upper_garment, 1]
        motif_pixel_counts.append(int((green_values > 0.3).sum()))
    front_count, _, back_count, _ = motif_pixel_counts
    assert front_count > 50
    assert back_count == 0


@pytest.mark.parametrize(("seed", "bottom"), [(5, "trousers"), (6, "skirt"), (7, "dress")])
def test_full_length_outfit_exposes_skin_only_near_openings(seed, bottom):
    outfit = create_outfit(seed, neckline="turtle", sleeves="long", bottom=bottom, length=1.0)
    subject = dress(random_person(seed), outfit, create_stride_pose())
    joints = load_body_model()(subject.body).joints
    openings = joints[[JOINT[name] for name in ("neck", "left_wrist", "right_wrist", "left_ankle", "right_ankle")]]
    ankle_radius = 0.34 if outfit.has_skirt else 0.09
    opening_radii = torch.tensor([0.13, 0.24, 0.24, ankle_radius, ankle_radius])
    for _, _, hits in trace_views(subject):
        is_skin = is_part_in(subject.face_parts[hits.points.faces], *BODY_SKIN)
        skin_positions = subject.scan.mesh.interpolate_positions(hits.points)[is_skin]
        assert (torch.cdist(skin_positions, openings) < opening_radii).any(1).all()


@pytest.mark.parametrize(("seed", "neckline"), list(enumerate(get_args(Neckline))))
def test_scan_has_no_gaps_that_expose_back_faces(seed, neckline):
    sleeves = get_args(Sleeves)[seed % 3]
    bottom = get_args(Bottom)[seed % 4]
    outfit = create_outfit(seed, neckline=neckline, sleeves=sleeves, bottom=bottom)
    subject = dress(replace(random_person(seed), hair_style="bald"), outfit, random_pose(seed))
    mesh = subject.scan.mesh
    for _, camera, hits in trace_views(subject):
        camera_position = camera.world_to_camera.inverse()[:3, 3]
        directions_to_camera = camera_position - mesh.interpolate_positions(hits.points)
        is_back_face = (mesh.compute_face_normals()[hits.points.faces] * directions_to_camera).sum(1) < 0
        assert is_back_face.float().mean() < 0.002


def test_dress_rejects_pose_with_wrong_joint_count():
    with pytest.raises(ValueError, match="55 rotation vectors"):
        dress(random_person(0), random_outfit(0), torch.zeros(24, 3))
