"""Fitting the body model to scans with difficult poses, loose garments and mesh defects."""

from dataclasses import replace

import pytest
import torch

from splatwear.avatar.parts import Part
from splatwear.body.measurements import measure_girths
from splatwear.body.regions import compute_region_weights
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.people.dressing import dress, random_outfit, random_person, random_pose
from splatwear.people.poses import hard_pose
from splatwear.reconstruction.avatar_builder import build_avatar_from_source
from splatwear.reconstruction.body_fit.solver import FINE, BodyFitter
from splatwear.reconstruction.multiview.depth_fusion import fuse_depth_maps
from splatwear.reconstruction.sources import Source
from splatwear.reconstruction.surface_samples import sample_surface
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.avatars import COARSE_DETAIL
from tests.fixtures.scans import create_sphere_scan

LIMB_JOINTS = [JOINT[f"{side}_{name}"] for name in ("knee", "ankle", "elbow", "wrist") for side in ("left", "right")]


def build_avatar_from_outer_surface(subject):
    """Fuse the layers of `subject`'s scan into the single surface that a scanner captures, and import it."""
    outer_surface = fuse_depth_maps(MeshRenderer(subject.scan).render, subject.scan.mesh.vertices, 200)
    return build_avatar_from_source(Source(outer_surface), detail=COARSE_DETAIL).avatar


@pytest.mark.slow
@pytest.mark.parametrize(("pose_name", "seed"), [("arm_across", 60), ("legs_crossed", 61), ("crouch", 62)])
def test_body_fit_locates_limbs_in_difficult_pose(pose_name, seed):
    subject = dress(random_person(seed), replace(random_outfit(seed), bottom="trousers"), hard_pose(pose_name, seed))
    errors = build_avatar_from_outer_surface(subject).joints - load_body_model()(subject.body).joints
    assert errors[LIMB_JOINTS].norm(dim=1).mean() < 0.03


@pytest.mark.slow
def test_skinning_weights_separate_hand_from_touching_hip():
    subject = dress(random_person(63), replace(random_outfit(63), bottom="trousers"), hard_pose("hand_on_hip", 63))
    avatar = build_avatar_from_outer_surface(subject)
    # The fingers penetrate the trousers, so only the visible surface has ground-truth parts.
    is_visible = ~avatar.compute_synthesized_mask()
    avatar = avatar.select_subset(is_visible, is_visible[avatar.gaussian_faces])
    samples = sample_surface(MeshRenderer(subject.scan), 0.005)
    samples = samples.select(samples.visible)
    _, nearest_indices = PointIndex(samples.points).query_nearest(avatar.mesh.vertices)
    vertex_parts = subject.face_parts[samples.faces[nearest_indices]]
    is_near_wrist = (avatar.mesh.vertices - avatar.joints[JOINT["left_wrist"]]).norm(dim=1) < 0.2
    region_weights = compute_region_weights(avatar.weights)
    arm_weights = region_weights.hands + region_weights.left_arm
    assert arm_weights[is_near_wrist & (vertex_parts == Part.LOWER_GARMENT)].mean() < 0.05
    assert arm_weights[is_near_wrist & (vertex_parts == Part.HANDS)].mean() > 0.8


@pytest.mark.slow
def test_loose_dress_preserves_body_girths_and_is_labeled_as_one_garment():
    subject = dress(random_person(64), replace(random_outfit(64), bottom="dress", looseness=1.0), random_pose(64))
    avatar = build_avatar_from_outer_surface(subject)
    model = load_body_model()
    actual_girths = torch.tensor(list(measure_girths(model, avatar.body).values()))
    expected_girths = torch.tensor(list(measure_girths(model, subject.body).values()))
    assert (actual_girths / expected_girths - 1).abs().mean() < 0.04
    assert (avatar.gaussian_parts == Part.LOWER_GARMENT).float().mean() < 0.02


def test_protrusion_sign_is_correct_despite_hole_and_flipped_or_duplicate_faces():
    scan = create_sphere_scan(0.3)
    faces = scan.mesh.faces[scan.mesh.compute_face_centers()[:, 1] < 0.28]
    faces[::2] = faces[::2].flip(1)
    mesh = Mesh(scan.mesh.vertices, torch.cat([faces, faces[::5].flip(1)]))
    samples = sample_surface(MeshRenderer(Scan.from_vertex_colors(mesh, scan.vertex_colors)), 0.01)
    fitter = BodyFitter(load_body_model(), samples.select(samples.visible), FINE)
    equator_vertices = mesh.vertices[mesh.vertices[:, 1].abs() < 0.1]
    for scale in (0.8, 1.2):
        signed_distances, _ = fitter.compute_protrusions(scale * equator_vertices)
        assert ((signed_distances > 0) == (scale > 1)).float().mean() > 0.99
