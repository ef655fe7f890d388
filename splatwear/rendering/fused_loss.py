"""Blending, an SSIM-like loss and their backward pass in one CPU kernel, for fitting opaque surfaces to large images.

No image is written: each tile is blended, compared with its target and differentiated while it is in the cache. The
terms are those of `blending`. A window is a square of 2x2 blocks.
"""

from typing import NamedTuple, Self

import numba
import numpy as np
from jaxtyping import Float, Int, Integer, UInt8

from splatwear.rendering.blending import (
    BLOCK_SIZE,
    BLOCKS_PER_ROW,
    BLOCKS_PER_TILE,
    FIRST_FEATURE_COLUMN,
    PREFETCH_DISTANCE,
    compile_parallel_kernel,
    compile_serial_kernel,
    compute_alpha,
    compute_footprint,
    compute_tile_origin,
    scatter_add_rows,
)
from splatwear.rendering.projection import MIN_ALPHA, OPACITY, XX, XY, YY, X, Y, f32
from splatwear.rendering.simd import LANES, broadcast_lanes, load_lanes, prefetch_row, store_lanes, sum_lanes
from splatwear.rendering.tiles import TILE_SIZE, sort_into_tiles
from splatwear.utils.numba_threads import sync_thread_count

_ALPHA = 3  # The channel after R, G and B.
_CHANNEL_COUNT = 4
_WINDOW_BLOCKS = (0, 1, BLOCKS_PER_ROW, BLOCKS_PER_ROW + 1)  # Relative to the window's first block.
_INVERSE_WINDOW_PIXELS = f32(1 / (len(_WINDOW_BLOCKS) * LANES))
_SSIM_CONTRAST_CONSTANT = f32(0.03**2)
_MIN_TRANSMITTANCE = f32(1e-12)  # Keeps deep pixels out of the subnormal range, where arithmetic is slow.


class LossWeights(NamedTuple):
    """The weights of the terms that are added to SSIM's contrast and structure term in each window.

    Args:
        mean: Of the squared error of the window's mean color, normalized as the contrast term is.
        color: Of the mean squared color error.
        alpha: Of the mean squared alpha error.
    """

    mean: float
    color: float
    alpha: float


