"""Forward kinematics, linear blend skinning and dual quaternion skinning."""

from collections.abc import Sequence

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

# `unskin_points` fades from a rigid motion to the exact inverse over this range. For equal weights of two joints, the
# limits correspond to bends of 90 and 60 degrees.
_INVERTIBLE_DETERMINANT_RANGE = (0.5, 0.75)
_MAX_ROUNDING_ERROR_METERS = 5e-6


def pose_skeleton(
    rest_joints: Float[Tensor, "joints 3"], parents: Sequence[int], pose: Float[Tensor, "joints 3"]
) -> Float[Tensor, "joints 4 4"]:
    """Return each joint's posed-from-rest transform.

    Args:
        rest_joints: The joint positions in the rest pose, in meters.
        parents: The index of each joint's parent, or -1 for the root.
        pose: Each joint's rotation vector relative to its parent, in radians, in the world axes of the rest pose.
    """
    return compose_joint_transforms(rest_joints, build_ancestor_table(parents).to(pose.device), pose)


def build_ancestor_table(parents: Sequence[int]) -> Int[Tensor, "levels joints+1"]:
    """Return a table whose row `k` contains the index of each joint's ancestor 2**k levels up.

    `parents` is as in `pose_skeleton`. Index `len(parents)` is a sentinel above the root.
    """
    rows = []
    ancestors = [*parents, -1]
    while max(ancestors) >= 0:
        rows.append(ancestors)
        ancestors = [ancestors[joint] for joint in ancestors]
    return torch.tensor(rows, dtype=torch.int64).view(-1, len(ancestors)) % len(ancestors)


def compose_joint_transforms(
    rest_joints: Float[Tensor, "joints 3"],
    ancestor_table: Int[Tensor, "levels joints+1"],
    pose: Float[Tensor, "joints 3"],
) -> Float[Tensor, "joints 4 4"]:
    """Compute the same result as `pose_skeleton` without transferring host data.

    `ancestor_table` comes from `build_ancestor_table`, and must be on the device of `pose`.
    """
    with torch.autocast(pose.device.type, enabled=False):
        rotations = roma.rotvec_to_rotmat(pose)
        translations = rest_joints[..., None] - rotations @ rest_joints[..., None]
        identity = torch.eye(4, dtype=pose.dtype, device=pose.device)[None]
        transforms = torch.cat([torch.cat([rotations, translations], 2), identity[:, 3:].expand(len(pose), 1, 4)], 1)
        transforms = torch.cat([transforms, identity])
        # Pointer jumping: each batched product doubles the number of ancestors that a transform includes.
        for ancestors in ancestor_table:
            transforms = transforms[ancestors] @ transforms
        return transforms[:-1]


def transform_points(points: Float[Tensor, "n 3"], transforms: Float[Tensor, "n rows 4"]) -> Float[Tensor, "n 3"]:
    """Apply one of the 3x4 or 4x4 affine `transforms` to each of `points`."""
    return (transforms[:, :3, :3] * points[:, None]).sum(2) + transforms[:, :3, 3]


def skin_points(
    points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"], transforms: Float[Tensor, "joints 4 4"]
) -> Float[Tensor, "n 3"]:
    """Apply linear blend skinning: transform `points` by the joint `transforms`, blended with `weights`."""
    with torch.autocast(points.device.type, enabled=False):
        return transform_points(points, (weights @ transforms[:, :3].flatten(1)).view(-1, 3, 4))


def unskin_points(
    points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"], transforms: Float[Tensor, "joints 4 4"]
) -> Float[Tensor, "n 3"]:
    """Undo `skin_points` for rigid `transforms`, with a result that is bounded for any `weights`.

    It is the exact inverse where the blended transform preserves most of the volume. Where joints rotate far apart,
    the blend is nearly singular and its inverse would inflate or explode the surface, so the points move rigidly.
    """
    with torch.autocast(points.device.type, enabled=False):
        blended = (weights @ transforms[:, :3].flatten(1)).view(-1, 3, 4)
        low, high = _INVERTIBLE_DETERMINANT_RANGE
        exactness = ((blended[..., :3].det() - low) / (high - low)).clamp(0, 1)[:, None]
        invertible = torch.where(exactness[..., None] > 0, blended[..., :3], torch.eye(3, device=points.device))
        exact = torch.linalg.solve(invertible, points - blended[..., 3]).contiguous()
        inexact = (exactness < 1).nonzero()[:, 0]
        rigid = skin_points_rigidly(points[inexact], weights[inexact], transforms.inverse())
        return exact.index_put((inexact,), rigid.lerp(exact[inexact], exactness[inexact]))


