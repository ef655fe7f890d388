"""Similarity transforms: a rotation, a uniform scale and a translation."""

from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.camera import Camera


@dataclass(frozen=True, eq=False)
class Similarity:
    """A transform that rotates, then scales, then translates. The default is the identity."""

    rotation: Float[Tensor, "3 3"] = field(default_factory=lambda: torch.eye(3))
    scale: float = 1.0
    translation: Float[Tensor, "3"] = field(default_factory=lambda: torch.zeros(3))

    def __call__(self, points: Float[Tensor, "*n 3"]) -> Float[Tensor, "*n 3"]:
        """Apply the transform to `points`."""
        return self.scale * points @ self.rotation.T + self.translation

    def compose_with(self, other: Similarity) -> Similarity:
        """Return the transform that applies this one first and `other` second."""
        return Similarity(other.rotation @ self.rotation, other.scale * self.scale, other(self.translation))

    def invert(self) -> Similarity:
        """Return the inverse transform."""
        return Similarity(self.rotation.T, 1 / self.scale, -self.translation @ self.rotation / self.scale)

    def transform_camera(self, camera: Camera) -> Camera:
        """Return the camera whose image of the transformed scene equals `camera`'s image of the original scene."""
        world_to_camera = camera.world_to_camera.clone()
        world_to_camera[:3, :3] = rotation = camera.world_to_camera[:3, :3] @ self.rotation.T
        world_to_camera[:3, 3] = self.scale * camera.world_to_camera[:3, 3] - rotation @ self.translation
        return replace(camera, world_to_camera=world_to_camera)
