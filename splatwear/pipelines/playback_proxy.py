"""A lower level of detail for the viewer's playback, in which every frame is sent to the browser in full."""

from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar

_CELL_SIZE_METERS = 0.005
# The standard deviation at which one flat Gaussian per cell covers a surface without gaps.
_MIN_SCALE_METERS = 0.6 * _CELL_SIZE_METERS


class PlaybackProxy(NamedTuple):
    """An `avatar` with fewer Gaussians, and the index of the original Gaussian that each of them derives from."""

    avatar: Avatar
    gaussian_indices: Int[Tensor, " n"]


def create_playback_proxy(avatar: Avatar) -> PlaybackProxy:
    """Keep the most opaque Gaussian of `avatar` in each 5 mm cell, widened to cover it and with its mean color."""
    gaussians = avatar.gaussians
    x, y, z = ((gaussians.means - gaussians.means.amin(0)) / _CELL_SIZE_METERS).long().unbind(1)
    _, cells, counts = ((x << 40) | (y << 20) | z).unique(return_inverse=True, return_counts=True)
    by_opacity = gaussians.opacities.argsort()
    by_cell = by_opacity[cells[by_opacity].argsort(stable=True)]
    indices = by_cell[counts.cumsum(0) - 1].sort().values
    weights = gaussians.opacities.clamp_min(1e-6)
    color_sums = torch.zeros(len(counts), 3).index_add(0, cells, weights[:, None] * gaussians.colors)
    colors = (color_sums / cells.bincount(weights)[:, None])[cells[indices]]
    scales = gaussians.scales[indices]
    is_normal_axis = torch.arange(3) == scales.argmin(1, keepdim=True)
    scales = scales.where(is_normal_axis, scales.clamp_min(_MIN_SCALE_METERS))
    is_kept = torch.zeros(len(gaussians), dtype=torch.bool).index_fill(0, indices, True)
    subset = avatar.select_subset(torch.ones(len(avatar.mesh.faces), dtype=torch.bool), is_kept)
    if (dynamics := avatar.dynamics) is not None:
        dynamics = dynamics._replace(nodes=dynamics.nodes[indices], shares=dynamics.shares[indices])
    kept_gaussians = replace(subset.gaussians, scales=scales, colors=colors)
    return PlaybackProxy(replace(subset, gaussians=kept_gaussians, dynamics=dynamics), indices)
