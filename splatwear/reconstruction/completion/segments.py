"""Assign a scan's surface to body segments, and decide where two segments are continuous and where they only touch."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import CLOTHES, HEAD, Part, is_part_in
from splatwear.body.model import BodyModel, PosedBody
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT, PARENTS, SIDES, get_subtree
from splatwear.geometry.graphs import diffuse_values, inpaint_values
from splatwear.geometry.knn import PointIndex, append_scaled_normals
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import subsample_points
from splatwear.reconstruction.completion.cracks import MAX_CRACK_METERS
from splatwear.reconstruction.completion.held_objects import find_object_joints
from splatwear.reconstruction.completion.skirts import find_skirt


class Segment(IntEnum):
    """A part of the surface that moves with one group of bones. Forearms include hands, and shins include feet."""

    TRUNK = 0  # Includes the head.
    LEFT_UPPER_ARM = 1
    RIGHT_UPPER_ARM = 2
    LEFT_FOREARM = 3
    RIGHT_FOREARM = 4
    LEFT_THIGH = 5
    RIGHT_THIGH = 6
    LEFT_SHIN = 7
    RIGHT_SHIN = 8
    SKIRT = 9  # Cloth that spans both legs, which includes the seat of trousers.


# The joint at which each limb segment starts, and the distance from it within which the segment is continuous with its
# parent. Both tables are in the order of `Segment`, from `LEFT_UPPER_ARM` to `RIGHT_SHIN`.
_ROOT_JOINTS = tuple(f"{side}_{joint}" for joint in ("shoulder", "elbow", "hip", "knee") for side in SIDES)
_JOINT_RADII_METERS = (0.11, 0.11, 0.11, 0.11, 0.25, 0.25, 0.17, 0.17)
_PARENT_SEGMENTS = (0, 0, 0, 1, 2, 0, 0, 5, 6, 0)
# A raised arm does not touch the trunk, so even a wide sleeve is continuous with it.
_RAISED_SHOULDER_RADIUS_METERS = 0.2
_RAISED_ARM_RANGE_DEGREES = (45.0, 75.0)
# Nor do the two bones of a limb touch, unless their joint is flexed by more than this.
_MAX_OPEN_FLEXION_DEGREES = 70.0
# Between the thighs, the surface is continuous down to this distance below the hip joints.
_CROTCH_DEPTH_METERS = 0.11
# Cloth that is this far from every segment, such as a cape, spans them without touching them.
_MIN_LOOSE_GAP_METERS = 0.08

_NODE_SPACING_METERS = 0.01
_NORMAL_SCALE_METERS = 0.04
_MAX_LIMB_DISTANCE_METERS = 0.3
_PART_MISMATCH_COST_METERS = 0.05
_COST_TEMPERATURE_METERS = 0.008
# Labels diffuse over about this distance on smooth cloth, and hardly across a crease or between parts.
_DIFFUSION_LENGTH_METERS = 0.03
_CREASE_RADIUS_METERS = 0.05
_PART_BOUNDARY_CONDUCTANCE = 0.02


class Segmentation(NamedTuple):
    """The segment of each point on a surface.

    Args:
        segments: The `Segment` of each point.
        is_near_joint: Whether the point is continuous with adjacent points of its segment's parent.
        is_loose: Whether the point is continuous with other such points of any segment.
        object_joints: The joint that carries the point rigidly if it is on an object, and otherwise -1.
    """

    segments: Int[Tensor, " n"]
    is_near_joint: Bool[Tensor, " n"]
    is_loose: Bool[Tensor, " n"]
    object_joints: Int[Tensor, " n"]

    def is_continuous(self, first: Int[Tensor, "*shape"], second: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        """Return whether adjacent points, given by the indices `first` and `second`, stay together in every pose."""
        parents = torch.tensor(_PARENT_SEGMENTS)
        result = (self.segments[first] == self.segments[second]) | (self.is_loose[first] & self.is_loose[second])
        for one, other in ((first, second), (second, first)):
            segments, other_segments = self.segments[one], self.segments[other]
            result |= (parents[segments] == other_segments) & self.is_near_joint[one]
            result |= (segments == Segment.SKIRT) & ~_is_arm(other_segments)
        return result


def _is_arm(segments: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    return (segments >= Segment.LEFT_UPPER_ARM) & (segments <= Segment.RIGHT_FOREARM)


def compute_body_segments(model: BodyModel) -> Int[Tensor, " v"]:
    """Return the `Segment` that has the largest skinning weight at each vertex of `model`."""
    return (model.weights @ F.one_hot(_compute_joint_segments()).float()).argmax(1)


def _compute_joint_segments() -> Int[Tensor, " joints"]:
    joint_segments = torch.zeros(len(JOINT), dtype=torch.int64)
    for segment, joint in enumerate(_ROOT_JOINTS, 1):
        joint_segments[get_subtree(joint)] = segment
    return joint_segments


def compute_surface_edges(mesh: Mesh) -> Int[Tensor, "e 2"]:
    """Return the edges of `mesh`, and additional ones across the cracks that decimation leaves at texture seams."""
    edges, face_edges = mesh.compute_edges()
    border = edges[face_edges.flatten().bincount() != 2].unique()
    if len(border) == 0:
        return edges
    distances, neighbors = PointIndex(mesh.vertices[border]).query_knn(mesh.vertices[border], 4)
    bridges = torch.stack([border[:, None].expand_as(neighbors), border[neighbors]], 2)
    return torch.cat([edges, bridges[(distances > 0) & (distances < MAX_CRACK_METERS)]])


def segment_surface(model: BodyModel, body: PosedBody, mesh: Mesh, parts: Int[Tensor, " v"]) -> Segmentation:
    """Assign each vertex of `mesh` to a segment of the fitted `body`, with boundaries along creases and part borders.

    Args:
        model: The body model of `body`.
        body: The fitted body, in the frame of `mesh`.
        mesh: The welded, outward-facing surface.
        parts: The `Part` of each vertex.
    """
    edges = compute_surface_edges(mesh)
    normals = F.normalize(diffuse_values(mesh.compute_vertex_normals(), edges, 1))
    nodes = subsample_points(mesh.vertices, _NODE_SPACING_METERS)
    features = torch.cat([append_scaled_normals(mesh.vertices, normals, _NORMAL_SCALE_METERS), parts[:, None]], 1)
    nearest_nodes = PointIndex(features[nodes]).query_nearest(features)[1]
    costs = _compute_segment_costs(model, body, mesh.vertices[nodes], normals[nodes], parts[nodes])[nearest_nodes]

    vertex_areas = torch.zeros(len(parts)).index_add(0, mesh.faces.flatten(), mesh.compute_areas().repeat_interleave(3))
    confidences = vertex_areas / 3 / _DIFFUSION_LENGTH_METERS**2 + 1e-6
    conductances = _compute_conductances(mesh.vertices, normals, parts, edges)
    probabilities = inpaint_values((-costs / _COST_TEMPERATURE_METERS).softmax(1), confidences, edges, conductances)
    object_joints = find_object_joints(body, mesh, parts == Part.OBJECT)
    segments = torch.where(object_joints < 0, probabilities.argmax(1), _compute_joint_segments()[object_joints])

    is_garment = is_part_in(parts, Part.UPPER_GARMENT, Part.LOWER_GARMENT)
    is_leg = segments >= Segment.LEFT_THIGH
    hip_heights = mesh.vertices[:, 1] - body.joints[[JOINT["left_hip"], JOINT["right_hip"]], 1].mean()
    is_left = (segments == Segment.LEFT_THIGH) | (segments == Segment.LEFT_SHIN)
    between_legs = edges[is_leg[edges].all(1) & is_garment[edges].all(1) & (is_left[edges].sum(1) == 1)].unique()
    segments[find_skirt(body, mesh.vertices, is_leg & is_garment, between_legs)] = Segment.SKIRT

    gaps = PointIndex(body.mesh.vertices).query_nearest(mesh.vertices[nodes])[0][nearest_nodes]
    is_crotch = is_leg & (hip_heights.abs() < _CROTCH_DEPTH_METERS)
    is_loose = (is_garment & (gaps > _MIN_LOOSE_GAP_METERS)) | is_crotch
    return Segmentation(segments, _find_points_near_joints(body, mesh.vertices, segments), is_loose, object_joints)


def _compute_segment_costs(
    model: BodyModel,
    body: PosedBody,
    points: Float[Tensor, "n 3"],
    normals: Float[Tensor, "n 3"],
    parts: Int[Tensor, " n"],
) -> Float[Tensor, "n segments"]:
    """Return each point's distance in meters to each segment of `body`, plus penalties for its normal and its part."""
    body_segments = compute_body_segments(model)
    body_features = append_scaled_normals(body.mesh.vertices, body.mesh.compute_vertex_normals(), _NORMAL_SCALE_METERS)
    features = append_scaled_normals(points, normals, _NORMAL_SCALE_METERS)
    is_body_hand = compute_region_weights(model.weights).hands > 0.5
    # Cloth over a hand is more probably a pocket than a glove.
    excludes_hands = is_part_in(parts, *CLOTHES, *HEAD)
    costs = torch.full((len(points), Segment.SKIRT), torch.inf)
    for segment in range(Segment.SKIRT):
        is_candidate = model.exterior_mask & (body_segments == segment)
        max_distance = torch.inf if segment == Segment.TRUNK else _MAX_LIMB_DISTANCE_METERS
        for is_hand in is_body_hand[is_candidate].unique():
            index = PointIndex(body_features[is_candidate & (is_body_hand == is_hand)])
            distances = index.query_knn(features, 1, max_distance)[0][:, 0]
            distances += _PART_MISMATCH_COST_METERS * (excludes_hands & is_hand)
            costs[:, segment] = costs[:, segment].minimum(distances)

    return costs + 2 * _PART_MISMATCH_COST_METERS * _is_mismatched(parts[:, None], torch.arange(Segment.SKIRT))


