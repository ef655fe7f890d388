"""Fast binding of Gaussians to a deforming mesh, on any device and differentiable with respect to the Gaussians.

Vectors and quaternions are stored channel-first, as (3, n) and (4, n), so that each component is contiguous.
"""

from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from splatwear.gaussians.face_transform import MAX_GROWTH_METERS, MAX_STRETCH_RATIO
from splatwear.gaussians.gaussians import Gaussians, convert_rotations_to_quats
from splatwear.gaussians.offsets import multiply_quats
from splatwear.geometry.mesh import Mesh


class MeshBinding(nn.Module):
    """Binds each Gaussian to an anchor point on a face. It rotates with the face and stretches along its own axes.

    Unlike `transform_with_faces`, this does not recompute the principal axes, so they correspond across poses.

    Args:
        gaussians: The Gaussians in the bind pose.
        gaussian_faces: The index of the face that each Gaussian is bound to.
        mesh: The mesh in the bind pose.
    """

    face_vertices: Int[Tensor, "3 f"]  # Only of the faces that have Gaussians.
    gaussian_faces: Int[Tensor, " n"]
    barycentric: Float[Tensor, "3 n"]
    anchors: Float[Tensor, "3 n"]
    face_dimensions: Float[Tensor, "3 f"]  # Base, apex x and height.
    face_from_bind: Float[Tensor, "4 f"]
    local_axes: Float[Tensor, "3 3 n"]  # Indexed by face axis, then Gaussian axis.

    def __init__(self, gaussians: Gaussians, gaussian_faces: Int[Tensor, " n"], mesh: Mesh) -> None:
        super().__init__()
        used_faces, faces = gaussian_faces.unique(return_inverse=True)
        face_vertices = mesh.faces[used_faces].T.contiguous()
        a, b, c = _gather_corners(mesh.vertices, face_vertices)
        tangent = _normalize_vectors(b - a)
        normal = _normalize_vectors(_compute_cross(b - a, c - a))
        frames = torch.stack([tangent, _compute_cross(normal, tangent), normal])
        # In its own frame, a face has the corners (0, 0), (base, 0) and (apex_x, height).
        base = (tangent * (b - a)).sum(0).clamp_min(1e-7)
        apex_x, height, _ = (frames * (c - a)).sum(1)
        height = height.clamp_min(1e-7)
        x, y, _ = (frames[..., faces] * (gaussians.means.T - a[:, faces])).sum(1)
        weight_c = y / height[faces]
        weight_b = (x - weight_c * apex_x[faces]) / base[faces]
        barycentric = torch.stack([1 - weight_b - weight_c, weight_b, weight_c]).clamp_min(0)
        barycentric = barycentric / barycentric.sum(0)
        unit_axes = replace(gaussians, scales=torch.ones_like(gaussians.scales)).axes()
        buffers = {
            "face_vertices": face_vertices,
            "gaussian_faces": faces,
            "barycentric": barycentric,
            "anchors": (torch.stack([a, b, c])[..., faces] * barycentric[:, None]).sum(0),
            "face_dimensions": torch.stack([base, apex_x, height]),
            "face_from_bind": _convert_frames_to_quats(frames) * torch.tensor([[1], [-1], [-1], [-1]]),
            "local_axes": torch.einsum("icn,nca->ian", frames[..., faces], unit_axes),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.contiguous(), persistent=False)

    def forward(self, gaussians: Gaussians, vertices: Float[Tensor, "v 3"]) -> Gaussians:
        """Move `gaussians` from the bind pose to the mesh with the deformed `vertices`.

        `gaussians` may differ from those passed to the constructor by small offsets. `vertices` receive no gradient.
        """
        anchors, rotations, stretch = self.compute_anchor_transforms(vertices)
        return replace(
            gaussians,
            means=(anchors + rotate_by_quats(rotations, gaussians.means.T - self.anchors)).T,
            quats=multiply_quats(rotations, gaussians.quats.T).T,
            scales=(gaussians.scales * stretch.T).minimum(gaussians.scales + MAX_GROWTH_METERS),
        )

    @torch.no_grad()
    def compute_anchor_transforms(
        self, vertices: Float[Tensor, "v 3"]
    ) -> tuple[Float[Tensor, "3 n"], Float[Tensor, "4 n"], Float[Tensor, "3 n"]]:
        """Compute each Gaussian's transform from the bind pose to the mesh with the deformed `vertices`.

        Returns:
            The anchor positions in meters, the rotations as wxyz quaternions, and the stretch ratio of each axis.
        """
        a, b, c = _gather_corners(vertices, self.face_vertices)
        base, apex_x, height = self.face_dimensions
        # The columns of the deformation gradient, in the plane of the face.
        u = (b - a) / base
        v = (c - a - apex_x * u) / height
        normal = _normalize_vectors(_compute_cross(u, v))
        # The rotation of the polar decomposition, which has this closed form in a plane.
        tangent = _normalize_vectors(u + _compute_cross(v, normal))
        frames = torch.stack([tangent, _compute_cross(normal, tangent), normal])
        rotations = multiply_quats(_convert_frames_to_quats(frames), self.face_from_bind)
        metric = torch.stack([(u * u).sum(0), (u * v).sum(0), (v * v).sum(0)])
        per_face = torch.cat([a, b, c, rotations, metric])
        per_gaussian = per_face.gather(1, self.gaussian_faces.expand(len(per_face), -1))
        a, b, c, rotations, (uu, uv, vv) = per_gaussian.split([3, 3, 3, 4, 3])
        x, y, z = self.local_axes
        squared_stretch = x * (uu * x + 2 * uv * y) + vv * y * y + z * z
        stretch = squared_stretch.clamp(MAX_STRETCH_RATIO**-2, MAX_STRETCH_RATIO**2).sqrt()
        return a * self.barycentric[0] + b * self.barycentric[1] + c * self.barycentric[2], rotations, stretch


def rotate_by_quats(quats: Float[Tensor, "4 n"], vectors: Float[Tensor, "3 n"]) -> Float[Tensor, "3 n"]:
    """Rotate each of `vectors` by the corresponding unit wxyz quaternion in `quats`."""
    twice_cross = 2 * _compute_cross(quats[1:], vectors)
    return vectors + quats[0] * twice_cross + _compute_cross(quats[1:], twice_cross)


def _gather_corners(vertices: Float[Tensor, "v 3"], face_vertices: Int[Tensor, "3 f"]) -> list[Float[Tensor, "3 f"]]:
    """Return the positions of the faces' first, second and third corners."""
    coordinates = vertices.T.contiguous()
    return [coordinates.gather(1, indices.expand(3, -1)) for indices in face_vertices]


def _compute_cross(a: Float[Tensor, "3 n"], b: Float[Tensor, "3 n"]) -> Float[Tensor, "3 n"]:
    (ax, ay, az), (bx, by, bz) = a, b
    return torch.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])


def _normalize_vectors(vectors: Float[Tensor, "c n"]) -> Float[Tensor, "c n"]:
    return vectors * (vectors.square().sum(0) + 1e-36).rsqrt()


def _convert_frames_to_quats(frames: Float[Tensor, "axes 3 f"]) -> Float[Tensor, "4 f"]:
    """Return each frame's rotation. A degenerate face, whose frame is not orthonormal, gets an arbitrary rotation."""
    return convert_rotations_to_quats(frames.permute(2, 1, 0)).T
