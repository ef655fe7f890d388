"""Laced shoes, built from the convex cross sections of each foot."""

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.skeleton import JOINT, SIDES
from splatwear.geometry.cross_sections import CrossSections, build_tube_mesh
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.procedural import compute_ramp
from splatwear.geometry.scan import Material
from splatwear.people.garment_boundaries import SHOE_TOP_METERS
from splatwear.people.outfit import Outfit
from splatwear.people.patch import Patch, TexturedPatch, create_opaque_material, paint_uniform
from splatwear.people.rest_body import RestBody, get_template_joints

_SOLE_THICKNESS_METERS = 0.012
_RING_COUNT = 26
_AZIMUTH_COUNT = 64


def build_shoes(rest_body: RestBody, outfit: Outfit) -> list[TexturedPatch]:
    """Build the uppers and soles for `rest_body`'s feet.

    `outfit` sets only their colors, so that a subject has the same height in every outfit.
    """
    components = []
    sole_color = torch.tensor(outfit.soles)
    material = _create_upper_material(torch.tensor(outfit.shoes), sole_color)
    template_points = rest_body.skin.template_points
    for side, sign in zip(SIDES, (1, -1), strict=True):
        ankle, ball = rest_body.joints[f"{side}_ankle"], rest_body.joints[f"{side}_foot"]
        foot = rest_body.select_region((template_points[:, 1] < -0.66) & (template_points[:, 0] * sign > 0))
        top_height = float(ankle[1] - get_template_joints()[f"{side}_ankle"][1]) + SHOE_TOP_METERS + 0.008
        floor_height = float(foot.vertices[:, 1].min()) - _SOLE_THICKNESS_METERS
        mesh = _build_shoe_mesh(foot, ankle, top_height, floor_height)

        weights = torch.zeros(len(mesh.vertices), len(JOINT))
        shin_weights = 0.6 * compute_ramp(mesh.vertices[:, 1], top_height - 0.04, top_height)
        weights[:, JOINT[f"{side}_knee"]] = shin_weights
        weights[:, JOINT[f"{side}_ankle"]] = 1 - shin_weights
        shoe = Patch.from_body(mesh, mesh.vertices, weights)

        height_above_sole = shoe.points[:, 1] - floor_height - 0.022
        upper = shoe.clip_to_field(height_above_sole)
        x, _, z = (upper.points - ankle).unbind(1)
        # The shear makes the laces follow the direction of the foot.
        x = x - z * (ball - ankle)[0] / (ball - ankle)[2] * 0.5
        uvs = torch.stack([x / 0.16 + 0.5, (z + 0.08) / 0.32], 1)
        components += [
            TexturedPatch(upper, uvs, material, Part.SHOES),
            paint_uniform(shoe.clip_to_field(-height_above_sole), sole_color, Part.SHOES),
        ]
    return components


def _create_upper_material(shoe_color: Float[Tensor, "3"], lace_color: Float[Tensor, "3"]) -> Material:
    """Create a top-view texture with a tongue and laces. Its x and z are in meters from the ankle."""
    x = torch.linspace(-0.08, 0.08, 96)[None]
    z = torch.linspace(-0.08, 0.24, 192)[:, None]
    tongue = compute_ramp(x.abs(), 0.021, 0.018) * compute_ramp(z, 0.04, 0.045) * compute_ramp(z, 0.135, 0.13)
    laces = tongue * compute_ramp((z % 0.018 - 0.009).abs(), 0.004, 0.002)
    return create_opaque_material((shoe_color * (1 - 0.25 * tongue[..., None])).lerp(lace_color, laces[..., None]))


def _build_shoe_mesh(foot: Mesh, ankle: Float[Tensor, "3"], top_height: float, floor_height: float) -> Mesh:
    heights = torch.linspace(top_height, floor_height, _RING_COUNT)
    sections = CrossSections.from_mesh(foot, ankle + torch.tensor([0, 0, 0.01]), heights, _AZIMUTH_COUNT).limit_taper(0)
    # Shifting the radii upward leaves clearance above the toes.
    radii = torch.cat([sections.radii[:1], sections.radii[2:], sections.radii[-1:]])
    rings = sections.replace_radii(radii + 0.005).blur(2).compute_points()
    top_cap = rings[0].lerp(rings[0].mean(0), 0.5)
    bottom_cap = rings[-1].lerp(rings[-1].mean(0), 0.99)
    return build_tube_mesh(torch.cat([top_cap[None], rings, rings[-1:].lerp(bottom_cap, 0.03), bottom_cap[None]]))
