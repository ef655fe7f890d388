"""A motion on its source skeleton, before retargeting, and forward kinematics."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.skeleton import PARENTS


@dataclass(frozen=True, eq=False)
class Clip:
    """A motion on the standard joints (`JOINT_NAMES`) with the performer's proportions, in any unit of length.

    Args:
        rest_joints: Joint positions in the rest pose, in which the performer is Y up and faces +Z.
        rotations: World-space rotation of each joint from the rest pose.
        hip_trajectory: World position of the midpoint of the hips. If None, retargeting keeps the feet on the floor
            and the hips at a fixed horizontal position.
        fps: Frames per second.
        static_joints: Indices of the joints that the clip does not animate. They keep the avatar's own pose.
    """

    rest_joints: Float[Tensor, "joints 3"]
    rotations: Float[Tensor, "frames joints 3 3"]
    hip_trajectory: Float[Tensor, "frames 3"] | None
    fps: float
    static_joints: tuple[int, ...]


def compute_world_rotations(
    local_rotations: Float[Tensor, "frames joints 3 3"], parents: Sequence[int] = PARENTS
) -> Float[Tensor, "frames joints 3 3"]:
    """Compose the parent-relative `local_rotations` along the tree `parents`, in which parents precede children."""
    rotations = [local_rotations[:, 0]]
    for joint, parent in enumerate(parents[1:], 1):
        rotations.append(rotations[parent] @ local_rotations[:, joint])
    return torch.stack(rotations, 1)


def compute_joint_positions(
    offsets: Float[Tensor, "#frames joints 3"],
    world_rotations: Float[Tensor, "frames joints 3 3"],
    parents: Sequence[int] = PARENTS,
) -> Float[Tensor, "frames joints 3"]:
    """Return the world position of each joint, in the unit of `offsets`.

    Args:
        offsets: Position of each joint in its parent's frame. The root's is its world position.
        world_rotations: World-space rotation of each joint.
        parents: Index of each joint's parent. Parents precede their children.
    """
    positions = [offsets[:, 0].expand(len(world_rotations), 3)]
    for joint, parent in enumerate(parents[1:], 1):
        positions.append(positions[parent] + (world_rotations[:, parent] @ offsets[:, joint, :, None])[..., 0])
    return torch.stack(positions, 1)
