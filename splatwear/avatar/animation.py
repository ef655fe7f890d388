"""Posing an avatar by linear blend skinning."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar, AvatarLike, resolve_avatar
from splatwear.body.rig import Rig
from splatwear.gaussians.gaussians import Gaussians
from splatwear.gaussians.mesh_binding import MeshBinding, rotate_by_quats
from splatwear.gaussians.offsets import apply_offsets
from splatwear.geometry.skinning import Skin


class Animator:
    """Skins an avatar's mesh, moves the Gaussians with it, and applies a try-on's pose-dependent offsets.

    Create one per avatar and reuse it for all frames. The methods take a `pose` (one rotation vector per joint, in
    radians) and a `translation` (in meters) as in `avatar.body`, whose own values reproduce the avatar.

    Args:
        avatar: An avatar, or the path of an `.avatar` file.
        device: The device on which `vertices` and `gaussians` are computed. The default is the CPU.
    """

    def __init__(self, avatar: AvatarLike, device: torch.device | str | None = None) -> None:
        self.avatar = avatar = resolve_avatar(avatar)
        self.rig = Rig(avatar.body)
        device = device or "cpu"
        stored_transforms = self.rig.compute_posed_from_canonical(avatar.body.pose, avatar.body.translation)
        self._skin = Skin(avatar.mesh.vertices, avatar.weights, stored_transforms).to(device)
        self._binding = MeshBinding(avatar.gaussians, avatar.gaussian_faces, avatar.mesh).to(device)
        # Channel-first memory layout, which is the order in which `MeshBinding` and `apply_offsets` read the fields.
        tensors = avatar.gaussians.to(device).tensors().values()
        self._gaussians = Gaussians(*(tensor.t().contiguous().t() for tensor in tensors))
        self._dynamics = None if avatar.dynamics is None else avatar.dynamics.to(device)
        if self._dynamics is not None:
            stored_articulation = self.rig.compute_articulation(avatar.body.pose)
            self._stored_coefficients = self._dynamics.compute_coefficients(stored_articulation)
            # The conjugates of the rotations from the stored pose to the canonical pose.
            self._stored_from_canonical = self._binding.compute_anchor_transforms(self._skin.bind_points)[1]
            self._stored_from_canonical[1:] *= -1

    def vertices(self, pose: Float[Tensor, "joints 3"], translation: Float[Tensor, "3"]) -> Float[Tensor, "v 3"]:
        """Return the mesh vertices for `pose` and `translation`, in world coordinates, on the animator's device."""
        transforms = self.rig.compute_posed_from_canonical(pose, translation)
        return self._skin(transforms.to(self._skin.weights.device))

    def gaussians(self, pose: Float[Tensor, "joints 3"], translation: Float[Tensor, "3"]) -> Gaussians:
        """Return the Gaussians for `pose` and `translation`, in world coordinates, on the animator's device."""
        gaussians = self._gaussians
        if self._dynamics is not None:
            coefficients = self._dynamics.compute_coefficients(self.rig.compute_articulation(pose))
            # The stored Gaussians already include the offsets of the stored pose.
            offsets = self._dynamics.compute_offsets(coefficients - self._stored_coefficients)
            offsets[:3] = rotate_by_quats(self._stored_from_canonical, offsets[:3])
            gaussians = apply_offsets(gaussians, offsets)
        return self._binding(gaussians, self.vertices(pose, translation))

    def posed(self, pose: Float[Tensor, "joints 3"], translation: Float[Tensor, "3"]) -> Avatar:
        """Return a copy of the avatar with the given `pose` and `translation`, on the CPU."""
        mesh = self.avatar.mesh.replace_vertices(self.vertices(pose, translation).cpu())
        tensors = self.gaussians(pose, translation).tensors().values()
        return replace(
            self.avatar,
            mesh=mesh,
            gaussians=Gaussians(*(tensor.cpu().contiguous() for tensor in tensors)),
            body=replace(self.avatar.body, pose=pose, translation=translation),
            joints=self.rig.compute_joints(pose, translation),
        )

    def canonical(self) -> Avatar:
        """Return a copy of the avatar in the rig's canonical pose, with zero translation."""
        return self.posed(self.rig.canonical.pose, self.rig.canonical.translation)
