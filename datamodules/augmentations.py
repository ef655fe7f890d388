"""Random artifacts of poorly fitted Gaussians and random colors, for pre-training a backbone to refine renders."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.geometry.noise import sample_smooth_noise

_GRAIN_WAVELENGTHS_METERS = (0.005, 0.01, 0.025)


def add_artifacts(gaussians: Gaussians, camera: Camera, scale: float, generator: torch.Generator) -> Gaussians:
    """Return `gaussians` with a random subset of holes, stains, color specks, needles and floaters.

    The artifacts are dense, because a small network trained on sparse ones learns only the identity function.

    Args:
        gaussians: Artifact-free Gaussians in world coordinates.
        camera: The camera that will render the result. Some holes are cut along its viewing direction.
        scale: Approximate distance between patches of artifacts, in meters.
        generator: Source of all randomness.
    """
    gaussian_count = len(gaussians)
    severity = 1.3 * float(torch.rand((), generator=generator)) ** 0.5

    def sample_uniform(low: float, high: float) -> float:
        return float(torch.empty(()).uniform_(low, high, generator=generator))

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator)

    def sample_patch_weights(points: Float[Tensor, "n 3"], probability: float) -> Float[Tensor, "n 1"]:
        """With `probability`, return weights in [0, 1] at the peaks of a smooth noise field; otherwise zeros."""
        noise = sample_smooth_noise(points, scale * 2 ** sample_uniform(-1.3, 0.7), generator)[:, :1]
        threshold = 2.5 - severity * sample_uniform(0.6, 1)
        return (6 * (noise / noise.std() - threshold)).clamp(0, 1) * (sample_uniform(0, 1) < probability)

    def sample_sparse_mask(max_fraction: float) -> Float[Tensor, "n 1"]:
        """Select a random fraction of the Gaussians, up to `severity * max_fraction`. Half of the masks are empty."""
        quantiles = torch.rand(gaussian_count, 1, generator=generator)
        return (quantiles < severity * sample_uniform(-max_fraction, max_fraction)).float()

    floater_mask = sample_sparse_mask(0.002)
    needle_mask = sample_sparse_mask(0.002)
    means = gaussians.means + sample_normal(gaussian_count, 3) * 0.15 * scale * floater_mask
    quats = gaussians.quats + sample_normal(gaussian_count, 4) * (floater_mask + needle_mask)
    scales = gaussians.scales * (1 + floater_mask + needle_mask * torch.tensor([sample_uniform(2, 6), 0, 0]))
    speck_colors = torch.rand(gaussian_count, 3, generator=generator)
    colors = gaussians.colors.lerp(speck_colors, sample_sparse_mask(0.05))
    for _ in range(2):
        base_color = gaussians.colors[int(sample_uniform(0, gaussian_count - 1))]
        stain_color = base_color * sample_uniform(0, 1.3) + 0.15 * sample_normal(3)
        stain_weights = sample_patch_weights(gaussians.means, 0.6) * sample_uniform(0.5, 1)
        colors = colors.lerp(stain_color.clamp(0, 1), stain_weights)
    # A hole in the near surface exposes the far one. A hole that ignores depth cuts both and exposes the background.
    means_without_depth = camera.to_camera(gaussians.means) * torch.tensor([1.0, 1.0, 0.0])
    keep_mask = sample_patch_weights(gaussians.means, 0.4) + sample_patch_weights(means_without_depth, 0.5) < 0.1
    return replace(gaussians, means=means, quats=quats, scales=scales, colors=colors)[keep_mask[:, 0]]


def randomize_colors(gaussians: Gaussians, generator: torch.Generator) -> Gaussians:
    """Return `gaussians` with a random gamma in each color channel and anisotropic grain, sampled from `generator`.

    This keeps a backbone from learning a palette, and from mistaking texture for an artifact.
    """
    gamma = (0.15 * torch.randn(3, generator=generator) + 0.3 * torch.randn((), generator=generator) - 0.2).exp()
    stretched_means = gaussians.means * (0.7 * torch.randn(3, generator=generator)).exp()
    grain = sum(
        sample_smooth_noise(stretched_means, wavelength, generator)[:, :1] for wavelength in _GRAIN_WAVELENGTHS_METERS
    )
    grain_strength = 0.06 * torch.rand((), generator=generator).square()
    return replace(gaussians, colors=(gaussians.colors**gamma * (1 + grain_strength * grain)).clamp(0, 1))
