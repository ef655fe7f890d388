"""The smooth, full-body offset surface from which tops and trousers are clipped."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import igl
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy import sparse
from torch import Tensor

from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import SIDES
from splatwear.geometry.cross_sections import CrossSections
from splatwear.geometry.procedural import compute_ramp, interpolate_knots, sample_value_noise
from splatwear.people.patch import Patch
from splatwear.people.rest_body import RestBody, compute_arm_weights, get_template_joints, sum_joint_weights

ARM_JOINTS = ("shoulder", "elbow", "wrist")
LEG_JOINTS = ("hip", "knee", "ankle")
_SKIN_CLEARANCE_METERS = 0.005


class _Topology(NamedTuple):
    """The body faces that cloth can cover, with operators on the vertices of those faces."""

    face_mask: Bool[Tensor, " f"]
    smoothing_matrix: sparse.csr_matrix
    subdivision_matrix: sparse.csr_matrix
    subdivided_faces: Int[Tensor, "subdivided 3"]


@cache
def _build_topology() -> _Topology:
    model = load_body_model()
    _, y, z = model.template.vertices.unbind(1)
    hand_weights = sum_joint_weights(model.weights, "left_wrist", "right_wrist")
    head_weights = sum_joint_weights(model.weights, "head")
    is_coverable = (hand_weights < 0.9) & (y > -0.77) & (y + 0.55 * z < 0.785) & (head_weights < 0.8)
    face_mask = is_coverable[model.template.faces].all(1)
    mesh = model.template.select_faces(face_mask)[0]
    faces = mesh.faces.numpy()

    # One step of Laplacian smoothing that keeps the boundary vertices fixed.
    adjacency = sparse.csr_matrix(igl.adjacency_matrix(faces), dtype=np.float32)
    is_interior = np.ones(len(mesh.vertices), np.float32)
    is_interior[igl.boundary_facets(faces)[0].ravel()] = 0
    smoothing = sparse.diags(1 - 0.7 * is_interior) + sparse.diags(0.7 * is_interior / adjacency.sum(1).A1) @ adjacency

    subdivision, subdivided_faces = igl.loop_matrix(faces, len(mesh.vertices))
    return _Topology(
        face_mask, smoothing.tocsr(), subdivision.tocsr().astype(np.float32), torch.from_numpy(subdivided_faces).long()
    )


def _smooth_values(values: Float[Tensor, "v c"], iterations: int) -> Float[Tensor, "v c"]:
    array = values.numpy()
    for _ in range(iterations):
        array = _build_topology().smoothing_matrix @ array
    return torch.from_numpy(array)


def compute_limb_coordinates(
    points: Float[Tensor, "n 3"], joints: dict[str, Tensor], side: str, limb: tuple[str, ...]
) -> tuple[Float[Tensor, " n"], Float[Tensor, "n 3"]]:
    """Express points as a position along a two-bone limb and an offset from its bones.

    Args:
        points: Positions in meters.
        joints: Joint positions by name, in the same frame as `points`.
        side: "left" or "right".
        limb: `ARM_JOINTS` or `LEG_JOINTS`.

    Returns:
        The position along the limb (0 at its root, 1 at its middle joint, 2 at its tip), and the offset in meters.
    """
    root, middle, tip = (joints[f"{side}_{name}"] for name in limb)
    upper_bone, lower_bone = middle - root, tip - middle
    along_upper, along_lower = ((points - middle) @ bone / bone.square().sum() for bone in (upper_bone, lower_bone))
    lower_weight = compute_ramp(along_upper + along_lower, -0.4, 0.4)
    axis_points = (
        middle
        + ((1 - lower_weight) * along_upper)[:, None] * upper_bone
        + (lower_weight * along_lower)[:, None] * lower_bone
    )
    return 1 + along_upper.lerp(along_lower, lower_weight), points - axis_points


def build_garment_surface(rest_body: RestBody, looseness: float, waist_height: float | None) -> Patch:
    """Build a cloth surface in the rest pose that covers the body from the neck to the wrists and ankles.

    Args:
        rest_body: The body to cover.
        looseness: From 0 (tight) to 1.
        waist_height: The template height at which the cloth is tucked in, or None if it hangs freely.
    """
    topology = _build_topology()
    skin = rest_body.skin.select_faces(topology.face_mask)
    # Smoothing removes anatomical detail but also shrinks the surface, so the low-frequency shrinkage is added back.
    surface = skin.resample(skin.faces, lambda values: _smooth_values(values, 4))
    normals = F.normalize(_smooth_values(surface.mesh.compute_vertex_normals(), 2), dim=1)
    shrinkage = _smooth_values(((skin.points - surface.points) * normals).sum(1, keepdim=True), 2)
    anchors = surface.points + normals * (shrinkage - 0.003)
    points = surface.points + normals * (shrinkage.clamp_min(0) + _SKIN_CLEARANCE_METERS)
    points = _widen_limbs(points, surface, rest_body, looseness)
    points = _drape_torso(points, surface, rest_body, looseness, waist_height)
    surface = replace(surface, points=points, anchors=anchors)
    subdivided = surface.resample(
        topology.subdivided_faces, lambda values: torch.from_numpy(topology.subdivision_matrix @ values.numpy())
    )
    # Replacing the points recomputes the normals.
    return subdivided.replace_points(subdivided.points)


def _widen_limbs(
    points: Float[Tensor, "v 3"], surface: Patch, rest_body: RestBody, looseness: float
) -> Float[Tensor, "v 3"]:
    """Expand sleeves and trouser legs into tubes, so that they do not follow each muscle."""
    # By position along the limb: the tube's radius, relative to the mean radius at the elbow or knee.
    arm_profile = {0.0: 1.0, 0.6: 1.1 + 0.15 * looseness, 1.3: 1.0 + 0.1 * looseness, 1.75: 0.9, 2.0: 0.7}
    leg_profile = {0.3: 1.2, 1.0: 1.0 + 0.2 * looseness, 1.4: 0.95 + 0.2 * looseness, 2.0: 0.85 + 0.2 * looseness}
    for side in SIDES:
        for limb, profile in ((ARM_JOINTS, arm_profile), (LEG_JOINTS, leg_profile)):
            limb_weights = sum_joint_weights(surface.weights, f"{side}_{limb[0]}")
            limb_positions, offsets = compute_limb_coordinates(points, rest_body.joints, side, limb)
            radii = offsets.norm(dim=1)
            joint_radius = radii[(limb_weights > 0.9) & ((limb_positions - 1).abs() < 0.15)].mean()
            target_radii = joint_radius * interpolate_knots(limb_positions, profile)
            growth = F.softplus(target_radii - radii, beta=200) * compute_ramp(limb_weights, 0.5, 1)
            points = points + F.normalize(offsets, dim=1) * (growth * compute_ramp(limb_positions, 0.1, 0.55))[:, None]
    # Wide trouser legs must not cross the plane x = 0.
    side_signs = surface.template_points[:, 0].sign()
    clamped_x = side_signs * (side_signs * points[:, 0]).clamp_min(0.004)
    points[:, 0] = torch.where(surface.template_points[:, 1] < 0, clamped_x, points[:, 0])
    return points


def _drape_torso(
    points: Float[Tensor, "v 3"], surface: Patch, rest_body: RestBody, looseness: float, waist_height: float | None
) -> Float[Tensor, "v 3"]:
    """Make the cloth span the concavities of the chest, back and buttocks, and hang from the protrusions."""
    heights = torch.linspace(rest_body.map_template_height(0.62), rest_body.map_template_height(-0.06), 52)
    center = rest_body.joints["spine2"] + torch.tensor([0, 0, 0.04])
    convex_sections = CrossSections.from_mesh(rest_body.torso_and_legs, center, heights)
    slack = convex_sections.limit_taper(0.3 - 0.22 * looseness).radii - convex_sections.radii + 0.006 * looseness
    if waist_height is None:
        hem_level = rest_body.map_template_height(0.2)
        slack_weights = compute_ramp(heights, hem_level - 0.16, hem_level - 0.06)
    else:
        waist_level = rest_body.map_template_height(waist_height)
        slack_weights = compute_ramp(heights, waist_level - 0.01, waist_level + 0.1)
    radii = convex_sections.radii + slack * slack_weights[:, None] + _SKIN_CLEARANCE_METERS + 0.002
    draped_sections = convex_sections.replace_radii(radii).blur(4)

    x, y, _ = surface.template_points.unbind(1)
    non_arm_weights = compute_ramp(compute_arm_weights(surface.weights), 0.4, 0.05)
    drape_weights = non_arm_weights * compute_ramp(y, 0.62, 0.53) * compute_ramp(y, 0.0, 0.12)
    # The cloth must separate between the legs, so only the outer sides follow the hips down the thighs.
    outer_thigh_weights = compute_ramp(x.abs(), 0.07, 0.15) * compute_ramp(y, -0.1, 0.02)
    drape_weights = drape_weights.maximum(outer_thigh_weights * (y < 0.15))
    # The cross sections exclude the armpits, so projecting there would move the cloth into the body.
    drape_weights = drape_weights * (1 - compute_ramp(x.abs(), 0.1, 0.15) * compute_ramp(y, 0.44, 0.51))
    for _ in range(4):
        projected = points.lerp(draped_sections.project(points), drape_weights[:, None] ** 2)
        points = projected.lerp(_smooth_values(projected, 2), compute_ramp(drape_weights, 0, 0.6)[:, None])
    return points.lerp(draped_sections.project(points), drape_weights[:, None] ** 4)


def add_wrinkles(cloth: Patch, seed: int) -> Patch:
    """Displace and shade `cloth` with vertical folds on the torso and creases at the limb joints, seeded by `seed`."""
    template_points = cloth.template_points
    x, y, z = template_points.unbind(1)
    warp = sample_value_noise(template_points * 7, seed + 1)
    fold_coordinates = torch.stack([x * 32 + warp - 7 * (x * 15).tanh() * y, y * 4, z * 20], 1)
    vertical_folds = sample_value_noise(fold_coordinates, seed)
    wrinkles = vertical_folds * (0.45 + 0.55 * compute_ramp(y, 0.56, 0.35))
    for side in SIDES:
        # Each profile gives the strength of the creases by position along the limb.
        for limb, frequency, profile in (
            (ARM_JOINTS, 10, {0.2: 0.5, 0.6: 0.4, 1.0: 1.0, 1.4: 0.5, 1.8: 1.0}),
            (LEG_JOINTS, 13, {0.15: 0.5, 0.5: 0.1, 0.85: 0.2, 1.05: 0.7, 1.3: 0.1, 1.6: 0.2, 1.85: 0.9}),
        ):
            limb_weights = compute_ramp(sum_joint_weights(cloth.weights, f"{side}_{limb[0]}"), 0.4, 0.9)
            limb_positions, offsets = compute_limb_coordinates(template_points, get_template_joints(), side, limb)
            phase = limb_positions * frequency + warp * 2.2
            creases = sample_value_noise(offsets * 20 + torch.tensor([0, 1, 0]) * phase[:, None], seed + 2)
            strength = interpolate_knots(limb_positions, profile)
            wrinkles = wrinkles.lerp(creases * strength + vertical_folds * (1 - strength) * 0.7, limb_weights)
    # Extra shading in the valleys makes them look narrow between rounded ridges.
    valleys = compute_ramp(wrinkles, -0.1, -0.6)
    # The displacement is only outward, so that wrinkles cannot penetrate the skin.
    displaced = cloth.offset_along_normals(0.004 * (wrinkles + 1) * compute_ramp(y, 0.64, 0.45))
    return displaced.multiply_tint(0.98 + 0.07 * wrinkles - 0.08 * valleys)
