"""Conventional Gaussian splatting on a CPU: projection in PyTorch, and compiled scalar loops over 16 px tiles.

The kernels share these arrays:
    splats: (n, 9), the center's x and y in pixels, the inverse covariance's xx, xy and yy, the opacity and RGB.
    boxes: (n, 4), each splat's left, top, right and bottom bounds in pixels. Right and bottom are exclusive.
    tile_splats: The splat indices of every tile, concatenated. Each tile's are sorted front to back.
    tile_starts: (tiles + 1,), the position in `tile_splats` at which each tile starts.
    stop_positions: (height, width), the position in `tile_splats` of the first splat that a saturated pixel skips.
"""

from typing import Any

import numba
import numpy as np
import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

f32: Any = np.float32
_TILE_SIZE = 16
_LOW_PASS_VARIANCE = 0.3  # In square pixels.
_MIN_ALPHA = f32(1 / 255)
_MAX_ALPHA = f32(0.999)
_MIN_TRANSMITTANCE = f32(1e-4)
_MAX_EXPONENT = f32(np.log(255))  # Beyond it, even an opaque splat's alpha is below _MIN_ALPHA.


def render(
    means: Float[Tensor, "n 3"],
    quats: Float[Tensor, "n 4"],
    scales: Float[Tensor, "n 3"],
    opacities: Float[Tensor, " n"],
    colors: Float[Tensor, "n 3"],
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Float[Tensor, "3 3"],
    width: int,
    height: int,
) -> Float[Tensor, "height width 3"]:
    """Render differentiably over black. Nothing is culled, so the whole scene must be in view.

    The arguments are the fields of `Gaussians`, followed by those of `Camera`.
    """
    centers, (xx, xy, yy), depths = project_gaussians(means, quats, scales, world_to_camera, intrinsics)
    conics = torch.stack([yy, -xy, xx], 1) / (xx * yy - xy * xy)[:, None]
    with torch.no_grad():
        radii = (2 * float(_MAX_EXPONENT) * torch.stack([xx, yy], 1)).sqrt()
        corners = (torch.cat([centers - radii, centers + radii], 1) + 0.5).int().clamp_min(0)
        boxes = corners.minimum(corners.new_tensor([width, height] * 2)).numpy()
        tile_splats, tile_starts = _sort_into_tiles(boxes, np.argsort(depths[:, 0].numpy()), width, height)
    splats = torch.cat([centers, conics, opacities[:, None], colors], 1)
    return _AlphaBlend.apply(splats, (boxes, tile_splats, tile_starts, width, height))


def project_gaussians(
    means: Float[Tensor, "n 3"],
    quats: Float[Tensor, "n 4"],
    scales: Float[Tensor, "n 3"],
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Float[Tensor, "3 3"],
) -> tuple[Float[Tensor, "n 2"], tuple[Tensor, Tensor, Tensor], Float[Tensor, "n 1"]]:
    """Return the centers in pixels, the 2D covariances' xx, xy and yy in square pixels, and the depths in meters."""
    rotations = roma.unitquat_to_rotmat(roma.quat_wxyz_to_xyzw(F.normalize(quats)))
    # The x, y and z components of each Gaussian's three scaled axes, in the camera's frame.
    axes_x, axes_y, axes_z = (world_to_camera[:3, :3] @ (rotations * scales[:, None])).unbind(1)
    x, y, z = F.linear(means, world_to_camera[:3, :3], world_to_camera[:3, 3]).split(1, dim=1)
    x, y = x / z, y / z
    scale_x, scale_y = intrinsics[0, 0] / z, intrinsics[1, 1] / z
    projected_x = (axes_x - x * axes_z) * scale_x
    projected_y = (axes_y - y * axes_z) * scale_y
    xx = (projected_x * projected_x).sum(1) + _LOW_PASS_VARIANCE
    xy = (projected_x * projected_y).sum(1)
    yy = (projected_y * projected_y).sum(1) + _LOW_PASS_VARIANCE
    centers = torch.cat([x, y], 1) * intrinsics.diagonal()[:2] + intrinsics[:2, 2]
    return centers, (xx, xy, yy), z


class _AlphaBlend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, splats: Tensor, layout: tuple) -> Tensor:
        ctx.inputs = splats.detach().numpy(), *layout, numba.get_num_threads()
        image, *ctx.state = _blend_forward(*ctx.inputs)
        return torch.from_numpy(image)

    @staticmethod
    def backward(ctx: Any, d_image: Tensor) -> tuple[Tensor, None]:
        thread_gradients = _blend_backward(*ctx.inputs, *ctx.state, d_image.contiguous().numpy())
        return torch.from_numpy(thread_gradients).sum(0), None


