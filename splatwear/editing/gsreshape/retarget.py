"""Deforming the proxy body to the target body shape, and solving for the proxy clothes around it."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.regions import compute_region_weights
from splatwear.editing.gsreshape.displacement_smoothing import find_flipped_faces, smooth_displacements
from splatwear.editing.gsreshape.energies import (
    AreaCollapseEnergy,
    DrapeDirectionEnergy,
    Energy,
    FitEnergy,
    SpringEnergy,
    SurfaceEnergy,
    compute_vertex_areas,
)
from splatwear.editing.gsreshape.newton import minimize_energy
from splatwear.editing.gsreshape.offsets import compute_skinning_similarity
from splatwear.editing.gsreshape.proxy_meshes import CONTACT_DISTANCE_METERS, ProxyMeshes
from splatwear.editing.gsreshape.settings import Reshaping
from splatwear.editing.surface_layers import BodySurface
from splatwear.geometry.collision import CollisionBarrier, VertexArray
from splatwear.geometry.mesh import Mesh
from splatwear.utils.errors import SplatwearError

# Relative weights on the hands, feet and head. AvatarMix's B.2 gives 0.01 versus 5, and 2 versus 1, for the hands.
_EXTREMITY_FIT_FACTOR = 0.002
_EXTREMITY_SURFACE_FACTOR = 2.0
_SLIDING_WEIGHT = 1.0  # Of motion along the body. The fit energy weights motion along its normal by 3.
_HALF_TIGHTNESS_CLEARANCE_METERS = 0.025  # At this distance from the body, the cloth's fit weight is halved.
# The body is slightly compliant, so that a solution exists even if the target's limbs collide in the avatar's pose.
_BODY_STIFFNESS = 1e4
_DRAPE_WEIGHT = 10.0
_MIN_VERTICAL_TIGHTNESS = 0.1
_INFLATION_FRACTIONS = (0.5, 1.0)  # The stages of the `skeleton` start.
_MAX_BODY_ERROR_METERS = 0.015  # At the 95th percentile of the body's vertices.
_MAX_SMOOTHING_ITERATIONS = 30


class RetargetResult(NamedTuple):
    """The proxy clothes on the target body, and the total number of Gauss-Newton steps."""

    clothes: Mesh
    steps: int


def retarget_clothes(
    proxies: ProxyMeshes, clothes_targets: Float[Tensor, "v 3"], target_body: BodySurface, settings: Reshaping
) -> RetargetResult:
    """Solve for the equilibrium of the clothes' energies and contacts on the target body.

    Args:
        proxies: The initial state.
        clothes_targets: World positions of the clothes' vertices after applying `BodyOffsets`, in meters.
        target_body: The body to fit.
        settings: Solver settings.

    Raises:
        SplatwearError: If more than 5% of the proxy body's vertices end at least 15 mm from their targets.
    """
    rest = proxies.concatenate()
    clothes_vertex_count = len(clothes_targets)
    barrier = CollisionBarrier(rest, clothes_vertex_count, CONTACT_DISTANCE_METERS, settings.barrier)
    regions = compute_region_weights(proxies.weights)
    extremities = (regions.hands + regions.feet + regions.head).clamp(0, 1)
    surface = SurfaceEnergy(proxies.clothes, 1 + (_EXTREMITY_SURFACE_FACTOR - 1) * extremities)
    # Where a scan has fused an arm to the torso, the connecting faces must not couple the two.
    hinge_similarities = compute_skinning_similarity(*proxies.weights[surface.hinges[:, 2:]].unbind(1))
    surface.weights *= hinge_similarities.numpy() ** 4 + 1e-3

    targets = torch.cat([clothes_targets, proxies.body_targets]).double().numpy()
    may_hang = (1 - extremities) * settings.keep_ease
    clearances = target_body.project_points(clothes_targets).heights.clamp_min(0) * may_hang
    tightness = 1 / (1 + (clearances / _HALF_TIGHTNESS_CLEARANCE_METERS) ** 4)
    fit_weights = settings.fit * tightness * (1 + (_EXTREMITY_FIT_FACTOR - 1) * extremities)
    fit_targets = targets if settings.keep_ease else None
    fit = FitEnergy(proxies.clothes, fit_weights, target_body, settings.fit_subdivisions, fit_targets)
    # The vertical minimum makes even loose hems follow the body's height.
    axis_tightness = torch.stack([tightness, tightness.clamp_min(_MIN_VERTICAL_TIGHTNESS), tightness], 1)
    spring_weights = axis_tightness * settings.fit * settings.keep_ease
    clothes_stiffness = (_SLIDING_WEIGHT * spring_weights * compute_vertex_areas(proxies.clothes)[:, None]).numpy()
    body_areas = compute_vertex_areas(proxies.body.replace_vertices(proxies.body_targets))
    body_stiffness = _BODY_STIFFNESS * body_areas[:, None].expand(-1, 3).numpy()
    cloth_energies: list[Energy] = [
        surface,
        AreaCollapseEnergy(proxies.clothes),
        DrapeDirectionEnergy(proxies.clothes, _DRAPE_WEIGHT * (1 - tightness)),
    ]

    points = rest.vertices.double().numpy()
    if settings.start == "body":
        points = _find_collision_free_start(rest, targets, barrier, clothes_vertex_count)
    phases: list[list[Energy]] = []
    for fraction in (1.0,) if settings.start == "body" else _INFLATION_FRACTIONS:
        stage_targets = rest.vertices.double().numpy() * (1 - fraction) + targets * fraction
        if settings.start == "skeleton":
            body_springs = SpringEnergy(stage_targets, np.concatenate([0 * clothes_stiffness, body_stiffness]))
            phases.append([*cloth_energies, body_springs])
        springs = SpringEnergy(stage_targets, np.concatenate([clothes_stiffness, body_stiffness]))
        phases.append([*cloth_energies, fit, springs])
    step_count = 0
    for energies in phases:
        points, phase_step_count = minimize_energy(points, energies, barrier, settings.steps)
        step_count += phase_step_count

    body_errors = np.linalg.norm(points - targets, axis=1)[clothes_vertex_count:]
    body_error = np.quantile(body_errors, 0.95) if len(body_stiffness) else np.inf
    if not body_error < _MAX_BODY_ERROR_METERS:
        raise SplatwearError(
            f"The outfit could not be reshaped: after {step_count} steps, the body is {1000 * body_error:.0f} mm from "
            f"the target shape (maximum {1000 * _MAX_BODY_ERROR_METERS:.0f} mm). "
            "Check the model's body fit preview, or pass --reshape offsets."
        )
    return RetargetResult(proxies.clothes.replace_vertices(torch.from_numpy(points[:clothes_vertex_count])), step_count)


def _find_collision_free_start(
    rest: Mesh, targets: VertexArray, barrier: CollisionBarrier, clothes_vertex_count: int
) -> VertexArray:
    """Return `targets`, smoothed until there are no contacts or flipped faces, or the rest positions if that fails."""
    start = rest.vertices.double()
    clothes = Mesh(start, rest.faces[(rest.faces < clothes_vertex_count).all(1)])

    def find_invalid_vertices(points: Float[Tensor, "v 3"]) -> Bool[Tensor, " v"]:
        in_contact = barrier.find_contact_vertices(points.numpy(), CONTACT_DISTANCE_METERS / 2)
        flipped_faces = clothes.faces[find_flipped_faces(clothes, clothes.replace_vertices(points))]
        return in_contact.index_fill(0, flipped_faces.flatten(), True)

    smoothed = smooth_displacements(start, torch.from_numpy(targets), find_invalid_vertices, _MAX_SMOOTHING_ITERATIONS)
    return (start if find_invalid_vertices(smoothed).any() else smoothed).numpy()
