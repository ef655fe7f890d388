"""A Gaussian distribution of adult body shapes for each sex.

Anny's coefficients are an artist's controls and not principal components. With independent coefficients around zero,
the most probable body is halfway between the sexes, and a large body is improbable once for each of its girths.
"""

from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.measurements import measure_length
from splatwear.body.model import BodyModel
from splatwear.body.skeleton import PARENTS
from splatwear.utils.errors import SplatwearError

# The mean and the standard deviation of the coefficients that depend on the sex. With the `height` mean, the statures
# are 1.64 and 1.76 m.
_MOMENTS_BY_SEX: dict[str | None, dict[str, tuple[float, float]]] = {
    "female": {"femininity": (1.25, 0.15), "bust": (0.0, 0.7)},
    "male": {"femininity": (-1.2, 0.08), "bust": (-0.3, 0.05)},
    None: {"femininity": (0.0, 1.0), "bust": (0.0, 0.4)},
}
_MEAN_HEIGHT_COEFFICIENT = -0.85
# The girths of a lean adult, as fractions of the stature. Girths are skewed: few people are thinner, many far larger.
_LEAN_GIRTH_FRACTIONS: dict[str | None, dict[str, float]] = {
    "female": {"chest": 0.48, "waist": 0.39, "hips": 0.53},
    "male": {"chest": 0.5, "waist": 0.42, "hips": 0.5},
    None: {"chest": 0.48, "waist": 0.39, "hips": 0.5},
}
_THINNESS_STD_METERS = 0.012
# The change of the coefficients per standard deviation of body fat.
_ADIPOSITY_LOADINGS = {
    "weight": 1.0,
    "waist-circ": 0.5,
    "stomach-pregnant": 0.3,
    "hips-circ": 0.25,
    "bust-circ": 0.3,
    "underbust-circ": 0.3,
    "torso-scale-depth": 0.4,
    "hip-scale-depth": 0.2,
    "thigh-circ": 0.4,
    "knee-circ": 0.2,
    "calf-circ": 0.2,
    "upperarm-circ": 0.3,
    "lowerarm-fat": 0.3,
    "neck-circ": 0.4,
    "neck-double": 0.4,
    "head-fat": 0.4,
}
# The coefficients that change the torso's girths independently of body fat.
_TORSO_GIRTH_NAMES = (
    *("muscle", "weight", "waist-circ", "stomach-pregnant", "bust-circ", "underbust-circ"),
    *("torso-scale-horiz", "torso-scale-depth", "hip-scale-horiz", "hip-scale-depth"),
)
# Their variance, relative to that of other coefficients, up to this ratio of waist to stature. Large bodies vary more.
_TORSO_GIRTH_VARIANCE = 0.3
_MAX_AVERAGE_WAIST_FRACTION = 0.52
_VARIANCE_GROWTH_EXPONENT = 7
# Below this `bust` coefficient, a female fit is evidence of a flat chest, at this cost per unit.
_MIN_TYPICAL_BUST = -0.3
_FLAT_CHEST_COST = 20.0


def has_sex_coefficients(model: BodyModel) -> bool:
    """Return whether one of the shape coefficients of `model` selects the sex, as in Anny but not in SMPL-X."""
    return "femininity" in model.shape_names


def check_sex_is_supported(model: BodyModel, sex: str | None) -> None:
    """Raise `SplatwearError` if `model` has no shapes of `sex`. SMPL-X has a separate model for each."""
    if sex is not None and not has_sex_coefficients(model) and not model.name.endswith(f"-{sex}"):
        raise SplatwearError(f"--sex {sex} requires --body-model anny or smplx-{sex}, got {model.name}.")


def compute_flat_chest_cost(model: BodyModel, shape: Float[Tensor, " shapes"], sex: str | None) -> float:
    """Return the cost that is added to the prior's when the fits of both sexes are compared.

    A female shape whose breasts the scan has flattened is likely a man's. It is not part of the prior, where it would
    enlarge the breasts instead.
    """
    if sex != "female" or not has_sex_coefficients(model):
        return 0.0
    return _FLAT_CHEST_COST * max(_MIN_TYPICAL_BUST - float(shape[model.shape_names.index("bust")]), 0)


def compute_shape_distribution(
    model: BodyModel, sex: str | None, waist_fraction: float = 0.0
) -> tuple[Float[Tensor, " shapes"], Float[Tensor, "shapes shapes"]]:
    """Return the mean and the inverse covariance of the shape coefficients of `model`.

    Args:
        model: The body model.
        sex: `female`, `male`, or None for a distribution that covers both.
        waist_fraction: An estimate of the person's waist girth, as a fraction of the stature.
    """
    variances = 1 / _compute_independent_precisions(model)
    mean = torch.zeros_like(variances)
    if has_sex_coefficients(model):
        mean[model.shape_names.index("height")] = _MEAN_HEIGHT_COEFFICIENT
        for name, (value, std) in _MOMENTS_BY_SEX[sex].items():
            index = model.shape_names.index(name)
            mean[index], variances[index] = value, std**2
    growth = max(waist_fraction / _MAX_AVERAGE_WAIST_FRACTION, 1) ** _VARIANCE_GROWTH_EXPONENT
    variances[[name in _TORSO_GIRTH_NAMES for name in model.shape_names]] *= _TORSO_GIRTH_VARIANCE * growth
    loadings = torch.tensor([_ADIPOSITY_LOADINGS.get(name, 0.0) for name in model.shape_names])
    return mean, (variances.diag() + loadings.outer(loadings)).inverse()


@cache
def compute_thinness_limits(model: BodyModel, sex: str | None) -> tuple[Float[Tensor, "3 shapes"], Float[Tensor, "3"]]:
    """Return `A` and `b` such that `A @ shape + b` is each girth's excess over a lean adult's, as a z-score."""
    mean = compute_shape_distribution(model, sex)[0]
    stature, stature_gradient = measure_length(model, mean, "stature")
    rows, offsets = [], []
    for name, fraction in _LEAN_GIRTH_FRACTIONS[sex].items():
        girth, gradient = measure_length(model, mean, name)
        rows.append(gradient - fraction * stature_gradient)
        offsets.append(girth - fraction * stature - rows[-1] @ mean)
    return torch.stack(rows) / _THINNESS_STD_METERS, torch.stack(offsets) / _THINNESS_STD_METERS


@cache
def _compute_independent_precisions(model: BodyModel) -> Float[Tensor, " shapes"]:
    """Return higher precisions for shape directions that change bone proportions, because clothes hide the joints."""
    bones = (model.template_joints - model.template_joints[list(PARENTS)])[1:22]
    bone_changes = (model.joint_directions - model.joint_directions[:, list(PARENTS)])[:, 1:22]
    uniform_scaling = (bone_changes * bones).sum((1, 2), keepdim=True) / bones.square().sum()
    return 2.0 + 0.1 * ((bone_changes - uniform_scaling * bones).square().sum((1, 2)) / 0.01**2)
