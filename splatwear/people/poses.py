"""Seeded poses for the Anny body model, as one rotation vector per joint in radians."""

from random import Random

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.body.limbs import compute_limbs
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import FINGERS, JOINT, JOINT_NAMES, SIDES
from splatwear.people.rest_body import get_template_joints

# By pose and limb: the directions of the upper and the lower bone. They are given for a left limb, and mirrored in x
# for a right one.
_HARD_POSE_BONE_DIRECTIONS: dict[str, dict[str, tuple[tuple[float, float, float], ...]]] = {
    "arms_down": dict.fromkeys(("left_arm", "right_arm"), ((0.12, -1, -0.05), (0.08, -1, 0.15))),
    "arm_across": {"left_arm": ((0.1, -1, 0.55), (-1, 0.35, 0.45)), "right_arm": ((0.15, -1, 0), (0.1, -1, 0.2))},
    "arms_folded": {"left_arm": ((0.05, -1, 0.6), (-1, 0.25, 0.3)), "right_arm": ((0.05, -1, 0.4), (-1, -0.1, 0.4))},
    "hand_in_pocket": {"right_arm": ((0.35, -1, -0.3), (-0.45, -1, 0.55))},
    "hand_on_hip": {"left_arm": ((0.8, -1, -0.35), (-0.85, -1, 0.55))},
    "waving": {"right_arm": ((1, 0.1, 0.3), (-0.1, 1, 0.2))},
    "holding": {"right_arm": ((0.15, -1, 0.1), (-0.2, 0.05, 1))},
    "legs_crossed": {
        "left_leg": ((-0.2, -1, 0.28), (-0.36, -1, -0.02)),
        "right_leg": ((-0.06, -1, 0), (-0.06, -1, -0.06)),
    },
    "crouch": {
        **dict.fromkeys(("left_leg", "right_leg"), ((0.3, 0.35, 1), (0, -1, -0.1))),
        **dict.fromkeys(("left_arm", "right_arm"), ((0.3, -1, 0.7), (-0.1, 0, 1))),
    },
    "heels": {},
}
# By pose and joint: the rotation about x.
_HARD_POSE_PITCH_RADIANS = {
    "crouch": {"pelvis": 0.5, "left_ankle": -0.5, "right_ankle": -0.5, "head": -0.3},
    "heels": {"left_ankle": 0.55, "right_ankle": 0.55, "left_foot": -0.5, "right_foot": -0.5},
}
HARD_POSES = tuple(_HARD_POSE_BONE_DIRECTIONS)


def random_pose(seed: int) -> Float[Tensor, "55 3"]:
    """Sample a relaxed standing pose from `seed`, with level feet and with the hands away from the hips."""
    rng = Random(f"pose {seed}")
    joints = get_template_joints()

    def sample_rotation(*max_degrees: float) -> Float[Tensor, "3"]:
        return torch.tensor([rng.triangular(-limit, limit) for limit in max_degrees])

    # Rotation vectors by joint name. All angles are in degrees until the end.
    rotations = {
        "spine1": sample_rotation(2, 5, 2),
        "spine3": sample_rotation(2, 5, 2),
        "neck": sample_rotation(4, 10, 4),
        "head": sample_rotation(6, 14, 6),
    }
    arm_adduction = rng.triangular(12, 25, 24)
    leg_adduction = rng.uniform(1.5, 5)
    stride = rng.triangular(-9, 9)
    for side, sign in zip(SIDES, (1, -1), strict=True):
        shoulder, elbow, wrist = (joints[f"{side}_{name}"] for name in ("shoulder", "elbow", "wrist"))
        elbow_axis = F.normalize(torch.linalg.cross(elbow - shoulder, wrist - elbow), dim=0)
        knuckle_axis = sign * F.normalize(joints[f"{side}_index1"] - joints[f"{side}_pinky1"], dim=0)
        finger_curl = rng.uniform(6, 24)
        rotations |= {
            f"{side}_collar": torch.tensor([0, 0, -sign * rng.uniform(0, 4)]),
            f"{side}_shoulder": torch.tensor([2, 0, -sign * arm_adduction]) + sample_rotation(8, 4, 3),
            f"{side}_elbow": elbow_axis * rng.triangular(-36, 10, -30),
            f"{side}_wrist": sample_rotation(8, 8, 8),
            f"{side}_hip": torch.tensor([sign * stride, 0, -sign * leg_adduction]),
            f"{side}_ankle": torch.tensor([-sign * stride, sign * rng.uniform(0, 9), sign * leg_adduction]),
        }
        rotations |= {
            f"{side}_{finger}{bone}": -knuckle_axis * finger_curl for finger in FINGERS[:-1] for bone in (2, 3)
        }
        # The rest pose has spread fingers. A relaxed hand rotates them toward the middle finger.
        finger_directions = {
            finger: F.normalize(joints[f"{side}_{finger}2"] - joints[f"{side}_{finger}1"], dim=0) for finger in FINGERS
        }
        for finger, direction in finger_directions.items():
            rotations[f"{side}_{finger}1"] = 35 * torch.linalg.cross(direction, finger_directions["middle"])
    pose = torch.zeros(len(JOINT_NAMES), 3)
    pose[[JOINT[name] for name in rotations]] = torch.stack(list(rotations.values())).deg2rad()
    return pose


def hard_pose(name: str, seed: int) -> Float[Tensor, "55 3"]:
    """Sample a pose that is difficult to fit, such as one in which limbs touch the torso or each other.

    Args:
        name: One of `HARD_POSES`.
        seed: Seeds the noise on the limb directions, and the `random_pose` of the remaining joints.
    """
    pose = random_pose(seed)
    generator = torch.Generator().manual_seed(seed)
    bone_directions = _HARD_POSE_BONE_DIRECTIONS[name]
    for limb in compute_limbs(load_body_model()):
        if limb.name in bone_directions:
            directions = torch.tensor(bone_directions[limb.name]) * torch.tensor([limb.upper[0].sign(), 1, 1])
            pose[list(limb.joints[:2])] = limb.aim_bones(*(directions + 0.02 * torch.randn(2, 3, generator=generator)))
    for joint, pitch in _HARD_POSE_PITCH_RADIANS.get(name, {}).items():
        pose[JOINT[joint], 0] = pitch
    return pose
