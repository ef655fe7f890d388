"""Read Biovision Hierarchy (BVH) files: a joint hierarchy followed by one row of channel values per frame."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import roma
import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.formats.motion_validation import check_frame_count, check_frame_values
from splatwear.utils.errors import wrap_read_errors
from splatwear.utils.files import read_text

_CHANNEL_NAMES = [f"{axis}{quantity}" for quantity in ("position", "rotation") for axis in "xyz"]


class Bvh(NamedTuple):
    """A skeleton and its animation, in the file's own axes and units.

    Attributes:
        names: Joint names. End sites are joints with an empty name.
        parents: Index of each joint's parent, or -1 for the root. Parents precede their children.
        offsets: Rest position of each joint, relative to its parent.
        rotations: Rotation of each joint, relative to its parent.
        positions: Position of each joint, relative to its parent. Without position channels, it equals the offset.
        fps: Frames per second.
    """

    names: list[str]
    parents: list[int]
    offsets: Float[Tensor, "joints 3"]
    rotations: Float[Tensor, "frames joints 3 3"]
    positions: Float[Tensor, "frames joints 3"]
    fps: float


class _Joint(NamedTuple):
    name: str
    parent: int
    offset: list[float]
    channels: list[str]


def read_bvh(path: Path) -> Bvh:
    """Read the BVH file at `path`, which must contain exactly one skeleton."""
    with wrap_read_errors(path):
        text = read_text(path).replace("{", "\n{\n").replace("}", "\n}\n")
        lines = (line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#"))
        joints = _parse_hierarchy(lines)
        frame_count = int(_parse_field(lines, "Frames"))
        frame_seconds = float(_parse_field(lines, "Frame Time"))
        check_frame_count(path, frame_count)
        if not frame_seconds > 0:
            raise ValueError(f"Frame Time must be positive, got {frame_seconds}")
        values = _parse_frames(lines, sum(len(joint.channels) for joint in joints))
        if len(values) != frame_count:
            raise ValueError(f"it declares {frame_count} frames but contains {len(values)}")
        check_frame_values(path, values)

        offsets = torch.tensor([joint.offset for joint in joints])
        if offsets.shape[1:] != (3,) or not offsets.isfinite().all():
            raise ValueError("each OFFSET must have three finite values")
        rotations = torch.eye(3).repeat(frame_count, len(joints), 1, 1)
        positions = offsets.repeat(frame_count, 1, 1)
        channels = [(index, channel) for index, joint in enumerate(joints) for channel in joint.channels]
        for (index, channel), column in zip(channels, values.T, strict=True):
            if channel.endswith("position"):
                positions[:, index, "xyz".index(channel[0])] = column
            else:
                rotations[:, index] @= roma.euler_to_rotmat(channel[0], column[:, None], degrees=True)
        # Exporters round Frame Time to a few digits, so a nearly integer frame rate is rounded too.
        integer_fps = round(1 / frame_seconds)
        fps = integer_fps if abs(integer_fps * frame_seconds - 1) < 5e-4 else 1 / frame_seconds
    return Bvh([joint.name for joint in joints], [joint.parent for joint in joints], offsets, rotations, positions, fps)


def _parse_hierarchy(lines: Iterator[str]) -> list[_Joint]:
    """Consume `lines` up to and including the MOTION keyword."""
    joints: list[_Joint] = []
    joint_stack = [-1]
    for line in lines:
        keyword, *words = line.split()
        match keyword.upper():
            case "ROOT" if joints:
                raise ValueError("it contains several skeletons, expected one")
            case "ROOT" | "JOINT" | "END":
                joints.append(_Joint("" if keyword.upper() == "END" else " ".join(words), joint_stack[-1], [], []))
            case "{":
                joint_stack.append(len(joints) - 1)
            case "}":
                joint_stack.pop()
            case "OFFSET":
                joints[joint_stack[-1]].offset.extend(map(float, words))
            case "CHANNELS":
                channels = [word.lower() for word in words[1:]]
                if int(words[0]) != len(channels) or not set(channels) <= set(_CHANNEL_NAMES):
                    raise ValueError(f"{line!r} must list {words[0]} position or rotation channels")
                joints[joint_stack[-1]].channels.extend(channels)
            case "MOTION" if joints and joint_stack == [-1]:
                return joints
    raise ValueError("expected a complete HIERARCHY section followed by MOTION")


def _parse_field(lines: Iterator[str], name: str) -> str:
    """Consume one line of the form `name: value` and return the value."""
    key, _, value = next(lines, "").partition(":")
    if key.lower().split() != name.lower().split():
        raise ValueError(f"the MOTION section is missing the {name} line")
    return value


def _parse_frames(lines: Iterator[str], channel_count: int) -> Float[Tensor, "frames channel_count"]:
    rows = []
    for frame, line in enumerate(lines):
        try:
            rows.append(np.array(line.split(), np.float32).reshape(channel_count))
        except ValueError:
            raise ValueError(f"frame {frame} must have {channel_count} numeric values") from None
    return torch.from_numpy(np.array(rows))
