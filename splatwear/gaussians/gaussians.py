"""The container for a set of 3D Gaussians, and functions that initialize them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.similarity import Similarity


@dataclass(frozen=True, eq=False)
class Gaussians:
    """A set of 3D Gaussians, with the activation functions already applied. Indexing selects a subset.

    Args:
        means: Centers in world coordinates, in meters.
        quats: Rotations as wxyz quaternions, which need not be normalized.
        scales: Standard deviations along the principal axes, in meters.
        opacities: Peak opacities in [0, 1].
        colors: sRGB in [0, 1].
    """

    means: Float[Tensor, "n 3"]
    quats: Float[Tensor, "n 4"]
    scales: Float[Tensor, "n 3"]
    opacities: Float[Tensor, " n"]
    colors: Float[Tensor, "n 3"]

    def __post_init__(self) -> None:
        count = len(self.means)
        expected_shapes = ((count, 3), (count, 4), (count, 3), (count,), (count, 3))
        for (name, tensor), shape in zip(self.tensors().items(), expected_shapes, strict=True):
            if tensor.shape != shape:
                raise ValueError(f"Gaussians.{name} must have shape {shape}, got {tuple(tensor.shape)}.")

    @classmethod
    def join(cls, sets: Sequence["Gaussians"]) -> Self:
        """Concatenate `sets` in order."""
        return cls(*map(torch.cat, zip(*(gaussians.tensors().values() for gaussians in sets), strict=True)))

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields by name, in the order of the constructor's arguments."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(*(tensor[index] for tensor in self.tensors().values()))

    def to(self, device: torch.device | str) -> Self:
        """Return the Gaussians with all tensors on `device`."""
        return type(self)(*(tensor.to(device) for tensor in self.tensors().values()))

    def moved(self, change: Similarity) -> Self:
        """Return the Gaussians with the similarity transform `change` applied to their means, rotations and scales."""
        rotation = roma.rotmat_to_unitquat(change.rotation).expand_as(self.quats)
        quats = roma.quat_xyzw_to_wxyz(roma.quat_product(rotation, roma.quat_wxyz_to_xyzw(self.quats)))
        return replace(self, means=change(self.means), quats=quats, scales=self.scales * change.scale)

    def axes(self) -> Float[Tensor, "n 3 3"]:
        """Return each Gaussian's principal axes as matrix columns, each one standard deviation long."""
        return roma.unitquat_to_rotmat(roma.quat_wxyz_to_xyzw(F.normalize(self.quats))) * self.scales[:, None]


def convert_rotations_to_quats(rotations: Float[Tensor, "n 3 3"]) -> Float[Tensor, "n 4"]:
    """Convert the matrices `rotations` to unit wxyz quaternions."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotations.permute(1, 2, 0)
    # Each row of 4 q q^T is a multiple of q. A row whose diagonal entry is at least 1 normalizes accurately.
    w_x, w_y, w_z = zy - yz, xz - zx, yx - xy
    x_y, x_z, y_z = xy + yx, xz + zx, yz + zy
    w_row = torch.stack([1 + xx + yy + zz, w_x, w_y, w_z])
    z_row = torch.stack([w_z, x_z, y_z, 1 - xx - yy + zz])
    x_row = torch.stack([w_x, 1 + xx - yy - zz, x_y, x_z])
    y_row = torch.stack([w_y, x_y, 1 - xx + yy - zz, y_z])
    rows = torch.where(zz >= 0, w_row.where(xx + yy >= 0, z_row), x_row.where(xx >= yy, y_row))
    return (rows * rows.square().sum(0).rsqrt()).T


def create_surface_gaussians(
    points: Float[Tensor, "n 3"],
    normals: Float[Tensor, "n 3"],
    spacings: Float[Tensor, " n"],
    colors: Float[Tensor, "n 3"],
) -> Gaussians:
    """Create flat, nearly opaque Gaussians that are just wide enough to cover a sampled surface without gaps.

    Args:
        points: The sample positions in meters.
        normals: The unit surface normals, whose sign is ignored.
        spacings: The distance from each sample to its neighbors, in meters.
        colors: sRGB in [0, 1].
    """
    x, y, z = (normals * torch.where(normals[:, 2:] < 0, -1, 1)).unbind(1)
    quats = F.normalize(torch.stack([1 + z, -y, x, torch.zeros_like(x)], 1))
    scales = spacings[:, None] * torch.tensor([0.6, 0.6, 0.08])
    return Gaussians(points, quats, scales, torch.full_like(x, 0.95), colors)
