"""Transfer of a pose between skeletons whose rest poses may differ."""

from itertools import pairwise

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import FINGERS, JOINT, PARENTS, SIDES

_JOINT_CHAINS = [("hip", "knee", "ankle"), ("shoulder", "elbow", "wrist", "middle1")]
_JOINT_CHAINS += [tuple(f"{finger}{bone}" for bone in (1, 2, 3)) for finger in FINGERS]
# The joint at the end of each bone whose direction differs between rest poses. The torso, head and feet have the same
# orientation in all rest poses, wherever a model puts their joints, so they are not aligned.
_BONE_END_JOINTS = {
    JOINT[f"{side}_{joint}"]: JOINT[f"{side}_{child}"]
    for side in SIDES
    for chain in _JOINT_CHAINS
    for joint, child in pairwise(chain)
}


def compute_rest_joints(body: BodyParameters) -> Float[Tensor, "joints 3"]:
    """Return the rest-pose joint positions for the shape of `body`, in meters."""
    model = load_body_model(body.model)
    return model.template_joints + torch.tensordot(body.shape, model.joint_directions, 1)


def compute_bone_offsets(rest_joints: Float[Tensor, "joints 3"]) -> Float[Tensor, "joints 3"]:
    """Return the offset of each of `rest_joints` from its parent, or from the origin for the root."""
    return torch.cat([rest_joints[:1], rest_joints[1:] - rest_joints[list(PARENTS[1:])]])


def transfer_pose(
    source_rotations: Float[Tensor, "*frames joints 3 3"],
    source_rest_joints: Float[Tensor, "joints 3"],
    target_rest_joints: Float[Tensor, "joints 3"],
) -> Float[Tensor, "*frames joints 3"]:
    """Return the pose in which the target skeleton's bones are parallel to those of the posed source skeleton.

    Args:
        source_rotations: The world-space rotation of each source joint from its rest pose.
        source_rest_joints: The source's joint positions in its rest pose.
        target_rest_joints: The target's joint positions in its rest pose.

    Returns:
        Rotation vectors, as in `BodyParameters.pose`.
    """
    source_from_target = [torch.eye(3)]
    for joint, parent in enumerate(PARENTS[1:], 1):
        rotation = source_from_target[parent]
        if joint in _BONE_END_JOINTS:
            end_joint = _BONE_END_JOINTS[joint]
            target_bone = F.normalize(target_rest_joints[end_joint] - target_rest_joints[joint], dim=0)
            source_bone = F.normalize(source_rest_joints[end_joint] - source_rest_joints[joint], dim=0)
            # The xyzw quaternion of the shortest arc between the bones, from their half vector.
            half_vector = F.normalize(rotation @ target_bone + source_bone, dim=0)
            shortest_arc = torch.cat([half_vector.cross(source_bone, 0), (half_vector @ source_bone)[None]])
            rotation = roma.unitquat_to_rotmat(shortest_arc) @ rotation
        elif parent in (JOINT["left_knee"], JOINT["right_knee"]):
            rotation = torch.eye(3)
        source_from_target.append(rotation)
    world_rotations = source_rotations @ torch.stack(source_from_target)
    local_rotations = world_rotations[..., list(PARENTS[1:]), :, :].mT @ world_rotations[..., 1:, :, :]
    return roma.rotmat_to_rotvec(torch.cat([world_rotations[..., :1, :, :], local_rotations], -3))
