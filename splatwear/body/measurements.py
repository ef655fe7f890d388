"""Anthropometric measurements of a body: girths, the inseam and concavities of the torso."""

from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy.spatial import ConvexHull
from torch import Tensor

from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT

# The height of each girth, as a fraction of the distance from the hip joints to the shoulder joints.
_GIRTH_HEIGHT_FRACTIONS = {"chest": 0.76, "waist": 0.38, "hips": -0.02}


def measure_girths(model: BodyModel, body: BodyParameters) -> dict[str, float]:
    """Return the `chest`, `waist` and `hips` girths of `body` in meters, measured in the rest pose of `model`."""
    return {name: float(measure_length(model, body.shape, name)[0]) for name in _GIRTH_HEIGHT_FRACTIONS}


def measure_length(
    model: BodyModel, shape: Float[Tensor, " shapes"], name: str
) -> tuple[Float[Tensor, ""], Float[Tensor, " shapes"]]:
    """Return a tape measurement in meters, and its gradient with respect to the coefficients `shape` of `model`.

    `name` is `chest`, `waist`, `hips`, `stature` or `inseam`, which is the height of the crotch above the soles.
    """
    points, directions = _get_measured_points(model, name)
    points = points + torch.tensordot(shape, directions, 1)
    if name not in _GIRTH_HEIGHT_FRACTIONS:
        return points[0, 1] - points[1, 1], directions[:, 0, 1] - directions[:, 1, 1]
    hull = torch.from_numpy(ConvexHull(points[:, ::2].numpy()).vertices).long()
    sides = points[hull.roll(1), ::2] - points[hull, ::2]
    side_changes = directions[:, hull.roll(1), ::2] - directions[:, hull, ::2]
    return sides.norm(dim=1).sum(), (side_changes * F.normalize(sides)).sum((1, 2))


@cache
def _get_measured_points(model: BodyModel, name: str) -> tuple[Float[Tensor, "n 3"], Float[Tensor, "shapes n 3"]]:
    """Return the template's points that define the measurement `name`, and their shape directions."""
    vertices = model.template.vertices
    if name not in _GIRTH_HEIGHT_FRACTIONS:
        crotch = vertices[:, 1].where(vertices[:, 0].abs() < 0.01, torch.inf).argmin()
        indices = torch.stack([{"inseam": crotch, "stature": vertices[:, 1].argmax()}[name], vertices[:, 1].argmin()])
        return vertices[indices], model.shape_directions[:, indices]
    regions = compute_region_weights(model.weights)
    edges = model.template.compute_edges()[0]
    edges = edges[(regions.torso + regions.left_leg + regions.right_leg > 0.7)[edges].all(1)]
    heights = vertices[edges, 1] - compute_girth_heights(model.template_joints)[name]
    is_crossing = heights.prod(1) < 0
    starts, ends = edges[is_crossing].T
    fractions = heights[is_crossing, :1] / -heights[is_crossing].diff()
    directions = model.shape_directions[:, starts].lerp(model.shape_directions[:, ends], fractions)
    return vertices[starts].lerp(vertices[ends], fractions), directions


def compute_girth_heights(joints: Float[Tensor, "joints 3"]) -> dict[str, Float[Tensor, ""]]:
    """Return the y coordinates of the `chest`, `waist` and `hips` girths, for the `joints` of an upright body."""
    hip_height, shoulder_height = joints[[JOINT["left_hip"], JOINT["left_shoulder"]], 1]
    return {name: hip_height.lerp(shoulder_height, fraction) for name, fraction in _GIRTH_HEIGHT_FRACTIONS.items()}


def measure_convex_perimeter(edges: Float[Tensor, "e 2 3"], heights: Float[Tensor, "e 2"]) -> float:
    """Return the perimeter of a cross section's convex hull in the XZ plane, in meters.

    Args:
        edges: The positions of each edge's two endpoints, in meters.
        heights: The signed height of each endpoint above the cross section.
    """
    is_crossing = heights.prod(1) < 0
    fractions = heights[is_crossing, :1] / -heights[is_crossing].diff()
    crossings = edges[is_crossing, 0].lerp(edges[is_crossing, 1], fractions)
    return float(ConvexHull(crossings[:, ::2].numpy()).area)  # In 2D, `area` is the perimeter.


def compute_concavity_depths(
    model: BodyModel, shape: Float[Tensor, " shapes"], vertex_indices: Int[Tensor, " n"]
) -> Float[Tensor, " n"]:
    """Return the depth of each of `vertex_indices` inside the convex hull of the torso of `shape`, in meters.

    The depth is 0 outside the torso, which here extends from 0.12 m below the hip joints to 0.42 m above them.
    """
    regions = compute_region_weights(model.weights[vertex_indices])
    heights = model.template.vertices[vertex_indices, 1] - model.template_joints[JOINT["left_hip"], 1]
    is_torso = (regions.torso + regions.left_leg + regions.right_leg > 0.7) & (heights > -0.12)
    indices = vertex_indices[is_torso]
    vertices = model.template.vertices[indices] + torch.tensordot(shape, model.shape_directions[:, indices], 1)
    planes = torch.from_numpy(ConvexHull(vertices.numpy()).equations).float()
    side_planes = planes[planes[:, 1].abs() < 0.8]
    depths = -(vertices @ side_planes[:, :3].T + side_planes[:, 3]).amax(1)
    return torch.zeros_like(heights).masked_scatter(is_torso, depths) * (heights < 0.42)
