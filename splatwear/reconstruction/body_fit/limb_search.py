"""A discrete search over the poses of one limb.

Gradient steps cannot move a limb across empty space or through the torso, so thousands of candidate poses are scored
instead. The limb is approximated by a chain of three capsules.
"""

from dataclasses import replace

import roma
import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.limbs import Limb
from splatwear.body.model import BodyParameters
from splatwear.body.skeleton import JOINT_NAMES, PARENTS, get_subtree
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.sdf_grid import SdfGrid
from splatwear.reconstruction.body_fit.prior import compute_joint_precisions
from splatwear.reconstruction.body_fit.solver import BodyFitter

# The limb's radius at each of its four joints, for an average adult.
_ARM_RADII_METERS = torch.tensor([0.05, 0.04, 0.028, 0.022])
_LEG_RADII_METERS = torch.tensor([0.085, 0.055, 0.04, 0.03])
# The positions along each bone at which the signed distance fields are sampled.
_PROBE_FRACTIONS = torch.tensor([0.35, 0.7, 1.0])
_SWING_STEP_RADIANS = 0.17
_MAX_SWINGS = 100
_MAX_POSES_BEFORE_DEDUPLICATION = 6000
_MAX_POSES = 1000
# The distance from a surface at which a scan point's inlier score is 0.5.
_INLIER_SCALE_METERS = 0.025


