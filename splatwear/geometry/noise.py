"""Smooth random vector fields."""

import torch
from jaxtyping import Float
from torch import Tensor

_WAVE_COUNT = 12


def sample_smooth_noise(
    points: Float[Tensor, "n 3"], wavelength: float, generator: torch.Generator
) -> Float[Tensor, "n 3"]:
    """Evaluate a sum of random plane waves, with a variance of about 1 in each channel.

    Args:
        points: The positions at which to evaluate the field.
        wavelength: The typical wavelength, in the units of `points`.
        generator: The source of the waves' frequencies, phases and amplitudes.
    """
    frequencies = torch.randn(3, _WAVE_COUNT, generator=generator) * 2 * torch.pi / (wavelength * 3**0.5)
    phases = torch.rand(_WAVE_COUNT, generator=generator) * 2 * torch.pi
    amplitudes = torch.randn(_WAVE_COUNT, 3, generator=generator)
    return (points @ frequencies + phases).sin() @ amplitudes * (2 / _WAVE_COUNT) ** 0.5
