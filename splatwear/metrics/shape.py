"""Metrics that compare a clothed body's shape with its ground truth, in the same pose and position."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.avatar.parts import HEAD, Part, is_part_in
from splatwear.body.measurements import compute_girth_heights, measure_convex_perimeter
from splatwear.body.regions import compute_region_weights
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import sample_mesh_surface
from splatwear.metrics.mean import MeanScore

_POINTS_PER_SQUARE_METER = 4e3


class ClothedShape(NamedTuple):
    """The fields of an avatar that define its shape.

    Attributes:
        mesh: The clothed surface in world coordinates, in meters.
        face_parts: The `Part` of each face.
        weights: Skinning weights of each vertex.
        joints: Joint positions in world coordinates, in meters.
    """

    mesh: Mesh
    face_parts: Int[Tensor, " f"]
    weights: Float[Tensor, "v joints"]
    joints: Float[Tensor, "joints 3"]

    def sample_points(self) -> Float[Tensor, "n 3"]:
        """Return points with uniform density on the surface, excluding the head."""
        face_densities = _POINTS_PER_SQUARE_METER * ~is_part_in(self.face_parts, *HEAD)
        return self.mesh.interpolate_positions(sample_mesh_surface(self.mesh, face_densities))

    def measure_girths(self) -> dict[str, float]:
        """Return the convex circumference of the clothes at the chest, waist and hips, in meters."""
        mesh = self.mesh
        regions = compute_region_weights(self.weights)
        is_torso_or_leg = regions.torso + regions.left_leg + regions.right_leg > 0.7
        is_measured_face = is_torso_or_leg[mesh.faces].all(1) & (self.face_parts != Part.HAIR)
        edges = mesh.vertices[Mesh(mesh.vertices, mesh.faces[is_measured_face]).compute_edges()[0]]
        return {
            name: measure_convex_perimeter(edges, edges[..., 1] - height)
            for name, height in compute_girth_heights(self.joints).items()
        }


def compute_surface_distance(result: ClothedShape, ground_truth: ClothedShape) -> float:
    """Return the symmetric mean distance between `result` and `ground_truth` below the head, in meters."""
    distances = (
        _compute_mean_distance(result.sample_points(), ground_truth.mesh),
        _compute_mean_distance(ground_truth.sample_points(), result.mesh),
    )
    return sum(distances) / 2


def _compute_mean_distance(points: Float[Tensor, "n 3"], mesh: Mesh) -> float:
    closest_points = mesh.interpolate_positions(mesh.find_closest_points(points))
    return float((closest_points - points).norm(dim=1).mean())


def compute_girth_errors(result: ClothedShape, ground_truth: ClothedShape) -> dict[str, float]:
    """Return the absolute error of each girth of `result`, as a fraction of that girth in `ground_truth`."""
    expected = ground_truth.measure_girths()
    return {name: abs(girth / expected[name] - 1) for name, girth in result.measure_girths().items()}


class SurfaceDistance(MeanScore):
    """The mean of `compute_surface_distance`, in millimeters."""

    higher_is_better = False

    def compute_scores(
        self, results: Sequence[ClothedShape], answers: Sequence[ClothedShape]
    ) -> Float[Tensor, " batch"]:
        """Return the distance in millimeters of each shape in `results` to its ground truth in `answers`."""
        return torch.tensor([1000 * compute_surface_distance(*pair) for pair in zip(results, answers, strict=True)])


class GirthError(MeanScore):
    """The mean of the three values of `compute_girth_errors`, in percent."""

    higher_is_better = False

    def compute_scores(
        self, results: Sequence[ClothedShape], answers: Sequence[ClothedShape]
    ) -> Float[Tensor, " batch"]:
        """Return the error in percent of each shape in `results` against its ground truth in `answers`."""
        errors = [[*compute_girth_errors(*pair).values()] for pair in zip(results, answers, strict=True)]
        return 100 * torch.tensor(errors).mean(1)
