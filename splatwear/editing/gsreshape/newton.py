"""A Gauss-Newton solver whose steps are bounded by continuous collision detection, so surfaces never intersect."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import eye_array, vstack
from scipy.sparse.linalg import splu

from splatwear.editing.gsreshape.energies import Energy
from splatwear.geometry.collision import CollisionBarrier, VertexArray

_STEP_TOLERANCE_METERS = 0.0002  # The solver has converged when a step's root mean square is below this.
_DAMPING = 1e-6  # Regularizes the vertices that no energy constrains.
_MAX_LINE_SEARCH_TRIALS = 12
# The solver stops when the energy decreases by less than this fraction over the window.
_MIN_RELATIVE_DECREASE = 0.01
_STALL_WINDOW_STEPS = 8


def minimize_energy(
    points: VertexArray, energies: Sequence[Energy], barrier: CollisionBarrier, max_steps: int
) -> tuple[VertexArray, int]:
    """Minimize the sum of `energies` and `barrier` over the vertex positions.

    Args:
        points: Initial positions in meters, without intersections.
        energies: The least-squares terms.
        barrier: The contact energy, which also bounds each step.
        max_steps: Maximum number of Gauss-Newton steps.

    Returns:
        The final positions and the number of steps taken.
    """

    def compute_residuals(positions: VertexArray) -> np.ndarray:
        return np.concatenate([energy.compute_residuals(positions) for energy in energies])

    def compute_total_energy(positions: VertexArray) -> float:
        return float(np.square(compute_residuals(positions)).sum()) + barrier.compute_energy(positions)

    energy_history = []
    for step_count in range(1, max_steps + 1):
        jacobian = vstack([energy.linearize(points) for energy in energies], "csr")
        gradient, hessian = barrier.compute_derivatives(points)
        gradient = gradient + 2 * jacobian.T @ compute_residuals(points)
        hessian = (hessian + 2 * jacobian.T @ jacobian + _DAMPING * eye_array(points.size)).tocsc()
        factorization = splu(hessian, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        step = -factorization.solve(gradient).reshape(-1, 3)

        max_step_size = barrier.compute_max_step(points, points + step)
        current_energy = compute_total_energy(points)
        trial_sizes = (max_step_size / 2**trial for trial in range(_MAX_LINE_SEARCH_TRIALS))
        step_size = next(
            (size for size in trial_sizes if compute_total_energy(points + size * step) < current_energy), 0.0
        )
        points = points + step_size * step

        energy_history.append(current_energy)
        has_stalled = (
            step_count > _STALL_WINDOW_STEPS
            and current_energy > (1 - _MIN_RELATIVE_DECREASE) * energy_history[-1 - _STALL_WINDOW_STEPS]
        )
        if step_size == 0 or has_stalled or np.square(step).sum(1).mean() < _STEP_TOLERANCE_METERS**2:
            return points, step_count
    return points, max_steps
