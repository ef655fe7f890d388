"""Fit many poses of one arm and its fingers at once, while the rest of the body is fixed.

An arm that touches the body has many local minima, so it needs hundreds of initial poses, which `BodyFitter` is too
slow for. Costs are areas in square decimeters: that of the scan which neither the arm nor the rest of the body
explains, and that of the arm which is outside the scan or inside the body.
"""

from dataclasses import replace
from typing import NamedTuple

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.body.hands import compute_hand_space, compute_wrist_axes
from splatwear.body.limbs import Limb
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT, PARENTS, get_subtree
from splatwear.body.sparse import compute_left_jacobian
from splatwear.geometry.knn import PointIndex, append_scaled_normals
from splatwear.geometry.sampling import subsample_points
from splatwear.reconstruction.body_fit.arm_matching import (
    CLASS_MISMATCH_METERS,
    NORMAL_WEIGHT_METERS,
    POINT_TO_POINT_WEIGHT,
    accumulate_matches,
    compute_squared_errors,
)
from splatwear.reconstruction.body_fit.nearest_grid import NearestPointGrid
from splatwear.reconstruction.body_fit.prior import compute_joint_precisions
from splatwear.reconstruction.surface_samples import SurfaceSamples

# A parameter vector has the rotation vectors of the collar, shoulder, elbow and wrist, and then a `HandSpace`'s angles.
ARM_PARAMETER_COUNT = 12
_SQUARE_DECIMETERS_PER_SQUARE_METER = 100
_SKIN_WEIGHT = 4.0
_PROTRUSION_WEIGHT = 2.0
# Prefers a hand near visible skin to one that is hidden under the clothes.
_HIDDEN_HAND_WEIGHT = 0.6
_PRIOR_WEIGHT = 0.025
_CLOTH_THICKNESS_METERS = 0.008
_CLOTH_SCALE_METERS = 0.022
# The body is uncertain by this much where an arm hides it.
_MAX_PENETRATION_METERS = 0.015
_MAX_PROTRUSION_METERS = 0.003
_FINGER_THICKNESS_METERS = 0.018
# Of twist, flexion and deviation. The elbow takes the rest of a twist.
_MAX_WRIST_ANGLES_RADIANS = (1.6, 1.5, 1.0)
# A region with a smaller fraction of skin counts as clothed.
_MIN_BARE_FRACTION = 0.3
# Samples that the rest of the body explains with a smaller loss are dropped.
_MIN_BODY_LOSS = 0.15
_BODY_SPACING_METERS = 0.015
# Closest points make every step too short, so a step that lowered the cost is partly repeated.
_MOMENTUM = 0.6


class ArmStageConfig(NamedTuple):
    """The resolution of an arm fit.

    Args:
        skin_spacing: Distance between the matched points on skin and on the hand, in meters. It is doubled elsewhere.
        skin_scale: Scale of the robust loss on skin and on the constraints, in meters.
    """

    skin_spacing: float
    skin_scale: float


class ArmFits(NamedTuple):
    """A batch of arm poses.

    Args:
        parameters: See `ARM_PARAMETER_COUNT`.
        costs: The total costs.
        sample_losses: How badly each pose explains each of the scene's samples, in [0, 1].
        joints: The positions of `ArmSolver.joint_indices`, in meters.
    """

    parameters: Float[Tensor, "b p"]
    costs: Float[Tensor, " b"]
    sample_losses: Float[Tensor, "b m"]
    joints: Float[Tensor, "b joints 3"]

    def select(self, index: Tensor) -> ArmFits:
        """Return the poses that `index` selects."""
        return ArmFits(*(tensor[index] for tensor in self))