@numba.njit(cache=True)
def _sort_into_tiles(boxes: Any, depth_order: Any, width: int, height: int) -> tuple[Any, Any]:
    """Return `tile_splats` and `tile_starts`, by a counting sort."""
    tiles_per_row = -(-width // _TILE_SIZE)
    counts = np.zeros(tiles_per_row * -(-height // _TILE_SIZE), np.int64)
    tile_boxes = np.empty_like(boxes)
    for i in range(len(boxes)):
        for axis in range(2):
            tile_boxes[i, axis] = boxes[i, axis] // _TILE_SIZE
            tile_boxes[i, axis + 2] = -(-boxes[i, axis + 2] // _TILE_SIZE)
        for row in range(tile_boxes[i, 1], tile_boxes[i, 3]):
            for column in range(tile_boxes[i, 0], tile_boxes[i, 2]):
                counts[row * tiles_per_row + column] += 1
    tile_ends = np.cumsum(counts)
    tile_splats = np.empty(tile_ends[-1], np.uint32)
    write_positions = tile_ends - counts
    for i in depth_order:
        for row in range(tile_boxes[i, 1], tile_boxes[i, 3]):
            for tile in range(row * tiles_per_row + tile_boxes[i, 0], row * tiles_per_row + tile_boxes[i, 2]):
                tile_splats[write_positions[tile]] = i
                write_positions[tile] += 1
    return tile_splats, np.append(0, tile_ends)


@numba.njit(forceinline=True, error_model="numpy")
def _intersect_box_with_tile(boxes: Any, i: int, tile: int, width: int) -> tuple[range, range]:
    """Return the pixel rows and columns of `tile` that splat `i`'s box covers."""
    tile_row, tile_column = divmod(tile, -(-width // _TILE_SIZE))
    rows = range(max(boxes[i, 1], tile_row * _TILE_SIZE), min(boxes[i, 3], (tile_row + 1) * _TILE_SIZE))
    columns = range(max(boxes[i, 0], tile_column * _TILE_SIZE), min(boxes[i, 2], (tile_column + 1) * _TILE_SIZE))
    return rows, columns


@numba.njit(parallel=True, fastmath=True, cache=True, error_model="numpy")
def _blend_forward(
    splats: Any, boxes: Any, tile_splats: Any, tile_starts: Any, width: int, height: int, thread_count: int
) -> Any:
    """Blend front to back, and return the image, each pixel's final transmittance and `stop_positions`."""
    image = np.zeros((height, width, 3), f32)
    transmittance = np.ones((height, width), f32)
    stop_positions = np.full((height, width), len(tile_splats), np.int32)
    for thread in numba.prange(thread_count):
        for tile in range(np.int64(thread), len(tile_starts) - 1, thread_count):
            for position in range(tile_starts[tile], tile_starts[tile + 1]):
                i = tile_splats[position]
                x, y, xx, xy, yy = splats[i, 0], splats[i, 1], splats[i, 2], splats[i, 3], splats[i, 4]
                rows, columns = _intersect_box_with_tile(boxes, i, tile, width)
                for row in rows:
                    for column in columns:
                        if position > stop_positions[row, column]:
                            continue
                        dx, dy = x - f32(column) - f32(0.5), y - f32(row) - f32(0.5)
                        exponent = (xx * dx * dx + yy * dy * dy) * f32(0.5) + xy * dx * dy
                        if exponent > _MAX_EXPONENT:
                            continue
                        alpha = min(splats[i, 5] * np.exp(-exponent), _MAX_ALPHA)
                        if alpha < _MIN_ALPHA:
                            continue
                        weight = alpha * transmittance[row, column]
                        if transmittance[row, column] - weight <= _MIN_TRANSMITTANCE:
                            stop_positions[row, column] = position
                            continue
                        transmittance[row, column] -= weight
                        for channel in range(3):
                            image[row, column, channel] += weight * splats[i, 6 + channel]
    return image, transmittance, stop_positions


@numba.njit(parallel=True, fastmath=True, cache=True, error_model="numpy")
def _blend_backward(
    splats: Any,
    boxes: Any,
    tile_splats: Any,
    tile_starts: Any,
    width: int,
    height: int,
    thread_count: int,
    final_transmittance: Any,
    stop_positions: Any,
    d_image: Any,
) -> Any:
    """Traverse back to front, and return each thread's gradient of `splats`, of shape (thread_count, n, 9)."""
    transmittance = final_transmittance.copy()
    # The dot product of `d_image` with the color that the splats behind the current one contribute.
    contribution_behind = np.zeros((height, width), f32)
    gradients = np.zeros((thread_count, len(splats), 9), f32)
    for thread in numba.prange(thread_count):
        for tile in range(np.int64(thread), len(tile_starts) - 1, thread_count):
            for position in range(tile_starts[tile + 1] - 1, tile_starts[tile] - 1, -1):
                i = tile_splats[position]
                x, y, xx, xy, yy = splats[i, 0], splats[i, 1], splats[i, 2], splats[i, 3], splats[i, 4]
                rows, columns = _intersect_box_with_tile(boxes, i, tile, width)
                for row in rows:
                    for column in columns:
                        if position >= stop_positions[row, column]:
                            continue
                        dx, dy = x - f32(column) - f32(0.5), y - f32(row) - f32(0.5)
                        exponent = (xx * dx * dx + yy * dy * dy) * f32(0.5) + xy * dx * dy
                        if exponent > _MAX_EXPONENT:
                            continue
                        falloff = np.exp(-exponent)
                        alpha = min(splats[i, 5] * falloff, _MAX_ALPHA)
                        if alpha < _MIN_ALPHA:
                            continue
                        inverse_transparency = f32(1) / (f32(1) - alpha)
                        transmittance[row, column] = incoming = transmittance[row, column] * inverse_transparency
                        d_weight = f32(0)
                        for channel in range(3):
                            d_weight += splats[i, 6 + channel] * d_image[row, column, channel]
                            gradients[thread, i, 6 + channel] += alpha * incoming * d_image[row, column, channel]
                        d_alpha = d_weight * incoming - contribution_behind[row, column] * inverse_transparency
                        contribution_behind[row, column] += d_weight * alpha * incoming
                        if alpha < _MAX_ALPHA:
                            d_exponent = -alpha * d_alpha
                            gradients[thread, i, 0] += d_exponent * (xx * dx + xy * dy)
                            gradients[thread, i, 1] += d_exponent * (xy * dx + yy * dy)
                            gradients[thread, i, 2] += d_exponent * dx * dx * f32(0.5)
                            gradients[thread, i, 3] += d_exponent * dx * dy
                            gradients[thread, i, 4] += d_exponent * dy * dy * f32(0.5)
                            gradients[thread, i, 5] += d_alpha * falloff
    return gradients
