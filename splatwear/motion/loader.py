"""Load a preset or a motion file, and retarget it to an avatar."""

from dataclasses import replace
from pathlib import Path

import roma
import torch

from splatwear.avatar.avatar import Avatar, AvatarLike, resolve_avatar
from splatwear.body.pose_transfer import compute_rest_joints
from splatwear.body.skeleton import FINGERS, JOINT, SIDES, get_subtree
from splatwear.formats.smpl_motions import read_smpl_motion
from splatwear.motion.clip import Clip, compute_world_rotations
from splatwear.motion.motion import Motion
from splatwear.motion.presets import PRESETS, create_preset_clip
from splatwear.motion.retargeting import retarget_clip
from splatwear.motion.skeletons import load_bvh_clip
from splatwear.motion.t_pose import create_t_pose
from splatwear.motion.up_axis import AXES, estimate_up_axis, find_nearest_axis, is_ever_upright, rotate_to_y_up
from splatwear.utils.errors import SplatwearError, check_choice, check_range
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)
_MOTION_SUFFIXES = (".bvh", ".npz", ".pkl")
_DEFAULT_FPS = 30.0


def load_motion(name: str | Path, avatar: AvatarLike, up: str | None = None, fps: float | None = None) -> Motion:
    """Load a motion and retarget it to an avatar, which keeps its own body shape.

    Args:
        name: A preset ("walk", "turn" or "wave"), or the path of a BVH, AMASS, `smpl_params.npz` or AIST++ file.
        avatar: The avatar to animate, or the path of its `.avatar` file.
        up: The file's up axis, such as "z" or "-y". By default, it is inferred from the format and the performer's
            orientation. It must be None for a preset.
        fps: The frame rate of the recording, in [0.1, 2000]. It overrides the motion's own.

    Returns:
        The poses and translations of the avatar's body, one per frame of the source.
    """
    is_preset = str(name) in PRESETS
    if up is not None and is_preset:
        raise SplatwearError(f"The preset {name} is already upright. Omit --up.")
    avatar = resolve_avatar(avatar)
    clip = create_preset_clip(str(name)) if is_preset else _load_clip(Path(name), avatar, up, fps)
    clip = clip if fps is None else replace(clip, fps=fps)
    check_range(f"fps of {name}", clip.fps, 0.1, 2000)
    return retarget_clip(clip, avatar)


def _load_clip(path: Path, avatar: Avatar, up: str | None, fps: float | None) -> Clip:
    """Read a motion file and rotate it to Y up."""
    if not path.is_file() or path.suffix.lower() not in _MOTION_SUFFIXES:
        raise SplatwearError(
            f"{path} is not a motion. Pass a preset ({', '.join(PRESETS)}) or a file ({', '.join(_MOTION_SUFFIXES)})."
        )
    clip, default_up = load_bvh_clip(path) if path.suffix.lower() == ".bvh" else _load_smpl_clip(path, avatar, fps)
    if up is not None:
        check_choice("up", up, AXES)
    elif default_up is None or is_ever_upright(clip, default_up):
        up = default_up
        # A deep bow in a file with another up axis is indistinguishable from sitting up on the floor.
        if default_up is not None and (estimated_up := find_nearest_axis(estimate_up_axis(clip))) != default_up:
            logger.warning(f"The performer in {path} mostly lies down. If they should stand, pass --up={estimated_up}.")
    else:
        logger.warning(
            f"The performer in {path} is never upright along {default_up}, so the motion is rotated upright. "
            f"If they lie down, pass --up={default_up}."
        )
    return _replace_calibration_frame(rotate_to_y_up(clip, estimate_up_axis(clip) if up is None else AXES[up]))


def _load_smpl_clip(path: Path, avatar: Avatar, fps: float | None) -> tuple[Clip, str | None]:
    """Return the clip in the file's world frame, and the format's up axis if it has one."""
    poses, translations, file_fps, up = read_smpl_motion(path)
    if file_fps is None and fps is None:
        logger.warning(f"{path} has no frame rate, so {_DEFAULT_FPS:g} fps is assumed. Pass --motion-fps to change it.")
    rest_joints = create_t_pose() if avatar.body.model == "anny" else compute_rest_joints(avatar.body)
    # A scan's mouth and eyes cannot open, and a hand whose pose is zero in every frame was not captured.
    hands = [get_subtree(*(f"{side}_{finger}1" for finger in FINGERS)) for side in SIDES]
    static_joints = get_subtree("jaw", "left_eye", "right_eye")
    static_joints += [joint for hand in hands if not poses[:, hand].any() for joint in hand]
    rotations = compute_world_rotations(roma.rotvec_to_rotmat(poses))
    hip_offset = rest_joints[[JOINT["left_hip"], JOINT["right_hip"]]].mean(0) - rest_joints[0]
    hip_trajectory = None if translations is None else translations + rotations[:, 0] @ hip_offset
    clip_fps = _DEFAULT_FPS if file_fps is None else file_fps
    return Clip(rest_joints, rotations, hip_trajectory, clip_fps, tuple(static_joints)), up


def _replace_calibration_frame(clip: Clip) -> Clip:
    """Replace the first frame with the second if it differs abruptly from the following frames.

    Some files, such as the BVH conversions of the CMU dataset, begin with one frame in T-pose.
    """
    if len(clip.rotations) < 10:
        return clip
    body_rotations = clip.rotations[:10, : JOINT["jaw"]]
    step_radians = roma.rotmat_geodesic_distance(body_rotations[1:], body_rotations[:-1]).mean(1)
    if step_radians[0] < max(0.15, 5 * float(step_radians[1:].max())):
        return clip
    frame_indices = torch.arange(len(clip.rotations)).clamp_min(1)
    hip_trajectory = None if clip.hip_trajectory is None else clip.hip_trajectory[frame_indices]
    return replace(clip, rotations=clip.rotations[frame_indices], hip_trajectory=hip_trajectory)