class TiledImage(NamedTuple):
    """An 8-bit RGBA image with premultiplied alpha, which stores only its nonempty tiles, in the kernel's layout.

    Args:
        tiles: The stored tiles, of which the first is empty. A tile's row is `block * 4 + channel`.
        tile_indices: The index in `tiles` of each tile of the image, in row-major order.
        width: Image width in pixels.
        height: Image height in pixels.
    """

    tiles: UInt8[np.ndarray, "stored rows lanes"]
    tile_indices: Int[np.ndarray, " tiles"]
    width: int
    height: int

    @classmethod
    def from_rgba(cls, rgba: UInt8[np.ndarray, "h w 4"]) -> Self:
        """Convert the contiguous image `rgba`, whose width and height must be multiples of `TILE_SIZE`."""
        height, width = rgba.shape[:2]
        if height % TILE_SIZE or width % TILE_SIZE:
            raise ValueError(f"The size of rgba must be a multiple of {TILE_SIZE} pixels, got {width}x{height}.")
        is_nonempty = rgba.reshape(height // TILE_SIZE, TILE_SIZE, -1).max(1).reshape(-1, TILE_SIZE * 4).any(1)
        tile_indices = is_nonempty.cumsum() * is_nonempty
        return cls(_gather_tiles(rgba, np.flatnonzero(is_nonempty)), tile_indices, width, height)


def compute_loss_gradients(
    splats: Float[np.ndarray, "n 8"],
    depths: Float[np.ndarray, " n"],
    colors: Float[np.ndarray, "n 3"],
    target: TiledImage,
    weights: LossWeights,
) -> tuple[Float[np.ndarray, "n 6"], Float[np.ndarray, "n 3"]]:
    """Return the gradients of the loss for the columns `X` to `OPACITY` of `splats`, and for `colors`.

    The loss is a sum over pixels and channels. Both images are composited over each window's mean target color, which
    stands in for the surfaces that are not drawn, so that only the alpha term depends on how opaque a surface is.

    Args:
        splats: The first result of `project_gaussians`. All opacities must be below 1.
        depths: Its second result.
        colors: RGB, as contiguous float32.
        target: The image to match.
        weights: The weights of the loss terms.
    """
    splat_indices, tile_offsets = sort_into_tiles(splats, depths, target.width, target.height)
    d_entries = np.empty((len(splat_indices), FIRST_FEATURE_COLUMN + 3), f32)
    weights = LossWeights(*map(f32, weights))
    entries, max_entry_count = (splat_indices, tile_offsets), int(np.diff(tile_offsets).max())
    _differentiate_tiles(
        splats, colors, *entries, *target[:3], *weights, d_entries, max_entry_count, sync_thread_count()
    )
    gradients = np.zeros((len(splats), d_entries.shape[1]), f32)
    scatter_add_rows(d_entries, splat_indices, gradients)
    return gradients[:, :FIRST_FEATURE_COLUMN], gradients[:, FIRST_FEATURE_COLUMN:]


@compile_serial_kernel
def _gather_tiles(
    rgba: UInt8[np.ndarray, "h w 4"], selected_tiles: Int[np.ndarray, " selected"]
) -> UInt8[np.ndarray, "selected+1 rows lanes"]:
    """Return an empty tile, followed by the `selected_tiles` of `rgba`."""
    tiles = np.zeros((len(selected_tiles) + 1, BLOCKS_PER_TILE * _CHANNEL_COUNT, LANES), np.uint8)
    for index, tile in enumerate(selected_tiles):
        left, top = compute_tile_origin(tile, rgba.shape[1])
        for y in range(TILE_SIZE):
            for x in range(TILE_SIZE):
                first_row = (y // BLOCK_SIZE * BLOCKS_PER_ROW + x // BLOCK_SIZE) * _CHANNEL_COUNT
                lane = y % BLOCK_SIZE * BLOCK_SIZE + x % BLOCK_SIZE
                for channel in range(_CHANNEL_COUNT):
                    tiles[index + 1, first_row + channel, lane] = rgba[np.uint64(top + y), np.uint64(left + x), channel]
    return tiles


@compile_parallel_kernel
def _differentiate_tiles(
    splats: Float[np.ndarray, "n 8"],
    colors: Float[np.ndarray, "n 3"],
    splat_indices: Integer[np.ndarray, " entries"],
    tile_offsets: Int[np.ndarray, " tiles+1"],
    target_tiles: UInt8[np.ndarray, "stored rows lanes"],
    target_indices: Int[np.ndarray, " tiles"],
    width: int,
    mean_weight: float,
    color_weight: float,
    alpha_weight: float,
    d_entries: Float[np.ndarray, "entries 9"],
    max_entry_count: int,
    thread_count: int,
) -> None:
    """Write `d_entries` for all tiles, round-robin over threads. No tile has more than `max_entry_count` entries."""
    for thread in numba.prange(thread_count):
        pixels = np.empty((BLOCKS_PER_TILE * _CHANNEL_COUNT, LANES), f32)
        target = np.empty_like(pixels)
        transmittance = np.empty((BLOCKS_PER_TILE, LANES), f32)
        alphas = np.empty((max_entry_count * BLOCKS_PER_TILE, LANES), f32)
        for tile in range(np.int64(thread), len(tile_offsets) - 1, thread_count):
            start, end = tile_offsets[tile], tile_offsets[tile + 1]
            if start == end:
                continue
            left, top = compute_tile_origin(tile, width)
            entries = splat_indices[start:end]
            alpha_count = _blend_tile(splats, colors, entries, left, top, pixels, transmittance, alphas)
            _convert_tile(target_tiles[target_indices[tile]], target)
            _differentiate_loss(pixels, transmittance, target, mean_weight, color_weight, alpha_weight)
            state = pixels, transmittance, alphas[:alpha_count]
            _blend_tile_backward(splats, colors, entries, left, top, *state, d_entries[start:end])


@compile_serial_kernel
def _convert_tile(source: UInt8[np.ndarray, "rows lanes"], destination: Float[np.ndarray, "rows lanes"]) -> None:
    """Write `source`, scaled to [0, 1], to `destination`."""
    source_values, destination_values = source.reshape(-1), destination.reshape(-1)
    for i in range(len(source_values)):
        destination_values[i] = f32(source_values[i]) * f32(1 / 255)


@compile_serial_kernel
def _blend_tile(
    splats: Float[np.ndarray, "n 8"],
    colors: Float[np.ndarray, "n 3"],
    entries: Integer[np.ndarray, " entries"],
    left: int,
    top: int,
    pixels: Float[np.ndarray, "rows lanes"],
    transmittance: Float[np.ndarray, "blocks lanes"],
    alphas: Float[np.ndarray, "capacity lanes"],
) -> int:
    """Blend from front to back into the RGB rows of `pixels`, and return the number of rows written to `alphas`.

    `alphas` receives one row for each block of each entry, in the order in which they are visited.
    """
    pixels[:] = 0
    transmittance[:] = 1
    alpha_count = 0
    for rank in range(len(entries)):
        i = entries[rank]
        prefetch_index = entries[min(rank + PREFETCH_DISTANCE, len(entries) - 1)]
        prefetch_row(splats, prefetch_index)
        prefetch_row(colors, prefetch_index)
        tile_dx, tile_dy, first_row, end_row, first_column, end_column = compute_footprint(splats, i, left, top)
        color = colors[i, 0], colors[i, 1], colors[i, 2]
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                block = row * BLOCKS_PER_ROW + column
                alpha = compute_alpha(splats, i, tile_dx - column * BLOCK_SIZE, tile_dy - row * BLOCK_SIZE)
                store_lanes(alphas, alpha_count, alpha)
                alpha_count += 1
                incoming = load_lanes(transmittance, block)
                weight = alpha * incoming
                store_lanes(transmittance, block, incoming - weight + _MIN_TRANSMITTANCE)
                for channel in range(3):
                    pixel_row = block * _CHANNEL_COUNT + channel
                    store_lanes(pixels, pixel_row, load_lanes(pixels, pixel_row) + weight * color[channel])
    return alpha_count


@compile_serial_kernel
def _differentiate_loss(
    pixels: Float[np.ndarray, "rows lanes"],
    transmittance: Float[np.ndarray, "blocks lanes"],
    target: Float[np.ndarray, "rows lanes"],
    mean_weight: float,
    color_weight: float,
    alpha_weight: float,
) -> None:
    """Replace the RGB rows of `pixels` with their gradients, and its alpha rows with the backward pass's state.

    That state is the linearized loss of the pixel's final color and transmittance.
    """
    for window_row in range(0, BLOCKS_PER_ROW, 2):
        for window_column in range(0, BLOCKS_PER_ROW, 2):
            first_block = window_row * BLOCKS_PER_ROW + window_column
            for offset in _WINDOW_BLOCKS:
                alpha_row = (first_block + offset) * _CHANNEL_COUNT + _ALPHA
                remainder = load_lanes(transmittance, first_block + offset)
                alpha_deficit = remainder + load_lanes(target, alpha_row) - 1
                store_lanes(target, alpha_row, alpha_deficit)
                store_lanes(pixels, alpha_row, 2 * alpha_weight * alpha_deficit * remainder)
            for channel in range(3):
                # x is the prediction and y the target. Both are relative to the mean target, which avoids cancellation.
                sum_y = broadcast_lanes(0)
                for offset in _WINDOW_BLOCKS:
                    sum_y += load_lanes(target, (first_block + offset) * _CHANNEL_COUNT + channel)
                background = sum_lanes(sum_y) * _INVERSE_WINDOW_PIXELS
                sum_x = sum_squares = sum_products = broadcast_lanes(0)
                for offset in _WINDOW_BLOCKS:
                    first_row = (first_block + offset) * _CHANNEL_COUNT
                    y = load_lanes(target, first_row + channel) - background
                    x = (
                        load_lanes(pixels, first_row + channel)
                        + (load_lanes(target, first_row + _ALPHA) - 1) * background
                    )
                    sum_x, sum_squares, sum_products = sum_x + x, sum_squares + x * x + y * y, sum_products + x * y
                mean_error = sum_lanes(sum_x) * _INVERSE_WINDOW_PIXELS
                variance_sum = sum_lanes(sum_squares) * _INVERSE_WINDOW_PIXELS - mean_error * mean_error
                covariance = sum_lanes(sum_products) * _INVERSE_WINDOW_PIXELS
                gain = f32(2) / (variance_sum + _SSIM_CONTRAST_CONSTANT)
                similarity = gain * (covariance + _SSIM_CONTRAST_CONSTANT / f32(2))
                for offset in _WINDOW_BLOCKS:
                    first_row = (first_block + offset) * _CHANNEL_COUNT
                    y = load_lanes(target, first_row + channel) - background
                    color = load_lanes(pixels, first_row + channel)
                    x = color + (load_lanes(target, first_row + _ALPHA) - 1) * background
                    d_x = gain * (similarity * (x - mean_error) - y + mean_weight * mean_error)
                    d_x += 2 * color_weight * (x - y)
                    store_lanes(pixels, first_row + channel, d_x)
                    composited = color + load_lanes(transmittance, first_block + offset) * background
                    store_lanes(pixels, first_row + _ALPHA, load_lanes(pixels, first_row + _ALPHA) + d_x * composited)


@compile_serial_kernel
def _blend_tile_backward(
    splats: Float[np.ndarray, "n 8"],
    colors: Float[np.ndarray, "n 3"],
    entries: Integer[np.ndarray, " entries"],
    left: int,
    top: int,
    d_pixels: Float[np.ndarray, "rows lanes"],
    transmittance: Float[np.ndarray, "blocks lanes"],
    alphas: Float[np.ndarray, "count lanes"],
    d_entries: Float[np.ndarray, "entries 9"],
) -> None:
    """Write `d_entries` from front to back, given the results of `_blend_tile` and `_differentiate_loss`."""
    transmittance[:] = 1
    alpha_index = 0
    for rank in range(len(entries)):
        i = entries[rank]
        tile_dx, tile_dy, first_row, end_row, first_column, end_column = compute_footprint(splats, i, left, top)
        red, green, blue = colors[i, 0], colors[i, 1], colors[i, 2]
        # The moments of `d_power` over the splat's pixels, up to second order in dx and dy.
        m = m_x = m_y = m_xx = m_xy = m_yy = d_red = d_green = d_blue = broadcast_lanes(0)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                block = row * BLOCKS_PER_ROW + column
                pixel_row = block * _CHANNEL_COUNT
                alpha, incoming = load_lanes(alphas, alpha_index), load_lanes(transmittance, block)
                alpha_index += 1
                weight = alpha * incoming
                store_lanes(transmittance, block, incoming - weight + _MIN_TRANSMITTANCE)
                term_red = weight * load_lanes(d_pixels, pixel_row)
                term_green = weight * load_lanes(d_pixels, pixel_row + 1)
                term_blue = weight * load_lanes(d_pixels, pixel_row + 2)
                d_red, d_green, d_blue = d_red + term_red, d_green + term_green, d_blue + term_blue
                own_loss = red * term_red + green * term_green + blue * term_blue
                loss_behind = load_lanes(d_pixels, pixel_row + _ALPHA) - own_loss
                store_lanes(d_pixels, pixel_row + _ALPHA, loss_behind)
                d_power = alpha * loss_behind / (1 - alpha) - own_loss
                dx, dy = tile_dx - column * BLOCK_SIZE, tile_dy - row * BLOCK_SIZE
                term_x, term_y = d_power * dx, d_power * dy
                m, m_x, m_y = m + d_power, m_x + term_x, m_y + term_y
                m_xx, m_xy, m_yy = m_xx + term_x * dx, m_xy + term_x * dy, m_yy + term_y * dy
        sum_x, sum_y = sum_lanes(m_x), sum_lanes(m_y)
        d_entries[rank, X] = splats[i, XX] * sum_x + splats[i, XY] * sum_y
        d_entries[rank, Y] = splats[i, XY] * sum_x + splats[i, YY] * sum_y
        d_entries[rank, XX] = f32(0.5) * sum_lanes(m_xx)
        d_entries[rank, XY] = sum_lanes(m_xy)
        d_entries[rank, YY] = f32(0.5) * sum_lanes(m_yy)
        d_entries[rank, OPACITY] = -sum_lanes(m) / max(splats[i, OPACITY], MIN_ALPHA)
        d_entries[rank, FIRST_FEATURE_COLUMN] = sum_lanes(d_red)
        d_entries[rank, FIRST_FEATURE_COLUMN + 1] = sum_lanes(d_green)
        d_entries[rank, FIRST_FEATURE_COLUMN + 2] = sum_lanes(d_blue)