class ArmScene:
    """The scan and the fixed part of the body, against which arms are fitted.

    Args:
        model: The body model.
        body: The current fit.
        limbs: The arms that move, which are excluded from the fixed part.
        samples: The scan's visible surface.
        is_skin: Which of `samples` are skin.
        stage: The resolution.
        joint_positions: Only samples within `radius` meters of any of these are matched.
        radius: See `joint_positions`.

    Attributes:
        points: The matched samples, moved inward by the thickness of any cloth.
        weights: The area of each of `points` that the fixed part does not explain, with skin weighted up.
    """

    def __init__(
        self,
        model: BodyModel,
        body: BodyParameters,
        limbs: list[Limb],
        samples: SurfaceSamples,
        is_skin: Bool[Tensor, " n"],
        stage: ArmStageConfig,
        joint_positions: Float[Tensor, "k 3"],
        radius: float,
    ) -> None:
        self.model, self.body, self.stage = model, body, stage
        self.posed_body = model(body)
        moving_joints = get_subtree(*(f"{limb.side}_shoulder" for limb in limbs))
        fixed = (model.exterior_mask & (model.weights[:, moving_joints].sum(1) < 0.5)).nonzero()[:, 0]
        fixed = fixed[subsample_points(self.posed_body.mesh.vertices[fixed], _BODY_SPACING_METERS)]
        self.body_points = self.posed_body.mesh.vertices[fixed]
        self.body_normals = self.posed_body.mesh.compute_vertex_normals()[fixed]
        self.body_index = NearestPointGrid(self.body_points, _BODY_SPACING_METERS)

        def subsample(mask: Bool[Tensor, " n"], spacing: float) -> Int[Tensor, " kept"]:
            return mask.nonzero()[subsample_points(samples.points[mask], spacing), 0]

        points = samples.points - _CLOTH_THICKNESS_METERS * ~is_skin[:, None] * samples.normals
        boundary = subsample(torch.ones_like(is_skin), stage.skin_spacing)
        self.scan_points, self.scan_normals = points[boundary], samples.normals[boundary]
        self.scan_index = NearestPointGrid(samples.points[boundary], 0.7 * stage.skin_spacing)

        groups = subsample(is_skin, stage.skin_spacing), subsample(~is_skin, 2 * stage.skin_spacing)
        indices = torch.cat(groups)
        points, normals, is_skin = points[indices], samples.normals[indices], is_skin[indices]
        feature_index = PointIndex(append_scaled_normals(self.body_points, self.body_normals, NORMAL_WEIGHT_METERS))
        nearest = feature_index.query_nearest(append_scaled_normals(points, normals, NORMAL_WEIGHT_METERS))[1]
        areas = torch.where(is_skin, 1, 4) * stage.skin_spacing**2 * _SQUARE_DECIMETERS_PER_SQUARE_METER
        nearest_joints = model.weights[fixed].argmax(1)[nearest]
        bare_fractions = nearest_joints.bincount(areas * is_skin) / nearest_joints.bincount(areas)
        is_mismatch = is_skin & (bare_fractions[nearest_joints] < _MIN_BARE_FRACTION)
        errors = compute_squared_errors(points - self.body_points[nearest], normals, self.body_normals[nearest])
        errors += is_mismatch * CLASS_MISMATCH_METERS**2
        squared_scales = torch.where(is_skin, stage.skin_scale, _CLOTH_SCALE_METERS).square()
        body_losses = errors / (errors + squared_scales)

        is_kept = (body_losses > _MIN_BODY_LOSS) & (torch.cdist(points, joint_positions).amin(1) < radius)
        self.points, self.normals, self.is_skin = points[is_kept], normals[is_kept], is_skin[is_kept]
        self.squared_scales = squared_scales[is_kept]
        self.weights = (areas * torch.where(is_skin, _SKIN_WEIGHT, 1) * body_losses)[is_kept]
        self.skin_points, self.skin_normals = points[is_skin], normals[is_skin]
        self.skin_index = (
            NearestPointGrid(self.skin_points, 0.7 * stage.skin_spacing) if len(self.skin_points) else None
        )


class _ArmPose(NamedTuple):
    """A batch of posed arms in world coordinates. `axes` has the axis about which each parameter rotates."""

    vertices: Float[Tensor, "b n 3"]
    normals: Float[Tensor, "b n 3"]
    joints: Float[Tensor, "b joints 3"]
    axes: Float[Tensor, "b p 3"]


class _Terms(NamedTuple):
    """One least-squares term per vertex, which asks for a move by `residuals` meters along `directions`."""

    directions: Float[Tensor, "b n 3"]
    residuals: Float[Tensor, "b n"]
    weights: Float[Tensor, "b n"]


