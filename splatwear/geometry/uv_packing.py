"""First-fit packing of charts into one texture. A chart's footprint is one span of texels in each of its rows."""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

# Minimum distance between two charts, in texels. Each chart is at least half of this from the texture's border.
PADDING = 4
_MARGIN = PADDING / 2
# The expected fraction of the texture that footprints cover. It only affects the aspect ratio.
_EXPECTED_UTILIZATION = 0.85
# The search restarts from the first row once footprint areas have decreased by this factor.
_RESTART_AREA_RATIO = 0.85


class Packing(NamedTuple):
    """Each vertex's position in texels, and the texture's size."""

    positions: Float[Tensor, "v 2"]
    width: int
    height: int


def pack_charts(
    positions: Float[Tensor, "v 2"], faces: Int[Tensor, "f 3"], vertex_charts: Int[Tensor, " v"], max_chart_size: float
) -> Packing:
    """Rotate and translate the charts so that all are PADDING apart.

    Args:
        positions: Each vertex's position within its chart, in texels, as float64.
        faces: Vertex indices. The vertices of a face belong to one chart.
        vertex_charts: Each vertex's chart index.
        max_chart_size: In texels. A chart that is wider or taller is scaled down to this size.
    """
    chart_count = int(vertex_charts.max()) + 1
    scatter_index = vertex_charts[:, None].expand(-1, 2)
    positions = _align_principal_axes(positions, vertex_charts)
    zeros = positions.new_zeros(chart_count, 2)
    positions = positions - zeros.scatter_reduce(0, scatter_index, positions, "amin")[vertex_charts]
    sizes = zeros.scatter_reduce(0, scatter_index, positions, "amax")
    scales = max_chart_size / sizes.amax(1, keepdim=True).clamp_min(max_chart_size)
    positions = positions * scales[vertex_charts] + _MARGIN
    # Summed in the same order as in `_rasterize_spans`, so that rounding cannot put a span out of bounds.
    widths, heights = (sizes * scales + _MARGIN + _MARGIN).ceil().long().numpy().T

    row_offsets = np.concatenate([[0], heights.cumsum()])
    spans = np.tile([widths.max(), 0], (row_offsets[-1], 1))
    _rasterize_spans(positions[faces].numpy(), row_offsets[vertex_charts[faces[:, 0]].numpy()], spans)
    areas = np.add.reduceat(spans[:, 1] - spans[:, 0], row_offsets[:-1])
    width = max(int(widths.max()), math.ceil(math.sqrt(areas.sum() / _EXPECTED_UTILIZATION)))

    # For each texel, the start and end of the first occupied span in its row that ends after it.
    obstacles = np.empty((0, width, 2), np.int32)
    offsets = np.empty((chart_count, 2), np.int64)
    height = 0
    first_row, restart_area = 0, math.inf
    for chart in np.argsort(-areas, stable=True):
        footprint = spans[row_offsets[chart] : row_offsets[chart + 1]]
        if len(obstacles) < height + len(footprint):
            obstacles = np.concatenate([obstacles, np.full((len(footprint) + width // 2, width, 2), width, np.int32)])
        # Footprints of similar area rarely fit where the previous one did not, which keeps the total time linear.
        if areas[chart] < restart_area:
            first_row, restart_area = 0, _RESTART_AREA_RATIO * areas[chart]
        column, first_row = _find_offset(obstacles, footprint, width - widths[chart], first_row)
        _insert_footprint(obstacles, footprint, column, first_row)
        offsets[chart] = column, first_row
        height = max(height, first_row + len(footprint))
    return Packing(positions + torch.from_numpy(offsets)[vertex_charts], width, height)


def _align_principal_axes(positions: Float[Tensor, "v 2"], vertex_charts: Int[Tensor, " v"]) -> Float[Tensor, "v 2"]:
    """Center each chart, and rotate its principal axis to horizontal: tall charts leave the last rows mostly empty."""
    points = torch.view_as_complex(positions.contiguous())
    vertex_counts = vertex_charts.bincount()
    zeros = points.new_zeros(len(vertex_counts))
    points = points - (zeros.index_add(0, vertex_charts, points) / vertex_counts)[vertex_charts]
    # Squaring doubles the angles, so opposite directions add up.
    angles = zeros.index_add(0, vertex_charts, points.square()).angle() / 2
    return torch.view_as_real(points * torch.exp(-1j * angles)[vertex_charts])


@numba.njit(cache=True)
def _rasterize_spans(
    triangles: Float[np.ndarray, "f 3 2"], row_offsets: Int[np.ndarray, " f"], spans: Int[np.ndarray, "rows 2"]
) -> None:
    """Extend the half-open `spans`, in place, to all texels within _MARGIN of each triangle's edges."""
    for face in range(len(triangles)):
        for corner in range(3):
            start_u, start_v = triangles[face, corner, 0], triangles[face, corner, 1]
            end_u, end_v = triangles[face, (corner + 1) % 3, 0], triangles[face, (corner + 1) % 3, 1]
            if start_v > end_v:
                start_u, start_v, end_u, end_v = end_u, end_v, start_u, start_v
            for row in range(int(start_v - _MARGIN), math.ceil(end_v + _MARGIN)):
                # Clip the edge to the row, dilated by the margin.
                top, bottom = row - _MARGIN, row + 1 + _MARGIN
                first_u, last_u = start_u, end_u
                if start_v < top < end_v:
                    first_u += (end_u - start_u) * (top - start_v) / (end_v - start_v)
                if start_v < bottom < end_v:
                    last_u -= (end_u - start_u) * (end_v - bottom) / (end_v - start_v)
                index = row_offsets[face] + row
                spans[index, 0] = min(spans[index, 0], int(min(first_u, last_u) - _MARGIN))
                spans[index, 1] = max(spans[index, 1], math.ceil(max(first_u, last_u) + _MARGIN))


@numba.njit(cache=True)
def _find_offset(
    obstacles: Int[np.ndarray, "h w 2"], footprint: Int[np.ndarray, "rows 2"], max_column: int, first_row: int
) -> tuple[int, int]:
    """Return the first (column, row), in row-major order from `first_row`, at which `footprint` is unobstructed."""
    column, row = 0, first_row
    index = len(footprint) // 2
    free_row_count = 0
    while free_row_count < len(footprint):
        start, end = footprint[index, 0], footprint[index, 1]
        if obstacles[row + index, column + start, 0] < column + end:
            column = obstacles[row + index, column + start, 1] - start
            free_row_count = 0
            if column > max_column:
                column, row = 0, row + 1
        else:
            index = index + 1 if index + 1 < len(footprint) else 0
            free_row_count += 1
    return column, row


@numba.njit(cache=True)
def _insert_footprint(
    obstacles: Int[np.ndarray, "h w 2"], footprint: Int[np.ndarray, "rows 2"], column: int, row: int
) -> None:
    """Record in `obstacles` that `footprint` is occupied at the offset (`column`, `row`)."""
    for index in range(len(footprint)):
        start, end = column + footprint[index, 0], column + footprint[index, 1]
        for texel in range(end - 1, -1, -1):
            if obstacles[row + index, texel, 0] < start:
                break
            obstacles[row + index, texel, 0], obstacles[row + index, texel, 1] = start, end
