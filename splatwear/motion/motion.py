"""A motion that has been retargeted to one avatar."""

from dataclasses import dataclass, replace
from typing import Self

import roma
import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Motion:
    """A sequence of poses for the body that the motion was retargeted to.

    Args:
        poses: Each frame's `BodyParameters.pose`: parent-relative axis-angle rotations, in radians.
        translations: Each frame's `BodyParameters.translation`, in meters.
        fps: Frames per second.
    """

    poses: Float[Tensor, "frames joints 3"]
    translations: Float[Tensor, "frames 3"]
    fps: float

    def __len__(self) -> int:
        return len(self.poses)

    def resampled(self, fps: float) -> Self:
        """Return the motion at `fps` frames per second, with the same duration.

        Rotations are interpolated along the shortest arc, so that no joint spins between frames.
        """
        frame_count = max(1, round(len(self) * fps / self.fps))
        source_positions = torch.arange(frame_count, dtype=torch.float64) * self.fps / fps
        previous_indices = source_positions.long().clamp_max(len(self) - 1)
        next_indices = (previous_indices + 1).clamp_max(len(self) - 1)
        fractions = source_positions.frac().float()[:, None]
        start_poses = self.poses[previous_indices]
        relative_rotations = roma.rotvec_composition([-start_poses, self.poses[next_indices]])
        poses = roma.rotvec_composition([start_poses, fractions[..., None] * relative_rotations])
        translations = self.translations[previous_indices].lerp(self.translations[next_indices], fractions)
        return type(self)(poses, translations, fps)

    def heading(self) -> float:
        """Return the camera yaw, in degrees, from which the performer is seen from the front on average."""
        pelvis_x_axes = roma.rotvec_to_rotmat(self.poses[:, 0])[..., 0]
        # The mean vanishes over a full rotation, so the first frame breaks the tie.
        x, _, z = pelvis_x_axes.mean(0) + 0.1 * pelvis_x_axes[0]
        return float(torch.atan2(-z, x).rad2deg())

    def in_place(self) -> Self:
        """Return the motion with its horizontal translation fixed to that of the first frame."""
        return replace(self, translations=self.translations.where(torch.arange(3) == 1, self.translations[0]))
