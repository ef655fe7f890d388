"""The aligned avatars of one swap, and the ring of cameras from which every method is rendered."""

import json
from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import BODY_SKIN, HEAD, is_part_in
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.portrait import select_seam_gaussians
from splatwear.evaluation.avatarmix.cases import Swap
from splatwear.evaluation.frames import EvaluationFrame, render_evaluation_frame
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.geometry.knn import PointIndex
from splatwear.metrics.shape import ClothedShape
from splatwear.reconstruction.body_fit.conversion import convert_body_model

# The spacing of the paper's 36 views.
YAW_STEP_DEGREES = 10
_ICP_ITERATIONS = 20


class SwapScene:
    """Loads a swap's avatars, and translates the user and the ground truth to where the model stands.

    Args:
        swap: The subjects.
        size: The cameras' width and height in pixels.

    Attributes:
        cameras: A level camera for each yaw in degrees. They depend only on the user and the model, not on any result.
    """

    def __init__(self, swap: Swap, size: int) -> None:
        self.model = swap.model.load_avatar()
        self.user = self._align_to_model(convert_body_model(swap.user.load_avatar(), self.model.body.model))
        self.ground_truth = None if swap.ground_truth is None else self._align_to_model(swap.ground_truth.load_avatar())
        model_points = self.model.mesh.vertices
        ground_point = _compute_ground_point(self.model)
        # The model scaled to the user's height approximates the extent of the result.
        scaled_points = ground_point + (model_points - ground_point) * self.user.height / self.model.height
        points = torch.cat([model_points, scaled_points, self.user.mesh.vertices])
        self.cameras = {yaw: fit_camera_to_points(points, yaw, 0, size) for yaw in range(0, 360, YAW_STEP_DEGREES)}

    def _align_to_model(self, avatar: Avatar) -> Avatar:
        offset = _compute_ground_point(self.model) - _compute_ground_point(avatar)
        return replace(
            avatar,
            mesh=avatar.mesh.replace_vertices(avatar.mesh.vertices + offset),
            gaussians=replace(avatar.gaussians, means=avatar.gaussians.means + offset),
            body=replace(avatar.body, translation=avatar.body.translation + offset),
            joints=avatar.joints + offset,
        )


class TurntableRenderer:
    """Renders `avatar` from `cameras`, which are keyed by yaw in degrees. A frame's `region` is the head and neck."""

    def __init__(self, avatar: Avatar, cameras: dict[int, Camera]) -> None:
        self.avatar = avatar
        self._cameras = cameras

    @cached_property
    def _gaussian_masks(self) -> Bool[Tensor, "n 3"]:
        """Whether each Gaussian belongs to the head and neck, to the body's bare skin, and to the seam."""
        parts = self.avatar.gaussian_parts
        seam = select_seam_gaussians(self.avatar)
        return torch.stack([is_part_in(parts, *HEAD) | seam, is_part_in(parts, *BODY_SKIN) & ~seam, seam], 1)

    def __call__(self, yaw: int) -> tuple[EvaluationFrame, Bool[Tensor, "1 h w"]]:
        """Return the frame at `yaw`, with motion toward the next camera, and the mask that SeamFix may change."""
        gaussians = self.avatar.gaussians
        next_projections = self._cameras[(yaw + YAW_STEP_DEGREES) % 360].project(gaussians.means)
        return render_evaluation_frame(gaussians, self._cameras[yaw], self._gaussian_masks, next_projections)


def extract_shape(avatar: Avatar, aligned_to: ClothedShape | None = None) -> ClothedShape:
    """Return the shape of `avatar` for the 3D metrics.

    With `aligned_to`, the shape is translated onto it by ICP, so that the position error of a body fit is not scored.
    """
    shape = ClothedShape(avatar.mesh, avatar.face_parts, avatar.weights, avatar.joints)
    if aligned_to is None:
        return shape
    points = shape.sample_points()
    target_points = aligned_to.sample_points()
    target_index = PointIndex(target_points)
    offset = torch.zeros(3)
    for _ in range(_ICP_ITERATIONS):
        offset = (target_points[target_index.query_nearest(points + offset)[1]] - points).mean(0)
    return shape._replace(mesh=shape.mesh.replace_vertices(shape.mesh.vertices + offset), joints=shape.joints + offset)


def encode_cameras(cameras: dict[int, Camera]) -> bytes:
    """Serialize `cameras`, keyed by sample index, as the cameras.json from which another method renders its images."""
    records = {
        f"{index:03}": {
            "world_to_camera": camera.world_to_camera.tolist(),
            "intrinsics": camera.intrinsics.tolist(),
            "width": camera.width,
            "height": camera.height,
        }
        for index, camera in cameras.items()
    }
    return json.dumps(records).encode()


def _compute_ground_point(avatar: Avatar) -> Float[Tensor, "3"]:
    """Return the world position below the pelvis at the height of the unclothed body's lowest vertex."""
    point = avatar.joints[JOINT["pelvis"]].clone()
    point[1] = load_body_model(avatar.body.model)(avatar.body).mesh.vertices[:, 1].min()
    return point
