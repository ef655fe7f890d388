"""Read and write SPZ files: quantized Gaussians, stored one attribute after another and compressed with gzip."""

import gzip
import struct
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.formats.splat_ply import SH_C0
from splatwear.gaussians.gaussians import Gaussians

_MAGIC = b"NGSP"
# Magic, version, Gaussian count, spherical harmonics degree, fraction bits of positions, and two unused bytes.
_HEADER = struct.Struct("<4sIIBBxx")
# The format multiplies the coefficients of degree 0 by this factor before it quantizes them.
_COLOR_SCALE = 0.15


def read_spz(path: Path) -> Gaussians:
    """Parse the SPZ file of version 2 or 3 at `path`, without the validation that `read_splats` adds."""
    with gzip.open(path) as file:
        magic, version, count, _, fraction_bits = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC or version not in (2, 3):
            raise ValueError("expected an SPZ file of version 2 or 3")
        positions, alphas, colors, scales, rotations = (
            torch.from_numpy(np.frombuffer(file.read(count * width), np.uint8).reshape(count, width).astype(np.int32))
            for width in (9, 1, 3, 3, version + 1)
        )
    # Shifting the three bytes to the top of an int32 preserves the sign of the 24-bit value.
    shifts = torch.tensor([8, 16, 24], dtype=torch.int32)
    fixed_point = (positions.view(count, 3, 3) << shifts).sum(2, dtype=torch.int32)
    return Gaussians(
        means=fixed_point / 2 ** (8 + fraction_bits),
        quats=_unpack_quaternions(rotations, version),
        scales=(scales / 16 - 10).exp(),
        opacities=alphas[:, 0] / 255,
        colors=0.5 + SH_C0 * (colors / 255 - 0.5) / _COLOR_SCALE,
    )


def encode_spz(gaussians: Gaussians) -> bytes:
    """Serialize `gaussians` as SPZ version 3, without view-dependent color.

    SPZ's axes (right, up, back) equal the world axes, so coordinates are not converted.
    """
    gaussians = gaussians.to("cpu")
    # Positions are 24-bit fixed-point numbers, with as many fraction bits as the largest coordinate allows.
    fraction_bits = min(16, 22 - int(gaussians.means.abs().max().clamp_min(1).log2().ceil()))
    fixed_point = (gaussians.means * 2**fraction_bits).round().int()
    columns = [
        fixed_point[..., None] >> torch.tensor([0, 8, 16]) & 255,
        gaussians.opacities * 255,
        ((gaussians.colors - 0.5) / SH_C0 * _COLOR_SCALE + 0.5) * 255,
        (gaussians.scales.log() + 10) * 16,
        _pack_quaternions(gaussians.quats),
    ]
    payload = b"".join(column.detach().round().clamp(0, 255).byte().numpy().tobytes() for column in columns)
    return gzip.compress(_HEADER.pack(_MAGIC, 3, len(gaussians), 0, fraction_bits) + payload, mtime=0)


def _pack_quaternions(quats: Float[Tensor, "n 4"]) -> Int[Tensor, "n 4"]:
    """Encode wxyz quaternions in four bytes each.

    The top 2 bits give the index of the largest component, which is omitted. Each of the other three components has a
    sign bit and a 9-bit magnitude.
    """
    xyzw = F.normalize(quats).roll(-1, 1)
    omitted_index = xyzw.abs().argmax(1, keepdim=True)
    components = (xyzw * xyzw.gather(1, omitted_index).sign())[torch.arange(4) != omitted_index].view(-1, 3)
    fields = (components.abs() * 2**0.5 * 511).round().clamp_max(511).long() | (components < 0).long() << 9
    word = omitted_index << 30 | (fields << torch.tensor([20, 10, 0])).sum(1, keepdim=True)
    return word >> torch.tensor([0, 8, 16, 24]) & 255


def _unpack_quaternions(packed: Int[Tensor, "n bytes"], version: int) -> Float[Tensor, "n 4"]:
    """Decode wxyz quaternions from three stored components. Version 2 omits w, and version 3 the largest one."""
    if version == 2:
        components = packed / 127.5 - 1
        omitted_index = torch.full((len(packed), 1), 3)
    else:
        word = (packed.long() << torch.tensor([0, 8, 16, 24])).sum(1, keepdim=True)
        fields = word >> torch.tensor([20, 10, 0])
        components = (fields & 511) / 511 * 0.5**0.5 * (1 - 2 * (fields >> 9 & 1))
        omitted_index = word >> 30
    xyzw = (1 - components.square().sum(1, keepdim=True)).clamp_min(0).sqrt().repeat(1, 4)
    xyzw[torch.arange(4) != omitted_index] = components.flatten()
    return xyzw.roll(1, 1)
