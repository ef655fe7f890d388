"""Remove the remains of a floor from around the shoes of a scan that is in the world frame."""

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import ndimage
from torch import Tensor

from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import sample_mesh_surface

_CELL_SIZE_METERS = 0.004
# A floor is lower than this, and a shoe is either higher or has a steep side.
_MAX_FLOOR_HEIGHT_METERS = 0.02
_MIN_SOLE_SIDE_HEIGHT_METERS = 0.008
_MAX_SOLE_SIDE_NORMAL_Y = 0.5
# The surface below this height defines the footprint.
_MAX_FOOTPRINT_HEIGHT_METERS = 0.15
_MAX_SOLE_HEIGHT_METERS = 0.045
# Anything narrower is the edge of a scrap and not a shoe.
_MIN_FOOTPRINT_WIDTH_CELLS = 4
_FOOTPRINT_MARGIN_METERS = 0.003


class Footprint:
    """The part of the floor that the shoes and hems of `mesh`, which stands on y = 0, cover when seen from above."""

    def __init__(self, mesh: Mesh) -> None:
        heights = mesh.vertices[:, 1]
        is_low = heights[mesh.faces].amin(1) < _MAX_FOOTPRINT_HEIGHT_METERS
        low, high = mesh.vertices[mesh.faces[is_low]].flatten(0, 1)[:, ::2].aminmax(dim=0)
        self._origin = low - _MIN_FOOTPRINT_WIDTH_CELLS * _CELL_SIZE_METERS
        self._shape = ((high - self._origin) / _CELL_SIZE_METERS).long() + _MIN_FOOTPRINT_WIDTH_CELLS
        samples = sample_mesh_surface(mesh, is_low * 4 / _CELL_SIZE_METERS**2)
        points = mesh.interpolate_positions(samples)
        is_steep = mesh.compute_face_normals()[samples.faces, 1].abs() < _MAX_SOLE_SIDE_NORMAL_Y
        is_shoe = points[:, 1] > torch.where(is_steep, _MIN_SOLE_SIDE_HEIGHT_METERS, _MAX_FLOOR_HEIGHT_METERS)
        # The overhang of a trouser leg is not part of the footprint, but the narrow heel below a shoe is.
        is_wide = self._rasterize_outline(points[is_shoe])
        is_wide = ndimage.binary_opening(is_wide, np.ones((_MIN_FOOTPRINT_WIDTH_CELLS,) * 2))
        is_covered = is_wide & self._rasterize_outline(points[is_shoe & (points[:, 1] < _MAX_SOLE_HEIGHT_METERS)])
        self._distances, self._nearest_cells = ndimage.distance_transform_edt(
            ~is_covered, _CELL_SIZE_METERS, return_indices=True
        )
        self._distances *= is_covered.any()

    def is_floor(self, points: Float[Tensor, "n 3"]) -> Bool[Tensor, " n"]:
        """Return which of `points` are at the height of the floor and outside the footprint."""
        distances = torch.from_numpy(self._distances[self._to_cells(points)])
        return (points[:, 1] < _MAX_FLOOR_HEIGHT_METERS) & (
            distances > _FOOTPRINT_MARGIN_METERS + _CELL_SIZE_METERS / 2
        )

    def project_points(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
        """Move each of `points` horizontally to the nearest position in the footprint."""
        cells = torch.from_numpy(self._nearest_cells[:, *self._to_cells(points)]).T
        x, z = (self._origin + (cells + 0.5) * _CELL_SIZE_METERS).T
        return torch.stack([x, points[:, 1], z], 1)

    def _rasterize_outline(self, points: Float[Tensor, "n 3"]) -> Bool[np.ndarray, "x z"]:
        """Return the cells that `points` cover or enclose when seen from above."""
        is_covered = np.zeros(self._shape.tolist(), bool)
        is_covered[self._to_cells(points)] = True
        return ndimage.binary_fill_holes(ndimage.binary_closing(is_covered, np.ones((5, 5))))

    def _to_cells(self, points: Float[Tensor, "n 3"]) -> tuple[np.ndarray, np.ndarray]:
        cells = ((points[:, ::2] - self._origin) / _CELL_SIZE_METERS).long().clamp_min(0).minimum(self._shape - 1)
        return cells[:, 0].numpy(), cells[:, 1].numpy()
