"""Pinhole cameras."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole camera with OpenCV axes (x right, y down, z forward) and pixel centers at half-integers.

    Args:
        world_to_camera: Rigid transform from world to camera coordinates, in meters.
        intrinsics: Focal lengths and principal point, in pixels. Skew is ignored.
        width: Image width in pixels.
        height: Image height in pixels.
    """

    world_to_camera: Float[Tensor, "4 4"]
    intrinsics: Float[Tensor, "3 3"]
    width: int
    height: int

    def __post_init__(self) -> None:
        if self.world_to_camera.shape != (4, 4) or self.intrinsics.shape != (3, 3):
            raise ValueError(
                "world_to_camera and intrinsics must have shapes (4, 4) and (3, 3), "
                f"got {tuple(self.world_to_camera.shape)} and {tuple(self.intrinsics.shape)}."
            )
        if self.width < 1 or self.height < 1:
            raise ValueError(f"Camera width and height must be at least 1 pixel, got {self.width}x{self.height}.")

    @classmethod
    def orbit(
        cls,
        centre: Float[Tensor, "3"],
        distance: float,
        yaw: float = 0.0,
        pitch: float = 0.0,
        size: int = 512,
        span: float | None = None,
    ) -> Self:
        """Create a camera with a square image that looks at `centre`.

        Args:
            centre: The look-at point in world coordinates, in meters.
            distance: Distance from the camera to `centre`, in meters.
            yaw: Azimuth in degrees. The camera is on the +Z side at 0 and on the +X side at 90.
            pitch: Elevation in degrees. The camera is above `centre` if it is positive.
            size: Image width and height in pixels.
            span: Width of the field of view at `centre`, in meters. By default, the focal length equals the image
                diagonal.
        """
        yaw, pitch = math.radians(yaw), math.radians(pitch)
        forward = -torch.tensor([math.sin(yaw) * math.cos(pitch), math.sin(pitch), math.cos(yaw) * math.cos(pitch)])
        right = torch.tensor([math.cos(yaw), 0.0, -math.sin(yaw)])
        world_to_camera = torch.eye(4)
        world_to_camera[:3, :3] = torch.stack([right, torch.linalg.cross(forward, right), forward])
        world_to_camera[:3, 3] = -world_to_camera[:3, :3] @ (centre.cpu() - distance * forward)
        focal_length = size * (math.sqrt(2) if span is None else distance / span)
        intrinsics = torch.tensor([[focal_length, 0.0, size / 2], [0.0, focal_length, size / 2], [0.0, 0.0, 1.0]])
        return cls(world_to_camera, intrinsics, size, size)

    def to_camera(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
        """Transform `points` from world to camera coordinates."""
        world_to_camera = self.world_to_camera.to(points)
        with torch.autocast(points.device.type, enabled=False):
            return points @ world_to_camera[:3, :3].T + world_to_camera[:3, 3]

    def project(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
        """Project world-space `points` to (x in pixels, y in pixels, depth in meters)."""
        camera_points = self.to_camera(points)
        intrinsics = self.intrinsics.to(points)
        depth = camera_points[:, 2:]
        return torch.cat([camera_points[:, :2] / depth * intrinsics.diagonal()[:2] + intrinsics[:2, 2], depth], 1)

    def position(self) -> Float[Tensor, "3"]:
        """Return the camera center in world coordinates, in meters."""
        return -self.world_to_camera[:3, 3] @ self.world_to_camera[:3, :3]

    def holds(self, projected: Float[Tensor, "n 3"]) -> Bool[Tensor, " n"]:
        """Return a mask of the `projected` points (from `project`) that are inside the image, at a positive depth."""
        return (projected > 0).all(1) & (projected[:, 0] < self.width) & (projected[:, 1] < self.height)

    def resized(self, width: int, height: int) -> Self:
        """Return a camera with the same field of view and an image of `width` x `height` pixels."""
        # This method and `cropped` use Python scalars: a tensor would be a blocking upload for a camera on a GPU.
        intrinsics = self.intrinsics.clone()
        intrinsics[0].mul_(width / self.width)
        intrinsics[1].mul_(height / self.height)
        return replace(self, intrinsics=intrinsics, width=width, height=height)

    def cropped(self, left: int, top: int, width: int, height: int) -> Self:
        """Return the camera of the `width` x `height` crop whose top-left corner is pixel (`left`, `top`)."""
        intrinsics = self.intrinsics.clone()
        intrinsics[0, 2].sub_(left)
        intrinsics[1, 2].sub_(top)
        return replace(self, intrinsics=intrinsics, width=width, height=height)


def fit_camera_to_points(points: Float[Tensor, "n 3"], yaw: float = 0.0, pitch: float = 0.0, size: int = 512) -> Camera:
    """Create an orbit camera whose image contains all world-space `points`, at a distance independent of the angles.

    The distance is 1.6 body heights, as in AvatarMix, or more if the bounding sphere requires it. `yaw`, `pitch` and
    `size` are as in `Camera.orbit`.
    """
    low, high = points.aminmax(dim=0)
    center = (low + high) / 2
    # At the default focal length, a sphere fills the image at a distance of 3 radii.
    distance = max(1.6 * float(high[1] - low[1]), 3.05 * float((points - center).norm(dim=1).max()))
    return Camera.orbit(center, distance, yaw, pitch, size)
