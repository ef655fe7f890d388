"""Training frames: images of a person with known poses and cameras, and how those poses and cameras are sampled."""

import math
from random import Random
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.body.limbs import compute_limbs
from splatwear.body.rig import Rig
from splatwear.body.skeleton import JOINT
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.geometry.views import View
from splatwear.rendering.splats import render

Box = tuple[int, int, int, int]  # Left, top, width and height, in pixels.
RING_FRAME_COUNT = 12  # The first frames of a training set, which show one pose from a ring of cameras.
_GOLDEN_ANGLE_DEGREES = 137.508


class Frame(NamedTuple):
    """An image of a person, with its pose and camera. The field names are keys in shard files.

    Args:
        rgba: Premultiplied RGBA in [0, 1].
        region: Mask of the pixels that a try-on may change.
        pose: Axis-angle joint rotations, in radians.
        translation: Translation of the body, in meters.
        world_to_camera: Extrinsics, with OpenCV axes.
        intrinsics: In pixels.
        number: Index of the frame in its set.
    """

    rgba: Float[Tensor, "*batch 4 h w"]
    region: Float[Tensor, "*batch 1 h w"]
    pose: Float[Tensor, "*batch joints 3"]
    translation: Float[Tensor, "*batch 3"]
    world_to_camera: Float[Tensor, "*batch 4 4"]
    intrinsics: Float[Tensor, "*batch 3 3"]
    number: Int[Tensor, "*batch"]

    @classmethod
    def from_camera(
        cls, rgba: Float[Tensor, "4 h w"], pose: Tensor, translation: Tensor, camera: Camera, index: int
    ) -> Self:
        """Create frame `index` with the matrices of `camera`. Its `region` is the full image."""
        region = torch.ones_like(rgba[:1])
        return cls(rgba, region, pose, translation, camera.world_to_camera, camera.intrinsics, torch.tensor(index))

    def remove_batch_axis(self) -> Self:
        """Return the frame in a batch of size one."""
        return type(self)(*(tensor[0] for tensor in self))

    def to(self, device: torch.device) -> Self:
        """Return the frame with all tensors on `device`."""
        return type(self)(*(tensor.to(device) for tensor in self))

    def get_camera(self) -> Camera:
        """Return the camera of an unbatched frame."""
        return Camera(self.world_to_camera, self.intrinsics, self.rgba.shape[2], self.rgba.shape[1])

    def to_view(self) -> View:
        """Convert an unbatched frame to a `View` for multi-view reconstruction."""
        return View(self.get_camera(), self.rgba[:3], self.rgba[3:], f"frame {int(self.number)}")

    def compute_box(self, margin: int = 4) -> Box:
        """Return the bounding box of the foreground in `region` plus `margin` pixels, or the full frame if empty."""
        height, width = self.rgba.shape[1:]
        foreground = self.region[0] * self.rgba[3] > 0.1
        # This small transfer is the only synchronization with the GPU.
        occupancy = torch.cat([foreground.any(1), foreground.any(0)]).cpu()
        rows, columns = (mask.nonzero()[:, 0].tolist() for mask in occupancy.split([height, width]))
        if not rows:
            return 0, 0, width, height
        left, top = max(columns[0] - margin, 0), max(rows[0] - margin, 0)
        right, bottom = min(columns[-1] + 1 + margin, width), min(rows[-1] + 1 + margin, height)
        return left, top, right - left, bottom - top


def render_rgba(
    gaussians: Gaussians,
    frame: Frame,
    box: Box | None = None,
    labels: Float[Tensor, "n classes"] | None = None,
) -> Float[Tensor, "channels h w"]:
    """Render premultiplied RGBA, followed by one channel for each label.

    Frames under 1024 pixels high are supersampled by 2, because splat dilation would otherwise thicken the silhouette.

    Args:
        gaussians: In world coordinates.
        frame: Supplies the camera.
        box: The part of the frame to render. The default is all of it.
        labels: Additional values to blend like colors.
    """
    camera = frame.get_camera() if box is None else frame.get_camera().cropped(*box)
    supersampling = 2 if frame.rgba.shape[1] < 1024 else 1
    camera = camera.resized(supersampling * camera.width, supersampling * camera.height)
    image = render(gaussians, camera, labels=labels)
    return F.avg_pool2d(torch.cat([image.rgb, image.alpha, image.labels]), supersampling)


