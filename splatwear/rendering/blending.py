"""Front-to-back alpha blending of 2D splats on the CPU, and its backward pass.

Each thread processes whole tiles. A tile consists of blocks of 4x4 pixels, and a block is one SIMD vector (`Lanes`).
An entry is one splat in one tile's list, and its rank is its position in that list, from the front. The prefix `d_`
denotes the gradient of the loss with respect to a value.
"""

from typing import NamedTuple

import numba
import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from splatwear.rendering.projection import MIN_ALPHA, OPACITY, RADIUS_X, RADIUS_Y, XX, XY, YY, X, Y, compile_inline, f32
from splatwear.rendering.simd import (
    LANES,
    Lanes,
    broadcast_lanes,
    is_any_less,
    load_lanes,
    prefetch_row,
    select_where_less,
    store_lanes,
    sum_lanes,
)
from splatwear.rendering.tiles import TILE_SIZE, compute_cell_range
from splatwear.utils.numba_threads import compile_parallel, sync_thread_count

BLOCK_SIZE = 4  # In pixels.
BLOCKS_PER_ROW = TILE_SIZE // BLOCK_SIZE
BLOCKS_PER_TILE = BLOCKS_PER_ROW**2
# The x (row 0) and y (row 1) coordinates of the pixel centers within a block.
_PIXEL_CENTERS = np.array([np.arange(LANES) % BLOCK_SIZE, np.arange(LANES) // BLOCK_SIZE], f32) + f32(0.5)
_MAX_ALPHA = f32(0.999)
_MIN_TRANSMITTANCE = f32(1e-4)  # A pixel terminates at the first splat that would reduce its transmittance to this.
_UNTERMINATED_RANK = f32(2**31)
PREFETCH_DISTANCE = 8  # The number of entries between a prefetch and its use.
FIRST_FEATURE_COLUMN = OPACITY + 1  # A gradient row has the differentiable splat columns, followed by the features.

compile_serial_kernel = numba.njit(fastmath=True, cache=True, error_model="numpy")
compile_parallel_kernel = compile_parallel(fastmath=True, error_model="numpy")


class BlendState(NamedTuple):
    """The results of the forward pass that the backward pass requires. Those of empty tiles are uninitialized.

    Args:
        transmittance: Each pixel's final transmittance.
        end_ranks: The rank of the entry at which each pixel terminated, which is itself not blended.
        is_visible: Whether each entry contributes to any pixel.
    """

    transmittance: Float[np.ndarray, "tiles blocks lanes"]
    end_ranks: Float[np.ndarray, "tiles blocks lanes"]
    is_visible: Bool[np.ndarray, " entries"]


def blend_splats(
    splats: Float[np.ndarray, "n 8"],
    features: Float[np.ndarray, "n channels"],
    splat_indices: Integer[np.ndarray, " entries"],
    tile_offsets: Int[np.ndarray, " tiles+1"],
    width: int,
    height: int,
) -> tuple[Float[np.ndarray, "channels h w"], Float[np.ndarray, "1 h w"], BlendState]:
    """Blend the splats' features into an image.

    Args:
        splats: The result of `project_gaussians`.
        features: The values to blend, as contiguous float32.
        splat_indices: The splat of each entry, from `sort_into_tiles`.
        tile_offsets: The start of each tile in `splat_indices`.
        width: Image width in pixels.
        height: Image height in pixels.

    Returns:
        The alpha-weighted sums of the features, the alpha, and the state for `blend_splats_backward`.
    """
    # NumPy's zeros cost nothing until they are written, and most of an image of a person is empty.
    image = np.zeros((features.shape[1], height, width), f32)
    alpha_image = np.zeros((1, height, width), f32)
    transmittance, end_ranks = np.empty((2, len(tile_offsets) - 1, BLOCKS_PER_TILE, LANES), f32)
    state = BlendState(transmittance, end_ranks, np.zeros(len(splat_indices), np.bool_))
    _blend_tiles(splats, features, splat_indices, tile_offsets, *state, image, alpha_image, sync_thread_count())
    return image, alpha_image, state


def blend_splats_backward(
    splats: Float[np.ndarray, "n 8"],
    features: Float[np.ndarray, "n channels"],
    splat_indices: Integer[np.ndarray, " entries"],
    tile_offsets: Int[np.ndarray, " tiles+1"],
    state: BlendState,
    d_image: Float[np.ndarray, "channels h w"],
    d_alpha_image: Float[np.ndarray, "1 h w"],
) -> tuple[Float[np.ndarray, "n 6"], Float[np.ndarray, "n channels"]]:
    """Return the gradients of the columns `X` to `OPACITY` of `splats`, and of `features`.

    The first four arguments are those of `blend_splats`, and `state` is its last result. `d_image` and `d_alpha_image`
    are the gradients of its other two results.
    """
    visible_entries = np.flatnonzero(state.is_visible)
    visible_splats = splat_indices[visible_entries]
    # One row per visible entry: threads write disjoint memory, and the result does not depend on the thread count.
    d_entries = np.empty((len(visible_entries), FIRST_FEATURE_COLUMN + features.shape[1]), f32)
    _blend_tiles_backward(
        splats,
        features,
        visible_splats,
        np.searchsorted(visible_entries, tile_offsets),
        visible_entries,
        tile_offsets,
        state.transmittance,
        state.end_ranks,
        d_image,
        d_alpha_image,
        d_entries,
        sync_thread_count(),
    )
    gradients = np.zeros((len(splats), d_entries.shape[1]), f32)
    scatter_add_rows(d_entries, visible_splats, gradients)
    return gradients[:, :FIRST_FEATURE_COLUMN], gradients[:, FIRST_FEATURE_COLUMN:]


@compile_inline
def compute_alpha(splats: Float[np.ndarray, "n 8"], i: int, dx: Lanes, dy: Lanes) -> Lanes:
    """Return the alpha of splat `i` at offsets of (`dx`, `dy`) pixels: 0 below `MIN_ALPHA`, and at most _MAX_ALPHA."""
    power = dx * (f32(0.5) * splats[i, XX] * dx + splats[i, XY] * dy) + f32(0.5) * splats[i, YY] * dy * dy
    # exp(-power) as the 16th power of a Taylor polynomial. The relative error is within 1e-5 down to MIN_ALPHA.
    t = select_where_less(power, 16, power, 16) * f32(-1 / 16)
    falloff = 1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720))))))
    for _ in range(4):
        falloff *= falloff
    alpha = splats[i, OPACITY] * falloff
    return select_where_less(alpha, MIN_ALPHA, 0, select_where_less(alpha, _MAX_ALPHA, alpha, _MAX_ALPHA))


