"""Fit a body model to a scan by damped Gauss-Newton steps, from an initial body that is already close.

Each scan sample attracts its nearest body vertex, with a high weight for skin and a low one for clothes, and body
vertices outside the scan are penalized. There is no general body-to-scan term, because a scanner never sees some
surfaces, such as the ribs under an arm or a hand in a pocket.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import CLOTHES, Part, is_part_in
from splatwear.body.measurements import compute_concavity_depths
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT, JOINT_NAMES, get_subtree
from splatwear.body.sparse import SparseBody, SparsePose
from splatwear.geometry.knn import PointIndex, append_scaled_normals
from splatwear.geometry.sampling import subsample_points
from splatwear.reconstruction.body_fit.constraints import BodyConstraints
from splatwear.reconstruction.body_fit.face_search import FaceMatch, get_face_template
from splatwear.reconstruction.body_fit.prior import BODY_JOINT_COUNT, BodyPrior
from splatwear.reconstruction.surface_samples import SurfaceSamples

# The weight of a sample outside the body, relative to that of a skin sample.
_UNLABELED_WEIGHT = 0.6
_CLOTH_WEIGHT = 0.3
_HAIR_WEIGHT = 0.05
_SOLE_WEIGHT = 6.0
# The weight of point-to-point distance, relative to point-to-plane distance.
_POINT_TO_POINT_WEIGHT = 0.05
# The weight of the constraints on body vertices, relative to the samples.
_CONSTRAINT_WEIGHT = 2.0

_CLOTH_THICKNESS_METERS = 0.007
_SOLE_THICKNESS_METERS = 0.015
# The depth to which a forearm may press into the torso or a leg.
_MAX_SELF_PENETRATION_METERS = 0.02
# A cloth or hair sample's weight decays by a factor of e over a concavity of this depth.
_CONCAVITY_DECAY_METERS = 0.006
# The scale of the Geman-McClure loss on loose cloth and hair, relative to `FitStageConfig.robust_scale`.
_LOOSE_SCALE_RATIO = 1.5
_HEAD_RADIUS_METERS = 0.17
# The distance that the face may move from where it was located, which lets its shape adapt.
_FACE_TOLERANCE_METERS = 0.004
# Added in quadrature to the distance between a hand and a sample of cloth or hair.
_HAND_MISMATCH_METERS = 0.03


class FitStageConfig(NamedTuple):
    """The resolution and regularization of one coarse-to-fine stage.

    Args:
        spacing: Distance between the matched points, in meters.
        robust_scale: Scale of the Cauchy loss, in meters. A residual's influence peaks at this distance.
        prior_weight: Weight of the prior on shape and pose.
    """

    spacing: float
    robust_scale: float
    prior_weight: float


COARSE = FitStageConfig(spacing=0.07, robust_scale=0.06, prior_weight=4e-6)
MEDIUM = FitStageConfig(spacing=0.04, robust_scale=0.025, prior_weight=6e-7)
FINE = FitStageConfig(spacing=0.022, robust_scale=0.012, prior_weight=1.5e-7)


class BodyFit(NamedTuple):
    """A body and its cost. Costs are comparable only within one stage."""

    body: BodyParameters
    cost: float


class _Correspondences(NamedTuple):
    """The weighted least-squares terms of one iteration, and the robust cost that they approximate.

    Args:
        vertex_indices: The body vertex of each term.
        directions: The unit direction in which each term is point-to-plane.
        residuals: The offset from each vertex to its target, in meters.
    """

    vertex_indices: Int[Tensor, " m"]
    directions: Float[Tensor, "m 3"]
    residuals: Float[Tensor, "m 3"]
    weights: Float[Tensor, " m"]
    cost: float


class BodyFitter:
    """Fits bodies to one scan at one stage. The jaw, the eyes and the fingers keep their rotations.

    Args:
        model: The body model to fit.
        samples: The scan's visible surface, in meters, with Y up.
        stage: Resolution and regularization.
        head_position: The position of the scan's head, if known. The sample spacing is halved near it, because its
            features are small.
        parts: The `Part` of each sample, if known. The body should touch skin, but only stay under clothes and hair.
            The sample spacing is halved on the hands too.
        face: The scan's face, if known. The body's face is held there.
        constraints: The person's sex and measurements, if known.

    Attributes:
        samples: The subset of the samples that is matched.
        is_skin: Which of that subset are labeled as skin.
    """

    def __init__(
        self,
        model: BodyModel,
        samples: SurfaceSamples,
        stage: FitStageConfig,
        head_position: Float[Tensor, "3"] | None = None,
        parts: Int[Tensor, " n"] | None = None,
        face: FaceMatch | None = None,
        constraints: BodyConstraints | None = None,
    ) -> None:
        self.stage = stage
        self._model = model
        self._constraints = constraints or BodyConstraints()
        is_hand = torch.zeros_like(samples.visible) if parts is None else parts == Part.HANDS
        self.sparse_body = _create_sparse_body(model, stage.spacing, bool(is_hand.any()))

        sample_indices = _subsample_densely(samples.points, stage.spacing, head_position, is_hand)
        self.samples = samples.select(sample_indices)
        if parts is None:
            self.is_skin = torch.zeros(len(sample_indices), dtype=torch.bool)
            self._may_be_loose = torch.zeros_like(self.is_skin)
            self._sample_weights = torch.full((len(sample_indices),), _UNLABELED_WEIGHT)
            self._thicknesses = torch.zeros(len(sample_indices))
        else:
            parts = parts[sample_indices]
            is_cloth, is_hair = is_part_in(parts, *CLOTHES), is_part_in(parts, Part.HAIR, Part.OBJECT)
            # Soles pin the feet. Otherwise the heel rises into the trouser leg, and the fitted leg is too short.
            is_sole = (parts == Part.SHOES) & (self.samples.normals[:, 1] < -0.5)
            self.is_skin = ~(is_cloth | is_hair)
            self._may_be_loose = ~self.is_skin & ~is_sole
            self._sample_weights = torch.where(is_cloth, _CLOTH_WEIGHT, torch.where(is_hair, _HAIR_WEIGHT, 1.0))
            self._sample_weights[is_sole] = _SOLE_WEIGHT
            self._thicknesses = _CLOTH_THICKNESS_METERS * (is_cloth | is_hair)
            self._thicknesses[is_sole] = _SOLE_THICKNESS_METERS
        # The last feature is 0 for cloth and for most vertices. Skin is equally far from the hands and from those.
        features = append_scaled_normals(self.samples.points, self.samples.normals, stage.robust_scale)
        self._sample_features = torch.cat([features, _HAND_MISMATCH_METERS / 2 * self.is_skin[:, None]], 1)
        self._dense_samples = samples.select(subsample_points(samples.points, stage.spacing / 2))
        self._dense_index = PointIndex(self._dense_samples.points)

        weights = self.sparse_body.model.weights
        regions = compute_region_weights(weights)
        self._forearm_vertices = (weights[:, get_subtree("left_elbow", "right_elbow")].sum(1) > 0.3).nonzero()[:, 0]
        self._is_finger = weights[:, JOINT["left_index1"] :].sum(1) > 0.5
        self._is_finger &= is_hand.any()
        self._non_arm_vertices = (regions.left_arm + regions.right_arm + regions.hands < 0.2).nonzero()[:, 0]
        self._hand_features = _HAND_MISMATCH_METERS * regions.hands[:, None] * self.is_skin.any()
        is_face = torch.isin(self.sparse_body.vertex_indices, get_face_template(model).region_indices)
        self._face_vertices = (is_face & (face is not None and face.is_found)).nonzero()[:, 0]
        face_points = self.sparse_body.model.template.vertices[self._face_vertices]
        self._face_targets = face_points if face is None else face.transform(face_points)

    def __call__(self, body: BodyParameters, steps: int) -> BodyFit:
        """Take `steps` steps from `body`, and return the iterate with the lowest cost."""
        best = BodyFit(body, torch.inf)
        damping = 1.0
        prior = BodyPrior(self._model, self._constraints, body.shape)
        # The depths are those of the current shape, because a large body has no concave waist for cloth to span.
        depths = torch.zeros(len(self.sparse_body.vertex_indices))
        if self._may_be_loose.any():
            depths = compute_concavity_depths(self._model, body.shape, self.sparse_body.vertex_indices)
        for step in range(steps + 1):
            posed = self.sparse_body(body)
            correspondences = self._find_correspondences(posed, depths)
            prior_cost, prior_gradient, prior_hessian = prior(body)
            cost = correspondences.cost + self.stage.prior_weight * prior_cost
            if cost < best.cost:
                best = BodyFit(body, cost)
                damping *= 0.6
            else:
                damping *= 4
            if step == steps:
                break
            update = self._solve_update(posed, correspondences, prior_gradient, prior_hessian, damping)
            translation, shape, pose = update.tensor_split([3, 3 + len(body.shape)])
            pose = F.pad(pose.view(-1, 3), (0, 0, 0, len(JOINT_NAMES) - BODY_JOINT_COUNT))
            body = BodyParameters(body.model, body.shape + shape, body.pose + pose, body.translation + translation)
        return best

    def compute_protrusions(self, points: Float[Tensor, "n 3"]) -> tuple[Float[Tensor, " n"], Int[Tensor, " n"]]:
        """Return the signed distance of `points` from the scan in meters, negative inside, and their nearest samples.

        The indices refer to the fitter's internal dense samples, not to `samples`.
        """
        distances, neighbors = self._dense_index.query_knn(points, 3)
        offsets = points[:, None] - self._dense_samples.points[neighbors]
        plane_distances = (offsets * self._dense_samples.normals[neighbors]).sum(2).mean(1)
        # Far from the surface, the planes provide only the sign.
        far_weights = (distances[:, 0] / self.stage.spacing - 0.5).clamp(0, 1)
        return plane_distances.lerp(plane_distances.sign() * distances[:, 0], far_weights), neighbors[:, 0]

    def _solve_update(
        self,
        posed: SparsePose,
        correspondences: _Correspondences,
        prior_gradient: Float[Tensor, " p"],
        prior_hessian: Float[Tensor, "p p"],
        damping: float,
    ) -> Float[Tensor, " p"]:
        """Solve the damped normal equations."""
        vertex_indices, directions, residuals, weights, _ = correspondences
        projections = directions[:, :, None] * directions[:, None]
        precisions = weights[:, None, None] * (projections + _POINT_TO_POINT_WEIGHT * torch.eye(3))
        # Terms are summed per vertex first, so that the large matrix products run over the vertices only.
        weighted_residuals = (precisions * residuals[:, None]).sum(2)
        vertex_residuals = torch.zeros_like(posed.vertices).index_add(0, vertex_indices, weighted_residuals)
        vertex_precisions = torch.zeros_like(posed.rotations).index_add(0, vertex_indices, precisions)

        jacobian = self.sparse_body.compute_jacobian(posed, BODY_JOINT_COUNT)
        flat_jacobian = jacobian.flatten(0, 1)
        prior_hessian = self.stage.prior_weight * prior_hessian
        hessian = flat_jacobian.T @ (vertex_precisions @ jacobian).flatten(0, 1) + (1 + damping) * prior_hessian
        hessian += damping * (0.02 * hessian.diagonal()).diag() + 1e-9 * torch.eye(len(hessian))
        descent = flat_jacobian.T @ vertex_residuals.flatten() - self.stage.prior_weight * prior_gradient
        return torch.linalg.solve(hessian.double(), descent.double()).float()

    def _find_correspondences(self, posed: SparsePose, concavity_depths: Float[Tensor, " n"]) -> _Correspondences:
        """Match each sample to a body vertex, append the violated constraints, and weight all terms robustly."""
        scale = self.stage.robust_scale
        vertex_index = PointIndex(
            torch.cat([append_scaled_normals(posed.vertices, posed.normals, scale), self._hand_features], 1)
        )
        nearest = vertex_index.query_nearest(self._sample_features)[1]
        normals = F.normalize(self.samples.normals + posed.normals[nearest])
        offsets = self.samples.points - posed.vertices[nearest] - self._thicknesses[:, None] * normals
        # Positive where the sample is outside the body.
        gaps = (offsets * normals).sum(1)
        # Cloth spans the body's concavities, so there it is only an upper bound on the body's size.
        concavity_weights = (-concavity_depths[nearest] / _CONCAVITY_DECAY_METERS).exp()
        contact_weights = torch.where(self.is_skin, 1, concavity_weights)
        weights = torch.where(gaps > 0, self._sample_weights * contact_weights, 1) / len(gaps)

        violating_vertices, directions, violations = self._find_constraint_violations(posed)
        padding = (0, len(violations))
        weights = F.pad(weights, padding, value=_CONSTRAINT_WEIGHT / len(posed.vertices))
        sample_errors = gaps.square() + _POINT_TO_POINT_WEIGHT * offsets.square().sum(1)
        squared_errors = torch.cat([sample_errors, violations.square()]) / scale**2

        # Cloth far from the body is uninformative, so it uses the faster-decaying Geman-McClure loss instead of Cauchy.
        is_loose = F.pad(self._may_be_loose & (gaps > 0), padding)
        loose_decay = 1 / (1 + squared_errors / _LOOSE_SCALE_RATIO**2)
        losses = torch.where(is_loose, squared_errors * loose_decay, squared_errors.log1p())
        return _Correspondences(
            vertex_indices=torch.cat([nearest, violating_vertices]),
            directions=torch.cat([normals, directions]),
            residuals=torch.cat([offsets, violations[:, None] * directions]),
            weights=weights * torch.where(is_loose, loose_decay.square(), 1 / (1 + squared_errors)),
            cost=scale**2 * float(weights @ losses),
        )

    def _find_constraint_violations(
        self, posed: SparsePose
    ) -> tuple[Int[Tensor, " m"], Float[Tensor, "m 3"], Float[Tensor, " m"]]:
        """Return the vertices that violate a constraint, with the direction and the distance that would satisfy it."""
        # Every vertex must be inside the scan.
        protrusions, nearest_samples = self.compute_protrusions(posed.vertices)
        # The fingers cannot bend here, so a finger that protrudes would shrink the hand instead.
        protrusions = protrusions.masked_fill(self._is_finger, 0)
        constraints = [(torch.arange(len(protrusions)), -self._dense_samples.normals[nearest_samples], protrusions)]

        # The forearms must not penetrate the rest of the body.
        forearm_points = posed.vertices[self._forearm_vertices]
        non_arm_index = PointIndex(posed.vertices[self._non_arm_vertices])
        contacts = self._non_arm_vertices[non_arm_index.query_nearest(forearm_points)[1]]
        depths = ((posed.vertices[contacts] - forearm_points) * posed.normals[contacts]).sum(1)
        constraints.append((self._forearm_vertices, posed.normals[contacts], depths - _MAX_SELF_PENETRATION_METERS))

        # The face must stay where it was located, even in hair or a hood that the head does not fill.
        offsets = self._face_targets - posed.vertices[self._face_vertices]
        constraints.append((self._face_vertices, F.normalize(offsets), offsets.norm(dim=1) - _FACE_TOLERANCE_METERS))

        vertex_indices, directions, violations = (torch.cat(column) for column in zip(*constraints, strict=True))
        is_violated = violations > 0
        return vertex_indices[is_violated], directions[is_violated], violations[is_violated]


@cache
def _create_sparse_body(model: BodyModel, spacing: float, has_dense_hands: bool) -> SparseBody:
    exterior_vertices = model.exterior_mask.nonzero()[:, 0]
    head_position = model.template_joints[JOINT["head"]]
    is_hand = (compute_region_weights(model.weights[exterior_vertices]).hands > 0.5) & has_dense_hands
    indices = _subsample_densely(model.template.vertices[exterior_vertices], spacing, head_position, is_hand)
    return SparseBody(model, exterior_vertices[indices])


def _subsample_densely(
    points: Float[Tensor, "n 3"], spacing: float, head_position: Float[Tensor, "3"] | None, is_dense: Bool[Tensor, " n"]
) -> Int[Tensor, " kept"]:
    """Return the indices of a subset of `points` at `spacing`, and at half of it in `is_dense` and near the head."""
    if head_position is not None:
        is_dense = is_dense | ((points - head_position).norm(dim=1) < _HEAD_RADIUS_METERS)
    groups = ((is_dense.nonzero()[:, 0], spacing / 2), ((~is_dense).nonzero()[:, 0], spacing))
    return torch.cat([indices[subsample_points(points[indices], group_spacing)] for indices, group_spacing in groups])