def _is_mismatched(parts: Int[Tensor, "*shape"], segments: Int[Tensor, "*other"]) -> Bool[Tensor, "..."]:
    """Return whether each of `parts` cannot be on the corresponding one of `segments`. The two are broadcast."""
    is_arm = _is_arm(segments)
    is_forearm = is_arm & (segments >= Segment.LEFT_FOREARM)
    return (
        (is_part_in(parts, Part.HANDS) & ~is_forearm)
        | (is_part_in(parts, Part.LEFT_ARM, Part.RIGHT_ARM) & ~is_arm)
        | (is_part_in(parts, Part.LOWER_GARMENT, Part.SHOES, *HEAD) & is_arm)
        | (is_part_in(parts, Part.TORSO_SKIN) & is_forearm)
    )


def correct_contact_parts(
    points: Float[Tensor, "n 3"], parts: Int[Tensor, " n"], segments: Int[Tensor, " n"], is_contact: Bool[Tensor, " n"]
) -> Int[Tensor, " n"]:
    """Return `parts`, with labels that leaked across a contact replaced by the nearest that is possible there.

    Args:
        points: Positions on the surface, in a pose in which no limbs touch.
        parts: The `Part` of each point.
        segments: The `Segment` of each point.
        is_contact: A mask of the points near a contact. The others keep their labels.
    """
    is_mismatched = _is_mismatched(parts, segments)
    sources, targets = is_contact & ~is_mismatched, is_contact & is_mismatched
    if not (sources.any() and targets.any()):
        return parts
    return parts.masked_scatter(targets, parts[sources][PointIndex(points[sources]).query_nearest(points[targets])[1]])