@compile_inline
def compute_footprint(
    splats: Float[np.ndarray, "n 8"], i: int, left: int, top: int
) -> tuple[Lanes, Lanes, int, int, int, int]:
    """Locate splat `i` in the tile whose top-left pixel is (`left`, `top`).

    Returns:
        The x and y offsets from the pixels of the tile's first block to the splat's center, and the half-open ranges
        of the block rows and block columns that the splat overlaps.
    """
    x, y = splats[i, X] - f32(left), splats[i, Y] - f32(top)
    first_row, end_row = compute_cell_range(y, splats[i, RADIUS_Y], TILE_SIZE, BLOCK_SIZE)
    first_column, end_column = compute_cell_range(x, splats[i, RADIUS_X], TILE_SIZE, BLOCK_SIZE)
    dx, dy = x - load_lanes(_PIXEL_CENTERS, 0), y - load_lanes(_PIXEL_CENTERS, 1)
    return dx, dy, first_row, end_row, first_column, end_column


@compile_inline
def compute_tile_origin(tile: int, width: int) -> tuple[int, int]:
    """Return the x and y of the top-left pixel of `tile`, in an image that is `width` pixels wide."""
    tiles_per_row = -(-width // TILE_SIZE)
    return tile % tiles_per_row * TILE_SIZE, tile // tiles_per_row * TILE_SIZE


@compile_serial_kernel
def _copy_tile(
    image: Float[np.ndarray, "channels h w"],
    blocks: Float[np.ndarray, "rows lanes"],
    left: int,
    top: int,
    to_image: bool,
) -> None:
    """Copy the tile at (`left`, `top`) between `image` and `blocks`, whose row is `block * channel_count + channel`."""
    channel_count, height, width = image.shape
    for channel in range(channel_count):
        for y in range(min(TILE_SIZE, height - top)):
            pixels = image[channel, top + y, left : left + TILE_SIZE]
            for x in range(min(TILE_SIZE, width - left)):
                row = np.uint64((y // BLOCK_SIZE * BLOCKS_PER_ROW + x // BLOCK_SIZE) * channel_count + channel)
                lane = y % BLOCK_SIZE * BLOCK_SIZE + x % BLOCK_SIZE
                if to_image:
                    pixels[x] = blocks[row, lane]
                else:
                    blocks[row, lane] = pixels[x]


@compile_parallel_kernel
def _blend_tiles(
    splats: Float[np.ndarray, "n 8"],
    features: Float[np.ndarray, "n channels"],
    splat_indices: Integer[np.ndarray, " entries"],
    tile_offsets: Int[np.ndarray, " tiles+1"],
    transmittance: Float[np.ndarray, "tiles blocks lanes"],
    end_ranks: Float[np.ndarray, "tiles blocks lanes"],
    is_visible: Bool[np.ndarray, " entries"],
    image: Float[np.ndarray, "channels h w"],
    alpha_image: Float[np.ndarray, "1 h w"],
    thread_count: int,
) -> None:
    """Run `_blend_tile` on all nonempty tiles, which are assigned to threads round-robin."""
    for thread in numba.prange(thread_count):
        for tile in range(np.int64(thread), len(tile_offsets) - 1, thread_count):
            start, end = tile_offsets[tile], tile_offsets[tile + 1]
            if start < end:
                left, top = compute_tile_origin(tile, image.shape[2])
                state = transmittance[tile], end_ranks[tile], is_visible[start:end]
                _blend_tile(splats, features, splat_indices[start:end], *state, image, alpha_image, left, top)


@compile_serial_kernel
def _blend_tile(
    splats: Float[np.ndarray, "n 8"],
    features: Float[np.ndarray, "n channels"],
    splat_indices: Integer[np.ndarray, " entries"],
    transmittance: Float[np.ndarray, "blocks lanes"],
    end_ranks: Float[np.ndarray, "blocks lanes"],
    is_visible: Bool[np.ndarray, " entries"],
    image: Float[np.ndarray, "channels h w"],
    alpha_image: Float[np.ndarray, "1 h w"],
    left: int,
    top: int,
) -> None:
    """Blend the tile at (`left`, `top`) into `image` and `alpha_image`, and write its part of the `BlendState`."""
    channel_count = features.shape[1]
    sums = np.zeros((BLOCKS_PER_TILE * channel_count, LANES), f32)
    transmittance[:] = 1
    end_ranks[:] = _UNTERMINATED_RANK
    for rank in range(len(splat_indices)):
        i = splat_indices[rank]
        prefetch_index = splat_indices[min(rank + PREFETCH_DISTANCE, len(splat_indices) - 1)]
        prefetch_row(splats, prefetch_index)
        prefetch_row(features, prefetch_index)
        tile_dx, tile_dy, first_row, end_row, first_column, end_column = compute_footprint(splats, i, left, top)
        total_weight = broadcast_lanes(0)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                block = row * BLOCKS_PER_ROW + column
                end_rank = load_lanes(end_ranks, block)
                if not is_any_less(rank, end_rank):
                    continue
                incoming = load_lanes(transmittance, block)
                alpha = compute_alpha(splats, i, tile_dx - column * BLOCK_SIZE, tile_dy - row * BLOCK_SIZE)
                weight = select_where_less(rank, end_rank, alpha, 0) * incoming
                outgoing = incoming - weight
                store_lanes(end_ranks, block, select_where_less(_MIN_TRANSMITTANCE, outgoing, end_rank, rank))
                store_lanes(transmittance, block, select_where_less(_MIN_TRANSMITTANCE, outgoing, outgoing, incoming))
                weight = select_where_less(_MIN_TRANSMITTANCE, outgoing, weight, 0)
                total_weight += weight
                for channel in range(channel_count):
                    sum_row = block * channel_count + channel
                    store_lanes(sums, sum_row, load_lanes(sums, sum_row) + weight * features[i, channel])
        is_visible[rank] = is_any_less(0, total_weight)
    _copy_tile(image, sums, left, top, True)
    _copy_tile(alpha_image, f32(1) - transmittance, left, top, True)


@compile_parallel_kernel
def _blend_tiles_backward(
    splats: Float[np.ndarray, "n 8"],
    features: Float[np.ndarray, "n channels"],
    visible_splats: Integer[np.ndarray, " visible"],
    visible_offsets: Int[np.ndarray, " tiles+1"],
    visible_entries: Int[np.ndarray, " visible"],
    tile_offsets: Int[np.ndarray, " tiles+1"],
    transmittance: Float[np.ndarray, "tiles blocks lanes"],
    end_ranks: Float[np.ndarray, "tiles blocks lanes"],
    d_image: Float[np.ndarray, "channels h w"],
    d_alpha_image: Float[np.ndarray, "1 h w"],
    d_entries: Float[np.ndarray, "visible columns"],
    thread_count: int,
) -> None:
    """Run `_blend_tile_backward` on all tiles that have visible entries, which start at `visible_offsets`."""
    for thread in numba.prange(thread_count):
        for tile in range(np.int64(thread), len(visible_offsets) - 1, thread_count):
            start, end = visible_offsets[tile], visible_offsets[tile + 1]
            if start < end:
                left, top = compute_tile_origin(tile, d_image.shape[2])
                state = visible_entries[start:end] - tile_offsets[tile], transmittance[tile].copy(), end_ranks[tile]
                gradients = d_image, d_alpha_image, d_entries[start:end]
                _blend_tile_backward(splats, features, visible_splats[start:end], *state, *gradients, left, top)


@compile_serial_kernel
def _blend_tile_backward(
    splats: Float[np.ndarray, "n 8"],
    features: Float[np.ndarray, "n channels"],
    splat_indices: Integer[np.ndarray, " visible"],
    ranks: Int[np.ndarray, " visible"],
    transmittance: Float[np.ndarray, "blocks lanes"],
    end_ranks: Float[np.ndarray, "blocks lanes"],
    d_image: Float[np.ndarray, "channels h w"],
    d_alpha_image: Float[np.ndarray, "1 h w"],
    d_entries: Float[np.ndarray, "visible columns"],
    left: int,
    top: int,
) -> None:
    """Write `d_entries` for the tile at (`left`, `top`), from back to front. This overwrites `transmittance`."""
    channel_count = features.shape[1]
    d_sums = np.zeros((BLOCKS_PER_TILE * channel_count, LANES), f32)
    d_features = np.zeros((channel_count, LANES), f32)
    _copy_tile(d_image, d_sums, left, top, False)
    # The linearized loss of everything behind the current splat. It starts with the term of the alpha image, which is
    # 1 minus the final transmittance.
    loss_behind = np.zeros((BLOCKS_PER_TILE, LANES), f32)
    _copy_tile(d_alpha_image, loss_behind, left, top, False)
    for block in range(BLOCKS_PER_TILE):
        store_lanes(loss_behind, block, -1 * load_lanes(loss_behind, block) * load_lanes(transmittance, block))
    for entry in range(len(splat_indices) - 1, -1, -1):
        i, rank = splat_indices[entry], ranks[entry]
        prefetch_index = splat_indices[max(entry - PREFETCH_DISTANCE, 0)]
        prefetch_row(splats, prefetch_index)
        prefetch_row(features, prefetch_index)
        tile_dx, tile_dy, first_row, end_row, first_column, end_column = compute_footprint(splats, i, left, top)
        # The moments of `d_power` over the splat's pixels, up to second order in dx and dy.
        m = m_x = m_y = m_xx = m_xy = m_yy = broadcast_lanes(0)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                block = row * BLOCKS_PER_ROW + column
                dx, dy = tile_dx - column * BLOCK_SIZE, tile_dy - row * BLOCK_SIZE
                alpha = select_where_less(rank, load_lanes(end_ranks, block), compute_alpha(splats, i, dx, dy), 0)
                inverse_transparency = 1 / (1 - alpha)
                outgoing = load_lanes(transmittance, block)
                incoming = select_where_less(0, alpha, outgoing * inverse_transparency, outgoing)
                store_lanes(transmittance, block, incoming)
                weight = alpha * incoming
                d_weight = broadcast_lanes(0)
                for channel in range(channel_count):
                    d_sum = load_lanes(d_sums, block * channel_count + channel)
                    d_weight += features[i, channel] * d_sum
                    store_lanes(d_features, channel, load_lanes(d_features, channel) + weight * d_sum)
                d_power = alpha * load_lanes(loss_behind, block) * inverse_transparency - d_weight * weight
                d_power = select_where_less(alpha, _MAX_ALPHA, d_power, 0)
                store_lanes(loss_behind, block, load_lanes(loss_behind, block) + d_weight * weight)
                term_x, term_y = d_power * dx, d_power * dy
                m, m_x, m_y = m + d_power, m_x + term_x, m_y + term_y
                m_xx, m_xy, m_yy = m_xx + term_x * dx, m_xy + term_x * dy, m_yy + term_y * dy
        sum_x, sum_y = sum_lanes(m_x), sum_lanes(m_y)
        output_row = np.uint64(entry)
        d_entries[output_row, X] = splats[i, XX] * sum_x + splats[i, XY] * sum_y
        d_entries[output_row, Y] = splats[i, XY] * sum_x + splats[i, YY] * sum_y
        d_entries[output_row, XX] = f32(0.5) * sum_lanes(m_xx)
        d_entries[output_row, XY] = sum_lanes(m_xy)
        d_entries[output_row, YY] = f32(0.5) * sum_lanes(m_yy)
        d_entries[output_row, OPACITY] = -sum_lanes(m) / splats[i, OPACITY]
        for channel in range(channel_count):
            d_entries[output_row, FIRST_FEATURE_COLUMN + channel] = sum_lanes(load_lanes(d_features, channel))
            store_lanes(d_features, channel, 0)


@compile_serial_kernel
def scatter_add_rows(
    rows: Float[np.ndarray, "m columns"], indices: Integer[np.ndarray, " m"], sums: Float[np.ndarray, "n columns"]
) -> None:
    """Add each of `rows` to the row of `sums` that `indices` selects."""
    for row, index in enumerate(indices):
        prefetch_row(sums, indices[min(row + 2 * PREFETCH_DISTANCE, len(indices) - 1)])
        for column in range(rows.shape[1]):
            sums[index, column] += rows[row, column]
