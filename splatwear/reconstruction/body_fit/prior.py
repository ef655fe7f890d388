"""A Gaussian prior on body shape and pose, with penalties on hyperextension, thinness and tape measurements."""

from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.hands import compute_wrist_axes
from splatwear.body.limbs import compute_limbs
from splatwear.body.measurements import measure_length
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.skeleton import JOINT_NAMES
from splatwear.reconstruction.body_fit.constraints import BodyConstraints
from splatwear.reconstruction.body_fit.shape_prior import compute_shape_distribution, compute_thinness_limits

# The first 22 joints exclude the jaw, the eyes and the fingers.
BODY_JOINT_COUNT = 22

# The standard deviation of each joint's rotation about x, y and z.
_JOINT_STD_RADIANS = {
    "pelvis": (0.2, 100.0, 0.15),
    "spine": (0.1, 0.1, 0.06),
    "neck": (0.15, 0.25, 0.12),
    "head": (0.25, 0.5, 0.2),
    "collar": (0.05, 0.12, 0.12),
    "shoulder": (0.8, 0.8, 0.8),
    "hip": (0.7, 0.3, 0.3),
    "ankle": (0.3, 0.3, 0.15),
    "foot": (0.15, 0.01, 0.01),
}
# About the hinge axis, about the lower bone, and about the axis perpendicular to both.
_ELBOW_STD_RADIANS = (1.0, 0.6, 0.25)
_KNEE_STD_RADIANS = (0.9, 0.15, 0.08)
# About the axes of twist, flexion and deviation.
_WRIST_STD_RADIANS = (0.6, 0.55, 0.3)
_HYPEREXTENSION_STD_RADIANS = 0.06
# Far below a tape's accuracy, because it must outweigh thousands of samples.
_MEASUREMENT_STD_METERS = 0.0003


@cache
def compute_joint_precisions(model: BodyModel) -> Float[Tensor, "22 3 3"]:
    """Return the inverse covariance of the rotation vector of each of the first `BODY_JOINT_COUNT` joints."""
    joint_types = [name.split("_")[-1].rstrip("123") for name in JOINT_NAMES[:BODY_JOINT_COUNT]]
    stds = torch.tensor([_JOINT_STD_RADIANS.get(joint_type, (1.0, 1.0, 1.0)) for joint_type in joint_types])
    precisions = torch.diag_embed(stds**-2)
    for limb in compute_limbs(model):
        axes = torch.stack([limb.hinge, limb.lower, torch.linalg.cross(limb.hinge, limb.lower)])
        axes = axes / torch.tensor(_ELBOW_STD_RADIANS if limb.is_arm else _KNEE_STD_RADIANS)[:, None]
        precisions[limb.joints[1]] = axes.T @ axes
        if limb.is_arm:
            axes = compute_wrist_axes(model, limb.side) / torch.tensor(_WRIST_STD_RADIANS)[:, None]
            precisions[limb.joints[2]] = axes.T @ axes
    return precisions


class BodyPrior:
    """A piecewise quadratic cost on the translation, the shape and the first `BODY_JOINT_COUNT` joints, in that order.

    Args:
        model: The body model.
        constraints: The sex, which selects the distribution of shapes, and the measurements.
        initial_shape: An estimate of the shape. The distribution is wider for a large body.
    """

    def __init__(self, model: BodyModel, constraints: BodyConstraints, initial_shape: Float[Tensor, " shapes"]) -> None:
        self._model = model
        self._measurements = constraints.get_measurements()
        self._limbs = compute_limbs(model)
        waist, stature = (float(measure_length(model, initial_shape, name)[0]) for name in ("waist", "stature"))
        self._mean_shape, shape_precision = compute_shape_distribution(model, constraints.sex, waist / stature)
        self._thinness_limits = compute_thinness_limits(model, constraints.sex)
        self._precision = torch.block_diag(torch.zeros(3, 3), shape_precision, *compute_joint_precisions(model))
        self._pose_offset = 3 + len(model.shape_names)
        self._extension_limits = [limb.compute_hinge_rotation(torch.tensor([-0.05]))[0] for limb in self._limbs]

    def __call__(self, body: BodyParameters) -> tuple[float, Float[Tensor, " p"], Float[Tensor, "p p"]]:
        """Return the cost of `body`, half of its gradient and half of its Hessian."""
        parameters = torch.cat(
            [body.translation, body.shape - self._mean_shape, body.pose[:BODY_JOINT_COUNT].flatten()]
        )
        hessian = self._precision.clone()
        gradient = hessian @ parameters
        cost = float(parameters @ gradient)
        for limb, limit in zip(self._limbs, self._extension_limits, strict=True):
            residual = float((body.pose[limb.joints[1]] - limit) @ limb.hinge) / _HYPEREXTENSION_STD_RADIANS
            if residual < 0:
                jacobian = limb.hinge / _HYPEREXTENSION_STD_RADIANS
                start = self._pose_offset + 3 * limb.joints[1]
                block = slice(start, start + 3)
                cost += residual**2
                gradient[block] += residual * jacobian
                hessian[block, block] += jacobian.outer(jacobian)
        block = slice(3, self._pose_offset)
        jacobians, offsets = self._thinness_limits
        residuals = (jacobians @ body.shape + offsets).clamp_max(0)
        cost += float(residuals.square().sum())
        gradient[block] += residuals @ jacobians
        hessian[block, block] += jacobians[residuals < 0].T @ jacobians[residuals < 0]
        for name, expected in self._measurements.items():
            length, jacobian = measure_length(self._model, body.shape, name)
            residual, jacobian = float(length - expected) / _MEASUREMENT_STD_METERS, jacobian / _MEASUREMENT_STD_METERS
            cost += residual**2
            gradient[block] += residual * jacobian
            hessian[block, block] += jacobian.outer(jacobian)
        return cost, gradient, hessian
