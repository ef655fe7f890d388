"""The last stage of a body fit, which uses the part labels: the sex, the shape and the fingers."""

from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from splatwear.avatar.parts import SKIN, Part, is_part_in
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.skeleton import JOINT
from splatwear.reconstruction.body_fit.arm_search import fit_hand_size, fit_hands
from splatwear.reconstruction.body_fit.coarse_parts import estimate_coarse_parts
from splatwear.reconstruction.body_fit.constraints import SEXES, BodyConstraints
from splatwear.reconstruction.body_fit.face_search import FaceMatcher
from splatwear.reconstruction.body_fit.prior import BodyPrior
from splatwear.reconstruction.body_fit.shape_prior import compute_flat_chest_cost, has_sex_coefficients
from splatwear.reconstruction.body_fit.solver import FINE, BodyFitter
from splatwear.reconstruction.body_fit.validation import validate_body_fit
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

# The part labels may miss a hand, so within this distance of one, skin is also recognized by its color.
_HAND_RADIUS_METERS = 0.13


class RefinedBody(NamedTuple):
    """A fitted `body`, and its `report` from `validate_body_fit`."""

    body: BodyParameters
    report: dict[str, float]


def refine_body(
    model: BodyModel,
    body: BodyParameters,
    samples: SurfaceSamples,
    parts: Int[Tensor, " n"],
    constraints: BodyConstraints,
) -> RefinedBody:
    """Fit the shape and the fingers of a body whose pose is about right, and validate the result.

    Args:
        model: The body model of `body`.
        body: The initial fit.
        samples: The scan's visible surface, in the world frame.
        parts: The `Part` of each of `samples`.
        constraints: The person's sex and measurements. Without a sex, both are fitted and the likelier shape wins.
    """
    posed_body = model(body)
    face = FaceMatcher(model, samples, posed_body).find_face()
    coarse_parts = estimate_coarse_parts(model, posed_body, samples, face)
    knuckles = posed_body.joints[[JOINT["left_middle1"], JOINT["right_middle1"]]]
    is_hand = is_part_in(coarse_parts, *SKIN) & (torch.cdist(samples.points, knuckles).amin(1) < _HAND_RADIUS_METERS)
    parts = parts.masked_fill(is_hand, Part.HANDS)

    is_sex_unknown = constraints.sex is None and has_sex_coefficients(model)
    candidates = []
    for sex in SEXES if is_sex_unknown else (constraints.sex,):
        sex_constraints = replace(constraints, sex=sex)
        fitter = BodyFitter(model, samples, FINE, posed_body.joints[JOINT["head"]], parts, face, sex_constraints)
        fit = fitter(body, 7)
        # The distance to the scan is ignored, because it rewards breasts for filling a lapel or a breast pocket.
        cost = BodyPrior(model, sex_constraints, body.shape)(fit.body)[0]
        candidates.append((cost + compute_flat_chest_cost(model, fit.body.shape, sex), fit, fitter, sex))
    _, fit, fitter, sex = min(candidates, key=lambda candidate: candidate[0])
    if is_sex_unknown:
        logger.info(f"Fitted a {sex} body. To override that, import with --sex.")
    is_skin = is_part_in(parts, *SKIN)
    body = fit_hand_size(model, fitter(fit.body, 8).body, samples, is_skin)
    body = fit_hands(model, body, samples, is_skin, search_wrists=False)
    return RefinedBody(body, validate_body_fit(model, model(body), samples, fitter))