def composite_over_background(
    rgba: Float[Tensor, "4 h w"], background: Float[Tensor, "3"] | float
) -> Float[Tensor, "3 h w"]:
    """Composite premultiplied `rgba` over `background`, which is an RGB color or a gray level."""
    return rgba[:3] + (1 - rgba[3:]) * torch.as_tensor(background).to(rgba).view(-1, 1, 1)


def crop_to_box(image: Float[Tensor, "... h w"], box: Box) -> Float[Tensor, "... height width"]:
    """Return a view of the pixels of `image` in `box`."""
    left, top, width, height = box
    return image[..., top : top + height, left : left + width]


def crop_camera_to_points(camera: Camera, points: Float[Tensor, "n 3"], size: int) -> tuple[Camera, Box]:
    """Crop `camera` to a 3:4 box around the world `points`, with a small margin, and resize it to `size` pixels high.

    Returns:
        The new camera, and the box in the original camera's pixels. The box can extend beyond that image.
    """
    box_min, box_max = camera.project(points)[:, :2].aminmax(dim=0)
    extent_x, extent_y = box_max - box_min
    height = 4 * math.ceil(1.06 * float(max(extent_y, extent_x * 4 / 3)) / 4)
    left, top = ((box_min + box_max - torch.tensor([0.75 * height, height])) / 2).round().int().tolist()
    box = (left, top, height * 3 // 4, height)
    return camera.cropped(*box).resized(size * 3 // 4, size), box


def sample_pose_and_camera(rig: Rig, index: int, held_out: bool) -> tuple[Float[Tensor, "joints 3"], Camera]:
    """Return the deterministic axis-angle pose and the uncropped camera of a frame.

    The first `RING_FRAME_COUNT` training frames show the canonical pose from evenly spaced directions. Every other
    frame has its own random pose, and the camera advances by the golden angle.

    Args:
        rig: The person's rig.
        index: Index of the frame in its set.
        held_out: Whether the frame is in the held-out set.
    """
    if index < RING_FRAME_COUNT and not held_out:
        pose = rig.canonical.pose
        yaw = 360 * index / RING_FRAME_COUNT
        pitch = (0.0, 25.0, 0.0, -25.0)[index % 4]
    else:
        rng = Random(f"shot {index} {held_out}")
        pose = _sample_pose(rig, rng)
        yaw = _GOLDEN_ANGLE_DEGREES * (index + 0.1 * held_out)
        pitch = rng.uniform(-15, 25)
    return pose, Camera.orbit(rig.compute_joints(pose, torch.zeros(3))[0], 3.5, yaw, pitch, 4096)


def _sample_pose(rig: Rig, rng: Random) -> Float[Tensor, "joints 3"]:
    """Sample a stride, arm directions and a spine twist that keep the limbs away from the torso."""
    pose = rig.canonical.pose.clone()
    stride = rng.uniform(-0.5, 0.5)
    for limb in compute_limbs(rig.model):
        sign = float(limb.upper[0].sign())
        # All angles are in radians. `bend` is that of the elbow or the knee.
        if limb.is_arm:
            abduction = rng.triangular(0.25, 1.8, 0.3)
            flexion = rng.uniform(-0.4, 0.6)
            bend = rng.uniform(0.15, 1.6)
        else:
            abduction = rng.uniform(0.04, 0.22)
            flexion = sign * stride + 0.1
            bend = -rng.triangular(0.08, 1.1, 0.1)
        upper_direction = torch.tensor([sign * math.sin(abduction), -math.cos(abduction), 0.0]) * math.cos(flexion)
        upper_direction[2] = math.sin(flexion)
        forward = F.normalize(torch.tensor([0, 0, 1.0]) - upper_direction * upper_direction[2], dim=0)
        lower_direction = math.cos(bend) * upper_direction + math.sin(bend) * forward
        pose[list(limb.joints[:2])] = limb.aim_bones(upper_direction, lower_direction)
    spine_rotation = torch.tensor([rng.uniform(-0.06, 0.12), rng.uniform(-0.15, 0.15), rng.uniform(-0.09, 0.09)])
    pose[[JOINT[name] for name in ("spine1", "spine2", "spine3")]] = spine_rotation
    pose[JOINT["head"]] = torch.tensor([rng.uniform(-limit, limit) for limit in (0.15, 0.35, 0.1)])
    return pose
