"""Read and write the PLY layout that 3D Gaussian Splatting introduced and that every splat viewer supports."""

import io
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from plyfile import PlyData, PlyElement
from torch import Tensor

from splatwear.formats.ply import read_ply_header
from splatwear.gaussians.gaussians import Gaussians

# The spherical harmonic of degree 0, 1 / (2 sqrt(pi)): color = 0.5 + SH_C0 * coefficient.
SH_C0 = 0.28209479177387814
# Some viewers require the coefficients of degrees 1 to 3, so they are written as zeros.
_HIGHER_DEGREE_COEFFICIENT_COUNT = 45
_PROPERTY_NAMES = (
    *("x", "y", "z", "nx", "ny", "nz"),
    *(f"f_dc_{index}" for index in range(3)),
    *(f"f_rest_{index}" for index in range(_HIGHER_DEGREE_COEFFICIENT_COUNT)),
    "opacity",
    *(f"scale_{index}" for index in range(3)),
    *(f"rot_{index}" for index in range(4)),
)


def is_splat_ply(path: Path) -> bool:
    """Return whether the header of the PLY file at `path` declares Gaussians, compressed or not."""
    return any(line.split()[-1:] in (["f_dc_0"], ["packed_position"]) for line in read_ply_header(path))


def read_splat_ply(path: Path) -> Gaussians:
    """Parse the uncompressed splat PLY at `path`, without the validation that `read_splats` adds."""
    rows = PlyData.read(path)["vertex"].data
    if "packed_position" in rows.dtype.names:
        raise ValueError("compressed splat PLY is not supported")

    def stack_columns(*names: str) -> Float[Tensor, "n c"]:
        return torch.from_numpy(np.stack([rows[name] for name in names], 1).astype(np.float32))

    scales = stack_columns(*(f"scale_{axis}" for axis in range(3) if f"scale_{axis}" in rows.dtype.names)).exp()
    # 2D Gaussian splatting stores only two scales.
    default_thickness = scales.amin(1, keepdim=True) / 20
    return Gaussians(
        means=stack_columns("x", "y", "z"),
        quats=stack_columns("rot_0", "rot_1", "rot_2", "rot_3"),
        scales=torch.cat([scales, default_thickness], 1)[:, :3],
        opacities=stack_columns("opacity")[:, 0].sigmoid(),
        colors=0.5 + SH_C0 * stack_columns("f_dc_0", "f_dc_1", "f_dc_2"),
    )


def encode_splat_ply(gaussians: Gaussians) -> bytes:
    """Serialize `gaussians` as a binary little-endian splat PLY file."""
    gaussians = gaussians.to("cpu")
    columns = [
        gaussians.means,
        torch.zeros_like(gaussians.means),
        (gaussians.colors - 0.5) / SH_C0,
        torch.zeros(len(gaussians), _HIGHER_DEGREE_COEFFICIENT_COUNT),
        gaussians.opacities.logit(1e-6)[:, None],
        gaussians.scales.clamp_min(1e-9).log(),
        F.normalize(gaussians.quats),
    ]
    rows = torch.cat(columns, 1).detach().float().numpy().view([(name, "f4") for name in _PROPERTY_NAMES])[:, 0]
    buffer = io.BytesIO()
    PlyData([PlyElement.describe(rows, "vertex")], byte_order="<").write(buffer)
    return buffer.getvalue()
