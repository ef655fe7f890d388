"""One person's skeleton, and the canonical pose in which their templates are defined."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from splatwear.body.limbs import compute_limbs
from splatwear.body.model import BodyParameters
from splatwear.body.pose_transfer import compute_rest_joints
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT, PARENTS, get_subtree
from splatwear.geometry.skinning import build_ancestor_table, compose_joint_transforms, pose_skeleton, transform_points

# The directions of the upper and lower bones of the left limbs in the canonical pose. The limbs do not overlap in a
# front view, and shoulders and skirts stretch less than in Animatable Gaussians' T-pose with spread legs. The dynamics
# in avatar files depend on these values.
_CANONICAL_ARM_DIRECTIONS = ((0.68, -0.73, 0.0), (0.68, -0.71, 0.2))
_CANONICAL_LEG_DIRECTIONS = ((0.09, -1.0, 0.04), (0.09, -1.0, -0.06))
_FACE_AND_FINGER_JOINTS = [*get_subtree("jaw", "left_eye", "right_eye"), *range(JOINT["left_index1"], len(PARENTS))]
# The joints whose rotations do not affect `Rig.compute_articulation`.
_IGNORED_JOINTS = [JOINT["pelvis"], *_FACE_AND_FINGER_JOINTS]


class Rig(nn.Module):
    """Computes one person's joint transforms relative to the canonical pose.

    The methods take a `pose` and a `translation` as in `BodyParameters`, and return tensors on the rig's device.

    Args:
        body: The person's parameters. The canonical pose keeps their jaw, eye and finger rotations.

    Attributes:
        model: The body model.
        canonical: The parameters of the person in the canonical pose, which stay on the CPU.
    """

    rest_joints: Float[Tensor, "joints 3"]
    ancestor_table: Int[Tensor, "levels joints+1"]
    rest_from_canonical: Float[Tensor, "joints 4 4"]
    canonical_pose: Float[Tensor, "joints 3"]
    is_ignored: Bool[Tensor, "joints 1"]

    def __init__(self, body: BodyParameters) -> None:
        super().__init__()
        self.model = load_body_model(body.model)
        rest_joints = compute_rest_joints(body)
        pose = torch.zeros_like(body.pose)
        pose[_FACE_AND_FINGER_JOINTS] = body.pose[_FACE_AND_FINGER_JOINTS]
        for limb in compute_limbs(self.model):
            left_directions = _CANONICAL_ARM_DIRECTIONS if limb.is_arm else _CANONICAL_LEG_DIRECTIONS
            directions = torch.tensor(left_directions) * torch.tensor([limb.upper[0].sign(), 1, 1])
            pose[list(limb.joints[:2])] = limb.aim_bones(*directions)
        self.canonical = replace(body, pose=pose, translation=torch.zeros(3))
        buffers = {
            "rest_joints": rest_joints,
            "ancestor_table": build_ancestor_table(PARENTS),
            "rest_from_canonical": pose_skeleton(rest_joints, PARENTS, pose).inverse(),
            "canonical_pose": pose,
            "is_ignored": torch.tensor([[joint in _IGNORED_JOINTS] for joint in range(len(PARENTS))]),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def compute_posed_from_canonical(
        self, pose: Float[Tensor, "joints 3"], translation: Float[Tensor, "3"]
    ) -> Float[Tensor, "joints 4 4"]:
        """Return each joint's skinning transform from the canonical pose to `pose` and `translation`."""
        device = self.rest_joints.device
        with torch.autocast(device.type, enabled=False):
            transforms = self._compute_posed_from_rest(pose) @ self.rest_from_canonical
        return transforms + F.pad(translation.to(transforms)[:, None], (3, 0, 0, 1))

    def compute_joints(
        self, pose: Float[Tensor, "joints 3"], translation: Float[Tensor, "3"]
    ) -> Float[Tensor, "joints 3"]:
        """Return the world-space joint positions for `pose` and `translation`, in meters."""
        positions = transform_points(self.rest_joints, self._compute_posed_from_rest(pose))
        return positions + translation.to(positions.device)

    def compute_articulation(self, pose: Float[Tensor, "joints 3"]) -> Float[Tensor, "joints 3 4"]:
        """Return the posed-from-canonical transforms of `pose` minus the identity, which determine a position map.

        The rotations of the root, face and fingers are replaced by those of the canonical pose.
        """
        device = self.rest_joints.device
        pose = torch.where(self.is_ignored, self.canonical_pose, pose.to(device))
        return (self.compute_posed_from_canonical(pose, pose.new_zeros(3)) - torch.eye(4, device=device))[:, :3]

    def _compute_posed_from_rest(self, pose: Float[Tensor, "joints 3"]) -> Float[Tensor, "joints 4 4"]:
        return compose_joint_transforms(self.rest_joints, self.ancestor_table, pose.to(self.rest_joints.device))