def skin_points_rigidly(
    points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"], transforms: Float[Tensor, "joints 4 4"]
) -> Float[Tensor, "n 3"]:
    """Apply dual quaternion skinning to `points`, for rigid `transforms`.

    Unlike `skin_points`, it does not thin a bent or twisted limb, and the inverse `transforms` undo it exactly.
    """
    real = roma.rotmat_to_unitquat(transforms[:, :3, :3])
    dual = roma.quat_product(F.pad(transforms[:, :3, 3], (0, 1)), real) / 2
    # Each quaternion takes the sign that is nearer to that of the point's dominant joint, so the sum cannot vanish.
    weights = torch.where((real @ real.T)[weights.argmax(1)] < 0, -weights, weights)
    real, dual = weights @ real, weights @ dual
    norms = real.norm(dim=1, keepdim=True)
    real, dual = real / norms, dual / norms
    translations = 2 * roma.quat_product(dual, roma.quat_conjugation(real))[:, :3]
    return roma.quat_action(real, points, is_normalized=True) + translations


class Skin(nn.Module):
    """Moves points from the pose in which they are given to any other, by linear blend skinning.

    Where `unskin_points` is not exact, the residual is added back in proportion to the volume that skinning loses
    there. So the given pose is reproduced exactly, and a joint that straightens does not bulge.

    Args:
        points: The positions in the given pose.
        weights: Their skinning weights.
        transforms: Each joint's rigid transform from the bind pose to the given pose.
    """

    bind_points: Float[Tensor, "n 3"]
    weights: Float[Tensor, "n joints"]
    residual_indices: Int[Tensor, " r"]
    residuals: Float[Tensor, "r 3"]  # Per unit of `_compute_collapse`, in the given pose.
    given_collapse: Float[Tensor, "r 1"]
    bind_from_given: Float[Tensor, "joints 3 3"]

    def __init__(
        self, points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"], transforms: Float[Tensor, "joints 4 4"]
    ) -> None:
        super().__init__()
        bind_points = unskin_points(points, weights, transforms)
        residuals = points - skin_points(bind_points, weights, transforms)
        collapse = _compute_collapse(weights, transforms)
        indices = ((residuals.norm(dim=1) > _MAX_ROUNDING_ERROR_METERS) & (collapse[:, 0] > 0)).nonzero()[:, 0]
        buffers = {
            "bind_points": bind_points,
            "weights": weights,
            "residual_indices": indices,
            "residuals": (residuals / collapse)[indices],
            "given_collapse": collapse[indices],
            "bind_from_given": transforms[:, :3, :3].mT,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, transforms: Float[Tensor, "joints 4 4"]) -> Float[Tensor, "n 3"]:
        """Return the points in the pose whose joint `transforms` from the bind pose are given."""
        points = skin_points(self.bind_points, self.weights, transforms)
        if len(self.residual_indices) == 0:
            return points
        with torch.autocast(points.device.type, enabled=False):
            weights = self.weights[self.residual_indices]
            rotations = (weights @ (transforms[:, :3, :3] @ self.bind_from_given).flatten(1)).view(-1, 3, 3)
            residuals = self.residuals * _compute_collapse(weights, transforms).minimum(self.given_collapse)
            return points.index_add(0, self.residual_indices, (rotations * residuals[:, None]).sum(2))


def _compute_collapse(
    weights: Float[Tensor, "n joints"], transforms: Float[Tensor, "joints 4 4"]
) -> Float[Tensor, "n 1"]:
    """Return 1 minus the mean squared singular value of each blended rotation, which is 0 if the blend is rigid."""
    return 1 - (weights @ transforms[:, :3, :3].flatten(1)).square().sum(1, keepdim=True) / 3
