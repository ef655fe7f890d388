"""Mapping points on a body to the texture panels of a garment's pattern.

On the body, `u` is the distance around it from the front midline, in half widths. It is 0 at the front and
`HALF_PERIMETER_U` at the back, on both sides. `v` is the distance down the panel, in meters.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.body.regions import compute_region_weights
from splatwear.garments.canonical_body import CanonicalBody
from splatwear.garments.garment import Category
from splatwear.garments.garment_parser import ARMPIT_DEPTH_METERS, CHEST_HALF_WIDTH_METERS, GarmentPattern
from splatwear.garments.texture_panels import HALF_PERIMETER_U
from splatwear.geometry.cross_sections import CrossSections, build_tube_mesh, create_azimuth_directions
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.procedural import compute_ramp, sample_value_noise

_SLEEVE_CAP_METERS = 0.035  # A sleeve starts this far above the shoulder joint.


class GarmentMapping:
    """A garment's patterns, positioned on a body in the canonical pose.

    Args:
        body: The body to dress.
        patterns: The pattern of the front photo, followed by that of the back photo if there is one.
        category: The garment's category.

    Attributes:
        has_skirt: Whether the garment is a dress or a skirt.
        top_y: World height of the garment's shoulders or waistband, in meters.
        hem_y: World height of the hem, in meters.
    """

    def __init__(self, body: CanonicalBody, patterns: Sequence[GarmentPattern], category: Category) -> None:
        self.body = body
        self.patterns = patterns
        self.front = patterns[0]
        self.category = category
        self.has_skirt = category == "dress" or (category == "lower" and not self.front.has_legs)
        waistband_y = body.hip_y if self.front.has_legs else body.waist_y
        self.top_y = body.shoulder_y if category != "lower" else waistband_y
        ankle_y = float(body.joints["left_ankle"][1])
        min_hem_y = body.crotch_y + 0.045 if category == "upper" else ankle_y + 0.015
        self.hem_y = max(self.top_y - self.front.body.end * body.scale, min_hem_y)
        if self.front.has_legs and self.hem_y < ankle_y + 0.1:
            self.hem_y = min_hem_y
        if self.has_skirt:
            self.hem_y = min(self.hem_y, body.crotch_y - 0.04)

    def sample_cloth(self, points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"]) -> Float[Tensor, "n 4"]:
        """Return the garment's RGBA at world `points` with skinning `weights`. Alpha is 0 where there is no cloth."""
        x, y, z = points.unbind(1)
        regions = compute_region_weights(weights)
        arm_weights = regions.left_arm + regions.right_arm + regions.hands
        trunk = self.body.trunk
        axis_points = points * torch.tensor([0, 1, 0]) + trunk.center * torch.tensor([1, 0, 1])
        directions = torch.tensor([[0, 0, 1.0], [1, 0, 0], [0, 0, -1]])
        front, left, back = (trunk.project(axis_points + direction) for direction in directions)
        # Both are in [-1, 1] on the torso's cross section.
        normalized_x = x / left[:, 0]
        normalized_z = (2 * z - front[:, 2] - back[:, 2]) / (front - back)[:, 2]
        u = torch.atan2(normalized_x.abs(), normalized_z) * HALF_PERIMETER_U / math.pi
        length_fraction = (self.top_y - y) / (self.top_y - self.hem_y)
        v = length_fraction * self.front.body.end
        if self.category == "lower":
            u = self._compute_leg_u(points, u) if self.front.has_legs else u
            has_cloth = (length_fraction > 0) & (length_fraction < 1) & (arm_weights < 0.5)
            return torch.cat([self._sample_colors(u, x.sign(), v), has_cloth[:, None]], 1)

        # Above the armpits, `v` follows the slope of the shoulders, and `u` is a planar projection.
        armpit_v = ARMPIT_DEPTH_METERS
        shoulder_drop = (self.top_y - self.body.compute_shoulder_height(x)) / self.body.scale
        v = torch.where(v < armpit_v, (v - shoulder_drop) / (1 - shoulder_drop / armpit_v), v)
        v = torch.where(v < 0, 1.4 * v, v)  # A collar leans inward, so its height is less than its length.
        planar_u = normalized_x.abs().clamp_max(1)
        neck_z = self.body.joints["neck"][2] + 0.01
        in_front = z > ((front + back)[:, 2] / 2).lerp(neck_z, compute_ramp(v, armpit_v, 0.05))
        shoulder_u = torch.where(in_front, planar_u, HALF_PERIMETER_U - planar_u)
        u = u.lerp(shoulder_u, compute_ramp(v, armpit_v + 0.06, armpit_v - 0.06))
        # The top of the shoulder maps to the photo's silhouette, where the background bleeds in, so sample below it.
        panel_x = planar_u * CHEST_HALF_WIDTH_METERS
        on_shoulder = (panel_x > self.front.neck_half_width + 0.01) & (regions.neck < 0.3)
        v = torch.where(on_shoulder, v.clamp_min(0.012), v)

        alpha_u = 0.95 * planar_u * x.sign()
        back_panel = self.patterns[-1].back or self.front.body
        alpha = torch.where(in_front, self.front.body.sample(alpha_u, v)[:, 3], back_panel.sample(alpha_u, v)[:, 3])
        # The photo's alpha defines only the neckline and the armholes.
        beside_neck = panel_x > self.front.neck_half_width + 0.02
        below_armhole = (v > armpit_v + 0.04) & (planar_u > 0.7)
        is_always_opaque = below_armhole | (v > 0.3) | (beside_neck & (v > 0) & bool(self.front.sleeves))
        alpha = alpha.maximum(is_always_opaque.float())
        alpha = alpha * (length_fraction < 1) * (regions.head < 0.3) * (v > self.front.body.start)
        torso_rgba = torch.cat([self._sample_colors(u, x.sign(), v), alpha[:, None]], 1)
        return torch.where((arm_weights > 0.5)[:, None], self._sample_sleeves(points), torso_rgba)

    def compute_offsets(self) -> Float[Tensor, " v"]:
        """Return the distance in meters at which the cloth hangs from each vertex of the body."""
        if not self.front.has_legs:
            return self.body.compute_top_offsets() * (self.category == "upper")
        y, crotch_y = self.body.mesh.vertices[:, 1], self.body.crotch_y
        return self.front.looseness * 0.028 * compute_ramp(y, crotch_y + 0.15, crotch_y - 0.55 * self.body.scale)

    def build_skirt(self, top_hem_y: float) -> Mesh:
        """Build one tube around both legs, which flares as the photo does.

        Args:
            top_hem_y: World height in meters of the hem of a top that covers the skirt, or infinity if there is none.
                Above it, the skirt fits tightly.
        """
        trunk, waist_y = self.body.trunk, self.body.waist_y
        heights = torch.linspace(waist_y + 0.01, self.hem_y, max(8, round((waist_y - self.hem_y) / 0.015)))
        directions = create_azimuth_directions(128)
        grid = trunk.center * torch.tensor([1, 0, 1]) + directions + heights[:, None, None] * torch.tensor([0, 1, 0])
        radii = (trunk.project(grid.flatten(0, 1)) - trunk.center)[:, ::2].norm(dim=1).view(grid.shape[:2])
        sections = CrossSections(trunk.center, heights, radii).limit_taper(0).blur(2)

        v = (self.top_y - heights) / (self.top_y - self.hem_y) * self.front.body.end
        widths = self.front.body.interpolate_width(v)
        hip_row = int((heights > self.body.crotch_y + 0.05).sum()) - 1
        relative_flare = (widths / widths[hip_row] - 1).clamp(0, 0.8)
        flare = sections.radii[hip_row].mean() * relative_flare * (heights < heights[hip_row])
        loose_start_y = min(top_hem_y, waist_y)
        looseness = compute_ramp(heights, loose_start_y, loose_start_y - 0.2)[:, None]
        noise_points = directions * 5.5 + torch.tensor([0, 1.2, 0]) * heights[:, None, None]
        folds = sample_value_noise(noise_points.flatten(0, 1), 0).view_as(radii) + 1
        clearance = 0.007 + looseness * (0.008 + 0.005 * folds + 0.7 * flare.cummax(0).values[:, None])
        return build_tube_mesh(sections.replace_radii(sections.radii + clearance).compute_points())

    def _sample_colors(
        self, u: Float[Tensor, " n"], side_signs: Float[Tensor, " n"], v: Float[Tensor, " n"]
    ) -> Float[Tensor, "n 3"]:
        """Sample the front panel, and cross-fade at the sides to the back photo's panel if there is one."""
        front_colors = self.front.body.sample_wrapped(u * side_signs, v)
        if len(self.patterns) == 1:
            return front_colors
        back = self.patterns[1].body
        back_colors = back.sample_wrapped((u - HALF_PERIMETER_U) * side_signs, v * back.end / self.front.body.end)
        back_weights = compute_ramp(u, 0.48 * HALF_PERIMETER_U, 0.52 * HALF_PERIMETER_U)
        return front_colors.lerp(back_colors, back_weights[:, None])

    def _compute_leg_u(self, points: Float[Tensor, "n 3"], torso_u: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Return `u` for trousers: `torso_u` above the crotch, and the distance around each leg below it."""
        hip, ankle = (self.body.joints[f"left_{name}"] for name in ("hip", "ankle"))
        axis_points = hip.lerp(ankle, ((points[:, 1:2] - hip[1]) / (ankle - hip)[1]).clamp(0, 1))
        angles = torch.atan2(points[:, 2] - axis_points[:, 2], axis_points[:, 0] - points[:, 0].abs())
        # In units of pi: 0 at the inseam, 0.5 at the front, 1 at the outseam and 1.5 at the back.
        angles = angles % math.tau / math.pi
        leg_u = torch.where(angles < 1, 0.06 + 0.94 * angles, 1 + (angles - 1) * (HALF_PERIMETER_U - 1))
        return torso_u.lerp(leg_u, compute_ramp(points[:, 1], self.body.crotch_y + 0.1, self.body.crotch_y - 0.03))

    def _sample_sleeves(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 4"]:
        if not self.front.sleeves:
            return torch.zeros(len(points), 4)
        # Points on the right arm are mirrored onto the left arm.
        shoulder, elbow, wrist = (self.body.joints[f"left_{name}"] for name in ("shoulder", "elbow", "wrist"))
        offsets = torch.cat([points[:, :1].abs(), points[:, 1:]], 1) - shoulder
        axis = F.normalize(wrist - shoulder, dim=0)
        axial = offsets @ axis
        full_length = float((wrist - shoulder).norm()) + _SLEEVE_CAP_METERS - 0.012
        length = self.body.scale * sum(sleeve.end for sleeve in self.front.sleeves) / 2
        length_fraction = (axial + _SLEEVE_CAP_METERS) / (full_length if length > 0.85 * full_length else length)
        up = F.normalize(torch.linalg.cross(torch.tensor([0, 0, 1.0]), axis), dim=0)
        # The arm's center line deviates from the axis, most of all at the elbow.
        bend = (elbow - shoulder) * compute_ramp(axial, -0.05, 0.25)[:, None] * compute_ramp(axial, 0.55, 0.25)[:, None]
        radial = offsets - bend
        radial = radial - (radial @ axis)[:, None] * axis
        u = 0.85 * torch.atan2(radial @ up, radial[:, 2].abs()) / (math.pi / 2)

        colors = []
        for sleeves in (self.front.sleeves, self.patterns[-1].sleeves or self.front.sleeves):
            # In a back photo, the person's left sleeve is on the left.
            mirror = 1 if sleeves is self.front.sleeves else -1
            right, left = (
                sleeve.sample(mirror * sign * u, length_fraction * sleeve.end)
                for sleeve, sign in zip(sleeves[::mirror], (-1, 1), strict=True)
            )
            colors.append(torch.where(points[:, :1] > 0, left, right)[:, :3])
        front_colors, back_colors = colors
        return torch.cat([front_colors.where(radial[:, 2:] > 0, back_colors), (length_fraction < 1)[:, None]], 1)
