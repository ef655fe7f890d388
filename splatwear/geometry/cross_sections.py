"""Surfaces defined by horizontal cross sections around a vertical axis, which model hanging cloth and hair."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.mesh import Mesh


def compute_azimuth(offsets: Float[Tensor, "*shape 3"]) -> Float[Tensor, "*shape"]:
    """Return the angle of `offsets` about the Y axis in radians, from the front (+Z) toward the person's left (+X)."""
    return torch.atan2(offsets[..., 0], offsets[..., 2])


def create_azimuth_directions(count: int) -> Float[Tensor, "count 3"]:
    """Return `count` horizontal unit vectors at evenly spaced azimuths in [-pi, pi), starting at the back (-Z)."""
    angles = torch.arange(count) * (math.tau / count) - math.pi
    return torch.stack([angles.sin(), torch.zeros(count), angles.cos()], 1)


def build_tube_mesh(rings: Float[Tensor, "rows columns 3"]) -> Mesh:
    """Triangulate `rings` into an open tube. Rows run from top to bottom, and columns by increasing azimuth."""
    indices = torch.arange(rings.shape[0] * rings.shape[1]).view(rings.shape[:2])
    next_indices = indices.roll(-1, 1)
    quad_halves = [(indices[:-1], indices[1:], next_indices[1:]), (indices[:-1], next_indices[1:], next_indices[:-1])]
    return Mesh(rings.flatten(0, 1), torch.cat([torch.stack(half, 2).flatten(0, 1) for half in quad_halves]))


@dataclass(frozen=True, eq=False)
class CrossSections:
    """A surface in cylindrical coordinates, in meters.

    Args:
        center: A point on the vertical axis, in world coordinates.
        heights: The world y coordinate of each row, evenly spaced and descending.
        radii: The distance from the axis at each height, along each of `create_azimuth_directions`.
    """

    center: Float[Tensor, "3"]
    heights: Float[Tensor, " rows"]
    radii: Float[Tensor, "rows columns"]

    @classmethod
    def from_mesh(
        cls, mesh: Mesh, center: Float[Tensor, "3"], heights: Float[Tensor, " rows"], column_count: int = 64
    ) -> Self:
        """Slice `mesh` at `heights`, and sample each slice's convex hull at `column_count` azimuths about `center`."""
        start, end = (mesh.vertices - center * torch.tensor([1, 0, 1]))[mesh.compute_edges()[0]].unbind(1)
        rows, edges = ((start[:, 1] > heights[:, None]) != (end[:, 1] > heights[:, None])).nonzero().T
        fractions = (heights[rows] - start[edges, 1]) / (end[edges, 1] - start[edges, 1])
        directions = create_azimuth_directions(column_count)
        projections = start[edges].lerp(end[edges], fractions[:, None]) @ directions.T
        support = torch.full((len(heights), column_count), 1e-3)
        support = support.scatter_reduce(0, rows[:, None].expand_as(projections), projections, "amax")
        # A ray exits a convex polygon at the nearest supporting line that it intersects.
        return cls(center, heights, (support[:, None] / (directions @ directions.T).clamp_min(1e-6)).amin(2))

    def replace_radii(self, radii: Float[Tensor, "rows columns"]) -> Self:
        """Return a copy with new `radii`."""
        return replace(self, radii=radii)

    def limit_taper(self, max_taper: float) -> Self:
        """Increase the radii so that they shrink by at most `max_taper` meters per meter of descent."""
        ramp = max_taper * self.heights[:, None]
        return self.replace_radii((self.radii - ramp).cummax(0).values + ramp)

    def blur(self, iteration_count: int) -> Self:
        """Apply a 3x3 box filter to the radii `iteration_count` times, with wrapping in azimuth."""
        radii = self.radii
        for _ in range(iteration_count):
            radii = (radii.roll(1, 1) + radii + radii.roll(-1, 1)) / 3
            radii = (torch.cat([radii[:1], radii[:-1]]) + radii + torch.cat([radii[1:], radii[-1:]])) / 3
        return self.replace_radii(radii)

    def compute_points(self) -> Float[Tensor, "rows columns 3"]:
        """Return the world position of each sample."""
        points = self.center + self.radii[..., None] * create_azimuth_directions(self.radii.shape[1])
        points[..., 1] = self.heights[:, None]
        return points

    def project(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
        """Move world-space `points` radially onto the surface. Points above or below it use the nearest row."""
        offsets = (points - self.center) * torch.tensor([1, 0, 1])
        row_fractions = (points[:, 1] - self.heights[0]) / (self.heights[-1] - self.heights[0])
        grid = torch.stack([compute_azimuth(offsets) / math.pi, row_fractions * 2 - 1], 1)[None, None]
        wrapped_radii = torch.cat([self.radii, self.radii[:, :1]], 1)[None, None]
        radii = F.grid_sample(wrapped_radii, grid, padding_mode="border", align_corners=True).view(-1, 1)
        return points - offsets + F.normalize(offsets, dim=1) * radii
