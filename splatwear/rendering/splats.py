"""The differentiable Gaussian renderer, which dispatches to gsplat on CUDA and to Numba elsewhere."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.rendering.cpu import rasterize_on_cpu
from splatwear.rendering.cuda import find_gsplat_error, rasterize_with_gsplat
from splatwear.rendering.projection import BLUR_VARIANCE

Color = Float[Tensor, "3"] | Sequence[float]
_SUPERSAMPLED_SIZE_PIXELS = 1024
# Gaussians that were fitted to close views, unlike those fitted to about 1024 pixels, have at least this fraction
# narrower than this width.
_MIN_FINE_FRACTION = 0.05
_MAX_FINE_WIDTH_METERS = 0.0008
_FINENESS_SAMPLE_COUNT = 4096
_FINE_BLUR_VARIANCE = 0.06  # In square pixels. Averaging the samples is the main low-pass filter.
# Gaussians plus pixels, summed over a batch's views. With gradients, each takes about 150 bytes.
_MAX_BATCH_ELEMENTS = 20_000_000


class Render(NamedTuple):
    """A rendered image, or a batch of them.

    Args:
        rgb: The colors, composited over the background.
        alpha: Each pixel's coverage in [0, 1].
        depth: The alpha-weighted mean depth along the camera's axis, in meters. It is 0 in empty pixels.
        labels: The alpha-weighted sums of the labels. It has no channels if none were passed.
    """

    rgb: Float[Tensor, "*views 3 h w"]
    alpha: Float[Tensor, "*views 1 h w"]
    depth: Float[Tensor, "*views 1 h w"]
    labels: Float[Tensor, "*views classes h w"]

    @classmethod
    def from_sums(
        cls, sums: Float[Tensor, "*views channels h w"], alpha: Float[Tensor, "*views 1 h w"], background: Color | None
    ) -> "Render":
        """Split the alpha-weighted `sums` of color, depth and labels, and composite the color over `background`."""
        rgb, depth, labels = (sums.narrow(-3, *span) for span in ((0, 3), (3, 1), (4, sums.shape[-3] - 4)))
        if background is not None:
            rgb = rgb + (1 - alpha) * torch.as_tensor(background).to(rgb)[:, None, None]
        return cls(rgb, alpha, depth / alpha.clamp_min(1e-6), labels)


def render(
    gaussians: Gaussians,
    camera: Camera,
    background: Color | None = None,
    labels: Float[Tensor, "n classes"] | None = None,
) -> Render:
    """Render Gaussians on their own device, with gsplat on CUDA and Numba elsewhere.

    The result is differentiable with respect to all fields of `gaussians`, `labels` and `background`, but not `camera`.

    Args:
        gaussians: The Gaussians, in world coordinates. They are rendered in float32.
        camera: The viewpoint and image size.
        background: The RGB color behind the Gaussians, in [0, 1]. The default is black.
        labels: Per-Gaussian values to blend in the same way as the colors. One-hot labels sum to `alpha` in each pixel.

    Returns:
        The channel-first images `rgb`, `alpha`, `depth` (in meters) and `labels`.
    """
    sums, alpha = _rasterize_views(gaussians, [camera], labels)
    return Render.from_sums(sums.squeeze(0), alpha.squeeze(0), background)


def render_views(
    gaussians: Gaussians,
    cameras: Sequence[Camera],
    background: Color | None = None,
    labels: Float[Tensor, "n classes"] | None = None,
) -> Render:
    """Render as `render` does, from several cameras of one image size. Each result has a leading view axis.

    On CUDA, each kernel is launched once for all views. `batch_views` splits a long list so that it fits in memory.
    """
    if len(sizes := {(camera.width, camera.height) for camera in cameras}) != 1:
        raise ValueError(f"cameras must contain exactly one image size, got {sorted(sizes)}.")
    return Render.from_sums(*_rasterize_views(gaussians, cameras, labels), background)


def batch_views(gaussians: Gaussians, cameras: Sequence[Camera]) -> list[slice]:
    """Split `cameras` into batches for `render_views`. On the CPU, where batching saves nothing, each has one view."""
    elements_per_view = len(gaussians) + cameras[0].width * cameras[0].height
    batch_size = max(1, _MAX_BATCH_ELEMENTS // elements_per_view) if gaussians.means.is_cuda else 1
    return [slice(start, start + batch_size) for start in range(0, len(cameras), batch_size)]


def _rasterize_views(
    gaussians: Gaussians,
    cameras: Sequence[Camera],
    labels: Float[Tensor, "n classes"] | None,
    blur_variance: float = BLUR_VARIANCE,
) -> tuple[Float[Tensor, "views channels h w"], Float[Tensor, "views 1 h w"]]:
    """Return the alpha-weighted sums of color, depth and `labels`, and the alpha, on the device of `gaussians`."""
    gaussians = Gaussians(*(tensor.float() for tensor in gaussians.tensors().values()))
    cameras = [
        Camera(camera.world_to_camera.detach().float(), camera.intrinsics.detach().float(), camera.width, camera.height)
        for camera in cameras
    ]
    device = gaussians.means.device
    label_features = [] if labels is None else [labels.float()]
    with torch.autocast(device.type, enabled=False):
        if device.type == "cuda" and len(gaussians) > 0 and find_gsplat_error() is None:
            return rasterize_with_gsplat(gaussians, label_features, cameras, blur_variance)
        images = []
        for camera in cameras:
            forward = camera.world_to_camera[2].to(device)
            depths = gaussians.means @ forward[:3] + forward[3]
            features = torch.cat([gaussians.colors, depths[:, None], *label_features], 1)
            images.append(rasterize_on_cpu(gaussians.to("cpu"), features.cpu(), camera, blur_variance))
        # Stacking a single view would copy it.
        sums, alpha = (torch.stack(views) if len(views) > 1 else views[0][None] for views in zip(*images, strict=True))
        return sums.to(device), alpha.to(device)


def render_supersampled(
    gaussians: Gaussians, camera: Camera, background: Color | None = None
) -> Float[Tensor, "3 h w"]:
    """Render RGB at 1024 pixels or more on the longer side, and average it down to the image size of `camera`.

    The rasterizer blurs each splat by about half a pixel, which would dilate the silhouette in a small image, and
    alias fine patterns. Gaussians that resolve such patterns are rendered at 2048 pixels or more, and with less blur.
    The arguments are as in `render`.
    """
    widths = gaussians.scales[:: len(gaussians) // _FINENESS_SAMPLE_COUNT + 1].sort(1).values[:, 1]
    is_fine = (widths < _MAX_FINE_WIDTH_METERS).sum() > _MIN_FINE_FRACTION * len(widths)
    factor = math.ceil((2 if is_fine else 1) * _SUPERSAMPLED_SIZE_PIXELS / max(camera.width, camera.height))
    supersampled_camera = camera.resized(factor * camera.width, factor * camera.height)
    blur_variance = _FINE_BLUR_VARIANCE if is_fine else BLUR_VARIANCE
    sums, alpha = _rasterize_views(gaussians, [supersampled_camera], None, blur_variance)
    return torch.nn.functional.avg_pool2d(Render.from_sums(sums[0], alpha[0], background).rgb, factor)
