"""3x3 convolutions with a quarter of the multiplications, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

PyTorch's direct CPU convolutions already reach the throughput of a matrix product, so only fewer multiplications can
be faster. Each 4x4 output tile depends on a 6x6 input patch. In the paper's notation, a patch d and a filter g give the
tile A^T [(G g G^T) * (B^T d B)] A. Summed over channels, the elementwise product becomes 36 matrix products.
"""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from splatwear.utils.numba_threads import compile_parallel

_TILE_SIZE = 4
_PATCH_SIZE = 6
_TILES_PER_CHUNK = 256
# Below these limits, transforming the features or the filters costs as much as the multiplications save.
_MIN_TILE_COUNT = 48
_MIN_FROZEN_CHANNELS = 64
_MIN_TRAINABLE_CHANNELS = 32  # Lower, because the direct weight gradient is slow with few channels.
# With AVX-512, direct convolutions are more than twice as fast, and the transforms cost at least what they save.
_IS_ENABLED = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _create_vandermonde_matrix(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at five points with low fp32 rounding error, and at infinity."""
    finite_rows = np.vander([0, 1, -1, 0.5, -2], coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


# B^T, of shape (6, 6).
_INPUT_TRANSFORM = np.linalg.inv(_create_vandermonde_matrix(_PATCH_SIZE)).T.astype(np.float32, order="C")
# A, padded with zero columns from (6, 4) to (6, 6).
_OUTPUT_TRANSFORM = np.pad(_create_vandermonde_matrix(_TILE_SIZE), ((0, 0), (0, 2))).astype(np.float32)
# The Kronecker product of G with itself, of shape (36, 9), which transforms a flattened filter.
_FILTER_TRANSFORM = np.kron(_create_vandermonde_matrix(3), _create_vandermonde_matrix(3)).astype(np.float32)


def convolve_same(
    features: Float[Tensor, "batch c h w"], weight: Float[Tensor, "out c k k"], bias: Float[Tensor, " out"] | None
) -> Float[Tensor, "batch out h w"]:
    """Convolve `features` with `weight` and add `bias`, with stride 1 and zero padding that preserves the size.

    Winograd's algorithm is used for large enough 3x3 convolutions in eager fp32 on an AVX2 CPU, and `F.conv2d`
    otherwise. Half precision is too inaccurate for the transforms.
    """
    if (
        _IS_ENABLED
        and not torch.compiler.is_compiling()
        and features.is_cpu
        and features.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and weight.shape[2:] == (3, 3)
        and min(weight.shape[:2]) >= (_MIN_TRAINABLE_CHANNELS if weight.requires_grad else _MIN_FROZEN_CHANNELS)
        and features.numel() >= weight.shape[1] * _MIN_TILE_COUNT * _TILE_SIZE**2
    ):
        output = _WinogradConvolution.apply(features, weight)
        return output if bias is None else output.add_(bias[:, None, None])
    return F.conv2d(features, weight, bias, padding=weight.shape[2] // 2)


def use_winograd(network: nn.Module) -> None:
    """Replace each dense, size-preserving 3x3 `nn.Conv2d` inside `network` with a layer that calls `convolve_same`.

    The parameters and state-dict names are unchanged.
    """
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Conv2d and _is_supported(layer):
            replacement = _WinogradConv2d(layer.in_channels, layer.out_channels, 3, padding=1, device="meta")
            replacement.weight = layer.weight
            replacement.bias = layer.bias
            network.set_submodule(name, replacement.train(layer.training))


def _is_supported(layer: nn.Conv2d) -> bool:
    return (
        layer.kernel_size == (3, 3)
        and layer.stride == layer.padding == layer.dilation == (1, 1)
        and layer.groups == 1
        and layer.padding_mode == "zeros"
    )


class _WinogradConv2d(nn.Conv2d):
    """It must keep `nn.Conv2d`'s constructor, because peft creates a LoRA's factors with the base layer's class."""

    def forward(self, features: Float[Tensor, "batch c h w"]) -> Float[Tensor, "batch out h w"]:
        return convolve_same(features, self.weight, self.bias)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(features if ctx.needs_input_grad[1] else None, weight)
        return _convolve_tiles(features, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        features, weight = ctx.saved_tensors
        grad_features = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_features = _convolve_tiles(grad_output, weight, transposed=True)
        if ctx.needs_input_grad[1]:
            grad_filters = weight.new_zeros(_PATCH_SIZE**2, *weight.shape[:2])
            patch_chunks = _iterate_transformed_chunks(features, _INPUT_TRANSFORM, padding=1)
            grad_chunks = _iterate_transformed_chunks(grad_output, _OUTPUT_TRANSFORM, padding=0)
            for (_, patches), (_, grad_tiles) in zip(patch_chunks, grad_chunks, strict=True):
                grad_filters.baddbmm_(grad_tiles.mT, patches)
            grad_weight = (torch.from_numpy(_FILTER_TRANSFORM).T @ grad_filters.flatten(1)).T.view(weight.shape)
        return grad_features, grad_weight


def _convolve_tiles(
    features: Float[Tensor, "batch _c h w"], weight: Float[Tensor, "out c 3 3"], transposed: bool = False
) -> Float[Tensor, "batch _out h w"]:
    """Convolve without a bias. `transposed` rotates the filters by 180 degrees and swaps input and output channels."""
    transform = torch.from_numpy(_FILTER_TRANSFORM)
    taps = weight.flatten(2).mT
    filters = torch.bmm((transform.flip(1) if transposed else transform).expand(len(taps), -1, -1), taps)
    filters = filters.transpose(0, 1) if transposed else filters.permute(1, 2, 0)
    out_channels = filters.shape[2]
    shape = len(features), out_channels, *features.shape[2:]
    output = torch.empty(shape, dtype=torch.float32, memory_format=torch.channels_last)
    buffer = features.new_empty(_PATCH_SIZE**2 * _TILES_PER_CHUNK * out_channels)
    for first_tile, patches in _iterate_transformed_chunks(features, _INPUT_TRANSFORM, padding=1):
        products = torch.bmm(patches, filters, out=_view_as_chunk(buffer, patches.shape[1], out_channels))
        _write_output_tiles(products.numpy(), _OUTPUT_TRANSFORM.T.copy(), first_tile, output.movedim(1, -1).numpy())
    return output


def _iterate_transformed_chunks(
    features: Float[Tensor, "batch c h w"], transform: np.ndarray, padding: int
) -> Iterator[tuple[int, Float[Tensor, "36 tiles c"]]]:
    """Yield the index of each chunk's first tile, and its transformed patches.

    Each chunk overwrites the previous one, so that their shared buffer stays in the CPU cache.
    """
    pixels = features.detach().movedim(1, -1).contiguous()
    batch_size, height, width, channels = pixels.shape
    tile_count = batch_size * -(-height // _TILE_SIZE) * -(-width // _TILE_SIZE)
    buffer = pixels.new_empty(_PATCH_SIZE**2 * _TILES_PER_CHUNK * channels)
    for first_tile in range(0, tile_count, _TILES_PER_CHUNK):
        chunk = _view_as_chunk(buffer, min(_TILES_PER_CHUNK, tile_count - first_tile), channels)
        _transform_patches(pixels.numpy(), transform, padding, first_tile, chunk.numpy())
        yield first_tile, chunk


def _view_as_chunk(buffer: Float[Tensor, " n"], tile_count: int, channels: int) -> Float[Tensor, "36 tiles c"]:
    return buffer[: _PATCH_SIZE**2 * tile_count * channels].view(-1, tile_count, channels)


@numba.njit(inline="always")
def _locate_tile(tile: int, pixels: np.ndarray) -> tuple[int, int, int]:
    """Return the batch index, top row and left column of a tile in `pixels`, of shape (batch, h, w, c)."""
    rows = -(-pixels.shape[1] // _TILE_SIZE)
    columns = -(-pixels.shape[2] // _TILE_SIZE)
    return tile // (rows * columns), tile // columns % rows * _TILE_SIZE, tile % columns * _TILE_SIZE


@numba.njit(fastmath={"contract"}, cache=True)
def _combine_rows(weights: np.ndarray, rows: np.ndarray, output: np.ndarray, start: int = 0) -> None:
    """Set `output` to `weights @ rows[:, start : start + len(output)]`, for six rows.

    The sum is unrolled so that the weights stay in registers and the loop is vectorized.
    """
    w0, w1, w2, w3, w4, w5 = weights[0], weights[1], weights[2], weights[3], weights[4], weights[5]
    r0, r1, r2 = rows[0, start:], rows[1, start:], rows[2, start:]
    r3, r4, r5 = rows[3, start:], rows[4, start:], rows[5, start:]
    for i in range(len(output)):
        output[i] = w0 * r0[i] + w1 * r1[i] + w2 * r2[i] + w3 * r3[i] + w4 * r4[i] + w5 * r5[i]


@compile_parallel()
def _transform_patches(
    pixels: np.ndarray, transform: np.ndarray, padding: int, first_tile: int, chunk: np.ndarray
) -> None:
    """Write `transform @ patch @ transform.T` for consecutive tiles to `chunk`, of shape (36, tiles, c).

    A patch starts `padding` pixels above and left of its tile, and is zero outside `pixels`, of shape (batch, h, w, c).
    """
    _, height, width, channels = pixels.shape
    for tile in numba.prange(chunk.shape[1]):
        batch_index, top, left = _locate_tile(first_tile + np.int64(tile), pixels)
        top, left = top - padding, left - padding
        patch = np.zeros((_PATCH_SIZE, _PATCH_SIZE * channels), np.float32)
        row = np.empty((_PATCH_SIZE, channels), np.float32)
        start, stop = max(left, 0), min(left + _PATCH_SIZE, width)
        for y in range(max(top, 0), min(top + _PATCH_SIZE, height)):
            source = pixels[batch_index, y, start:stop].ravel()
            target = patch[y - top, (start - left) * channels :]
            for i in range(len(source)):
                target[i] = source[i]
        for y in range(_PATCH_SIZE):
            _combine_rows(transform[y], patch, row.ravel())
            for x in range(_PATCH_SIZE):
                _combine_rows(transform[x], row, chunk[_PATCH_SIZE * y + x, tile])


@compile_parallel()
def _write_output_tiles(chunk: np.ndarray, transform: np.ndarray, first_tile: int, pixels: np.ndarray) -> None:
    """Apply `transform` (A^T) to both axes of each tile in `chunk`, and write the 4x4 results to `pixels`.

    `chunk` has shape (36, tiles, c), and `pixels` has shape (batch, h, w, c).
    """
    _, height, width, channels = pixels.shape
    rows = chunk.reshape(_PATCH_SIZE, _PATCH_SIZE, -1)
    for tile in numba.prange(chunk.shape[1]):
        batch_index, top, left = _locate_tile(first_tile + np.int64(tile), pixels)
        columns = np.empty((_TILE_SIZE, _PATCH_SIZE, channels), np.float32)
        for y in range(_PATCH_SIZE):
            for x in range(_TILE_SIZE):
                _combine_rows(transform[x], rows[y], columns[x, y], np.int64(tile) * channels)
        for y in range(min(_TILE_SIZE, height - top)):
            for x in range(min(_TILE_SIZE, width - left)):
                _combine_rows(transform[y], columns[x], pixels[batch_index, top + y, left + x])
