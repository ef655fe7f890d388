"""Skirts and the lower halves of dresses and coats, as one tube around both legs."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.skeleton import JOINT
from splatwear.geometry.cross_sections import CrossSections, build_tube_mesh, create_azimuth_directions
from splatwear.geometry.knn import PointIndex, average_neighbors
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.procedural import compute_ramp, sample_value_noise
from splatwear.geometry.skinning import skin_points, transform_points
from splatwear.people.fabrics import compute_panel_uvs, create_fabric_texture
from splatwear.people.garment_boundaries import get_skirt_hem_height, get_top_hem_height
from splatwear.people.outfit import Outfit
from splatwear.people.patch import Patch, TexturedPatch, paint_uniform
from splatwear.people.rest_body import RestBody, compute_arm_weights

_RING_COUNT = 40
_AZIMUTH_COUNT = 128
# The height above the hem at which the lining closes the skirt. It hides the open ends of the clipped legs.
LINING_HEIGHT_METERS = 0.06


def build_skirt(
    rest_body: RestBody, outfit: Outfit, posed_from_rest: Float[Tensor, "joints 4 4"]
) -> list[TexturedPatch]:
    """Build a skirt, or the lower half of a dress or a coat, in the rest pose.

    Args:
        rest_body: The wearer's body.
        outfit: The garment's style and fabric.
        posed_from_rest: Joint transforms of the target pose. The skirt is widened to contain the legs in that pose.
    """
    continues_top = outfit.bottom != "skirt"
    is_coat = outfit.bottom == "coat"
    fabric = outfit.upper_fabric if continues_top else outfit.lower_fabric
    part = Part.UPPER_GARMENT if continues_top else Part.LOWER_GARMENT
    waist_height = rest_body.map_template_height(get_top_hem_height(outfit) + 0.018)
    hem_height = rest_body.map_template_height(get_skirt_hem_height(outfit))
    heights = torch.linspace(waist_height, hem_height, _RING_COUNT)
    center = rest_body.joints["pelvis"] + torch.tensor([0, 0, 0.015])
    directions = create_azimuth_directions(_AZIMUTH_COUNT)
    # Each ring's distance below the waist.
    drop = (waist_height - heights)[:, None]

    sections = CrossSections.from_mesh(rest_body.torso_and_legs, center, heights, _AZIMUTH_COUNT).limit_taper(0).blur(3)
    # The legs are apart in the rest pose, so the sides need less flare than the front and back.
    flare = (0.05 + 0.13 * outfit.looseness) * (1 - 0.3 * directions[:, 0] ** 2)
    radii = sections.radii + 0.012 + 0.006 * compute_ramp(drop, 0.12, 0.03) + flare * (drop - 0.18).clamp_min(0)
    legs = _map_posed_legs_to_skirt(rest_body, posed_from_rest)
    leg_radii = CrossSections.from_mesh(legs, center, heights, _AZIMUTH_COUNT).limit_taper(0).blur(3).radii
    radii = torch.maximum(radii, leg_radii + 0.012) + is_coat * (0.008 + 0.02 * compute_ramp(drop, 0, 0.25))

    noise_coordinates = directions * 5.5 + torch.tensor([0, 1.2, 0]) * drop[..., None]
    noise = sample_value_noise(noise_coordinates.flatten(0, 1), outfit.grain).view_as(radii)
    folds = noise * compute_ramp(drop, -0.08, 0.45)
    radii = radii + 0.014 * (folds + 0.7 * compute_ramp(drop, 0, 0.5))
    mesh = build_tube_mesh(sections.replace_radii(radii).compute_points())
    cloth = Patch.from_body(mesh, mesh.vertices, _compute_skirt_weights(mesh.vertices, rest_body))
    cloth = cloth.multiply_tint(0.93 + 0.14 * folds.flatten())

    if is_coat:
        # A coat is open at the front.
        x, y, z = (cloth.points - center).unbind(1)
        cloth = cloth.clip_to_field(torch.maximum(x.abs() + 0.2 * y, -z))

    # The rim extends from the waist into the body, and from the hem up to the axis as a lining. A coat has no lining.
    is_waist = cloth.points[:, 1] > waist_height - 0.01
    axis_points = center.expand_as(cloth.points).clone()
    axis_points[:, 1] = torch.where(is_waist, waist_height, hem_height + LINING_HEIGHT_METERS)
    anchors = cloth.points.lerp(axis_points, torch.where(is_waist, 0.2, 0.02 if is_coat else 0.99)[:, None])
    rim = replace(cloth, anchors=anchors).build_rim()
    rim = replace(rim, weights=_compute_skirt_weights(rim.points, rest_body))

    waistband_field = cloth.points[:, 1] - (waist_height - 0.03)
    panel = cloth.clip_to_field(-waistband_field)
    base_color = torch.tensor(fabric.ground)
    waistband_color = torch.tensor(fabric.ink) if continues_top else base_color * 0.85
    # A skirt is wider than it is deep. Scaling z makes its cross section circular, which spaces the print evenly.
    offsets = (panel.points - center) * torch.tensor([1, 1, 1.4])
    uvs = compute_panel_uvs(offsets, waist_height - panel.points[:, 1], 0.19)
    return [
        TexturedPatch(panel, uvs, create_fabric_texture(fabric, outfit.grain), part),
        paint_uniform(cloth.clip_to_field(waistband_field), waistband_color, part),
        paint_uniform(rim, base_color * 0.8, part),
    ]


def _compute_skirt_weights(points: Float[Tensor, "n 3"], rest_body: RestBody) -> Float[Tensor, "n joints"]:
    """Return skinning weights: the body's at the waist, and below it a blend of both thighs too gradual to tear."""
    hip_height = float(rest_body.joints["left_hip"][1])
    thigh_weights = compute_ramp(points[:, 1], hip_height + 0.06, hip_height - 0.2)
    left_fractions = compute_ramp(points[:, 0], -0.2, 0.2)
    hanging_weights = torch.zeros(len(points), len(JOINT))
    hanging_weights[:, JOINT["pelvis"]] = 1 - thigh_weights
    hanging_weights[:, JOINT["left_hip"]] = thigh_weights * left_fractions
    hanging_weights[:, JOINT["right_hip"]] = thigh_weights * (1 - left_fractions)

    skin = rest_body.skin
    is_waist = (compute_arm_weights(skin.weights) < 0.01) & ((skin.template_points[:, 1] - 0.25).abs() < 0.15)
    distances, neighbors = PointIndex(skin.points[is_waist]).query_knn(points, 4)
    body_weights = average_neighbors(skin.weights[is_waist], neighbors, 1 / (distances + 1e-3))
    return hanging_weights.lerp(body_weights, compute_ramp(points[:, 1], hip_height + 0.03, hip_height + 0.13)[:, None])


def _map_posed_legs_to_skirt(rest_body: RestBody, posed_from_rest: Float[Tensor, "joints 4 4"]) -> Mesh:
    """Pose the legs, then unpose them with the skirt's weights, to show where a knee or a stride pushes into it."""
    skin = rest_body.skin
    y = skin.template_points[:, 1]
    is_leg = (y < 0.1) & (y > -0.72) & (compute_arm_weights(skin.weights) < 0.01)
    legs = skin.select_faces(is_leg[skin.faces].all(1))
    posed_points = skin_points(legs.points, legs.weights, posed_from_rest)
    posed_from_skirt = torch.tensordot(_compute_skirt_weights(legs.points, rest_body), posed_from_rest, 1)
    return legs.mesh.replace_vertices(transform_points(posed_points, posed_from_skirt.inverse()))
