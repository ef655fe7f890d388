"""Animatable Gaussians' pose projection, which AvatarVTON uses for unseen poses (Sec. IV-C)."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.dynamics import encode_pose

_COMPONENT_COUNT = 20


class PosePca(NamedTuple):
    """The principal components of the training poses' position maps, expressed in terms of the joint transforms.

    Args:
        mean: Mean of the flattened articulations (see `Rig.compute_articulation`).
        encoder: Maps a centered articulation to its code, in standard deviations.
        decoder: Maps a code to a centered articulation.
    """

    mean: Float[Tensor, " entries"]
    encoder: Float[Tensor, "entries code"]
    decoder: Float[Tensor, "code entries"]

    @classmethod
    def fit(
        cls, poses: Float[Tensor, "poses entries"], points: Float[Tensor, "n 3"], weights: Float[Tensor, "n joints"]
    ) -> Self:
        """Compute the PCA without rendering position maps.

        A position map is linear in the joint transforms, so the inner product of two maps needs only a small matrix.

        Args:
            poses: The flattened training articulations.
            points: Surface points in the canonical pose, in meters.
            weights: Skinning weights of `points`.
        """
        basis = (weights[:, :, None] * F.pad(points, (0, 1), value=1)[:, None]).flatten(1).double()
        metric = (basis.T @ basis / len(points)).view(-1, 4, weights.shape[1], 4)
        mean = poses.mean(0)
        centered = (poses - mean).double()
        weighted = torch.einsum("pjak,jklm->plam", centered.view(len(poses), -1, 3, 4), metric).flatten(1)
        variances, eigenvectors = torch.linalg.eigh(weighted @ centered.T / len(poses))
        is_nonzero = variances[-_COMPONENT_COUNT:] > 1e-8
        coefficients = eigenvectors[:, -_COMPONENT_COUNT:] * is_nonzero / len(poses) ** 0.5
        encoder = weighted.T @ coefficients / variances[-_COMPONENT_COUNT:].clamp_min(1e-8)
        return cls(mean, encoder.float(), (coefficients.T @ centered).float())

    def project(self, articulation: Float[Tensor, "joints 3 4"]) -> Float[Tensor, "joints 3 4"]:
        """Project `articulation` onto the principal components, clamped to near the training poses."""
        mean, encoder, decoder = (tensor.to(articulation.device) for tensor in self)
        return (mean + encode_pose(articulation.flatten(), mean, encoder) @ decoder).view_as(articulation)
