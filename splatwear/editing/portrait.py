"""The head-and-neck crop that is SeamFix's input, and the mask of what SeamFix may change (AvatarMix, Sec. 3.3)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import HEAD, Part, is_part_in
from splatwear.body.skeleton import JOINT
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import batch_views, render_views

_NECK_SKIN_RADIUS_METERS = 0.15  # Torso skin within this distance of the neck joint counts as neck.
_COLLAR_MARGIN_METERS = 0.008
_DILATION_FRACTION = 3 / 200  # Of the image width. The paper's code dilates by 3 pixels in crops of about 200.


class Portrait(NamedTuple):
    """A render of the head and neck, RGB in [0, 1], with masks of the torso skin (`neck`) and the hair."""

    rgb: Float[Tensor, "3 h w"]
    neck: Bool[Tensor, "1 h w"]
    hair: Bool[Tensor, "1 h w"]

    def compute_seam_mask(self) -> Bool[Tensor, "1 h w"]:
        """Return the union of the hair mask and the neck mask, which is dilated to include the collar's edge."""
        radius = max(1, round(_DILATION_FRACTION * self.rgb.shape[2]))
        return self.hair | (F.max_pool2d(self.neck.float(), 2 * radius + 1, 1, radius) > 0)


def list_view_angles(count: int) -> list[tuple[float, float]]:
    """Return `count` (yaw, pitch) pairs in degrees. Yaws are evenly spaced, and pitches cycle over 0, 20, 0, -20."""
    return [(360 * index / count, (0, 20, 0, -20)[index % 4]) for index in range(count)]


def create_portrait_camera(avatar: Avatar, yaw: float, pitch: float, size: int) -> Camera:
    """Crop a full-body camera to a square around the head and the neck, which is padded by 1/4 of the head's height.

    Args:
        avatar: The avatar to frame.
        yaw: Azimuth of the camera, in degrees.
        pitch: Elevation of the camera, in degrees.
        size: Image width and height in pixels.
    """
    camera = fit_camera_to_points(avatar.mesh.vertices, yaw, pitch, 1024)
    means, parts = avatar.gaussians.means, avatar.gaussian_parts
    joints = avatar.joints[[JOINT["head"], JOINT["neck"]]]
    on_neck = (parts == Part.TORSO_SKIN) & ((means - joints[1]).norm(dim=1) < _NECK_SKIN_RADIUS_METERS)
    head_pixels, neck_pixels = (
        camera.project(torch.cat([joints, means[mask]]))[:, :2] for mask in (is_part_in(parts, *HEAD), on_neck)
    )
    margin = (head_pixels[:, 1].max() - head_pixels[:, 1].min()) / 4
    box_min, box_max = torch.cat([head_pixels, neck_pixels - margin, neck_pixels + margin]).aminmax(dim=0)
    crop_size = int((box_max - box_min).max()) + 2
    left, top = ((box_min + box_max - crop_size) / 2).round().int().tolist()
    return camera.cropped(left, top, crop_size, crop_size).resized(size, size)


def render_portraits(avatar: Avatar, cameras: Sequence[Camera]) -> Iterator[Portrait]:
    """Yield a portrait of `avatar`, on the CPU, for each of `cameras`, which must have the same image size."""
    device = get_render_device()
    gaussians, parts = avatar.gaussians.to(device), avatar.gaussian_parts.to(device)
    labels = torch.stack([parts == Part.TORSO_SKIN, parts == Part.HAIR], 1).float()
    for batch in batch_views(gaussians, cameras):
        images = render_views(gaussians, cameras[batch], labels=labels)
        for rgb, masks in zip(images.rgb.cpu(), (images.labels > 0.5).cpu(), strict=True):
            yield Portrait(rgb, *masks.split(1))


def paste_feathered(refined: Float[Tensor, "3 h w"], portrait: Portrait) -> Float[Tensor, "3 h w"]:
    """Blend `refined` into `portrait` inside its seam mask. Every pixel outside the mask is unchanged."""
    return portrait.rgb.lerp(refined, feather_mask(portrait.compute_seam_mask()))


def feather_mask(mask: Bool[Tensor, "1 h w"]) -> Float[Tensor, "1 h w"]:
    """Return weights that are 1 in the interior of `mask`, decrease toward its edge and are exactly 0 outside it."""
    radius = max(1, round(_DILATION_FRACTION * mask.shape[2] / 2))
    blurred = F.avg_pool2d(mask.float(), 2 * radius + 1, 1, radius, count_include_pad=False)
    return (2 * blurred - 1).clamp(0, 1) * mask


def select_seam_gaussians(avatar: Avatar) -> Bool[Tensor, " n"]:
    """Return a mask of the Gaussians of `avatar` in the seam region: hair, neck and collar edge, but never the face."""
    means, parts = avatar.gaussians.means, avatar.gaussian_parts
    neck_distances = (means - avatar.joints[JOINT["neck"]]).norm(dim=1)
    on_neck = (parts == Part.TORSO_SKIN) & (neck_distances < _NECK_SKIN_RADIUS_METERS)
    near_neck = compute_nearest_distance(means[on_neck], means, _COLLAR_MARGIN_METERS).isfinite()
    return (parts == Part.HAIR) | (near_neck & (parts != Part.FACE))
