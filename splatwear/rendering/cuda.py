"""Rasterization of Gaussians on CUDA, with gsplat."""

import math
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.rendering.gsplat_build import load_gsplat_kernels
from splatwear.rendering.projection import BLUR_VARIANCE
from splatwear.utils.device import get_compute_device
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)
_TILE_SIZE = 16  # In pixels.
# gsplat compiles its kernels for a few channel counts. These are among them, and its later versions do not pad.
_CHANNEL_COUNTS = (1, 2, 3, 4, 5, 8, 16, 32)


def get_render_device() -> torch.device:
    """Return the compute device if gsplat runs on it, and the CPU otherwise."""
    device = get_compute_device()
    return device if device.type == "cuda" and find_gsplat_error() is None else torch.device("cpu")


@cache
def find_gsplat_error() -> str | None:
    """Build gsplat's kernels if necessary and render one Gaussian. Return the cause of any failure, or None."""
    ones = torch.ones(1, 4, device=get_compute_device())
    gaussian = Gaussians(0 * ones[:, :3], ones, ones[:, :3], ones[:, 0], ones[:, :3])
    try:
        load_gsplat_kernels()
        rasterize_with_gsplat(gaussian, [], [Camera.orbit(torch.zeros(3), 3.0, size=16)])
    except Exception as error:  # A build for another GPU or driver fails only when a kernel is launched.
        logger.warning(
            f"gsplat is unavailable ({error}). Gaussians are rendered on the CPU; networks still run on the GPU."
        )
        return str(error)
    return None


def rasterize_with_gsplat(
    gaussians: Gaussians,
    labels: Sequence[Float[Tensor, "n classes"]],
    cameras: Sequence[Camera],
    blur_variance: float = BLUR_VARIANCE,
) -> tuple[Float[Tensor, "views channels h w"], Float[Tensor, "views 1 h w"]]:
    """Return the alpha-weighted sums of color, depth and `labels`, and the alpha, for cameras of one image size.

    Calling gsplat's stages directly lets the depths from its projection be blended as one more channel.
    `blur_variance` is in square pixels.
    """
    import gsplat

    view_count = len(cameras)
    size = cameras[0].width, cameras[0].height
    device = gaussians.means.device
    extrinsics = torch.stack([camera.world_to_camera for camera in cameras]).to(device, non_blocking=True)
    intrinsics = torch.stack([camera.intrinsics for camera in cameras]).to(device, non_blocking=True)
    radii, centers, depths, conics, _ = gsplat.fully_fused_projection(
        gaussians.means, None, gaussians.quats, gaussians.scales, extrinsics, intrinsics, *size,
        eps2d=float(blur_variance), opacities=gaussians.opacities,
    )  # fmt: skip
    per_view = (gaussians.colors, depths[..., None], *labels)
    features = torch.cat([values.expand(view_count, -1, -1) for values in per_view], 2)
    opacities = gaussians.opacities.expand(view_count, -1).contiguous()
    tile_counts = [math.ceil(side / _TILE_SIZE) for side in size]
    _, sort_keys, gaussian_indices = gsplat.isect_tiles(centers, radii, depths, _TILE_SIZE, *tile_counts)
    tile_offsets = gsplat.isect_offset_encode(sort_keys, view_count, *tile_counts)

    def blend_channels(channels: Float[Tensor, "views n c"]) -> tuple[Tensor, Tensor]:
        channel_count = channels.shape[2]
        padding = min(count for count in _CHANNEL_COUNTS if count >= channel_count) - channel_count
        channels = F.pad(channels, (0, padding)) if padding else channels
        sums, alpha = gsplat.rasterize_to_pixels(
            centers, conics, channels, opacities, *size, _TILE_SIZE, tile_offsets, gaussian_indices
        )
        return (sums[..., :channel_count] if padding else sums).movedim(3, 1), alpha.movedim(3, 1)

    if features.shape[2] <= _CHANNEL_COUNTS[-1]:
        return blend_channels(features)
    sums, alphas = zip(*map(blend_channels, features.split(_CHANNEL_COUNTS[-1], 2)), strict=True)
    return torch.cat(sums, 1), alphas[0]
