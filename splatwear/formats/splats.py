"""Read Gaussian splats from any supported format, selected by the file's suffix."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from splatwear.formats.limits import check_file_limits
from splatwear.formats.splat_binary import read_splat_binary
from splatwear.formats.splat_ply import is_splat_ply, read_splat_ply
from splatwear.formats.spz import read_spz
from splatwear.gaussians.gaussians import Gaussians
from splatwear.utils.errors import SplatwearError, wrap_read_errors
from splatwear.utils.files import check_file_exists

_READERS = {".ply": read_splat_ply, ".splat": read_splat_binary, ".spz": read_spz}
SPLAT_SUFFIXES = tuple(_READERS)


def contains_splats(path: Path) -> bool:
    """Return whether `path` is a splat file. A PLY file may also be a mesh, so its header is read."""
    suffix = path.suffix.lower()
    return is_splat_ply(path) if suffix == ".ply" else suffix in SPLAT_SUFFIXES


def read_splats(path: Path) -> Gaussians:
    """Read the PLY, SPZ or `.splat` file at `path`, in the file's own axes and units.

    View-dependent colors are reduced to their mean. Gaussians with a non-finite value or a zero quaternion are dropped.
    """
    check_file_exists(path)
    with wrap_read_errors(path):
        check_file_limits(path)
        gaussians = _READERS[path.suffix.lower()](path)
    if len(gaussians) == 0:
        raise SplatwearError(f"{path} contains no Gaussians. Export it again.")
    # Trained models often contain a few Gaussians that have diverged.
    values = torch.cat([tensor.reshape(len(gaussians), -1) for tensor in gaussians.tensors().values()], 1)
    gaussians = gaussians[values.isfinite().all(1) & gaussians.quats.any(1)]
    return replace(gaussians, quats=F.normalize(gaussians.quats), colors=gaussians.colors.clamp(0, 1))
