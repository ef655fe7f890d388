"""Procedural motions that need no file. Each is performed in place and loops seamlessly."""

from collections.abc import Callable

import numpy as np
import roma
import torch
from jaxtyping import Float
from scipy.interpolate import CubicSpline
from torch import Tensor

from splatwear.body.skeleton import JOINT, JOINT_NAMES, SIDES
from splatwear.motion.clip import Clip, compute_world_rotations
from splatwear.motion.t_pose import create_t_pose

_FPS = 30
_Curve = Float[Tensor, " frames"]
# Euler angles in degrees, by joint name and then by axis, with the outermost rotation first. The signs are those of a
# left joint; `create_preset_clip` mirrors them for right joints.
_JointAngles = dict[str, dict[str, _Curve | float]]

# Joint angles over one gait cycle of level walking, at every tenth of the cycle from heel strike.
_HIP_FLEXION_DEGREES = (24, 21, 12, 2, -8, -14, -9, 8, 22, 26)
_KNEE_FLEXION_DEGREES = (3, 15, 13, 6, 3, 9, 34, 58, 50, 18)
_ANKLE_DORSIFLEXION_DEGREES = (0, -3, 4, 8, 11, 9, -10, -8, 0, 1)


def _interpolate_gait(samples: tuple[int, ...], phase: _Curve) -> _Curve:
    """Evaluate a periodic cubic spline through ten `samples` at `phase`, in gait cycles."""
    spline = CubicSpline(np.linspace(0, 1, 11), [*samples, samples[0]], bc_type="periodic")
    return torch.from_numpy(spline(phase.numpy())).float()


def _compute_sine(phase: _Curve) -> _Curve:
    """Return the sine of `phase`, which is in cycles."""
    return (2 * torch.pi * phase).sin()


def _ease_in_out(time: _Curve) -> _Curve:
    """Return a cosine ramp from 0 at `time` <= 0 to 1 at `time` >= 1."""
    return (1 - (torch.pi * time.clamp(0, 1)).cos()) / 2


def _create_limb_angles(side: str, swing_degrees: _Curve | float = 0.0) -> _JointAngles:
    """Return a standing pose for one side: the leg under the hip, and the arm hanging clear of it, swung forward."""
    return {
        f"{side}_hip": {"Z": -1},
        f"{side}_collar": {"Z": -1},
        f"{side}_shoulder": {"X": -6 - swing_degrees, "Z": -61},
        f"{side}_elbow": {"Y": -18 - 0.5 * swing_degrees, "Z": -8},
    }


def _create_walk_angles(time: _Curve) -> _JointAngles:
    """Return two gait cycles over `time` in [0, 1)."""
    twist = -4 * _compute_sine(2 * time + 0.25)
    angles: _JointAngles = {
        "pelvis": {"Y": twist, "Z": 2 * _compute_sine(2 * time)},
        "spine2": {"Y": -1.8 * twist, "Z": -2 * _compute_sine(2 * time), "X": 2},
        "neck": {"Y": 0.8 * twist},
    }
    for side, phase in zip(SIDES, (2 * time, 2 * time + 0.5), strict=True):
        swing = _compute_sine(phase + 0.25)
        angles |= _create_limb_angles(side, -16 * swing)
        angles[f"{side}_hip"] = {"Y": 4 * swing, "X": -_interpolate_gait(_HIP_FLEXION_DEGREES, phase), "Z": -2}
        angles[f"{side}_knee"] = {"X": _interpolate_gait(_KNEE_FLEXION_DEGREES, phase)}
        angles[f"{side}_ankle"] = {"X": -_interpolate_gait(_ANKLE_DORSIFLEXION_DEGREES, phase)}
    return angles


def _create_turn_angles(time: _Curve) -> _JointAngles:
    """Return a full rotation about the vertical axis, in four steps per foot, over `time` in [0, 1)."""
    angles: _JointAngles = {"pelvis": {"Y": 360 * time}}
    for side, phase in zip(SIDES, (4 * time, 4 * time + 0.5), strict=True):
        lift = _compute_sine(phase).relu().square()
        angles |= _create_limb_angles(side, -5 * _compute_sine(phase))
        # A planted foot counter-rotates against the pelvis, and realigns with it while it is lifted.
        side_sign = 1 if side == "left" else -1
        angles[f"{side}_hip"] = {"Y": -16 * side_sign * _compute_sine(phase + 0.25), "X": -16 * lift, "Z": -1}
        angles[f"{side}_knee"] = {"X": 32 * lift}
        angles[f"{side}_ankle"] = {"X": -10 * lift}
    return angles


def _create_wave_angles(time: _Curve) -> _JointAngles:
    """Return the right arm rising, waving and lowering over `time` in [0, 1)."""
    raised = _ease_in_out(4 * time) * _ease_in_out(4 - 4 * time)
    waving = raised * _compute_sine(5 * time)
    return {
        **_create_limb_angles("left"),
        **_create_limb_angles("right"),
        "spine2": {"Z": -3 * raised},
        "head": {"Z": 5 * raised},
        "right_collar": {"Z": -1 + 8 * raised},
        "right_shoulder": {"Y": -30 * raised, "X": -6 * (1 - raised), "Z": -61 + 49 * raised},
        "right_elbow": {"Y": -18, "Z": -8 + 100 * raised + 16 * waving, "X": -60 * raised},
        "right_wrist": {"X": -20 * raised, "Y": -8 * waving},
    }


# Each preset's angle function and its duration in seconds.
_PRESET_DEFINITIONS: dict[str, tuple[Callable[[_Curve], _JointAngles], float]] = {
    "walk": (_create_walk_angles, 2.2),
    "turn": (_create_turn_angles, 4.0),
    "wave": (_create_wave_angles, 3.0),
}
PRESETS = tuple(_PRESET_DEFINITIONS)


def create_preset_clip(name: str) -> Clip:
    """Return the preset `name`, one of `PRESETS`, at 30 frames per second. The face and fingers are not animated."""
    create_angles, duration_seconds = _PRESET_DEFINITIONS[name]
    frame_count = round(duration_seconds * _FPS)
    local_rotations = torch.eye(3).repeat(frame_count, len(JOINT_NAMES), 1, 1)
    for joint, degrees_by_axis in create_angles(torch.arange(frame_count) / frame_count).items():
        for axis, degrees in degrees_by_axis.items():
            sign = -1 if joint.startswith("right") and axis != "X" else 1
            angles = sign * torch.as_tensor(degrees).float().expand(frame_count)
            local_rotations[:, JOINT[joint]] @= roma.euler_to_rotmat(axis, angles[:, None], degrees=True)
    static_joints = tuple(range(JOINT["jaw"], len(JOINT_NAMES)))
    return Clip(create_t_pose(), compute_world_rotations(local_rotations), None, _FPS, static_joints)
