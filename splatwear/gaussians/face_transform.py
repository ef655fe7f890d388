"""Deformation of Gaussians by the affine transforms of the mesh faces that they are bound to."""

from dataclasses import replace

import numba
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians, convert_rotations_to_quats
from splatwear.geometry.mesh import Mesh
from splatwear.utils.numba_threads import compile_parallel

# A sliver face can have an arbitrarily large stretch, which would render as a spike. Cloth stays below this ratio.
MAX_STRETCH_RATIO = 2.5
# A trained splat has Gaussians that are much larger than their faces, and one face's stretch does not apply to those.
MAX_GROWTH_METERS = 0.01


def transform_with_faces(
    gaussians: Gaussians, gaussian_faces: Int[Tensor, " n"], source_mesh: Mesh, target_mesh: Mesh
) -> Gaussians:
    """Apply each face's affine transform to the means, rotations and scales of its Gaussians.

    Transforming the scales keeps stretched cloth opaque. This runs on the CPU and is not differentiable.

    Args:
        gaussians: The Gaussians on `source_mesh`.
        gaussian_faces: The index of the face that each Gaussian is bound to.
        source_mesh: The mesh before the deformation.
        target_mesh: The deformed mesh, with the same faces.
    """
    inverse_frames, error_codes = torch.linalg.inv_ex(_compute_face_frames(source_mesh).double())
    face_maps = (_compute_face_frames(target_mesh).double() @ inverse_frames).float()
    # A degenerate face has no inverse frame, so its Gaussians are only translated.
    linear_maps = torch.where(error_codes[:, None, None] > 0, torch.eye(3), face_maps)[gaussian_faces]
    source_offsets = gaussians.means - source_mesh.compute_face_centers()[gaussian_faces]
    target_offsets = (linear_maps * source_offsets[:, None]).sum(2)
    max_lengths = MAX_STRETCH_RATIO * source_offsets.norm(dim=1)
    offset_scales = (max_lengths / target_offsets.norm(dim=1).clamp_min(1e-12)).clamp_max(1)
    rotations, scales = map(torch.from_numpy, _compute_principal_axes((linear_maps @ gaussians.axes()).numpy()))
    widths = gaussians.scales.amax(1, keepdim=True)
    max_scales = (MAX_STRETCH_RATIO * widths).minimum(widths + MAX_GROWTH_METERS)
    return replace(
        gaussians,
        means=target_mesh.compute_face_centers()[gaussian_faces] + target_offsets * offset_scales[:, None],
        quats=convert_rotations_to_quats(rotations).contiguous(),
        scales=scales.clamp_min(1e-7).minimum(max_scales),
    )


def _compute_face_frames(mesh: Mesh) -> Float[Tensor, "f 3 3"]:
    """Return matrices whose columns are two edges and the unit normal of each face."""
    a, b, c = mesh.get_triangles().unbind(1)
    return torch.stack([b - a, c - a, mesh.compute_face_normals()], 2)


@compile_parallel(error_model="numpy")
def _compute_principal_axes(
    axes: Float[np.ndarray, "n 3 3"],
) -> tuple[Float[np.ndarray, "n 3 3"], Float[np.ndarray, "n 3"]]:
    """Return rotations and scales with the same covariance as the sheared `axes`, by Hestenes' one-sided Jacobi SVD."""
    rotations, scales = axes.copy(), np.empty((len(axes), 3), np.float32)
    for index in numba.prange(len(axes)):
        matrix = rotations[index]
        for step in range(12):
            # Orthogonalize columns p and q, whose inner products are pp, qq and pq.
            p, q = step % 3, (step + 1) % 3
            pp, qq, pq = 0.0, 0.0, 0.0
            for row in range(3):
                pp += matrix[row, p] ** 2
                qq += matrix[row, q] ** 2
                pq += matrix[row, p] * matrix[row, q]
            if pq * pq > 1e-12 * pp * qq:
                ratio = (qq - pp) / (2 * pq)
                tangent = np.copysign(1.0, ratio) / (abs(ratio) + np.sqrt(1 + ratio * ratio))
                cosine = 1 / np.sqrt(1 + tangent * tangent)
                for row in range(3):
                    u, v = matrix[row, p], matrix[row, q]
                    matrix[row, p], matrix[row, q] = cosine * (u - tangent * v), cosine * (tangent * u + v)
        for column in range(3):
            length = np.sqrt(matrix[0, column] ** 2 + matrix[1, column] ** 2 + matrix[2, column] ** 2)
            scales[index, column] = length
            for row in range(3):
                matrix[row, column] = matrix[row, column] / length if length > 0 else row == column
    return rotations, scales
