"""Read user-supplied part labels: one per vertex or Gaussian, in the order of the input file."""

from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.utils.errors import SplatwearError, wrap_read_errors
from splatwear.utils.files import check_file_exists, read_text


def read_labels(path: Path, count: int) -> Int[Tensor, " count"]:
    """Read exactly `count` values of `Part` from `path`, an NPY file or a text file with one value per line."""
    check_file_exists(path)
    with wrap_read_errors(path):
        rows = np.load(path) if path.suffix.lower() == ".npy" else np.loadtxt(read_text(path).splitlines())
        labels = torch.tensor(rows.astype(np.float64)).flatten()
    if len(labels) != count:
        raise SplatwearError(f"{path} has {len(labels):,} labels, but the input has {count:,} vertices or Gaussians.")
    if not torch.isin(labels, torch.tensor(list(Part))).all():
        valid_labels = ", ".join(f"{part.value} {part.name.lower()}" for part in Part)
        raise SplatwearError(f"{path} contains invalid part labels. The valid labels are: {valid_labels}.")
    return labels.long()
