"""Pose an avatar, and render it to an image or a video: `splatwear render`."""

from collections.abc import Iterator
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar, AvatarLike, resolve_avatar
from splatwear.body.rig import Rig
from splatwear.body.skeleton import JOINT
from splatwear.editing.portrait import create_portrait_camera
from splatwear.formats.motion_validation import check_frame_count
from splatwear.formats.videos import write_video
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.motion.loader import load_motion
from splatwear.motion.motion import Motion
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import Color, render_supersampled
from splatwear.utils.errors import check_range
from splatwear.utils.files import check_output_path
from splatwear.utils.progress import get_logger, track_progress

logger = get_logger(__name__)

MotionLike = Motion | str | Path

_TURNTABLE_SECONDS = 6
_PORTRAIT_DISTANCE_METERS = 1.5
_PORTRAIT_SPAN_METERS = 0.55
_MAX_CHECKED_FRAMES = 200
# A pose is out of distribution beyond this distance from the mean of a try-on's training poses.
_MAX_POSE_DISTANCE_STDS = 3.0


def picture(
    avatar: AvatarLike,
    yaw: float = 0.0,
    pitch: float = 0.0,
    size: int = 1024,
    portrait: bool = False,
    background: Color | None = None,
    motion: MotionLike | None = None,
    frame: int = 0,
) -> Float[Tensor, "3 size size"]:
    """Render an avatar to a square image, as RGB in [0, 1] on the CPU.

    Args:
        avatar: An avatar or the path of an avatar file.
        yaw: Camera azimuth in degrees: 0 is the avatar's front and 90 its left. With `motion`, the front is the
            direction that the performer mostly faces.
        pitch: Camera elevation in degrees.
        size: Width and height in pixels.
        portrait: Show only the head and neck, instead of the whole body.
        background: RGB in [0, 1]. The default is black.
        motion: A `Motion`, a preset's name or a motion file. By default the avatar keeps its own pose.
        frame: Index of the frame of `motion` to render.
    """
    _check_camera_settings(yaw, pitch, size)
    avatar = resolve_avatar(avatar)
    if motion is not None:
        motion = motion if isinstance(motion, Motion) else load_motion(motion, avatar)
        avatar = posed(avatar, motion, frame)
        yaw = yaw + motion.heading()
    if portrait:
        camera = create_portrait_camera(avatar, yaw, pitch, size)
    else:
        camera = fit_camera_to_points(avatar.mesh.vertices, yaw, pitch, size)
    return render_supersampled(avatar.gaussians.to(get_render_device()), camera, background).cpu()


