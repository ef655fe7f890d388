"""Retargeting an outfit to another body shape with GSReshape."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from splatwear import SplatwearError
from splatwear.avatar.parts import Part
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.gsreshape.offsets import BodyOffsets
from splatwear.editing.gsreshape.proxy_meshes import build_proxy_meshes
from splatwear.editing.gsreshape.retarget import retarget_clothes
from splatwear.editing.gsreshape.settings import DEFAULT, PAPER
from splatwear.editing.reshape import reshape, transfer_body_shape
from splatwear.editing.surface_layers import BodySurface
from splatwear.evaluation.avatarmix.synthetic_swaps import SyntheticSwap, align_ground_truth
from splatwear.geometry.collision import find_intersecting_faces
from splatwear.geometry.mesh_to_sdf import compute_mesh_sdf
from splatwear.metrics.shape import compute_girth_errors, compute_surface_distance
from splatwear.people.poses import hard_pose
from tests.fixtures.avatars import COARSE_DETAIL

# Indices of synthetic swaps, named for the user's body shape and the model's garment.
HEAVY_SKIRT_INDEX = 0
THIN_SKIRT_INDEX = 1
TALL_COAT_INDEX = 2
COARSE_RESOLUTION = {"voxel": 0.012, "edge": 0.045}
FIRST_FINGER_JOINT = 25


@cache
def build_swap_inputs(index, pose_name=None):
    """Return a synthetic swap, the model's avatar, and body parameters with the user's shape and the model's pose."""
    swap = SyntheticSwap.from_index(index)
    posed_swap = swap if pose_name is None else replace(swap, pose=hard_pose(pose_name, 0))
    user, model = posed_swap.build_avatars(COARSE_DETAIL)
    return swap, model, transfer_body_shape(user.body, model.body)


@pytest.mark.parametrize("index", [HEAVY_SKIRT_INDEX, THIN_SKIRT_INDEX, TALL_COAT_INDEX])
def test_reshaped_outfit_matches_outfit_generated_for_user(index):
    swap, model, target_body = build_swap_inputs(index)
    reshaped = reshape(model, target_body)
    aligned_shapes = align_ground_truth(reshaped, swap.build_ground_truth())
    assert compute_surface_distance(*aligned_shapes) < 0.005
    assert np.mean(list(compute_girth_errors(*aligned_shapes).values())) < 0.03
    assert reshaped.report["new_intersections"] == 0
    assert reshaped.report["flipped_faces"] == 0


@pytest.mark.slow
def test_retarget_clothes_avoids_limb_intersections_caused_by_offsets():
    _, model, target_body = build_swap_inputs(HEAVY_SKIRT_INDEX, "arms_down")
    proxies = build_proxy_meshes(model, target_body, DEFAULT)
    offsets = BodyOffsets(model.body, target_body).sample(proxies.clothes.vertices, proxies.weights)
    offset_vertices = proxies.clothes.vertices + offsets
    solved_clothes = retarget_clothes(proxies, offset_vertices, BodySurface(target_body), DEFAULT).clothes
    assert len(find_intersecting_faces(proxies.clothes)) == 0
    assert len(find_intersecting_faces(proxies.clothes.replace_vertices(offset_vertices))) > 20
    assert len(find_intersecting_faces(solved_clothes)) == 0


@pytest.mark.slow
def test_skeleton_start_converges_to_same_mesh_as_body_start_in_more_steps():
    _, model, target_body = build_swap_inputs(HEAVY_SKIRT_INDEX)
    from_body = reshape(model, target_body, replace(DEFAULT, start="body", **COARSE_RESOLUTION))
    from_skeleton = reshape(model, target_body, replace(DEFAULT, start="skeleton", **COARSE_RESOLUTION))
    assert (from_body.mesh.vertices - from_skeleton.mesh.vertices).norm(dim=1).mean() < 0.001
    assert from_skeleton.report["reshape_steps"] > 4 * from_body.report["reshape_steps"]


@pytest.mark.slow
def test_paper_settings_pull_loose_skirt_closer_to_body_than_defaults():
    _, model, target_body = build_swap_inputs(THIN_SKIRT_INDEX)
    body_surface = BodySurface(target_body)
    skirt_indices = model.mesh.faces[model.face_parts == Part.LOWER_GARMENT].unique()

    def measure_skirt_clearance(avatar):
        return body_surface.project_points(avatar.mesh.vertices[skirt_indices]).heights.mean()

    overrides = COARSE_RESOLUTION | {"fit_subdivisions": 0, "steps": 15}
    default_result = reshape(model, target_body, replace(DEFAULT, **overrides))
    paper_result = reshape(model, target_body, replace(PAPER, **overrides))
    assert measure_skirt_clearance(paper_result) < 0.7 * measure_skirt_clearance(default_result)
    assert paper_result.report["new_intersections"] == 0


def test_reshape_raises_if_solver_does_not_converge():
    _, model, target_body = build_swap_inputs(TALL_COAT_INDEX)
    with pytest.raises(SplatwearError, match="could not be reshaped"):
        reshape(model, target_body, replace(DEFAULT, start="skeleton", steps=1, **COARSE_RESOLUTION))


def test_reshape_scales_hands_uniformly_and_gaussians_with_cloth():
    _, model, _ = build_swap_inputs(HEAVY_SKIRT_INDEX)
    shape = model.body.shape.clone()
    shape_names = load_body_model().shape_names
    shape[[shape_names.index("size"), shape_names.index("hand-scale")]] += 4
    target_body = transfer_body_shape(replace(model.body, shape=shape), model.body)
    enlarged = reshape(model, target_body, replace(DEFAULT, **COARSE_RESOLUTION))

    finger_joints = [index for name, index in JOINT.items() if name.startswith("left_") and index >= FIRST_FINGER_JOINT]
    is_finger = model.weights[:, finger_joints].sum(1) > 0.999
    original_distances = torch.pdist(model.mesh.vertices[is_finger][::20])
    distance_ratios = torch.pdist(enlarged.mesh.vertices[is_finger][::20]) / original_distances
    assert distance_ratios.nanmedian() > 1.15
    assert (distance_ratios - distance_ratios.nanmedian()).abs().nanquantile(0.99) < 0.005

    scale_ratios = enlarged.gaussians.scales.amax(1) / model.gaussians.scales.amax(1)
    assert 1.07 < scale_ratios[model.gaussian_parts == Part.UPPER_GARMENT].median() < 1.15


@pytest.mark.slow
def test_reshape_limits_intersections_of_scan_with_arms_fused_to_torso():
    _, model, target_body = build_swap_inputs(HEAVY_SKIRT_INDEX, "arms_down")
    fused_mesh = compute_mesh_sdf(model.mesh, 0.008).extract_surface()
    fused_model = replace(
        model,
        mesh=fused_mesh,
        face_parts=model.face_parts[model.mesh.find_closest_points(fused_mesh.compute_face_centers()).faces],
        weights=model.mesh.interpolate(model.weights, model.mesh.find_closest_points(fused_mesh.vertices)),
        gaussian_faces=fused_mesh.find_closest_points(model.gaussians.means).faces,
    )
    solved = reshape(fused_model, target_body)
    offsets_only = reshape(fused_model, target_body, None)
    intersection_count = len(find_intersecting_faces(solved.mesh))
    assert solved.report["full_mesh_intersections"] == intersection_count
    assert intersection_count < 0.1 * len(find_intersecting_faces(offsets_only.mesh))
