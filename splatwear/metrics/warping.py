"""Multi-view consistency: the error after one view is warped onto its neighbor (AvatarMix, B.3, following MEt3R)."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from splatwear.geometry.views import resize_image, sample_image
from splatwear.metrics.crops import CropBox
from splatwear.metrics.mean import MeanScore
from splatwear.utils.errors import wrap_read_errors

# RGB in [0, 1].
RgbImage = Float[Tensor, "3 h w"]
# The (right, down) displacement in pixels from each pixel of one view to its match in the next view.
Flow = Float[Tensor, "2 h w"]

# The resolution at which MEt3R estimates flow.
_FLOW_MAX_SIDE_PIXELS = 256
# A point is visible in the next view if its depth there is within this tolerance of the depth map.
_DEPTH_TOLERANCE_METERS = 0.01
_RAFT_STRIDE_PIXELS = 8
_RAFT_MIN_SIDE_PIXELS = 128


def warp_image(image: Float[Tensor, "c h w"], flow: Flow) -> Float[Tensor, "c h w"]:
    """Warp `image` backward: sample it bilinearly at each pixel's position plus its `flow`."""
    rows, columns = torch.meshgrid(*(torch.arange(side).to(flow) + 0.5 for side in flow.shape[1:]), indexing="ij")
    return sample_image(image, (torch.stack([columns, rows]) + flow).flatten(1).T).T.reshape(-1, *flow.shape[1:])


def _compute_warp_error(
    view: RgbImage, next_view: RgbImage, flow: Flow, mask: Bool[Tensor, "1 h w"]
) -> Float[Tensor, ""]:
    """Return MEt3R's RMSE: the root is taken per pixel, over its three channels, and then averaged over `mask`."""
    return (warp_image(next_view, flow) - view).square().mean(0).sqrt()[mask[0]].mean()


def estimate_tvl1_flow(view: RgbImage, next_view: RgbImage) -> Flow:
    """Estimate the optical flow from `view` to `next_view` with scikit-image's TV-L1, which needs no weights."""
    from skimage.registration import optical_flow_tvl1

    grayscale_pair = (image.detach().float().mean(0).cpu().numpy() for image in (view, next_view))
    return torch.from_numpy(optical_flow_tvl1(*grayscale_pair)).flip(0).to(view)


class Raft(nn.Module):
    """Optical flow estimation with torchvision's `raft_large`, which is one of MEt3R's options.

    Args:
        path: torchvision's checkpoint file for that model.
    """

    def __init__(self, path: Path) -> None:
        from torchvision.models.optical_flow import raft_large

        super().__init__()
        self.network = raft_large().requires_grad_(False).eval()
        with wrap_read_errors(path):
            self.network.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))

    def forward(self, view: RgbImage, next_view: RgbImage) -> Flow:
        """Return the flow from `view` to `next_view`. Both are zero-padded to a size that RAFT supports."""
        height, width = view.shape[1:]
        padded_size = (max(_RAFT_MIN_SIDE_PIXELS, side + -side % _RAFT_STRIDE_PIXELS) for side in (width, height))
        box = CropBox(0, 0, *padded_size)
        pair = (2 * box.crop(image[None]).to(next(self.parameters())) - 1 for image in (view, next_view))
        return box.uncrop(self.network(*pair)[-1][0], height, width).to(view)


class FlowWarpRmse(MeanScore):
    """The warp error with correspondences from optical flow, at a resolution of at most 256 pixels.

    As in MEt3R, pixels that are occluded in the next view are included.

    Args:
        flow: Estimates the flow from its first image to its second.
        **options: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = False

    def __init__(self, flow: Callable[[RgbImage, RgbImage], Flow] = estimate_tvl1_flow, **options: Any) -> None:
        super().__init__(**options)
        self.flow = flow

    def compute_scores(
        self,
        views: Float[Tensor, "batch 3 h w"],
        following: Float[Tensor, "batch 3 h w"],
        person: Bool[Tensor, "batch 1 h w"],
    ) -> Float[Tensor, " batch"]:
        """Return the warp error of each view.

        Args:
            views: RGB images in [0, 1].
            following: The next view of each image.
            person: Foreground masks of `views`, over which the error is averaged.
        """
        size = [round(side * min(1, _FLOW_MAX_SIDE_PIXELS / max(views.shape[2:]))) for side in views.shape[2:]]
        errors = []
        for stacked in torch.cat([views, following, person.to(views)], 1):
            resized = resize_image(stacked, *size)
            view, next_view, mask = CropBox.from_mask(resized[6:] > 0.5, margin=0.05).crop(resized).split(3)
            errors.append(_compute_warp_error(view, next_view, self.flow(view, next_view), mask > 0.5))
        return torch.stack(errors)


class GeometryWarpRmse(MeanScore):
    """The warp error with correspondences from the avatar's geometry, over the pixels visible in both views."""

    higher_is_better = False

    def compute_scores(
        self,
        views: Float[Tensor, "batch 3 h w"],
        following: Float[Tensor, "batch 3 h w"],
        motion: Float[Tensor, "batch 3 h w"],
        following_depth: Float[Tensor, "batch 1 h w"],
    ) -> Float[Tensor, " batch"]:
        """Return the warp error of each view, or NaN if no pixel is visible in both views.

        Args:
            views: RGB images in [0, 1].
            following: The next view of each image.
            motion: For each pixel of `views`, its flow in pixels (two channels) and its depth in the next view.
            following_depth: Depth maps of `following`. All depths are in meters, and 0 on the background.
        """
        errors = []
        for view, next_view, view_motion, next_depth in zip(views, following, motion, following_depth, strict=True):
            flow, expected_depth = view_motion[:2], view_motion[2:]
            depth_error = (warp_image(next_depth, flow) - expected_depth).abs()
            is_covisible = (expected_depth > 0) & (depth_error < _DEPTH_TOLERANCE_METERS)
            errors.append(_compute_warp_error(view, next_view, flow, is_covisible))
        return torch.stack(errors)