def film(
    avatar: AvatarLike,
    path: Path | str,
    motion: MotionLike | None = None,
    *,
    yaw: float = 0.0,
    pitch: float = 0.0,
    size: int = 1024,
    portrait: bool = False,
    background: Color | None = None,
    orbit: float | None = None,
    fps: float = 30.0,
    overwrite: bool = False,
) -> None:
    """Render an avatar to an MP4: a motion at its recorded speed, or a turntable.

    Args:
        avatar: An avatar or the path of an avatar file.
        path: The output file, which must end in `.mp4`.
        motion: A `Motion`, a preset's name or a motion file. Without one, the video is a 6 s turntable.
        yaw: Initial camera azimuth in degrees, relative to the direction that the performer mostly faces.
        pitch: Camera elevation in degrees.
        size: Width and height in pixels.
        portrait: Track the head. Otherwise the camera frames the extent of the whole motion.
        background: RGB in [0, 1]. The default is black.
        orbit: Total camera rotation around the avatar in degrees: by default 360 for a turntable and 0 for a motion.
        fps: The video's frame rate. The motion is resampled to it.
        overwrite: Replace `path` if it exists.
    """
    path = Path(path)
    if orbit is None:
        orbit = 360.0 if motion is None else 0.0
    check_output_path(path, overwrite, ".mp4")
    _check_camera_settings(yaw, pitch, size)
    check_range("orbit", orbit, -36_000, 36_000)
    check_range("fps", fps, 1, 240)
    avatar = resolve_avatar(avatar)
    if motion is None:
        playback = Motion(avatar.body.pose[None], avatar.body.translation[None], 1 / _TURNTABLE_SECONDS)
    else:
        playback = resolve_motion(avatar, motion)
        yaw += playback.heading()
    check_frame_count(path, max(1, round(len(playback) * fps / playback.fps)))
    # A turntable must not load the body model, whose files may require a license.
    animator = None if motion is None else Animator(avatar, get_render_device())
    playback = playback.resampled(fps)
    extent_points = avatar.mesh.vertices if animator is None else compute_motion_extent(animator, playback)

    def render_frames() -> Iterator[Float[Tensor, "3 size size"]]:
        gaussians = avatar.gaussians.to(get_render_device())
        joints = avatar.joints
        for frame in track_progress(range(len(playback)), "Rendering"):
            if animator is not None:
                pose, translation = playback.poses[frame], playback.translations[frame]
                gaussians = animator.gaussians(pose, translation)
                joints = animator.rig.compute_joints(pose, translation)
            frame_yaw = yaw + orbit * frame / len(playback)
            if portrait:
                head = joints[JOINT["head"]]
                camera = Camera.orbit(head, _PORTRAIT_DISTANCE_METERS, frame_yaw, pitch, size, _PORTRAIT_SPAN_METERS)
            else:
                camera = fit_camera_to_points(extent_points, frame_yaw, pitch, size)
            yield render_supersampled(gaussians, camera, background)

    write_video(path, render_frames(), fps, overwrite)


def posed(avatar: AvatarLike, motion: MotionLike, frame: int = 0) -> Avatar:
    """Return the avatar in the pose of one frame of a motion.

    Args:
        avatar: An avatar or the path of an avatar file.
        motion: A `Motion`, a preset's name or a motion file.
        frame: Zero-based frame index, at the motion's own frame rate.
    """
    avatar = resolve_avatar(avatar)
    motion = resolve_motion(avatar, motion)
    check_range("frame", frame, 0, len(motion) - 1)
    return Animator(avatar).posed(motion.poses[frame], motion.translations[frame])


def resolve_motion(avatar: Avatar, motion: MotionLike) -> Motion:
    """Load `motion` for `avatar` unless it is a `Motion`, and warn if it is far from a try-on's training poses."""
    motion = motion if isinstance(motion, Motion) else load_motion(motion, avatar)
    if avatar.dynamics is not None:
        rig = Rig(avatar.body)
        frames = range(0, len(motion), len(motion) // _MAX_CHECKED_FRAMES + 1)
        articulations = torch.stack([rig.compute_articulation(motion.poses[frame]).flatten() for frame in frames])
        # The root mean square over the principal components, in standard deviations.
        distances = ((articulations - avatar.dynamics.mean) @ avatar.dynamics.encoder).square().mean(1).sqrt()
        if (is_outlier := distances > _MAX_POSE_DISTANCE_STDS).any():
            logger.warning(
                f"{is_outlier.float().mean():.0%} of the motion is far from the poses that this try-on was trained on, "
                f"frame {frames[distances.argmax()]} the most. In those frames the cloth deforms with less detail."
            )
    return motion


def compute_motion_extent(animator: Animator, motion: Motion) -> Float[Tensor, "n 3"]:
    """Return the extreme vertices along 26 directions in every frame of `motion`, as world positions on the CPU."""
    directions = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 3)
    frames = map(animator.vertices, motion.poses, motion.translations, strict=True)
    return torch.cat([vertices[(directions.to(vertices) @ vertices.T).argmax(1)].cpu() for vertices in frames])


def _check_camera_settings(yaw: float, pitch: float, size: int) -> None:
    check_range("size", size, 1, 8192)
    check_range("yaw", yaw, -3600, 3600)
    check_range("pitch", pitch, -90, 90)
