"""The tight full-body crop that is FullbodyFix's input (AvatarMix, B.2)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import batch_views, render_views

_MARGIN_FACTOR = 1.02


def create_full_body_camera(avatar: Avatar, yaw: float, pitch: float, width: int, height: int) -> Camera:
    """Create a camera that frames the avatar's bounding box, padded to the image's aspect ratio to avoid distortion.

    Args:
        avatar: The avatar to frame.
        yaw: Azimuth of the camera, in degrees.
        pitch: Elevation of the camera, in degrees.
        width: Image width in pixels.
        height: Image height in pixels.
    """
    camera = fit_camera_to_points(avatar.mesh.vertices, yaw, pitch, 1024)
    box_min, box_max = camera.project(avatar.mesh.vertices)[:, :2].aminmax(dim=0)
    image_size = torch.tensor([width, height])
    zoom = (image_size / (box_max - box_min)).min() / _MARGIN_FACTOR
    intrinsics = camera.intrinsics.clone()
    intrinsics[:2] *= zoom
    intrinsics[:2, 2] += image_size / 2 - zoom * (box_min + box_max) / 2
    return replace(camera, intrinsics=intrinsics, width=width, height=height)


def render_full_body(
    avatar: Avatar, cameras: Sequence[Camera]
) -> Iterator[tuple[Float[Tensor, "3 h w"], Bool[Tensor, "1 h w"]]]:
    """Yield an image of `avatar` and its mask, dilated by one pixel, for each of `cameras`.

    All cameras must have the same image size. The results are on the CPU.
    """
    gaussians = avatar.gaussians.to(get_render_device())
    for batch in batch_views(gaussians, cameras):
        images = render_views(gaussians, cameras[batch])
        yield from zip(images.rgb.cpu(), (F.max_pool2d(images.alpha, 3, 1, 1) > 0.5).cpu(), strict=True)
