"""Garment boundaries, as the zero level sets of per-vertex scalar fields.

Each field approximates the signed distance to a boundary in template coordinates: in meters, and positive on the
side that the garment covers. Heights are template heights, in meters.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.procedural import interpolate_knots
from splatwear.people.garment_surface import ARM_JOINTS, compute_limb_coordinates
from splatwear.people.outfit import Outfit
from splatwear.people.patch import Patch
from splatwear.people.rest_body import compute_arm_weights, get_template_joints

SHOE_TOP_METERS = -0.728
# The field's value where a boundary does not apply.
_FAR_INSIDE_METERS = 1.0


def get_waist_height(outfit: Outfit) -> float | None:
    """Return the height of the waistband that covers `outfit`'s top, or None if the top is untucked."""
    if outfit.has_skirt or outfit.bottom == "coat":
        return 0.31
    return 0.25 if outfit.tucked else None


def get_top_hem_height(outfit: Outfit) -> float:
    """Return the height at which `outfit`'s top ends."""
    waist_height = get_waist_height(outfit)
    return 0.18 - 0.04 * outfit.length if waist_height is None else waist_height - 0.012


def get_skirt_hem_height(outfit: Outfit) -> float:
    """Return the height at which `outfit`'s skirt, dress or coat ends."""
    return -0.2 - 0.33 * outfit.length


def get_lower_hem_height(outfit: Outfit) -> float:
    """Return the height at which `outfit`'s shorts, trousers, skirt or dress end."""
    if outfit.has_skirt:
        return get_skirt_hem_height(outfit)
    return -0.13 - 0.11 * outfit.length if outfit.bottom == "shorts" else -0.69 - 0.045 * outfit.length**0.5


def compute_neck_base_field(patch: Patch) -> Float[Tensor, " v"]:
    """Return a field on `patch` that is positive below the base of the neck.

    The boundary is saddle-shaped: lowest in front, and highest over the shoulders.
    """
    x, y, z = patch.template_points.unbind(1)
    return (0.676 - 0.42 * (z - 0.02) + 4 * x.clamp(-0.09, 0.09) ** 2 - y) * 0.9


def compute_neckline_field(patch: Patch, outfit: Outfit) -> Float[Tensor, " v"]:
    """Return a field on `patch` that is positive below `outfit`'s neckline."""
    x, y, z = patch.template_points.unbind(1)
    neck_base = compute_neck_base_field(patch)
    behind_neck = 0.02 - z
    match outfit.neckline:
        case "crew":
            return neck_base + 0.009 - 0.014 * outfit.neck_depth
        case "turtle":
            return 0.753 - 0.012 * outfit.neck_depth - 0.55 * (z - 0.02) - y
        case "collar":
            opening = (0.64 - 0.025 * outfit.neck_depth - y) * 0.5 + x.abs() * 0.85
            return torch.minimum(neck_base + 0.032, torch.maximum(opening, behind_neck))
        case "v":
            tip_height = 0.6 - 0.045 * outfit.neck_depth
            slope = (0.69 - tip_height) / 0.08
            opening = (tip_height + slope * x.abs() - y) / (1 + slope**2) ** 0.5
            return torch.minimum(neck_base - 0.004, torch.maximum(opening, behind_neck))
        case "scoop":
            opening = (torch.hypot(x / 0.09, (y - 0.69).clamp_max(0) / (0.085 + 0.035 * outfit.neck_depth)) - 1) * 0.1
            return torch.minimum(neck_base - 0.007, torch.maximum(opening, behind_neck))


def compute_armhole_field(patch: Patch) -> Float[Tensor, " v"]:
    """Return a field on `patch` that is positive on the torso's side of the armhole seams."""
    x, y, _ = patch.template_points.unbind(1)
    seam_x = interpolate_knots(y, {0.1: 0.34, 0.4: 0.22, 0.5: 0.176, 0.56: 0.168, 0.68: 0.18})
    return seam_x - x.abs()


def compute_cuff_field(patch: Patch, outfit: Outfit) -> Float[Tensor, " v"]:
    """Return a field on `patch` that is positive on the torso's side of `outfit`'s cuffs or sleeveless armholes."""
    points = patch.template_points
    armhole = compute_armhole_field(patch)
    if outfit.sleeves == "none":
        return armhole - interpolate_knots(points[:, 1], {0.4: 0.0, 0.47: 0.02, 0.52: 0.012, 0.6: 0.022})
    mirrored_to_left = torch.cat([points[:, :1].abs(), points[:, 1:]], 1)
    limb_positions, _ = compute_limb_coordinates(mirrored_to_left, get_template_joints(), "left", ARM_JOINTS)
    cuff_position = 1.93 if outfit.sleeves == "long" else 0.5 + 0.25 * outfit.looseness
    return torch.where(armhole < 0, (cuff_position - limb_positions) * 0.26, _FAR_INSIDE_METERS)


def compute_top_field(patch: Patch, outfit: Outfit) -> Float[Tensor, " v"]:
    """Return a field on `patch` that is positive inside `outfit`'s top."""
    hem = patch.template_points[:, 1] - get_top_hem_height(outfit) + compute_arm_weights(patch.weights)
    return torch.stack([compute_neckline_field(patch, outfit), compute_cuff_field(patch, outfit), hem]).amin(0)


def compute_lower_field(patch: Patch, outfit: Outfit) -> Float[Tensor, " v"]:
    """Return a field on `patch` that is positive inside `outfit`'s shorts, trousers or skirt.

    Under an untucked top, they end just above its hem.
    """
    y = patch.template_points[:, 1]
    waist_height = get_waist_height(outfit) or get_top_hem_height(outfit) + 0.015
    return torch.minimum(waist_height - y, y - get_lower_hem_height(outfit)) - compute_arm_weights(patch.weights)


def compute_clothing_field(patch: Patch, outfit: Outfit) -> Float[Tensor, " v"]:
    """Return a field on `patch` that is positive under `outfit`'s garments or shoes, with no boundary at the waist."""
    y = patch.template_points[:, 1]
    hem = y - get_lower_hem_height(outfit)
    garments = torch.stack([compute_neckline_field(patch, outfit), compute_cuff_field(patch, outfit), hem]).amin(0)
    return torch.maximum(garments, SHOE_TOP_METERS - y)
