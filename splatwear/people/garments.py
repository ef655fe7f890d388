"""Tops and trousers, clipped from the garment surface and textured."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.skeleton import SIDES
from splatwear.geometry.procedural import compute_ramp
from splatwear.people.fabrics import TILE_SIZE_METERS, compute_panel_uvs, create_fabric_texture
from splatwear.people.garment_boundaries import (
    compute_armhole_field,
    compute_cuff_field,
    compute_lower_field,
    compute_neck_base_field,
    compute_neckline_field,
    compute_top_field,
    get_top_hem_height,
    get_waist_height,
)
from splatwear.people.garment_surface import ARM_JOINTS, LEG_JOINTS, compute_limb_coordinates
from splatwear.people.outfit import Outfit
from splatwear.people.patch import Patch, TexturedPatch, paint_uniform
from splatwear.people.rest_body import RestBody

# The distance between the outer and the inner garment where they overlap at the waist.
_LAYER_OFFSET_METERS = 0.007
_BELT_COLOR = torch.tensor([0.24, 0.16, 0.11])


def build_top(garment_surface: Patch, rest_body: RestBody, outfit: Outfit) -> list[TexturedPatch]:
    """Build `outfit`'s shirt, or the upper half of its dress or coat, from `rest_body`'s `garment_surface`."""
    fabric = outfit.upper_fabric
    part = Part.UPPER_GARMENT
    cloth = garment_surface.clip_to_field(compute_top_field(garment_surface, outfit))
    y = cloth.template_points[:, 1]
    armhole = compute_armhole_field(cloth)
    waist_height = get_waist_height(outfit)
    if waist_height is None:
        cloth = cloth.offset_along_normals(_LAYER_OFFSET_METERS * compute_ramp(y, 0.36, 0.22) * (armhole > 0))
    else:
        cloth = cloth.multiply_tint(1 - 0.2 * compute_ramp(y, waist_height + 0.03, waist_height) * (armhole > 0))
    cloth = cloth.multiply_tint(1 - 0.08 * compute_ramp(armhole.abs(), 0.014, 0))

    components = []
    if outfit.neckline == "turtle":
        neck_base = compute_neck_base_field(cloth)
        cloth = cloth.offset_along_normals(0.005 * compute_ramp(neck_base, -0.008, -0.022))
        cloth = cloth.multiply_tint(1 - 0.22 * compute_ramp((neck_base + 0.008).abs(), 0.012, 0))
    if outfit.neckline == "collar":
        components += _build_collar(cloth, outfit)
        cloth = cloth.multiply_tint(1 - 0.35 * compute_ramp(_compute_collar_field(cloth, outfit), -0.014, 0))

    base_color = torch.tensor(fabric.ground)
    # Half of the printed tops have ribbing in the color of the print.
    has_contrast_ribbing = fabric.pattern != "plain" and outfit.neckline != "collar" and outfit.grain % 2
    ribbing_color = torch.tensor(fabric.ink) if has_contrast_ribbing else base_color * 0.9
    ribbing = _compute_ribbing_field(cloth, outfit)
    rim = cloth.build_rim()
    is_ribbing_rim = _compute_ribbing_field(rim, outfit)[rim.faces].mean(1) > 0
    components += [
        paint_uniform(rim.select_faces(is_ribbing_rim), ribbing_color, part),
        paint_uniform(rim.select_faces(~is_ribbing_rim), base_color, part),
        paint_uniform(cloth.clip_to_field(ribbing), ribbing_color, part),
    ]
    cloth = cloth.clip_to_field(-ribbing)

    back_material = create_fabric_texture(fabric, outfit.grain)
    front_material = create_fabric_texture(fabric, outfit.grain, is_front=True, has_buttons=outfit.neckline == "collar")
    torso = cloth.clip_to_field(compute_armhole_field(cloth)) if outfit.sleeves != "none" else cloth
    is_front = torso.template_points[torso.faces].mean(1)[:, 2] > 0.03
    for face_mask, material in ((is_front, front_material), (~is_front, back_material)):
        panel = torso.select_faces(face_mask)
        components.append(TexturedPatch(panel, _compute_torso_uvs(panel, rest_body), material, part))
    if outfit.sleeves != "none":
        sleeves = cloth.clip_to_field(-compute_armhole_field(cloth))
        for sleeve, uvs in _split_limb_panels(sleeves, rest_body, ARM_JOINTS, bone_length=0.26, radius=0.052):
            components.append(TexturedPatch(sleeve, uvs, back_material, part))
    return components


def build_trousers(garment_surface: Patch, rest_body: RestBody, outfit: Outfit) -> list[TexturedPatch]:
    """Build `outfit`'s trousers or shorts from `rest_body`'s `garment_surface`, with a belt if the top is tucked in."""
    part = Part.LOWER_GARMENT
    base_color = torch.tensor(outfit.lower_fabric.ground)
    belt_color = base_color if outfit.bottom == "coat" else _BELT_COLOR
    cloth = garment_surface.clip_to_field(compute_lower_field(garment_surface, outfit))
    y = cloth.template_points[:, 1]
    waist_height = get_waist_height(outfit)
    if waist_height is None:
        hem_height = get_top_hem_height(outfit)
        cloth = cloth.multiply_tint(1 - 0.4 * compute_ramp(y, hem_height - 0.035, hem_height))
    else:
        cloth = cloth.offset_along_normals(_LAYER_OFFSET_METERS * compute_ramp(y, 0.1, waist_height - 0.03))
    cloth = cloth.multiply_tint(1 - 0.16 * _compute_trouser_seam_mask(cloth))

    rim = cloth.build_rim()
    is_belt_rim = (rim.template_points[rim.faces[:, 0], 1] > 0) & (waist_height is not None)
    components = [
        paint_uniform(rim.select_faces(~is_belt_rim), base_color, part),
        paint_uniform(rim.select_faces(is_belt_rim), belt_color, part),
    ]
    if waist_height is not None:
        belt = y - (waist_height - 0.032)
        components.append(paint_uniform(cloth.clip_to_field(belt), belt_color, part))
        cloth = cloth.clip_to_field(-belt)
    material = create_fabric_texture(outfit.lower_fabric, outfit.grain)
    for leg, uvs in _split_limb_panels(cloth, rest_body, LEG_JOINTS, bone_length=0.43, radius=0.075):
        components.append(TexturedPatch(leg, uvs, material, part))
    return components


def _compute_ribbing_field(cloth: Patch, outfit: Outfit) -> Float[Tensor, " v"]:
    """Return a field that is positive on the ribbing at the neck and the cuffs."""
    if outfit.neckline == "turtle":
        neck_ribbing = -0.008 - compute_neck_base_field(cloth)
    else:
        neck_width = {"crew": 0.017, "collar": 0.003}.get(outfit.neckline, 0.012)
        neck_ribbing = neck_width - compute_neckline_field(cloth, outfit)
    cuff_width = 0.035 if outfit.sleeves == "long" else 0.012
    return torch.maximum(neck_ribbing, cuff_width - compute_cuff_field(cloth, outfit))


def _compute_trouser_seam_mask(cloth: Patch) -> Float[Tensor, " v"]:
    """Return a mask that is 1 on the seams of the fly and the pockets, and fades to 0 beside them."""
    x, y, z = cloth.template_points.unbind(1)
    fly_distances = torch.maximum(x.abs(), 0.08 - y)
    front_pocket_distances = (torch.hypot(x.abs() - 0.18, (y - 0.24) * 0.8) - 0.085).abs()
    back_pocket_distances = (torch.maximum((x.abs() - 0.085).abs(), (y - 0.125).abs()) - 0.045).abs()
    pocket_distances = torch.where(z > 0.02, front_pocket_distances, back_pocket_distances)
    return compute_ramp(torch.minimum(fly_distances, pocket_distances), 0.009, 0.001)


def _compute_collar_field(cloth: Patch, outfit: Outfit) -> Float[Tensor, " v"]:
    """Return a field that is positive on the collar: a band around the neck that widens to two tips in front."""
    x, y, z = cloth.template_points.unbind(1)
    band = 0.006 + 0.046 * compute_ramp(z, 0.02, 0.1) - compute_neck_base_field(cloth)
    front_opening = (x.abs() - 0.006 + 1.8 * (y - 0.642 + 0.025 * outfit.neck_depth)) * 0.49
    return torch.minimum(band, torch.maximum(front_opening, 0.03 - z))


def _build_collar(cloth: Patch, outfit: Outfit) -> list[TexturedPatch]:
    collar = cloth.clip_to_field(_compute_collar_field(cloth, outfit))
    collar = replace(collar, anchors=collar.points)
    neckline = compute_neckline_field(collar, outfit)
    collar = collar.offset_along_normals(0.002 + 0.008 * compute_ramp(neckline, -0.005, 0.025))
    color = torch.tensor(outfit.upper_fabric.ground) * 1.04
    return [
        paint_uniform(collar, color, Part.UPPER_GARMENT),
        paint_uniform(collar.build_rim(), color * 0.85, Part.UPPER_GARMENT),
    ]


def _compute_torso_uvs(panel: Patch, rest_body: RestBody) -> Float[Tensor, "v 2"]:
    """Return UVs that blend from a cylindrical mapping at the waist to a planar one at the shoulders."""
    offsets = panel.points - rest_body.joints["spine3"] - torch.tensor([0, -0.02, 0.05])
    # The cloth is nearly horizontal on the shoulders, so there v must depend on depth as well as on height.
    depths = (offsets[:, 2] + 0.022).abs()
    shoulder_weights = compute_ramp(panel.template_points[:, 1], 0.5, 0.66)
    axial_distances = -offsets[:, 1] - shoulder_weights * (0.11 - depths) * 0.5
    planar_uvs = torch.stack([offsets[:, 0], axial_distances], 1) / TILE_SIZE_METERS + 0.5
    cylindrical_uvs = compute_panel_uvs(offsets, axial_distances, 0.135)
    return cylindrical_uvs.lerp(planar_uvs, compute_ramp(panel.template_points[:, 1:2], 0.42, 0.62))


def _split_limb_panels(
    cloth: Patch, rest_body: RestBody, limb: tuple[str, ...], bone_length: float, radius: float
) -> Iterator[tuple[Patch, Float[Tensor, "v 2"]]]:
    """Yield the left and the right sleeve or leg with its UVs, scaled for `bone_length` and `radius` in meters."""
    is_left = cloth.template_points[cloth.faces].mean(1)[:, 0] > 0
    for side, panel in zip(SIDES, (cloth.select_faces(is_left), cloth.select_faces(~is_left)), strict=True):
        limb_positions, offsets = compute_limb_coordinates(panel.points, rest_body.joints, side, limb)
        # The hinge axis is perpendicular to both bones, so it is a valid lateral direction along the whole limb.
        if limb is ARM_JOINTS:
            root, middle, tip = (rest_body.joints[f"{side}_{name}"] for name in limb)
            hinge_axis = F.normalize(torch.linalg.cross(middle - root, tip - middle), dim=0)
        else:
            hinge_axis = torch.eye(3)[0]
        lateral = offsets @ hinge_axis
        forward = (offsets - lateral[:, None] * hinge_axis).norm(dim=1)
        local_offsets = torch.stack([lateral, limb_positions, forward], 1)
        yield panel, compute_panel_uvs(local_offsets, limb_positions * bone_length, radius)
