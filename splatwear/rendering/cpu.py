"""Rasterization of Gaussians on the CPU, with the Numba kernels wrapped in one autograd function."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.rendering import blending, projection
from splatwear.rendering.tiles import sort_into_tiles


def rasterize_on_cpu(
    gaussians: Gaussians,
    features: Float[Tensor, "n channels"],
    camera: Camera,
    blur_variance: float = projection.BLUR_VARIANCE,
) -> tuple[Float[Tensor, "channels h w"], Float[Tensor, "1 h w"]]:
    """Return the alpha-weighted sums of the per-Gaussian `features`, and the alpha, as seen from `camera`.

    The tensors must be float32 and on the CPU. `gaussians.colors` is not used. `blur_variance` is in square pixels.
    """
    geometry = gaussians.means, gaussians.quats, gaussians.scales
    return _Rasterize.apply(*geometry, gaussians.opacities, features, camera, blur_variance)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().numpy()


class _Rasterize(torch.autograd.Function):
    """Projection, tile sorting and blending, with gradients for all tensor inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        means: Tensor,
        quats: Tensor,
        scales: Tensor,
        opacities: Tensor,
        features: Tensor,
        camera: Camera,
        blur_variance: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(means, quats, scales, features)
        ctx.camera = (_to_numpy(camera.world_to_camera), _to_numpy(camera.intrinsics), camera.width, camera.height)
        arrays = map(_to_numpy, (means, quats, scales, opacities))
        ctx.splats, depths = projection.project_gaussians(*arrays, *ctx.camera, np.float32(blur_variance))
        ctx.splat_indices, ctx.tile_offsets = sort_into_tiles(ctx.splats, depths, camera.width, camera.height)
        sums, alpha, ctx.blend_state = blending.blend_splats(
            ctx.splats, _to_numpy(features), ctx.splat_indices, ctx.tile_offsets, camera.width, camera.height
        )
        return torch.from_numpy(sums), torch.from_numpy(alpha)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sums: Tensor, d_alpha: Tensor) -> tuple[Tensor | None, ...]:
        means, quats, scales, features = map(_to_numpy, ctx.saved_tensors)
        d_outputs = _to_numpy(d_sums), _to_numpy(d_alpha)
        d_splats, d_features = blending.blend_splats_backward(
            ctx.splats, features, ctx.splat_indices, ctx.tile_offsets, ctx.blend_state, *d_outputs
        )
        d_geometry = projection.project_gaussians_backward(means, quats, scales, *ctx.camera, ctx.splats, d_splats)
        return *map(torch.from_numpy, (*d_geometry, d_splats[:, projection.OPACITY], d_features)), None, None