class ArmSolver:
    """Fits poses of the arm `limb` to `scene` by damped Gauss-Newton steps.

    The arm has the coefficients `shape`, which default to those of the scene's body.

    Attributes:
        wrist_axes: See `compute_wrist_axes`.
        hand: The degrees of freedom of the fingers.
        joint_indices: The collar, shoulder, elbow and wrist, and then three joints for each finger.
    """

    def __init__(self, scene: ArmScene, limb: Limb, shape: Float[Tensor, " shapes"] | None = None) -> None:
        self.scene = scene
        model = scene.model
        shape = scene.body.shape if shape is None else shape
        side = limb.side
        self.wrist_axes = compute_wrist_axes(model, side)
        self.hand = compute_hand_space(model, side)
        self.joint_indices = get_subtree(f"{side}_collar")
        local_hand_joints = torch.searchsorted(torch.tensor(self.joint_indices), self.hand.joints)
        self._parameter_joints = torch.cat([torch.arange(4).repeat_interleave(3), local_hand_joints])
        self._parameter_axes = torch.cat([torch.eye(3).repeat(4, 1), self.hand.axes])
        self._basis = F.one_hot(self._parameter_joints)[:, :, None] * self._parameter_axes[:, None]
        self._mean = F.pad(self.hand.relaxed, (ARM_PARAMETER_COUNT, 0))
        arm_precisions = compute_joint_precisions(model)[self.joint_indices[:4]]
        self._precision = _PRIOR_WEIGHT * torch.block_diag(*arm_precisions, self.hand.covariance.inverse())
        self._hinge = limb.hinge
        self._min_flexion = float(limb.compute_hinge_rotation(torch.tensor([-0.1]))[0] @ limb.hinge)

        is_arm = model.exterior_mask & (model.weights[:, self.joint_indices[1:]].sum(1) >= 0.5)
        is_hand = compute_region_weights(model.weights).hands > 0.5
        groups = []
        for mask, spacing in ((is_hand, 1.2 * scene.stage.skin_spacing), (~is_hand, 2.4 * scene.stage.skin_spacing)):
            candidates = (is_arm & mask).nonzero()[:, 0]
            groups.append(candidates[subsample_points(model.template.vertices[candidates], spacing)])
        indices = torch.cat(groups)
        self._hand_vertex_count = len(groups[0])
        self._is_hand = is_hand[indices]
        self._areas = torch.where(self._is_hand, 1, 4) * scene.stage.skin_spacing**2
        self._areas *= _SQUARE_DECIMETERS_PER_SQUARE_METER
        # The upper arm always touches the armpit.
        self._collision_areas = self._areas * model.weights[indices][:, self.joint_indices[2:]].sum(1).clamp_min(0.2)
        self._rest_vertices = model.template.vertices[indices]
        self._rest_vertices += torch.tensordot(shape, model.shape_directions[:, indices], 1)
        self._rest_normals = model.template.compute_vertex_normals()[indices]
        self._rest_joints = (model.template_joints + torch.tensordot(shape, model.joint_directions, 1))[
            self.joint_indices
        ]
        self._weights = model.weights[indices][:, self.joint_indices]
        parameter_subtrees = torch.zeros(len(PARENTS), len(self._parameter_joints))
        names = list(JOINT)
        for column, joint in enumerate(self._parameter_joints.tolist()):
            parameter_subtrees[get_subtree(names[self.joint_indices[joint]]), column] = 1
        self._subtree_weights = model.weights[indices] @ parameter_subtrees
        self._chest_transform = scene.posed_body.posed_from_rest[JOINT["spine3"]]

    def get_parameters(self, body: BodyParameters) -> Float[Tensor, " p"]:
        """Return the parameters that are closest to this arm's pose in `body`."""
        return (body.pose[self.joint_indices][self._parameter_joints] * self._parameter_axes).sum(1)

    def apply_parameters(self, body: BodyParameters, parameters: Float[Tensor, " p"]) -> BodyParameters:
        """Return `body` with this arm posed by `parameters`."""
        rotations = torch.tensordot(parameters, self._basis, 1)
        return replace(body, pose=body.pose.index_copy(0, torch.tensor(self.joint_indices), rotations))

    def __call__(self, parameters: Float[Tensor, "b p"], steps: int) -> ArmFits:
        """Take `steps` steps from each of `parameters`, and return the iterate of each with the lowest cost."""
        best = None
        update = torch.zeros_like(parameters)
        damping = torch.ones(len(parameters))
        for step in range(steps + 1):
            pose = self._pose_arms(parameters)
            sample_losses, terms = self._match_samples(pose)
            constraint_costs, constraint_terms = self._evaluate_constraints(pose)
            prior_gradients = (parameters - self._mean) @ self._precision
            costs = sample_losses @ self.scene.weights + constraint_costs
            costs += (prior_gradients * (parameters - self._mean)).sum(1)
            current = ArmFits(parameters, costs, sample_losses, pose.joints)
            best = best or ArmFits(*(tensor.clone() for tensor in current))
            is_better = costs <= best.costs
            for best_tensor, tensor in zip(best, current, strict=True):
                best_tensor[is_better] = tensor[is_better]
            damping *= torch.where(is_better, 0.5, 4.0)
            if step < steps:
                update = _MOMENTUM * is_better[:, None] * update
                update += self._solve_update(pose, terms + constraint_terms, prior_gradients, damping)
                parameters = self._clamp_parameters(parameters + update)
        assert best is not None
        return best

    def _clamp_parameters(self, parameters: Float[Tensor, "b p"]) -> Float[Tensor, "b p"]:
        """Project `parameters` in place onto the range of motion of the elbow, the wrist and the fingers."""
        elbows = parameters[:, 6:9]
        elbows += (self._min_flexion - elbows @ self._hinge).clamp_min(0)[:, None] * self._hinge
        limits = torch.tensor(_MAX_WRIST_ANGLES_RADIANS)
        parameters[:, 9:12] = (parameters[:, 9:12] @ self.wrist_axes.T).clamp(-limits, limits) @ self.wrist_axes
        parameters[:, ARM_PARAMETER_COUNT:].clamp_(*self.hand.limits)
        return parameters

    def _pose_arms(self, parameters: Float[Tensor, "b p"]) -> _ArmPose:
        batch_size = len(parameters)
        vectors = torch.tensordot(parameters, self._basis, 1)
        rotations = roma.rotvec_to_rotmat(vectors)
        rest_joints = self._rest_joints[..., None]
        transforms = F.pad(torch.cat([rotations, rest_joints - rotations @ rest_joints], 3), (0, 0, 0, 1))
        transforms[..., 3, 3] = 1
        parent = self._chest_transform
        for level in (slice(0, 1), slice(1, 2), slice(2, 3), slice(3, 4), *(slice(4 + i, None, 3) for i in range(3))):
            transforms[:, level] = parent = parent @ transforms[:, level]
        chest = self._chest_transform[:3]
        blended = (self._weights @ (transforms[:, :, :3] - chest).flatten(2)).view(batch_size, -1, 3, 4) + chest
        vertices = torch.einsum("bnij,nj->bni", blended, F.pad(self._rest_vertices, (0, 1), value=1.0))
        normals = F.normalize(torch.einsum("bnij,nj->bni", blended[..., :3], self._rest_normals), dim=2)
        joints = (transforms[..., :3, :3] @ rest_joints)[..., 0] + transforms[..., :3, 3]
        # The right Jacobian of SO(3) is the transpose of the left one.
        jacobians = transforms[..., :3, :3] @ compute_left_jacobian(vectors.flatten(0, 1)).mT.view_as(rotations)
        axes = torch.einsum("bpij,pj->bpi", jacobians[:, self._parameter_joints], self._parameter_axes)
        return _ArmPose(vertices, normals, joints, axes)

    def _match_samples(self, pose: _ArmPose) -> tuple[Float[Tensor, "b m"], list[_Terms]]:
        """Return the loss of each sample, and the terms that pull each vertex toward the samples that it matches."""
        scene = self.scene
        sample_table = torch.cat(
            [scene.points.T, scene.normals.T, torch.stack([~scene.is_skin, scene.squared_scales, scene.weights])]
        )
        arrays = (pose.vertices.contiguous().numpy(), pose.normals.contiguous().numpy(), sample_table.numpy())
        losses, sums = map(torch.from_numpy, accumulate_matches(*arrays, self._hand_vertex_count))
        weights = sums[..., 3]
        offsets = sums[..., :3] / weights[..., None].clamp_min(1e-12)
        terms = [_Terms(pose.normals, (offsets * pose.normals).sum(2), weights)]
        for axis, direction in enumerate(torch.eye(3)):
            terms.append(_Terms(direction.expand_as(offsets), offsets[..., axis], POINT_TO_POINT_WEIGHT * weights))
        return losses, terms

    def _evaluate_constraints(self, pose: _ArmPose) -> tuple[Float[Tensor, " b"], list[_Terms]]:
        """Return the cost and the terms that keep the arm in the scan and out of the body, and the hand near skin."""
        scene, scale = self.scene, self.scene.stage.skin_scale
        costs, terms = torch.zeros(len(pose.vertices)), []
        nearest = scene.scan_index.query_nearest(pose.vertices)
        boundary_points, boundary_normals = scene.scan_points[nearest], scene.scan_normals[nearest]
        if scene.skin_index is not None:
            nearest = scene.skin_index.query_nearest(pose.vertices[:, : self._hand_vertex_count])
            padding = (0, 0, 0, pose.vertices.shape[1] - self._hand_vertex_count)
            offsets = F.pad(scene.skin_points[nearest] - pose.vertices[:, : self._hand_vertex_count], padding)
            distances = offsets.norm(dim=2)
            excess = (distances - scene.stage.skin_spacing).clamp_min(0)
            decay = 1 / (excess.square() + (2 * scale) ** 2)
            costs += _HIDDEN_HAND_WEIGHT * (excess.square() * decay) @ self._areas
            weights = _HIDDEN_HAND_WEIGHT * self._areas * (excess > 0) * (2 * scale * decay).square()
            terms.append(_Terms(F.normalize(offsets, dim=2), excess, weights))
            # A palm that rests on cloth is outside the cloth beside it, so the skin above it is its boundary instead.
            is_under_skin = (self._is_hand & (distances < _FINGER_THICKNESS_METERS))[..., None]
            boundary_points = boundary_points.where(~is_under_skin, pose.vertices + offsets)
            boundary_normals = boundary_normals.where(~is_under_skin, F.pad(scene.skin_normals[nearest], padding))

        nearest = scene.body_index.query_nearest(pose.vertices)
        for points, directions, margin, areas in (
            (boundary_points, -boundary_normals, _MAX_PROTRUSION_METERS, _PROTRUSION_WEIGHT * self._areas),
            (scene.body_points[nearest], scene.body_normals[nearest], _MAX_PENETRATION_METERS, self._collision_areas),
        ):
            violations = (((points - pose.vertices) * directions).sum(2) - margin).clamp_min(0)
            costs += (violations / scale).square().log1p() @ areas
            terms.append(_Terms(directions, violations, areas * (violations > 0) / (violations.square() + scale**2)))
        return costs, terms

    def _solve_update(
        self, pose: _ArmPose, terms: list[_Terms], prior_gradients: Float[Tensor, "b p"], damping: Float[Tensor, " b"]
    ) -> Float[Tensor, "b p"]:
        # In Plücker coordinates, a vertex's velocity along a direction is the product of two lines.
        moments = torch.linalg.cross(pose.joints[:, self._parameter_joints], pose.axes)
        joint_lines = torch.cat([pose.axes, moments], 2).mT
        hessians = self._precision * (1 + damping[:, None, None])
        descents = -prior_gradients[..., None]
        for directions, residuals, weights in terms:
            roots = weights.sqrt()[..., None]
            lines = torch.cat([torch.linalg.cross(pose.vertices, directions), directions], 2) * roots
            jacobians = (lines @ joint_lines).mul_(self._subtree_weights)
            hessians = hessians.baddbmm(jacobians.mT, jacobians)
            descents = descents.baddbmm(jacobians.mT, roots * residuals[..., None])
        hessians.diagonal(dim1=1, dim2=2).mul_(1 + 0.02 * damping[:, None])
        return torch.linalg.solve(hessians, descents)[..., 0]
