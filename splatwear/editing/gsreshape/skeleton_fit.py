"""The skeleton pre-pass, which moves bones inside the clothed mesh and binds the body to them (AvatarMix, Eq. 3-8)."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.body.skeleton import JOINT, JOINT_NAMES, PARENTS, SIDES
from splatwear.geometry.sdf_grid import SdfGrid

# The joints of the reduced skeleton. The root comes first.
_MAIN_JOINTS = [JOINT[name] for name in ("pelvis", "spine3", "neck", "head")] + [
    JOINT[f"{side}_{name}"] for side in SIDES for name in ("hip", "knee", "ankle", "shoulder", "elbow", "wrist")
]
_INSIDE_WEIGHT = 50.0
_LENGTH_WEIGHT = 5.0
_ANCHOR_WEIGHT = 10.0
_MARGIN_METERS = 0.1
_SAMPLES_PER_BONE = 40


def _find_main_joint(joint: int) -> int:
    """Return `joint` if it is in the reduced skeleton, and otherwise its nearest ancestor that is."""
    return joint if joint in _MAIN_JOINTS else _find_main_joint(PARENTS[joint])


# The (parent, child) joint indices of each bone of the reduced skeleton.
BONES = torch.tensor([(_find_main_joint(PARENTS[joint]), joint) for joint in _MAIN_JOINTS[1:]])
_MAIN_JOINT_LOOKUP = torch.tensor([_find_main_joint(joint) for joint in range(len(JOINT_NAMES))])


def sample_bone_points(joints: Float[Tensor, "joints 3"]) -> Float[Tensor, "samples 3"]:
    """Return evenly spaced points along each of `BONES`, given the positions of all `joints`."""
    starts, ends = joints[BONES].unbind(1)
    return starts[:, None].lerp(ends[:, None], torch.linspace(0, 1, _SAMPLES_PER_BONE)[:, None]).flatten(0, 1)


def fit_skeleton_inside(joints: Float[Tensor, "joints 3"], sdf: SdfGrid) -> Float[Tensor, "joints 3"]:
    """Move joints so that the bones are inside a surface, while preserving bone lengths and the pelvis position.

    Args:
        joints: Initial world positions in meters.
        sdf: Signed distance field of the clothed mesh. It saturates just below the surface, so despite the wide
            margin, only bones near or outside the surface move.
    """

    def compute_squared_lengths(points: Float[Tensor, "joints 3"]) -> Float[Tensor, " bones"]:
        return points[BONES].diff(dim=1).square().sum((1, 2))

    with torch.inference_mode(False), torch.enable_grad():
        # Autograd cannot use tensors that were created in inference mode, but it can use clones of them.
        initial = joints.clone()
        sdf = SdfGrid(sdf.values.clone(), sdf.origin.clone(), sdf.cell_size)
        fitted = initial.clone().requires_grad_()
        min_distance = float(sdf.values.min())
        optimizer = torch.optim.LBFGS([fitted], max_iter=60, line_search_fn="strong_wolfe")

        def evaluate_energy() -> Tensor:
            optimizer.zero_grad()
            violations = (sdf.sample(sample_bone_points(fitted)) + _MARGIN_METERS).clamp_min(0)
            # Eq. 3 minus its minimum, a constant that would dominate the other terms in single precision.
            inside = (violations.square() - (min_distance + _MARGIN_METERS) ** 2).sum()
            length = (compute_squared_lengths(fitted) - compute_squared_lengths(initial)).square().sum()  # Eq. 4-5
            anchor = (fitted - initial)[JOINT["pelvis"]].square().sum()  # Eq. 6
            total = _INSIDE_WEIGHT * inside + _LENGTH_WEIGHT * length + _ANCHOR_WEIGHT * anchor  # Eq. 7-8
            total.backward()
            return total.detach()

        optimizer.step(evaluate_energy)
    return fitted.detach()


def attach_to_bones(
    points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"], joints: Float[Tensor, "joints 3"]
) -> tuple[Int[Tensor, "n 2"], Float[Tensor, "n 1"]]:
    """Bind each point to the nearest of the bones adjacent to the joint with its largest skinning weight.

    Args:
        points: World positions in meters.
        weights: Skinning weights of `points`.
        joints: World positions of all joints.

    Returns:
        The (parent, child) joint indices of each point's bone, and the point's position along that bone in [0, 1].
    """
    starts, ends = joints[BONES].unbind(1)
    offsets = points[:, None] - starts
    bone_vectors = ends - starts
    fractions = ((offsets * bone_vectors).sum(2) / bone_vectors.square().sum(1)).clamp(0, 1)
    is_adjacent = (_MAIN_JOINT_LOOKUP[weights.argmax(1), None, None] == BONES).any(2)
    distances = (offsets - fractions[..., None] * bone_vectors).norm(dim=2)
    bone_indices = distances.masked_fill(~is_adjacent, torch.inf).argmin(1)
    return BONES[bone_indices], fractions.gather(1, bone_indices[:, None])
