"""An approximation of the SMPL rest pose, so that SMPL motions can be retargeted without its licensed model files."""

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.skeleton import JOINT_NAMES, PARENTS

# The offset of each left or central joint from its parent. Only the limb directions and the leg length are relied on.
_BONE_OFFSETS_CENTIMETERS = {
    # SMPL's own leg bones bend by a few more degrees inside a straight leg, which would bow the legs of another body.
    "hip": (8, -10, -2),
    "knee": (1.5, -37, 0),
    "ankle": (-0.5, -41, -3),
    "foot": (4, -6, 12),
    "spine1": (0, 11, -3),
    "spine2": (0, 13, -1),
    "spine3": (0, 5, 3),
    "neck": (0, 17, -3),
    "head": (0, 16, 2),
    "jaw": (0, -1, 0),
    "eye": (3, 4, 6),
    "collar": (5, 8, -1),
    "shoulder": (11, 6, -1),
    "elbow": (26, -5, -3),
    "wrist": (25, 1, -1),
    "index1": (10, -1, 2),
    "middle1": (11, -1, 0),
    "ring1": (10, -1, -3),
    "pinky1": (8, -1.5, -4.5),
    "thumb1": (4, -2, 2.5),
    **dict.fromkeys(("index2", "index3"), (2.7, 0, 0.2)),
    **dict.fromkeys(("middle2", "middle3"), (2.7, 0, -0.4)),
    **dict.fromkeys(("ring2", "ring3"), (2.6, 0, -0.6)),
    **dict.fromkeys(("pinky2", "pinky3"), (1.6, -0.1, -1.1)),
    "thumb2": (1.7, 0, 2.5),
    "thumb3": (2.1, -0.5, 1.6),
}


def create_t_pose() -> Float[Tensor, "joints 3"]:
    """Return the joint positions in meters, relative to the pelvis, with the arms out and flat palms facing down."""
    joints = [torch.zeros(3)]
    for name, parent in zip(JOINT_NAMES[1:], PARENTS[1:], strict=True):
        mirror = torch.tensor([-1 if name.startswith("right") else 1, 1, 1])
        offset = torch.tensor(_BONE_OFFSETS_CENTIMETERS[name.rpartition("_")[2]])
        joints.append(joints[parent] + mirror * offset / 100)
    return torch.stack(joints)
