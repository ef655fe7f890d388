"""Convert the skeleton and animation of a BVH file to a clip on the standard joints.

Throughout this module, `joint_indices` maps standard joint names to indices in the BVH skeleton.
"""

from pathlib import Path

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.skeleton import FINGERS, JOINT, JOINT_NAMES, PARENTS, SIDES, get_subtree
from splatwear.formats.bvh import Bvh, read_bvh
from splatwear.motion.clip import Clip, compute_joint_positions, compute_world_rotations
from splatwear.motion.joint_names import match_joint_names
from splatwear.motion.t_pose import create_t_pose
from splatwear.motion.up_axis import AXES, find_nearest_axis
from splatwear.utils.errors import SplatwearError
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)
_REQUIRED_JOINTS = [
    f"{side}_{joint}" for joint in ("hip", "knee", "ankle", "shoulder", "elbow", "wrist") for side in SIDES
]
# A pose counts as standing straight if `_compute_straightness` exceeds this cosine.
_MIN_STRAIGHTNESS_COSINE = 0.85


def load_bvh_clip(path: Path) -> tuple[Clip, str]:
    """Read the BVH file at `path`.

    Returns:
        The clip in the file's world frame and units, and the skeleton's up axis as a key of `AXES`. The axis is "y" if
        the skeleton's zero pose does not stand straight.
    """
    bvh = read_bvh(path)
    joint_indices = match_joint_names(bvh.names)
    if missing := [name for name in _REQUIRED_JOINTS if name not in joint_indices]:
        raise SplatwearError(
            f"{path} has no joint that is recognized as the {missing[0].replace('_', ' ')}. Use the joint names of "
            "CMU, Mixamo, Daz, Blender, SMPL or 3ds Max."
        )
    if "head" not in joint_indices:
        logger.warning(
            f"{path} has no joint that is recognized as the head, so the head follows its parent. Name that joint Head."
        )
    rotations = compute_world_rotations(bvh.rotations, bvh.parents)
    positions = compute_joint_positions(bvh.positions, rotations, bvh.parents)
    # Files with position channels on every joint may leave the offsets at zero.
    offsets = bvh.positions[0] if bvh.offsets[joint_indices["left_knee"]].norm() == 0 else bvh.offsets
    rest_joints = compute_joint_positions(offsets[None], torch.eye(3).expand(1, len(offsets), 3, 3), bvh.parents)[0]
    if _compute_straightness(rest_joints[None], joint_indices)[0] > _MIN_STRAIGHTNESS_COSINE:
        left_axis, up_axis = map(find_nearest_axis, _compute_left_and_up(rest_joints, joint_indices))
        left, up = AXES[left_axis], AXES[up_axis]
    else:
        # Some exporters align every bone with one axis, so the straightest frame serves as the rest pose.
        rest_frame = int(_compute_straightness(positions, joint_indices).argmax())
        rest_joints = positions[rest_frame]
        rotations = rotations @ rotations[rest_frame].mT
        left, up = _compute_left_and_up(rest_joints, joint_indices)
        up_axis = "y"
    if not _find_nonzero_segments(rest_joints, joint_indices).all():
        raise SplatwearError(f"{path} has a limb, hip width or shoulder width of zero length. Export it again.")

    # The columns are the performer's left, up and forward directions in the file.
    file_from_standard = roma.special_gramschmidt(torch.stack([up, left], 1))[:, [1, 0, 2]] * torch.tensor([1, 1, -1])
    clip = Clip(
        rest_joints=_map_rest_joints(joint_indices, rest_joints @ file_from_standard),
        rotations=_map_rotations(bvh, joint_indices, rotations) @ file_from_standard,
        hip_trajectory=positions[:, [joint_indices["left_hip"], joint_indices["right_hip"]]].mean(1),
        fps=bvh.fps,
        static_joints=_list_static_joints(joint_indices),
    )
    return clip, up_axis


def _select_joint_pairs(
    positions: Float[Tensor, "*frames bvh_joints 3"], joint_indices: dict[str, int]
) -> Float[Tensor, "*frames 6 sides 3"]:
    """Return the left and right hips, knees, ankles, shoulders, elbows and wrists, in this order."""
    return positions[..., [joint_indices[name] for name in _REQUIRED_JOINTS], :].unflatten(-2, (6, 2))


def _find_nonzero_segments(
    rest_joints: Float[Tensor, "bvh_joints 3"], joint_indices: dict[str, int]
) -> Bool[Tensor, " segments"]:
    """Test for nonzero length between consecutive required joints of a side, the two hips and the two shoulders."""
    pairs = _select_joint_pairs(rest_joints, joint_indices)
    return torch.cat([pairs.diff(dim=0).flatten(0, 1), pairs.diff(dim=1)[[0, 3], 0]]).norm(dim=1) > 0


