"""Cutting fused scans and completing them, given the true body and part labels."""

from dataclasses import replace

import pytest
import torch

from splatwear.avatar.animation import Animator
from splatwear.avatar.parts import Part
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.gaussians.gaussians import create_surface_gaussians
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.remeshing import subdivide_mesh, weld_vertices
from splatwear.people.dressing import dress, random_outfit, random_person, random_pose
from splatwear.people.poses import hard_pose
from splatwear.reconstruction.completion.complete import complete_scan
from splatwear.reconstruction.completion.contact_shadows import remove_contact_shadows
from splatwear.reconstruction.completion.cracks import close_cracks
from splatwear.reconstruction.completion.held_objects import find_object_joints
from splatwear.reconstruction.completion.spread_pose import create_spread_pose
from splatwear.reconstruction.completion.texture_synthesis import OrientedPoints, synthesize_colors
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.fused_scans import fuse_scan

CELL_SIZE = 0.008


def complete_fused_subject(truth):
    mesh = weld_vertices(fuse_scan(truth.scan, CELL_SIZE).mesh)
    centers = mesh.compute_face_centers()
    closest = truth.scan.mesh.find_closest_points(centers)
    parts = truth.face_parts[closest.faces]
    colors, _ = MeshRenderer(truth.scan).sample_colors(closest)
    gaussians = create_surface_gaussians(centers, mesh.compute_face_normals(), torch.full((len(parts),), 0.006), colors)
    return complete_scan(load_body_model(), truth.body, mesh, parts, gaussians, parts)


def compute_stretched_fraction(stored, posed):
    before, after = ((t - t.roll(1, 1)).norm(dim=2) for t in (stored.get_triangles(), posed.get_triangles()))
    return posed.compute_areas()[(after > 3 * before + 0.002).any(1)].sum() / posed.compute_areas().sum()


def compute_distances(mesh, points):
    return (mesh.interpolate_positions(mesh.find_closest_points(points)) - points).norm(dim=1)


@pytest.mark.slow
@pytest.mark.parametrize(("pose_name", "seed"), [("arms_folded", 1), ("hand_in_pocket", 2)])
def test_completed_scan_matches_ground_truth_with_limbs_apart(pose_name, seed):
    person, outfit = random_person(seed), replace(random_outfit(seed), bottom="trousers")
    truth = dress(person, outfit, hard_pose(pose_name, seed))
    avatar = complete_fused_subject(truth)
    pose = create_spread_pose(load_body_model(), truth.body).pose
    expected = dress(person, outfit, pose)
    actual = Animator(avatar).posed(pose, expected.body.translation)

    is_synthesized = actual.compute_synthesized_mask()[actual.gaussian_faces]
    assert actual.mesh.compute_areas()[actual.synthesized_faces].sum() > 0.05
    assert compute_distances(expected.scan.mesh, actual.gaussians.means[is_synthesized]).mean() < 0.01
    assert compute_stretched_fraction(avatar.mesh, actual.mesh) < 0.02
    # No hole remains: every point of the true skin and top is near a Gaussian, and the hands are skin.
    centers = expected.scan.mesh.compute_face_centers()
    is_top = expected.face_parts == Part.UPPER_GARMENT
    assert compute_nearest_distance(actual.gaussians.means, centers[is_top]).quantile(0.99) < 0.025
    hand_means = actual.gaussians.means[actual.gaussian_parts == Part.HANDS]
    assert compute_nearest_distance(hand_means, centers[expected.face_parts == Part.HANDS]).quantile(0.9) < 0.015


@pytest.mark.slow
def test_skirt_is_not_cut_between_legs():
    truth = dress(random_person(3), replace(random_outfit(3), bottom="skirt", length=0.6), random_pose(3))
    avatar = complete_fused_subject(truth)
    x, y, _ = avatar.mesh.compute_face_centers().T
    is_between_thighs = (x.abs() < 0.03) & (y > avatar.joints[JOINT["left_knee"], 1] + 0.15) & (y < avatar.joints[0, 1])
    assert is_between_thighs.sum() > 100
    assert avatar.compute_synthesized_mask()[is_between_thighs].float().mean() < 0.01