class LimbSearch:
    """Proposes poses in which a limb is inside the scan, outside the rest of the body, and near unexplained samples.

    Args:
        fitter: Provides the scan's samples and the body model.
    """

    def __init__(self, fitter: BodyFitter) -> None:
        self.fitter = fitter
        low, high = fitter.samples.points.aminmax(dim=0)
        self._scan_sdf = SdfGrid.from_bounds(
            lambda points: fitter.compute_protrusions(points)[0], low - 0.05, high + 0.05, 0.025
        )

    def propose_poses(
        self, body: BodyParameters, limb: Limb, count: int, ignored_limb: Limb | None = None
    ) -> list[BodyParameters]:
        """Return copies of `body` with the best distinct poses of `limb`, best first.

        Args:
            body: The current fit.
            limb: The limb to pose.
            count: The maximum number of proposals.
            ignored_limb: A limb that has not been fitted yet. It neither blocks `limb` nor explains any sample.
        """
        posed = self.fitter.sparse_body(body)
        samples = self.fitter.samples
        spacing = self.fitter.stage.spacing
        moving_joints = [
            joint for each in (limb, ignored_limb) if each for joint in get_subtree(JOINT_NAMES[each.joints[0]])
        ]
        is_fixed = self.fitter.sparse_body.model.weights[:, moving_joints].sum(1) < 0.4
        fixed_vertices, fixed_normals = posed.vertices[is_fixed], posed.normals[is_fixed]
        fixed_index = PointIndex(fixed_vertices)

        def compute_body_distances(points: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
            nearest = fixed_index.query_nearest(points)[1]
            return ((points - fixed_vertices[nearest]) * fixed_normals[nearest]).sum(1)

        low, high = fixed_vertices.aminmax(dim=0)
        body_sdf = SdfGrid.from_bounds(compute_body_distances, low - 0.06, high + 0.06, 0.035)
        rotations, chains, costs = self._enumerate_poses(posed.body.posed_from_rest, body, limb, body_sdf)

        # Reward each candidate for the samples that it explains better than the rest of the body does.
        distances, nearest = fixed_index.query_nearest(samples.points)
        plane_distances = ((samples.points - fixed_vertices[nearest]) * fixed_normals[nearest]).sum(1).abs()
        body_distances = plane_distances.maximum(distances - spacing)
        # Exposed skin rarely belongs to the torso, and most likely belongs to a hand.
        is_arm_skin = self.fitter.is_skin & limb.is_arm
        is_unexplained = (body_distances > 0.008) | is_arm_skin
        is_arm_skin = is_arm_skin[is_unexplained]
        capsule_distances = _compute_capsule_distances(
            chains, _get_radii(limb), samples.points[is_unexplained], samples.normals[is_unexplained]
        )
        body_scores = _compute_inlier_scores(body_distances[is_unexplained]) * ~is_arm_skin
        gains = (_compute_inlier_scores(capsule_distances.amin(0)) - body_scores).clamp_min(0)
        gains = gains + 0.5 * is_arm_skin * _compute_inlier_scores(capsule_distances[2])
        costs = costs - gains.sum(1) * spacing**2 / (0.05 if limb.is_arm else 0.1)

        # Greedy non-maximum suppression on the joint positions.
        proposals: list[BodyParameters] = []
        while len(proposals) < count and costs.isfinite().any():
            best = int(costs.argmin())
            pose = body.pose.index_fill(0, torch.tensor(get_subtree(JOINT_NAMES[limb.joints[0]])), 0)
            proposals.append(replace(body, pose=pose.index_copy(0, torch.tensor(limb.joints[:2]), rotations[best])))
            costs[(chains - chains[best]).norm(dim=2).amax(1) < 0.12] = torch.inf
        return proposals

    def _enumerate_poses(
        self, posed_from_rest: Float[Tensor, "joints 4 4"], body: BodyParameters, limb: Limb, body_sdf: SdfGrid
    ) -> tuple[Float[Tensor, "n 2 3"], Float[Tensor, "n 4 3"], Float[Tensor, " n"]]:
        """Return the poses of `limb` that best stay inside the scan and outside `body_sdf`.

        Returns:
            The rotation vectors of the ball joint and the hinge, the positions of the four joints, and the costs.
        """
        model = self.fitter.sparse_body.model
        joints = list(limb.joints)
        rest_joints = (model.template_joints + torch.tensordot(body.shape, model.joint_directions, 1))[joints]
        parent_transform = posed_from_rest[PARENTS[joints[0]], :3]
        parent_rotation = parent_transform[:, :3]
        root = parent_rotation @ rest_joints[0] + parent_transform[:, 3]
        probe_radii = _interpolate_probes(_get_radii(limb)[None, :, None])[0, :, 0]

        def compute_protrusion_cost(probes: Float[Tensor, "n k 3"]) -> Float[Tensor, " n"]:
            distances = self._scan_sdf.sample(probes.flatten(0, 1)).view(probes.shape[:2])
            protrusions = (distances + 0.6 * probe_radii[: probes.shape[1]]).clamp_min(0)
            return (protrusions / 0.02).square().log1p().mean(1)

        def compute_collision_cost(probes: Float[Tensor, "n k 3"]) -> Float[Tensor, " n"]:
            depths = (0.015 - body_sdf.sample(probes.flatten(0, 1))).clamp(0, 0.06)
            return (depths / 0.04).square().view(len(probes), -1).mean(1)

        # First keep the best swings, scored on the upper bone alone.
        swings = _enumerate_swings(limb)
        upper_bones = (parent_rotation @ swings) @ (rest_joints[1] - rest_joints[0])
        probes = root + _PROBE_FRACTIONS[:, None] * upper_bones[:, None]
        swing_costs = 3 * compute_protrusion_cost(probes) + compute_collision_cost(probes[:, 2:])
        swings = swings[swing_costs.argsort(stable=True)[:_MAX_SWINGS]]

        # Then combine each with every twist of the ball joint and every angle of the hinge.
        twists = torch.linspace(-1.9, 1.9, 15) if limb.is_arm else torch.linspace(-0.6, 0.6, 5)
        ball_matrices = (swings[:, None] @ roma.rotvec_to_rotmat(twists[:, None] * limb.upper)).flatten(0, 1)
        hinge_vectors = limb.compute_hinge_rotation(torch.linspace(0.05, 2.6, 13))
        hinge_matrices = roma.rotvec_to_rotmat(hinge_vectors)
        bent_joints = rest_joints.repeat(len(hinge_vectors), 1, 1)
        bent_joints[:, 2:] = (rest_joints[2:] - rest_joints[1]) @ hinge_matrices.mT + rest_joints[1]
        joint_offsets = (bent_joints - rest_joints[0]).flatten(0, 1) @ (parent_rotation @ ball_matrices).mT
        chains = (root + joint_offsets).view(-1, 4, 3)
        ball_vectors = roma.rotmat_to_rotvec(ball_matrices).repeat_interleave(len(hinge_vectors), 0)
        rotations = torch.stack([ball_vectors, hinge_vectors.repeat(len(ball_matrices), 1)], 1)
        precisions = compute_joint_precisions(model)[joints[:2]]
        prior_costs = torch.einsum("nja,jab,njb->n", rotations, precisions, rotations)
        probes = _interpolate_probes(chains)
        costs = 2 * compute_protrusion_cost(probes) + 2 * compute_collision_cost(probes[:, 2:]) + 0.02 * prior_costs

        # Keep one pose per grid cell of the two middle joints, or one large volume such as a skirt would fill the list.
        order = costs.argsort()[:_MAX_POSES_BEFORE_DEDUPLICATION]
        cell_ids = (chains[order, 1:3] / 0.06).floor().flatten(1).unique(dim=0, return_inverse=True)[1]
        best_ranks = torch.full((int(cell_ids.max()) + 1,), len(order))
        best_ranks = best_ranks.scatter_reduce(0, cell_ids, torch.arange(len(order)), "amin")
        selected = order[best_ranks.sort().values[:_MAX_POSES]]
        return rotations[selected], chains[selected], costs[selected]


def _get_radii(limb: Limb) -> Float[Tensor, "4"]:
    return _ARM_RADII_METERS if limb.is_arm else _LEG_RADII_METERS


def _enumerate_swings(limb: Limb) -> Float[Tensor, "n 3 3"]:
    """Return a grid of twist-free rotations within the range of the limb's ball joint."""
    angles = torch.arange(-2.4, 2.4, _SWING_STEP_RADIANS)
    flexion, abduction = torch.cartesian_prod(angles, angles).T
    flexion_axis = limb.hinge if limb.is_arm else -limb.hinge
    is_allowed = (flexion > -0.9) & (flexion.hypot(abduction) < 2.4) & (limb.is_arm | (abduction.abs() < 0.9))
    vectors = flexion[:, None] * flexion_axis + abduction[:, None] * torch.linalg.cross(limb.upper, flexion_axis)
    return roma.rotvec_to_rotmat(vectors[is_allowed])


def _interpolate_probes(chains: Float[Tensor, "n 4 c"]) -> Float[Tensor, "n 7 c"]:
    """Interpolate per-joint values at three positions on each of the two long bones, and one in the hand or foot."""
    probes = chains[:, :3, None].lerp(chains[:, 1:, None], _PROBE_FRACTIONS[:, None])
    return probes.flatten(1, 2)[:, :7]


def _compute_capsule_distances(
    chains: Float[Tensor, "n 4 3"],
    radii: Float[Tensor, "4"],
    points: Float[Tensor, "m 3"],
    normals: Float[Tensor, "m 3"],
) -> Float[Tensor, "3 n m"]:
    """Return, for each bone, chain and point, a distance that is 0 if the point is on the capsule and faces outward."""
    distances = []
    for bone in range(3):
        starts = chains[:, bone]
        vectors = chains[:, bone + 1] - starts
        squared_lengths = vectors.square().sum(1, keepdim=True)
        # A matching point lands on the bone when it is moved inward along its normal by the radius.
        radius = (radii[bone] + radii[bone + 1]) / 2
        axis_points = points - radius * normals
        dot_products = vectors @ axis_points.T - (vectors * starts).sum(1, keepdim=True)
        t = (dot_products / squared_lengths).clamp(0, 1)
        squared_distances = torch.cdist(starts, axis_points).square() - t * (2 * dot_products - t * squared_lengths)
        distances.append(squared_distances.clamp_min(0).sqrt() * 0.6)
    return torch.stack(distances)


def _compute_inlier_scores(distances: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return 1 / (1 + (distances / _INLIER_SCALE_METERS).square())
