"""Match a scan's samples to the vertices of many poses of an arm."""

import numba
import numpy as np
from jaxtyping import Float
from torch import Tensor

# The weight of point-to-point distance, relative to point-to-plane distance.
POINT_TO_POINT_WEIGHT = 0.15
# See `append_scaled_normals`.
NORMAL_WEIGHT_METERS = 0.012
# Added in quadrature to the distance between a hand and cloth, and between skin and a clothed region of the body.
CLASS_MISMATCH_METERS = 0.03


def compute_squared_errors(
    offsets: Float[Tensor, "n 3"], normals: Float[Tensor, "n 3"], vertex_normals: Float[Tensor, "n 3"]
) -> Float[Tensor, " n"]:
    """Return the error of matching samples to vertices, in square meters, as `accumulate_matches` defines it."""
    normal_errors = (NORMAL_WEIGHT_METERS / 2) ** 2 * (normals - vertex_normals).square().sum(1)
    return (offsets * vertex_normals).sum(1).square() + POINT_TO_POINT_WEIGHT * offsets.square().sum(1) + normal_errors


@numba.njit(fastmath=True, cache=True)
def accumulate_matches(
    vertices: Float[np.ndarray, "b n 3"],
    normals: Float[np.ndarray, "b n 3"],
    samples: Float[np.ndarray, "9 m"],
    hand_vertex_count: int,
) -> tuple[Float[np.ndarray, "b m"], Float[np.ndarray, "b n 4"]]:
    """Match each sample to its nearest vertex in each pose, by an exhaustive search that is faster than a k-d tree.

    The rows of `samples` are the position, the normal, 1 for cloth, the squared scale of the loss and the weight.

    Returns:
        The Geman-McClure loss of each sample, and for each vertex its samples' summed weighted offsets and weights.
    """
    sample_count = samples.shape[1]
    losses = np.empty((len(vertices), sample_count), np.float32)
    sums = np.zeros((len(vertices), vertices.shape[1], 4), np.float32)
    distances, nearest = np.empty(sample_count, np.float32), np.empty(sample_count, np.int32)
    normal_weight = np.float32(2 * NORMAL_WEIGHT_METERS**2)
    x, y, z, nx, ny, nz, is_cloth = samples[0], samples[1], samples[2], samples[3], samples[4], samples[5], samples[6]
    for pose in range(len(vertices)):
        distances[:] = 1e9
        for vertex in range(vertices.shape[1]):
            px, py, pz = vertices[pose, vertex, 0], vertices[pose, vertex, 1], vertices[pose, vertex, 2]
            qx, qy, qz = normals[pose, vertex, 0], normals[pose, vertex, 1], normals[pose, vertex, 2]
            penalty = np.float32(CLASS_MISMATCH_METERS**2 * (vertex < hand_vertex_count))
            for i in range(sample_count):
                distance = (x[i] - px) ** 2 + (y[i] - py) ** 2 + (z[i] - pz) ** 2 + penalty * is_cloth[i]
                distance -= normal_weight * (nx[i] * qx + ny[i] * qy + nz[i] * qz)
                nearest[i] = np.int32(vertex) if distance < distances[i] else nearest[i]
                distances[i] = min(distance, distances[i])
        for i in range(sample_count):
            match = nearest[i]
            gap = 0.0
            error = CLASS_MISMATCH_METERS**2 * is_cloth[i] * (match < hand_vertex_count)
            for axis in range(3):
                offset = samples[axis, i] - vertices[pose, match, axis]
                gap += offset * normals[pose, match, axis]
                error += POINT_TO_POINT_WEIGHT * offset**2
                error += (NORMAL_WEIGHT_METERS / 2 * (samples[3 + axis, i] - normals[pose, match, axis])) ** 2
            decay = 1 / (error + gap**2 + samples[7, i])
            losses[pose, i] = 1 - samples[7, i] * decay
            weight = samples[8, i] * samples[7, i] * decay**2
            for axis in range(3):
                sums[pose, match, axis] += weight * (samples[axis, i] - vertices[pose, match, axis])
            sums[pose, match, 3] += weight
    return losses, sums