def test_close_cracks_joins_facing_borders_and_keeps_other_borders():
    quad = subdivide_mesh(Mesh(create_rectangle(0.05), torch.tensor([[0, 1, 2], [0, 2, 3]])), 0.02)[0]
    mesh = Mesh.concatenate([quad, quad.replace_vertices(quad.vertices + torch.tensor([0.054, 0, 0]))])
    crack_points = torch.tensor([[0.052, y / 100, 0] for y in range(1, 5)])
    closed = close_cracks(mesh)
    assert compute_distances(mesh, crack_points).min() > 0.0019
    assert compute_distances(closed, crack_points).max() < 1e-6
    is_far = (mesh.vertices[:, 0] - 0.052).abs() > 0.003
    assert torch.equal(closed.vertices[is_far], mesh.vertices[is_far])


def create_rectangle(size):
    return size * torch.tensor([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])


def create_plane(spacing=0.002):
    steps = torch.arange(-0.12, 0.12, spacing)
    points = torch.cartesian_prod(steps, steps, torch.zeros(1))
    return OrientedPoints(points, torch.eye(3)[2].expand_as(points), torch.eye(3)[1].expand_as(points))


def test_synthesize_colors_continues_stripes_in_phase_without_copying_logo():
    plane = create_plane()
    x, y, _ = plane.points.T
    expected = (0.5 + 0.4 * (y * torch.pi / 0.01).sin())[:, None].repeat(1, 3)
    is_logo = ((x - 0.08).abs() < 0.02) & (y.abs() < 0.03)
    colors = torch.where(is_logo[:, None], torch.tensor([1.0, 0.0, 0.0]), expected)
    is_hole = (x.abs() < 0.04) & (y.abs() < 0.04)
    is_usable = torch.ones(int((~is_hole).sum()), dtype=torch.bool)
    actual = synthesize_colors(plane.select(~is_hole), colors[~is_hole], is_usable, plane.select(is_hole))
    assert (actual - expected[is_hole]).abs().mean() < 0.05
    assert (actual[:, 0] - actual[:, 1]).abs().max() < 0.05


def test_remove_contact_shadows_restores_color_and_keeps_pattern():
    points = create_plane().points
    cut_distances = points[:, 0] + 0.12
    expected = torch.tensor([0.6, 0.5, 0.4]) * (1 + 0.2 * (points[:, 1:2] * torch.pi / 0.006).sin())
    shadowed = expected * (1 - 0.5 * (-cut_distances / 0.015).exp())[:, None]
    actual = remove_contact_shadows(points, shadowed, torch.zeros(len(points), dtype=torch.int64), cut_distances)
    is_near = cut_distances < 0.02
    assert (actual - expected)[is_near].abs().mean() < 0.3 * (shadowed - expected)[is_near].abs().mean()
    assert torch.equal(actual[cut_distances > 0.04], shadowed[cut_distances > 0.04])


def test_held_object_follows_wrist_and_backpack_follows_spine():
    model = load_body_model()
    body = model(model.create_neutral_parameters())
    centers = (body.joints[JOINT["right_middle1"]], body.joints[JOINT["spine3"]] - torch.tensor([0, 0, 0.25]))
    triangles = [Mesh(center + 0.1 * torch.eye(3), torch.tensor([[0, 1, 2]])) for center in centers]
    held, worn = (subdivide_mesh(triangle, 0.02)[0] for triangle in triangles)
    mesh = Mesh.concatenate([held, worn, body.mesh])
    counts = torch.tensor([len(held.vertices), len(worn.vertices), len(body.mesh.vertices)])
    expected = torch.tensor([JOINT["right_wrist"], JOINT["spine3"], -1]).repeat_interleave(counts)
    assert torch.equal(find_object_joints(body, mesh, expected >= 0), expected)
