"""Ramps, piecewise-linear curves and seeded noise for procedural geometry and textures."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_LATTICE_SIZE = 16


def compute_ramp(values: Float[Tensor, "*shape"], start: float, end: float) -> Float[Tensor, "*shape"]:
    """Apply a smoothstep to `values` that is 0 at `start` and 1 at `end`. `end` may be less than `start`."""
    fractions = ((values - start) / (end - start)).clamp(0, 1)
    return fractions * fractions * (3 - 2 * fractions)


def interpolate_knots(values: Float[Tensor, "*shape"], knots: dict[float, float]) -> Float[Tensor, "*shape"]:
    """Evaluate a piecewise-linear function at `values`. It is constant beyond `knots`, which map ascending x to y."""
    xs, ys = values.new_tensor(list(knots)), values.new_tensor(list(knots.values()))
    fractions = ((values[..., None] - xs[:-1]) / xs.diff()).clamp(0, 1)
    return ys[0] + fractions @ ys.diff()


def sample_value_noise(points: Float[Tensor, "n 3"], seed: int) -> Float[Tensor, " n"]:
    """Evaluate smooth value noise in [-1, 1] at `points`. Its lattice has unit spacing and depends only on `seed`."""
    lattice = torch.rand(1, 1, *[_LATTICE_SIZE] * 3, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    eased_points = points.floor() + compute_ramp(points - points.floor(), 0, 1)
    grid = (eased_points * 2 / (_LATTICE_SIZE - 1)).view(1, 1, 1, -1, 3) + 1 / (_LATTICE_SIZE - 1)
    return F.grid_sample(lattice, grid, padding_mode="reflection", align_corners=True).flatten()


def create_noise_tile(size: tuple[int, int], cell_counts: tuple[int, int], seed: int) -> Float[Tensor, "h w"]:
    """Create a seamlessly repeating noise image with a standard deviation of about 1.

    Args:
        size: The height and width in pixels.
        cell_counts: The number of rows and columns of independent random values.
        seed: The random seed.
    """
    lattice = torch.randn(1, 1, *cell_counts, generator=torch.Generator().manual_seed(seed))
    wrapped = F.pad(lattice, (0, 1, 0, 1), mode="circular")
    upsampled = F.interpolate(wrapped, (size[0] + 1, size[1] + 1), mode="bilinear", align_corners=True)
    return upsampled[0, 0, :-1, :-1] * 1.4