def _compute_conductances(
    vertices: Float[Tensor, "v 3"], normals: Float[Tensor, "v 3"], parts: Int[Tensor, " v"], edges: Int[Tensor, "e 2"]
) -> Float[Tensor, " e"]:
    """Return how freely labels diffuse along each edge: 1 on a flat or convex surface, and less in a crease."""
    directions = vertices[edges].diff(dim=1)[:, 0]
    curvatures = (normals[edges].diff(dim=1)[:, 0] * directions).sum(1) / directions.square().sum(1).clamp_min(1e-10)
    conductances = 1 / (1 + (_CREASE_RADIUS_METERS * curvatures.clamp_max(0)).pow(4))
    return conductances.clamp_min(1e-3) * torch.where(parts[edges].diff()[:, 0] == 0, 1, _PART_BOUNDARY_CONDUCTANCE)


def _find_points_near_joints(
    body: PosedBody, points: Float[Tensor, "n 3"], segments: Int[Tensor, " n"]
) -> Bool[Tensor, " n"]:
    radii = torch.tensor([0.0, *_JOINT_RADII_METERS, 0.0])
    roots = body.joints[[0, *(JOINT[name] for name in _ROOT_JOINTS), 0]]
    upper_arm_directions = F.normalize(roots[3:5] - roots[1:3])
    down = F.normalize(body.joints[JOINT["pelvis"]] - body.joints[JOINT["neck"]], dim=0)
    low, high = _RAISED_ARM_RANGE_DEGREES
    elevations = (((upper_arm_directions @ down).clamp(-1, 1).acos().rad2deg() - low) / (high - low)).clamp(0, 1)
    radii[1:3] = radii[1:3].lerp(torch.tensor(_RAISED_SHOULDER_RADIUS_METERS), elevations)
    for segment in (Segment.LEFT_FOREARM, Segment.RIGHT_FOREARM, Segment.LEFT_SHIN, Segment.RIGHT_SHIN):
        end = body.joints[PARENTS.index(JOINT[_ROOT_JOINTS[segment - 1]])]
        cosine = F.cosine_similarity(roots[segment] - roots[_PARENT_SEGMENTS[segment]], end - roots[segment], dim=0)
        if cosine > math.cos(math.radians(_MAX_OPEN_FLEXION_DEGREES)):
            radii[segment] = torch.inf
    return (points - roots[segments]).norm(dim=1) < radii[segments]
