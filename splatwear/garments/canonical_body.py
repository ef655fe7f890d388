"""The unclothed body in the canonical pose, with the landmarks and offset surfaces that garments are built on."""

from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.model import BodyParameters
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT, JOINT_NAMES
from splatwear.editing.surface_layers import BodySurface
from splatwear.geometry.cross_sections import CrossSections
from splatwear.geometry.graphs import diffuse_values
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.procedural import compute_ramp
from splatwear.geometry.remeshing import subdivide_mesh

_EDGE_LENGTH_METERS = 0.016
_NECK_RADIUS_METERS = 0.075
_REFERENCE_SHOULDER_HEIGHT_METERS = 1.44  # Above the soles, for a person of 1.7 m.


class CanonicalBody:
    """A subdivided body mesh and its landmarks, in world coordinates and meters.

    Args:
        body: Body parameters in the canonical pose.

    Attributes:
        surface: The body's exterior surface, before subdivision.
        joints: Joint positions by name.
        mesh: The subdivided surface. `normals`, `weights`, `regions` and `arm_weights` are for its vertices.
        arm_weights: The sum of the region weights of the arms and hands.
        shoulder_y: Height at which the shoulders meet the neck.
        waist_y: Height of the waist.
        hip_y: Height of the hips.
        crotch_y: Height of the crotch.
        scale: Size relative to a person of 1.7 m.
    """

    def __init__(self, body: BodyParameters) -> None:
        self.surface = BodySurface(body)
        self.joints = dict(zip(JOINT_NAMES, self.surface.posed.joints, strict=True))
        self.mesh = subdivide_mesh(self.surface.mesh, _EDGE_LENGTH_METERS)[0]
        _, self.normals, self.weights, _ = self.surface.project_points(self.mesh.vertices)
        self.edges = self.mesh.compute_edges()[0]
        self.regions = compute_region_weights(self.weights)
        self.arm_weights = self.regions.left_arm + self.regions.right_arm + self.regions.hands
        x, y, _ = self.mesh.vertices.unbind(1)
        self.crotch_y = float(y[(x.abs() < 0.012) & (y > self.joints["left_hip"][1] - 0.2)].min())
        self.shoulder_y = float(self.compute_shoulder_height(torch.zeros(1)))
        self.scale = (self.shoulder_y - float(y.min())) / _REFERENCE_SHOULDER_HEIGHT_METERS
        torso_height = self.shoulder_y - self.crotch_y
        self.waist_y = self.crotch_y + 0.4 * torso_height
        self.hip_y = self.crotch_y + 0.3 * torso_height

    def compute_shoulder_height(self, x: Float[Tensor, " n"]) -> Float[Tensor, " n"]:
        """Return the height of the shoulder line at world `x`. It is constant across the neck and linear outside it."""
        vertex_x, vertex_y, _ = self.mesh.vertices[self.regions.head < 0.05].unbind(1)
        outer_x = float(self.joints["left_shoulder"][0])
        inner_x = 0.5 * outer_x
        inner_y = vertex_y[(vertex_x.abs() - inner_x).abs() < 0.006].max()
        outer_y = vertex_y[(vertex_x.abs() - outer_x).abs() < 0.006].max()
        return inner_y + (outer_y - inner_y) * (x.abs().clamp_min(_NECK_RADIUS_METERS) - inner_x) / (outer_x - inner_x)

    @cached_property
    def trunk(self) -> CrossSections:
        """Convex cross sections around the torso and both legs, from the armpits to the ankles."""
        mesh = self.mesh.select_faces((self.arm_weights < 0.3)[self.mesh.faces].all(1))[0]
        heights = torch.linspace(self.shoulder_y - 0.2 * self.scale, float(self.joints["left_ankle"][1]), 96)
        chest = mesh.vertices[(mesh.vertices[:, 1] - heights[0]).abs() < 0.02]
        return CrossSections.from_mesh(mesh, (chest.amin(0) + chest.amax(0)) / 2, heights, 128).blur(3)

    def compute_top_offsets(self) -> Float[Tensor, " v"]:
        """Return each vertex's distance along its normal to a top that hangs from the chest and shoulder blades."""
        vertices = self.mesh.vertices
        y = vertices[:, 1]
        offsets = ((self.trunk.limit_taper(0.25).project(vertices) - vertices) * self.normals).sum(1).clamp(0, 0.04)
        armpit_y = float(self.trunk.heights[0])
        below_armpits = compute_ramp(y, armpit_y + 0.02, armpit_y - 0.05)
        above_crotch = compute_ramp(y, self.crotch_y - 0.03, self.crotch_y + 0.03)
        return offsets * below_armpits * above_crotch * (self.arm_weights < 0.2)

    def span_concavities(self, min_offsets: Float[Tensor, " v"]) -> Mesh:
        """Return a smoothed offset surface that bridges concavities and is `min_offsets` meters or more from `mesh`."""
        vertices = self.mesh.vertices
        normals = F.normalize(diffuse_values(self.normals, self.edges, 6))
        points = vertices
        for _ in range(24):
            offsets = ((diffuse_values(points, self.edges, 3) - vertices) * normals).sum(1).maximum(min_offsets)
            points = vertices + normals * offsets[:, None]
        return self.mesh.replace_vertices(diffuse_values(points, self.edges, 2) + 0.001 * normals)

    def bridge_hips(self, top: Mesh, clearance: float) -> tuple[Mesh, Float[Tensor, "v joints"]]:
        """Make a top enclose the hips as one tube, where the body divides into the legs.

        Args:
            top: An offset surface with the same faces as `mesh`.
            clearance: Margin between the top and the hips' convex cross sections, in meters.

        Returns:
            The modified top and its skinning weights.
        """
        y = top.vertices[:, 1]
        below_waist = compute_ramp(y, self.waist_y, self.hip_y - 0.03)
        blend = (below_waist * (y > self.crotch_y - 0.02) * (self.arm_weights < 0.2))[:, None]
        outward = F.normalize((top.vertices - self.trunk.center) * torch.tensor([1, 0, 1]))
        gaps = ((self.trunk.project(top.vertices) - top.vertices) * outward).sum(1, keepdim=True) + clearance
        top = top.replace_vertices(top.vertices + blend * (gaps.clamp_min(0) + clearance) * outward)
        # Near the midline, interpolate the weights of the two buttocks instead of using those of the cleft.
        x = top.vertices[:, :1]
        right_weights, left_weights = (
            self.surface.project_points(torch.cat([0 * x + side_x, top.vertices[:, 1:]], 1)).weights
            for side_x in (-0.06, 0.06)
        )
        midline_weights = right_weights.lerp(left_weights, (x / 0.12 + 0.5).clamp(0, 1))
        return top, _prune_weights(self.weights.lerp(midline_weights, blend * (x.abs() < 0.06)))

    def compute_skirt_weights(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n joints"]:
        """Return skinning weights for `points` on a skirt. They blend both legs, so that a stride cannot tear it."""
        hip_joint_y, knee_y = (float(self.joints[f"left_{name}"][1]) for name in ("hip", "knee"))
        x, y, _ = points.unbind(1)
        left_fraction = compute_ramp(x, -0.13, 0.13)
        knee_fraction = 0.8 * compute_ramp(y, knee_y + 0.05, knee_y - 0.15)
        leg_weights = torch.zeros(len(points), len(JOINT))
        for side, fraction in (("left", left_fraction), ("right", 1 - left_fraction)):
            leg_weights[:, JOINT[f"{side}_hip"]] = fraction * (1 - knee_fraction)
            leg_weights[:, JOINT[f"{side}_knee"]] = fraction * knee_fraction
        below_hips = compute_ramp(y, hip_joint_y + 0.04, self.crotch_y - 0.02)[:, None]
        return _prune_weights(self.surface.project_points(points).weights.lerp(leg_weights, below_hips))

    def dilate_mask(self, mask: Bool[Tensor, " v"], iterations: int) -> Bool[Tensor, " v"]:
        """Grow a vertex `mask` along the mesh's edges, by `iterations` steps of diffusion."""
        return diffuse_values(mask[:, None].float(), self.edges, iterations)[:, 0] > 0


def _prune_weights(weights: Float[Tensor, "n joints"]) -> Float[Tensor, "n joints"]:
    return F.normalize(weights * (weights > 0.005), p=1)
