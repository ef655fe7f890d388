"""Projection of 3D Gaussians to 2D splats on the CPU, and its backward pass, with gsplat's conventions.

All arrays are float32. The prefix `d_` denotes the gradient of the loss with respect to a value.
"""

from typing import Any

import numba
import numpy as np
from jaxtyping import Float

from splatwear.utils.numba_threads import compile_parallel

f32: Any = np.float32  # Python float literals would make Numba compute in double precision.
Vector = tuple[float, float, float]

# The columns of a splat: its center in pixels, its inverse covariance (the conic), its opacity, and the half-size in
# pixels of the box outside which its alpha is below MIN_ALPHA.
X, Y, XX, XY, YY, OPACITY, RADIUS_X, RADIUS_Y = range(8)

MIN_ALPHA = f32(1 / 255)
_NEAR_PLANE_METERS = f32(0.01)
BLUR_VARIANCE = f32(0.3)  # In square pixels. Renderers add it to each splat's covariance as a low-pass filter.

compile_inline = numba.njit(forceinline=True, fastmath=True, error_model="numpy")


@compile_inline
def compute_dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_inline
def _add_scaled(s: float, a: Vector, t: float, b: Vector) -> Vector:
    """Return `s * a + t * b`."""
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@compile_inline
def _multiply_elements(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@compile_inline
def _get_row(matrix: Float[np.ndarray, "rows columns"], index: int) -> Vector:
    """Return the first three entries of a row."""
    return matrix[index, 0], matrix[index, 1], matrix[index, 2]


@compile_inline
def _normalize_quat(quats: Float[np.ndarray, "n 4"], index: int) -> tuple[float, float, float, float, float]:
    """Return w, x, y and z of the normalized quaternion, and the inverse of its original norm."""
    w, x, y, z = quats[index, 0], quats[index, 1], quats[index, 2], quats[index, 3]
    inverse_norm = f32(1) / np.sqrt(w * w + x * x + y * y + z * z + f32(1e-30))
    return w * inverse_norm, x * inverse_norm, y * inverse_norm, z * inverse_norm, inverse_norm


@compile_inline
def compute_rotation_columns(w: float, x: float, y: float, z: float) -> tuple[Vector, Vector, Vector]:
    """Return the columns of a unit quaternion's rotation matrix."""
    one, two = f32(1), f32(2)
    return (
        (one - two * (y * y + z * z), two * (x * y + w * z), two * (x * z - w * y)),
        (two * (x * y - w * z), one - two * (x * x + z * z), two * (y * z + w * x)),
        (two * (x * z + w * y), two * (y * z - w * x), one - two * (x * x + y * y)),
    )


@compile_inline
def _project_axis(
    mean: Vector,
    depth: float,
    world_to_camera: Float[np.ndarray, "4 4"],
    intrinsics: Float[np.ndarray, "3 3"],
    axis: int,
    size: int,
) -> tuple[float, float, Vector]:
    """Project `mean` onto image `axis` (0 for x, 1 for y), which is `size` pixels long.

    Returns:
        The slope (the camera coordinate divided by `depth`), the clamped slope at which the projection is linearized,
        and that row of the Jacobian, in pixels per meter along each world axis.
    """
    focal, center = intrinsics[axis, axis], intrinsics[axis, 2]
    slope = (compute_dot(_get_row(world_to_camera, axis), mean) + world_to_camera[axis, 3]) / depth
    # Linearizing far outside the image would stretch a splat across it.
    clamped = min(max(slope, (f32(-0.15 * size) - center) / focal), (f32(1.15 * size) - center) / focal)
    jacobian = _add_scaled(
        focal / depth, _get_row(world_to_camera, axis), -clamped * focal / depth, _get_row(world_to_camera, 2)
    )
    return slope, clamped, jacobian


@compile_parallel(fastmath=True, error_model="numpy")
def project_gaussians(
    means: Float[np.ndarray, "n 3"],
    quats: Float[np.ndarray, "n 4"],
    scales: Float[np.ndarray, "n 3"],
    opacities: Float[np.ndarray, " n"],
    world_to_camera: Float[np.ndarray, "4 4"],
    intrinsics: Float[np.ndarray, "3 3"],
    width: int,
    height: int,
    blur_variance: float,
) -> tuple[Float[np.ndarray, "n 8"], Float[np.ndarray, " n"]]:
    """Return each Gaussian's splat (columns `X` to `RADIUS_Y`) and depth in meters. Both are zero if it is culled.

    `blur_variance` is a float32 in square pixels. The other arguments are the fields of `Gaussians` and `Camera`.
    """
    splats, depths = np.zeros((len(means), 8), f32), np.zeros(len(means), f32)
    for i in numba.prange(len(means)):
        mean = _get_row(means, i)
        depth = compute_dot(_get_row(world_to_camera, 2), mean) + world_to_camera[2, 3]
        if depth < _NEAR_PLANE_METERS or opacities[i] < MIN_ALPHA:
            continue
        slope_x, _, jacobian_x = _project_axis(mean, depth, world_to_camera, intrinsics, 0, width)
        slope_y, _, jacobian_y = _project_axis(mean, depth, world_to_camera, intrinsics, 1, height)
        qw, qx, qy, qz, _ = _normalize_quat(quats, i)
        r0, r1, r2 = compute_rotation_columns(qw, qx, qy, qz)
        # u and v are the rows of Jacobian @ rotation @ diag(scale), and [[a, b], [b, c]] is the 2D covariance.
        unscaled_u = (compute_dot(jacobian_x, r0), compute_dot(jacobian_x, r1), compute_dot(jacobian_x, r2))
        u = _multiply_elements(unscaled_u, _get_row(scales, i))
        unscaled_v = (compute_dot(jacobian_y, r0), compute_dot(jacobian_y, r1), compute_dot(jacobian_y, r2))
        v = _multiply_elements(unscaled_v, _get_row(scales, i))
        a, b, c = compute_dot(u, u) + blur_variance, compute_dot(u, v), compute_dot(v, v) + blur_variance
        determinant = a * c - b * b
        sigmas_squared = f32(2) * np.log(opacities[i] / MIN_ALPHA)
        radius_x, radius_y = np.sqrt(sigmas_squared * a), np.sqrt(sigmas_squared * c)
        x, y = slope_x * intrinsics[0, 0] + intrinsics[0, 2], slope_y * intrinsics[1, 1] + intrinsics[1, 2]
        if determinant > 0 and -radius_x < x < width + radius_x and -radius_y < y < height + radius_y:
            depths[i] = depth
            splats[i, X], splats[i, Y], splats[i, OPACITY] = x, y, opacities[i]
            splats[i, XX], splats[i, XY], splats[i, YY] = c / determinant, -b / determinant, a / determinant
            splats[i, RADIUS_X], splats[i, RADIUS_Y] = radius_x, radius_y
    return splats, depths


@compile_parallel(fastmath=True, error_model="numpy")
def project_gaussians_backward(
    means: Float[np.ndarray, "n 3"],
    quats: Float[np.ndarray, "n 4"],
    scales: Float[np.ndarray, "n 3"],
    world_to_camera: Float[np.ndarray, "4 4"],
    intrinsics: Float[np.ndarray, "3 3"],
    width: int,
    height: int,
    splats: Float[np.ndarray, "n 8"],
    d_splats: Float[np.ndarray, "n 6"],
) -> tuple[Float[np.ndarray, "n 3"], Float[np.ndarray, "n 4"], Float[np.ndarray, "n 3"]]:
    """Return the gradients of `means`, `quats` and `scales`.

    `splats` is the result of `project_gaussians` for the same arguments, and `d_splats` is its gradient.
    """
    d_means, d_quats, d_scales = np.zeros(means.shape, f32), np.zeros(quats.shape, f32), np.zeros(scales.shape, f32)
    two = f32(2)
    for i in numba.prange(len(means)):
        if splats[i, OPACITY] == 0:
            continue
        mean, scale = _get_row(means, i), _get_row(scales, i)
        forward = _get_row(world_to_camera, 2)
        depth = compute_dot(forward, mean) + world_to_camera[2, 3]
        slope_x, clamped_x, jacobian_x = _project_axis(mean, depth, world_to_camera, intrinsics, 0, width)
        slope_y, clamped_y, jacobian_y = _project_axis(mean, depth, world_to_camera, intrinsics, 1, height)
        w, x, y, z, inverse_norm = _normalize_quat(quats, i)
        r0, r1, r2 = compute_rotation_columns(w, x, y, z)
        unscaled_u = (compute_dot(jacobian_x, r0), compute_dot(jacobian_x, r1), compute_dot(jacobian_x, r2))
        unscaled_v = (compute_dot(jacobian_y, r0), compute_dot(jacobian_y, r1), compute_dot(jacobian_y, r2))
        u, v = _multiply_elements(unscaled_u, scale), _multiply_elements(unscaled_v, scale)

        # Through the matrix inverse: d_covariance = -conic @ d_conic @ conic, where the conic is [[p, q], [q, r]].
        p, q, r = splats[i, XX], splats[i, XY], splats[i, YY]
        dp, dq, dr = d_splats[i, XX], d_splats[i, XY], d_splats[i, YY]
        da = -(p * p * dp + p * q * dq + q * q * dr)
        db = -(two * p * q * dp + (p * r + q * q) * dq + two * q * r * dr)
        dc = -(q * q * dp + q * r * dq + r * r * dr)
        du, dv = _add_scaled(two * da, u, db, v), _add_scaled(db, u, two * dc, v)
        for k in range(3):
            d_scales[i, k] = du[k] * unscaled_u[k] + dv[k] * unscaled_v[k]
        du, dv = _multiply_elements(du, scale), _multiply_elements(dv, scale)

        # g0, g1 and g2 are the gradients of the rotation's columns. Normalization removes the radial component.
        g0 = _add_scaled(du[0], jacobian_x, dv[0], jacobian_y)
        g1 = _add_scaled(du[1], jacobian_x, dv[1], jacobian_y)
        g2 = _add_scaled(du[2], jacobian_x, dv[2], jacobian_y)
        dw = x * (g1[2] - g2[1]) + y * (g2[0] - g0[2]) + z * (g0[1] - g1[0])
        dx = w * (g1[2] - g2[1]) + y * (g0[1] + g1[0]) + z * (g0[2] + g2[0]) - two * x * (g1[1] + g2[2])
        dy = w * (g2[0] - g0[2]) + x * (g0[1] + g1[0]) + z * (g1[2] + g2[1]) - two * y * (g0[0] + g2[2])
        dz = w * (g0[1] - g1[0]) + x * (g0[2] + g2[0]) + y * (g1[2] + g2[1]) - two * z * (g0[0] + g1[1])
        radial = dw * w + dx * x + dy * y + dz * z
        gain = two * inverse_norm
        d_quats[i, 0], d_quats[i, 1] = gain * (dw - radial * w), gain * (dx - radial * x)
        d_quats[i, 2], d_quats[i, 3] = gain * (dy - radial * y), gain * (dz - radial * z)

        # The mean affects the splat's center, and its covariance through the depth and the unclamped slopes.
        axis_depths = (compute_dot(forward, r0), compute_dot(forward, r1), compute_dot(forward, r2))
        unclamped_x, unclamped_y = f32(clamped_x == slope_x), f32(clamped_y == slope_y)
        d_slope_x = intrinsics[0, 0] * (d_splats[i, X] - unclamped_x * compute_dot(du, axis_depths) / depth)
        d_slope_y = intrinsics[1, 1] * (d_splats[i, Y] - unclamped_y * compute_dot(dv, axis_depths) / depth)
        d_log_depth = -(
            d_slope_x * slope_x + d_slope_y * slope_y + compute_dot(du, unscaled_u) + compute_dot(dv, unscaled_v)
        )
        for k in range(3):
            d_lateral = d_slope_x * world_to_camera[0, k] + d_slope_y * world_to_camera[1, k]
            d_means[i, k] = (d_lateral + d_log_depth * world_to_camera[2, k]) / depth
    return d_means, d_quats, d_scales
