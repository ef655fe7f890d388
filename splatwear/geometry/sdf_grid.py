"""Signed distance fields on regular grids."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import igl
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from splatwear.geometry.mesh import Mesh

SdfFunction = Callable[[Float[Tensor, "n 3"]], Float[Tensor, " n"]]  # From world positions to signed distances.
_MAX_POINTS_PER_CALL = 1 << 20
# In the order that libigl's marching cubes expects.
_CUBE_CORNERS = torch.tensor([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1)])


@dataclass(frozen=True, eq=False)
class SdfGrid:
    """Signed distances sampled on a regular grid. All lengths are in meters.

    Args:
        values: The distance at each grid point, which is negative inside the surface.
        origin: The world position of `values[0, 0, 0]`.
        cell_size: The grid spacing.
    """

    values: Float[Tensor, "x y z"]
    origin: Float[Tensor, "3"]
    cell_size: float

    @classmethod
    def from_bounds(cls, sdf: SdfFunction, low: Float[Tensor, "3"], high: Float[Tensor, "3"], cell_size: float) -> Self:
        """Evaluate `sdf` on a grid with spacing `cell_size` that covers the box from `low` to `high`."""
        zeros = cls(low.new_zeros(((high - low) / cell_size).ceil().long().add(1).tolist()), low, cell_size)
        return zeros.update_narrow_band(sdf, torch.inf)

    def get_grid_points(self, mask: Bool[Tensor, "x y z"]) -> Float[Tensor, "n 3"]:
        """Return the world positions of the grid points in `mask`, in row-major order."""
        return self.origin + self.cell_size * mask.nonzero()

    def update_narrow_band(self, sdf: SdfFunction, max_distance: float) -> Self:
        """Return a copy with `sdf` evaluated wherever the current absolute value is below `max_distance`."""
        band = self.values.abs() < max_distance
        values = torch.cat([sdf(points) for points in self.get_grid_points(band).split(_MAX_POINTS_PER_CALL)])
        return replace(self, values=self.values.masked_scatter(band, values))

    def sample(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
        """Interpolate the field trilinearly at world-space `points`, which are clamped to the grid."""
        grid = (points - self.origin) / self.cell_size / (points.new_tensor(self.values.shape) - 1) * 2 - 1
        samples = F.grid_sample(self.values[None, None], grid.flip(1)[None, None, None], "bilinear", "border", True)
        return samples.flatten()

    def upsample(self) -> Self:
        """Return the field interpolated onto a grid with half the spacing."""
        shape = [2 * size - 1 for size in self.values.shape]
        values = F.interpolate(self.values[None, None], shape, mode="trilinear", align_corners=True)[0, 0]
        return replace(self, values=values, cell_size=self.cell_size / 2)

    def clamp(self, limit: float) -> Self:
        """Return a copy with the values clamped to [-`limit`, `limit`]."""
        return replace(self, values=self.values.clamp(-limit, limit))

    def smooth(self) -> Self:
        """Return a copy that is filtered by a [1, 2, 1] / 4 kernel along each axis."""
        values = F.pad(self.values[None], (1,) * 6, "replicate")[0]
        for axis, size in enumerate(self.values.shape):
            before, middle, after = (values.narrow(axis, start, size) for start in range(3))
            values = (before + 2 * middle + after) / 4
        return replace(self, values=values)

    def compute_proximity_mask(self, points: Float[Tensor, "n 3"], max_distance: float) -> Bool[Tensor, "x y z"]:
        """Return a mask of the grid points within `max_distance` of any of `points`, once these are snapped to it."""
        indices = ((points.cpu() - self.origin.cpu()) / self.cell_size).round().long().numpy()
        is_empty = np.ones(self.values.shape, bool)
        is_empty[tuple(indices.clip(0, np.array(self.values.shape) - 1).T)] = False
        return torch.from_numpy(distance_transform_edt(is_empty) < max_distance / self.cell_size).to(self.values.device)

    def extract_surface(self) -> Mesh:
        """Extract the zero level set by marching cubes. The mesh is closed where the interior reaches the border."""
        values = F.pad(self.values.cpu(), (1,) * 6, value=self.cell_size)
        cube_min, cube_max = -F.max_pool3d(-values[None], 2, 1)[0], F.max_pool3d(values[None], 2, 1)[0]
        cubes = ((cube_min <= 0) & (cube_max > 0)).nonzero()
        return march_cubes(cubes - 1, lambda indices: values[*indices.T + 1], self.origin.cpu(), self.cell_size)


def march_cubes(
    cubes: Int[Tensor, "c 3"],
    compute_values: Callable[[Int[Tensor, "n 3"]], Float[Tensor, " n"]],
    origin: Float[Tensor, "3"],
    cell_size: float,
) -> Mesh:
    """Extract the zero level set of a field within some cubes of a grid.

    Args:
        cubes: The grid index of each cube's lowest corner, which is at least -1.
        compute_values: Returns the field at the given grid indices. It is negative inside.
        origin: The world position of grid index (0, 0, 0).
        cell_size: The grid spacing in meters.
    """
    shifts = torch.tensor([40, 20, 0])
    keys, corners = ((cubes[:, None] + 1 + _CUBE_CORNERS) << shifts).sum(2).unique(return_inverse=True)
    indices = ((keys[:, None] >> shifts) & (2**20 - 1)) - 1
    positions = (origin + cell_size * indices).double().numpy()
    vertices, faces = igl.marching_cubes(compute_values(indices).double().numpy(), positions, corners.numpy(), 0.0)[:2]
    return Mesh(torch.from_numpy(vertices).float(), torch.from_numpy(faces).long())
