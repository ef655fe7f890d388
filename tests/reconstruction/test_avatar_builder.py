"""Building avatars from scans of synthetic subjects, whose bodies and parts are known."""

import pytest
import torch
import trimesh

from splatwear import SplatwearError, render
from splatwear.avatar.animation import Animator
from splatwear.avatar.parts import CLOTHES, SKIN, Part, is_part_in
from splatwear.body.registry import load_body_model
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.motion.loader import load_motion
from splatwear.people.dressing import built_in_person
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.avatar_builder import build_avatar_from_labelled_scan, build_avatar_from_source
from splatwear.reconstruction.sources import Source
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.avatars import COARSE_DETAIL

PART_GROUPS = (SKIN, (Part.HAIR,), CLOTHES)


def encode_part_groups(parts):
    """Return a one-hot encoding of `parts`, with a column for each of `PART_GROUPS`."""
    return torch.stack([is_part_in(parts, *group) for group in PART_GROUPS], 1).float()


def compute_edge_lengths(vertices, edges):
    return vertices[edges].diff(dim=1).norm(dim=2)


# Subject 3 has long hair, and shoes with the same hue as the skin.
@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 40])
def test_unlabeled_scan_recovers_ground_truth_joints_and_parts(seed):
    subject = built_in_person(seed)
    avatar = build_avatar_from_source(Source(subject.scan), detail=COARSE_DETAIL).avatar
    assert (avatar.joints - load_body_model()(subject.body).joints)[:22].norm(dim=1).mean() < 0.025
    torch.testing.assert_close(avatar.weights.sum(1), torch.ones(len(avatar.weights)))

    cameras = [fit_camera_to_points(avatar.mesh.vertices, yaw) for yaw in (0, 180)]
    renderer = MeshRenderer(subject.scan)
    face_labels = encode_part_groups(subject.face_parts)
    gaussian_labels = encode_part_groups(avatar.gaussian_parts)
    expected = torch.cat([renderer.render(camera, labels=face_labels).labels for camera in cameras], 1)
    actual = torch.cat([render(avatar.gaussians, camera, labels=gaussian_labels).labels for camera in cameras], 1)
    for group_index in range(len(PART_GROUPS)):
        assert (actual.argmax(0)[expected[group_index] > 0.9] == group_index).float().mean() > 0.9


def test_gaussian_optimization_halves_error_in_held_out_view():
    subject = built_in_person(1)
    camera = fit_camera_to_points(subject.scan.mesh.vertices, 33, 5, 384)
    target = MeshRenderer(subject.scan).render(camera).rgb

    def compute_error(step_count):
        avatar = build_avatar_from_labelled_scan(subject, Detail(0.008, step_count))
        return (render(avatar.gaussians, camera).rgb - target).square().mean()

    assert compute_error(40) < compute_error(0) / 2


@pytest.mark.slow
def test_raising_arm_does_not_stretch_edges_where_sleeve_touched_torso():
    avatar = build_avatar_from_source(Source(built_in_person(2).scan), detail=COARSE_DETAIL).avatar
    motion = load_motion("wave", avatar)
    edges = avatar.mesh.compute_edges()[0]
    posed_vertices = Animator(avatar).vertices(motion.poses[45], motion.translations[45])
    elongations = compute_edge_lengths(posed_vertices, edges) - compute_edge_lengths(avatar.mesh.vertices, edges)
    assert elongations.max() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("extents", [(0.9, 1.8, 0.6), (0.5, 1.7, 0.35)], ids=["wide", "narrow"])
def test_build_avatar_rejects_box_of_human_height(extents):
    box = trimesh.creation.box(extents=extents)
    mesh = Mesh(torch.tensor(box.vertices).float(), torch.tensor(box.faces))
    scan = Scan.from_vertex_colors(mesh, torch.eye(8)[:, :3])
    with pytest.raises(SplatwearError, match="No body fits"):
        build_avatar_from_source(Source(scan), height=extents[1], detail=COARSE_DETAIL)
