"""The Non-Linear Deformer that both branches share (AvatarVTON, Sec. III-B)."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from splatwear.body.skeleton import JOINT, PARENTS, SIDES
from splatwear.vton.templates import MAP_EXTENT_METERS

_JOINT_NAMES = (
    "spine1",
    "spine3",
    *(f"{side}_{joint}" for side in SIDES for joint in ("hip", "knee", "shoulder", "elbow")),
)
_JOINT_INDICES = [JOINT[name] for name in _JOINT_NAMES]
_PATCH_RADIUS_METERS = 0.3
_MAX_MAP_SIZE_PIXELS = 256
# These scale a joint's typical rotation to about 1. Each spine joint rotates less than a limb joint.
_ROTATION_GAINS = torch.tensor([6.0 if name.startswith("spine") else 2.0 for name in _JOINT_NAMES])[:, None]
# A cloth fold is far shallower than the position channels' unit of 5 cm.
_POSITION_GAIN = 0.15
# The scale, rotation and opacity channels, between position and color. Correctives leave them at zero.
_UNUSED_CHANNEL_COUNT = 8


class Correctives(nn.Module):
    """Pose correctives: learned patches of position and color offsets, one per rotation axis of each major joint.

    In a run of hundreds of steps a StyleUNet learns almost no cloth folds, and these patches learn most of them.

    Args:
        joints: Positions of all joints in the canonical pose, in meters from the maps' center.
        size: Side length of an output map, in pixels. Above 256, the patches are learned at 256 and upsampled.
    """

    pixel_indices: Int[Tensor, " n"]
    falloff: Float[Tensor, "side side"]
    joint_indices: Int[Tensor, " joints"]
    parent_indices: Int[Tensor, " joints"]
    rotation_gains: Float[Tensor, "joints 1"]

    def __init__(self, joints: Float[Tensor, "joints 3"], size: int) -> None:
        super().__init__()
        self.output_size = size
        self.size = min(size, _MAX_MAP_SIZE_PIXELS)
        radius = round(_PATCH_RADIUS_METERS / MAP_EXTENT_METERS * self.size)
        offsets = torch.arange(-radius, radius + 1)
        centers = ((joints[_JOINT_INDICES, :2] * torch.tensor([1, -1]) / MAP_EXTENT_METERS + 0.5) * self.size).long()
        x, y = (centers.T[..., None] + offsets).clamp(0, self.size - 1)
        # Flat indices into the front and back maps side by side, ordered by joint, side, row and column.
        side_offsets = self.size * torch.arange(2)[:, None, None]
        pixel_indices = 2 * self.size * y[:, None, :, None] + x[:, None, None] + side_offsets
        distances = offsets.float().hypot(offsets[:, None].float())
        buffers = {
            "pixel_indices": pixel_indices.flatten(),
            "falloff": (3 - 3 * distances / radius).clamp(0, 1),
            "joint_indices": torch.tensor(_JOINT_INDICES),
            "parent_indices": torch.tensor([PARENTS[joint] for joint in _JOINT_INDICES]),
            "rotation_gains": _ROTATION_GAINS.clone(),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
        # Dimensions: joint, rotation axis, channel (position and color), side, row and column.
        self.detail = nn.Parameter(torch.zeros(len(_JOINT_INDICES), 3, 6, 2, len(offsets), len(offsets)))

    def forward(self, articulation: Float[Tensor, "joints 3 4"]) -> Float[Tensor, "14 size both"]:
        """Return raw offset maps, front and back side by side, for a pose from `Rig.compute_articulation`."""
        rotations = articulation[..., :3] + torch.eye(3, device=articulation.device)
        local_rotations = rotations[self.parent_indices].mT @ rotations[self.joint_indices]
        # The skew-symmetric part of a rotation matrix encodes its axis times the sine of its angle.
        skew = (local_rotations - local_rotations.mT) / 2
        coefficients = (self.rotation_gains * torch.stack([skew[:, 2, 1], skew[:, 0, 2], skew[:, 1, 0]], 1)).tanh()
        patches = torch.einsum("ja,jacshw->cjshw", coefficients, self.detail) * self.falloff
        maps = patches.new_zeros(6, 2 * self.size**2).index_add(1, self.pixel_indices, patches.flatten(1))
        maps = maps.view(6, self.size, -1)
        if self.size != self.output_size:
            maps = F.interpolate(maps[None], scale_factor=self.output_size / self.size, mode="bilinear")[0]
        return torch.cat([_POSITION_GAIN * maps[:3], maps.new_zeros(_UNUSED_CHANNEL_COUNT, *maps.shape[1:]), maps[3:]])


class Deformer(nn.Module):
    """Predict the pose- and view-dependent offset maps of Eq. 2, before its tanh.

    Args:
        network: A view-conditioned StyleUNet.
        correctives: Pose correctives to add to its output, if any.
    """

    # Subtracted from the output. It is zero until `AvatarVTONModel.center_deformer` sets it.
    mean_output: Float[Tensor, "*maps"]

    def __init__(self, network: nn.Module, correctives: Correctives | None) -> None:
        super().__init__()
        self.network = network
        self.correctives = correctives
        self.register_buffer("mean_output", torch.zeros(()), persistent=False)

    def forward(
        self,
        articulation: Float[Tensor, "joints 3 4"],
        position_maps: Float[Tensor, "1 6 h w"],
        view_cosines: Float[Tensor, "2 1 h w"],
    ) -> Float[Tensor, "14 size both"]:
        """Return raw offset maps, with the front and the back side by side.

        Args:
            articulation: The pose, from `Rig.compute_articulation`.
            position_maps: The first result of `Branch.compute_deformer_inputs`.
            view_cosines: Its second result.
        """
        output = self.network(position_maps, view_cosines) - self.mean_output
        with torch.autocast(output.device.type, enabled=False):
            return output if self.correctives is None else output + self.correctives(articulation)
