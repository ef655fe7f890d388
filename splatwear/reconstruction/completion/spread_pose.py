"""The pose in which a surface is completed, because no two limbs touch in it."""

from dataclasses import replace

import roma
import torch

from splatwear.body.limbs import compute_limbs
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.skeleton import JOINT

# The directions of the upper and lower bones of the left limbs.
_ARM_DIRECTIONS = ((0.92, -0.39, 0.0), (0.92, -0.36, 0.2))
_LEG_DIRECTIONS = ((0.17, -1.0, 0.04), (0.17, -1.0, -0.06))
# A leg whose bones both have a larger downward component is only abducted, which stretches the cloth least.
_MIN_STANDING_COSINE = 0.75


def create_spread_pose(model: BodyModel, body: BodyParameters) -> BodyParameters:
    """Return `body` upright, with its limbs apart. Its spine, head, hands and feet keep their rotations."""
    pose = body.pose.clone()
    pose[[JOINT["pelvis"], JOINT["left_collar"], JOINT["right_collar"]]] = 0
    for limb in compute_limbs(model):
        joints = list(limb.joints[:2])
        directions = torch.tensor(_ARM_DIRECTIONS if limb.is_arm else _LEG_DIRECTIONS)
        directions[:, 0] *= limb.upper[0].sign()
        ball, hinge = roma.rotvec_to_rotmat(pose[joints])
        upper, lower = ball @ limb.upper, ball @ hinge @ limb.lower
        if limb.is_arm or max(upper[1], lower[1]) > -_MIN_STANDING_COSINE:
            pose[joints] = limb.aim_bones(*directions)
        else:
            abduction = directions[0, 0].asin() - ((upper + lower)[0] / 2).asin()
            pose[joints[0]] = roma.rotmat_to_rotvec(roma.rotvec_to_rotmat(abduction * torch.eye(3)[2]) @ ball)
    return replace(body, pose=pose, translation=torch.zeros(3))
