"""Arms and legs as two-bone chains with a ball joint and a hinge joint."""

from typing import NamedTuple

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.body.model import BodyModel
from splatwear.body.skeleton import JOINT, SIDES

_JOINT_CHAINS = {"arm": ("shoulder", "elbow", "wrist", "middle2"), "leg": ("hip", "knee", "ankle", "foot")}


class Limb(NamedTuple):
    """An arm or leg of a body model's template. The directions are unit vectors in the rest pose.

    Args:
        name: The side and kind, such as `left_arm`.
        joints: The indices of the ball joint, the hinge joint, the wrist or ankle, and a joint of the hand or foot.
        upper: The direction of the upper bone.
        lower: The direction of the lower bone.
        hinge: The axis about which a positive rotation flexes the lower bone.
    """

    name: str
    joints: tuple[int, ...]
    upper: Float[Tensor, "3"]
    lower: Float[Tensor, "3"]
    hinge: Float[Tensor, "3"]

    @property
    def is_arm(self) -> bool:
        """Whether the limb is an arm rather than a leg."""
        return self.name.endswith("arm")

    @property
    def side(self) -> str:
        """`left` or `right`."""
        return self.name.partition("_")[0]

    def compute_hinge_rotation(self, angles: Float[Tensor, " n"]) -> Float[Tensor, "n 3"]:
        """Return the hinge joint's rotation vectors for flexion `angles`, in radians from a straight limb."""
        rest_angle = torch.atan2(torch.linalg.cross(self.upper, self.lower) @ self.hinge, self.upper @ self.lower)
        return (angles - rest_angle)[:, None] * self.hinge

    def aim_bones(self, upper: Float[Tensor, "3"], lower: Float[Tensor, "3"]) -> Float[Tensor, "2 3"]:
        """Return the rotation vectors of the ball joint and the hinge that align the bones with `upper` and `lower`.

        Both directions are in the frame of the limb's parent joint, and must not be parallel.
        """
        upper, lower = F.normalize(upper, dim=0), F.normalize(lower, dim=0)
        hinge = F.normalize(torch.linalg.cross(upper, lower), dim=0)
        rotation = roma.rigid_vectors_registration(torch.stack([self.upper, self.hinge]), torch.stack([upper, hinge]))
        flexion = (upper @ lower).acos()
        return torch.cat([roma.rotmat_to_rotvec(rotation[None]), self.compute_hinge_rotation(flexion[None])])


def compute_limbs(model: BodyModel) -> list[Limb]:
    """Return the left leg, right leg, left arm and right arm of `model`."""
    limbs = []
    # Knees flex backward (-Z), and elbows flex forward (+Z).
    for kind, flexion_z in (("leg", -1.0), ("arm", 1.0)):
        for side in SIDES:
            joints = tuple(JOINT[f"{side}_{name}"] for name in _JOINT_CHAINS[kind])
            upper, lower = F.normalize(model.template_joints[list(joints[:3])].diff(dim=0))
            hinge = F.normalize(torch.linalg.cross(upper, torch.tensor([0.0, 0.0, flexion_z])), dim=0)
            limbs.append(Limb(f"{side}_{kind}", joints, upper, lower, hinge))
    return limbs
