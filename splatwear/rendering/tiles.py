"""Assignment of 2D splats to image tiles, sorted by depth within each tile."""

from itertools import pairwise
from typing import Any

import numba
import numpy as np
from jaxtyping import Float, Int, UInt32

from splatwear.rendering.projection import RADIUS_X, RADIUS_Y, X, Y, compile_inline, f32

TILE_SIZE = 32  # In pixels.


def sort_into_tiles(
    splats: Float[np.ndarray, "n 8"], depths: Float[np.ndarray, " n"], width: int, height: int
) -> tuple[UInt32[np.ndarray, " entries"], Int[np.ndarray, " tiles+1"]]:
    """List the `splats` that overlap each tile of a `width` x `height` image, by increasing float32 `depths`.

    Returns:
        The splat indices of all tiles, concatenated in row-major tile order, and the offset of each tile in them.
    """
    # Positive floats have the same order as their bit patterns. With the splat index in the low 32 bits of each key,
    # NumPy's vectorized sort is also stable.
    keys, tile_offsets = _bin_splats(splats, depths.view(np.int32), width, height)
    for start, end in pairwise(np.unique(tile_offsets).tolist()):
        keys[start:end].sort()
    return keys.astype(np.uint32), tile_offsets


@compile_inline
def compute_cell_range(center: float, radius: float, pixel_count: int, cell_size: int) -> tuple[Any, Any]:
    """Return the half-open range of cells that have a pixel center within `radius` of `center`, along one axis.

    All arguments are in pixels, and only the pixels in [0, `pixel_count`) are considered. The range may contain one
    cell when there is no such pixel.
    """
    first_pixel = np.int32(min(max(center - radius + f32(0.5), f32(0)), f32(pixel_count)))
    end_pixel = np.int32(min(max(center + radius + f32(0.5), f32(0)), f32(pixel_count)))
    return first_pixel // cell_size, (end_pixel + cell_size - 1) // cell_size


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _bin_splats(
    splats: Float[np.ndarray, "n 8"], depth_bits: Int[np.ndarray, " n"], width: int, height: int
) -> tuple[Int[np.ndarray, " entries"], Int[np.ndarray, " tiles+1"]]:
    """Group the keys `depth_bits << 32 | index` by tile, with a counting sort. Also return each tile's offset."""
    column_count, row_count = -(-width // TILE_SIZE), -(-height // TILE_SIZE)
    boxes = np.empty((len(splats), 4), np.uint16)
    counts = np.zeros(column_count * row_count + 1, np.int64)
    for i in range(len(splats)):
        boxes[i, 0], boxes[i, 1] = compute_cell_range(splats[i, X], splats[i, RADIUS_X], width, TILE_SIZE)
        boxes[i, 2], boxes[i, 3] = compute_cell_range(splats[i, Y], splats[i, RADIUS_Y], height, TILE_SIZE)
    for i in range(len(splats)):
        for row in range(boxes[i, 2], boxes[i, 3]):
            for column in range(boxes[i, 0], boxes[i, 1]):
                counts[np.uint64(row * column_count + column + 1)] += 1
    tile_offsets = np.cumsum(counts)
    keys = np.empty(tile_offsets[-1], np.int64)
    write_offsets = tile_offsets.astype(np.uint64)
    for i in range(len(splats)):
        for row in range(boxes[i, 2], boxes[i, 3]):
            for column in range(boxes[i, 0], boxes[i, 1]):
                tile = np.uint64(row * column_count + column)
                keys[write_offsets[tile]] = np.int64(depth_bits[i]) << 32 | i
                write_offsets[tile] += np.uint64(1)
    return keys, tile_offsets
