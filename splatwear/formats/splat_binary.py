"""Read `.splat` files, which have no header and one fixed-size record per Gaussian."""

from pathlib import Path

import numpy as np
import torch

from splatwear.gaussians.gaussians import Gaussians

# Position and scale as three float32 values each, then RGBA and a wxyz quaternion as four bytes each.
SPLAT_RECORD_BYTES = 32


def read_splat_binary(path: Path) -> Gaussians:
    """Parse the `.splat` file at `path`, without the validation that `read_splats` adds."""
    records = torch.from_numpy(np.fromfile(path, np.uint8).reshape(-1, SPLAT_RECORD_BYTES))
    floats = records[:, :24].contiguous().view(torch.float32)
    return Gaussians(
        means=floats[:, :3],
        quats=records[:, 28:] / 128 - 1,
        scales=floats[:, 3:],
        opacities=records[:, 27] / 255,
        colors=records[:, 24:27] / 255,
    )
