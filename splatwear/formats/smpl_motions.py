"""Read sequences of SMPL, SMPL-H or SMPL-X poses: AMASS, a capture's `smpl_params.npz`, and AIST++."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.skeleton import JOINT, JOINT_NAMES
from splatwear.formats.motion_validation import check_frame_count, check_frame_values
from splatwear.formats.pickles import read_pickled_arrays
from splatwear.utils.errors import SplatwearError, wrap_read_errors

_BODY_JOINTS = range(JOINT["jaw"])
_FINGER_JOINTS = range(JOINT["left_index1"], len(JOINT_NAMES))
# The joints that a pose vector of each length sets. SMPL (72) ends with two whole-hand joints, which SMPL-X does not
# have, so they are ignored.
_JOINTS_BY_POSE_SIZE = {
    66: _BODY_JOINTS,
    72: _BODY_JOINTS,
    156: (*_BODY_JOINTS, *_FINGER_JOINTS),
    165: range(len(JOINT_NAMES)),
}
_FPS_KEYS = ("mocap_framerate", "mocap_frame_rate", "fps")
_TRANSLATION_KEYS = ("smpl_trans", "trans", "transl")


class SmplMotion(NamedTuple):
    """A pose sequence in the file's own axes.

    Attributes:
        poses: Axis-angle rotations in SMPL-X's joint order. Joints that the file does not have are zero.
        translations: Root translations in meters, or None if the file has none.
        fps: Frames per second, or None if neither the file nor its format specifies it.
        up: The format's up axis, "y" or "z", or None if it has no convention.
    """

    poses: Float[Tensor, "frames joints 3"]
    translations: Float[Tensor, "frames 3"] | None
    fps: float | None
    up: str | None


def read_smpl_motion(path: Path) -> SmplMotion:
    """Read the NPZ or PKL file at `path`. Its format is detected from its keys."""
    with wrap_read_errors(path):
        if path.suffix.lower() == ".pkl":
            return _parse_motion(path, read_pickled_arrays(path))
        # NpzFile loads arrays on access, so unused fields that contain pickled strings cause no error.
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as arrays:
            return _parse_motion(path, arrays)


def _parse_motion(path: Path, arrays: Mapping[str, np.ndarray]) -> SmplMotion:
    def read_frames(key: str, *allowed_widths: int) -> Float[Tensor, "frames width"]:
        array = np.atleast_2d(arrays[key])
        check_frame_count(path, len(array))
        if array[0].size not in allowed_widths:
            expected = " or ".join(map(str, allowed_widths))
            raise SplatwearError(
                f"{path} has {array[0].size} values of {key} per frame, expected {expected}. Export rotations as "
                "axis-angle vectors and hands without PCA."
            )
        values = torch.from_numpy(array.astype(np.float32).reshape(len(array), -1))
        check_frame_values(path, values)
        return values

    if "Rh" in arrays:
        raise SplatwearError(
            f"{path} rotates the body about the origin (Rh and Th), not about the pelvis. Convert it to global_orient "
            "and transl."
        )
    fps = next((float(arrays[key].item()) for key in _FPS_KEYS if key in arrays), None)
    if "poses" in arrays:  # AMASS
        poses = read_frames("poses", *_JOINTS_BY_POSE_SIZE)
        up = "z"
    elif "smpl_poses" in arrays:  # AIST++
        poses = read_frames("smpl_poses", 72)
        up = "y"
        fps = fps or 60
    elif "body_pose" in arrays and "global_orient" in arrays:  # smpl_params.npz
        parts = [read_frames("global_orient", 3), read_frames("body_pose", 63, 69)[:, :63]]
        if "left_hand_pose" in arrays:
            parts += [read_frames("left_hand_pose", 45), read_frames("right_hand_pose", 45)]
        poses = torch.cat(parts, 1)
        up = None
    else:
        raise SplatwearError(
            f"{path} contains no motion. Pass a file with poses and trans (AMASS), or with global_orient, body_pose "
            "and transl (smpl_params.npz)."
        )

    translation_key = next((key for key in _TRANSLATION_KEYS if key in arrays), None)
    translations = None if translation_key is None else read_frames(translation_key, 3)
    if translations is not None and len(translations) != len(poses):
        raise ValueError(f"it has {len(poses)} poses but {len(translations)} rows of {translation_key}")
    if translations is not None and "smpl_scaling" in arrays:
        translations = translations / read_frames("smpl_scaling", 1)
        check_frame_values(path, translations)
    joints = list(_JOINTS_BY_POSE_SIZE[poses.shape[1]])
    full_poses = torch.zeros(len(poses), len(JOINT_NAMES), 3)
    full_poses[:, joints] = poses.view(len(poses), -1, 3)[:, : len(joints)]
    return SmplMotion(full_poses, translations, fps, up)