def _compute_left_and_up(
    rest_joints: Float[Tensor, "bvh_joints 3"], joint_indices: dict[str, int]
) -> tuple[Tensor, Tensor]:
    """Return the unnormalized directions from the right hip to the left, and from the ankles to the shoulders."""
    hips, _, ankles, shoulders, *_ = _select_joint_pairs(rest_joints, joint_indices)
    return hips[0] - hips[1], (shoulders - ankles).sum(0)


def _compute_straightness(
    positions: Float[Tensor, "frames bvh_joints 3"], joint_indices: dict[str, int]
) -> Float[Tensor, " frames"]:
    """Return the smallest cosine between a leg bone and the torso, or between the hip line and the shoulder line."""
    hips, knees, ankles, shoulders, *_ = _select_joint_pairs(positions, joint_indices).unbind(1)
    leg_bones = torch.cat([hips - knees, knees - ankles], 1)
    leg_cosines = F.cosine_similarity(leg_bones, (shoulders - hips).sum(1, keepdim=True), dim=2)
    twist_cosine = F.cosine_similarity(hips.diff(dim=1), shoulders.diff(dim=1), dim=2)
    return torch.cat([leg_cosines, twist_cosine], 1).amin(1)


def _get_chain_from_root(bvh: Bvh, joint: int) -> list[int]:
    """Return the indices of the joints from the root to `joint`, inclusive."""
    chain = [joint]
    while bvh.parents[chain[0]] >= 0:
        chain.insert(0, bvh.parents[chain[0]])
    return chain


def _map_rotations(
    bvh: Bvh, joint_indices: dict[str, int], rotations: Float[Tensor, "frames bvh_joints 3 3"]
) -> Float[Tensor, "frames joints 3 3"]:
    """Map world rotations to the standard joints. A joint without a match takes its parent's rotation.

    Spines and necks vary in their joint counts and names, so they are identified as the ancestors of the limbs and the
    head, and their rotations are interpolated.
    """

    def find_common_ancestors(joint_name: str) -> list[int]:
        left, right = (_get_chain_from_root(bvh, joint_indices[f"{side}_{joint_name}"]) for side in SIDES)
        # 3ds Max parents the collars to the neck.
        return [joint for joint in left if joint in right and joint != joint_indices.get("neck")]

    def interpolate_chain(chain: list[int], fraction: float) -> Float[Tensor, "frames 3 3"]:
        index, remainder = divmod(fraction * (len(chain) - 1), 1)
        start = rotations[:, chain[int(index)]]
        end = rotations[:, chain[min(int(index) + 1, len(chain) - 1)]]
        return roma.rotmat_slerp(start, end, torch.tensor([remainder]))[0]

    root_to_pelvis = find_common_ancestors("hip")
    root_to_chest = find_common_ancestors("shoulder")
    root_to_head = _get_chain_from_root(bvh, joint_indices.get("head", joint_indices.get("neck", root_to_chest[-1])))
    spine = [root_to_pelvis[-1], *(joint for joint in root_to_chest if joint not in root_to_pelvis)]
    neck = [root_to_chest[-1], *(joint for joint in root_to_head if joint not in root_to_chest)]
    matched = {name: rotations[:, joint] for name, joint in joint_indices.items()}
    for step, name in enumerate(("pelvis", "spine1", "spine2", "spine3")):
        matched[name] = interpolate_chain(spine, step / 3)
    matched["neck"] = interpolate_chain(neck, 0.5)
    mapped: list[Tensor] = []
    for name, parent in zip(JOINT_NAMES, PARENTS, strict=True):
        mapped.append(matched[name] if name in matched else mapped[parent])
    return torch.stack(mapped, 1)


def _map_rest_joints(
    joint_indices: dict[str, int], rest_joints: Float[Tensor, "bvh_joints 3"]
) -> Float[Tensor, "joints 3"]:
    """Map rest positions to the standard joints. Retargeting uses only the limb and finger bones.

    A missing finger joint is extrapolated from the previous bone. Other missing joints keep their T-pose position.
    """
    mapped = create_t_pose()
    for joint, name in enumerate(JOINT_NAMES):
        parent = PARENTS[joint]
        if name in joint_indices and (rest_joints[joint_indices[name]] - mapped[parent]).any():
            mapped[joint] = rest_joints[joint_indices[name]]
        elif joint > JOINT["right_eye"]:
            mapped[joint] = 2 * mapped[parent] - mapped[PARENTS[parent]]
    return mapped


def _list_static_joints(joint_indices: dict[str, int]) -> tuple[int, ...]:
    """Return the face joints, and the finger joints of each hand that has fewer than five fingers."""
    static_joints = get_subtree("jaw", "left_eye", "right_eye")
    for side in SIDES:
        knuckles = [f"{side}_{finger}1" for finger in FINGERS]
        if not all(name in joint_indices for name in knuckles):
            static_joints += get_subtree(*knuckles)
    return tuple(static_joints)
