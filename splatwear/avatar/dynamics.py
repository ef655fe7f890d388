"""A try-on's pose-dependent Gaussian offsets, as local linear bases that replace the deformer network at playback."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.gaussians.offsets import OFFSET_CHANNELS

_MAX_STANDARD_DEVIATIONS = 2.0


class Dynamics(NamedTuple):
    """Offsets at surface nodes, which are grouped into regions of equal size. The field names are stored keys.

    The offsets of a region are a linear combination of its own bases, with coefficients that depend on the pose.

    Args:
        mean: The mean of the training poses' flattened `Rig.compute_articulation`.
        encoder: The projection from a centered articulation to a pose code. See `encode_pose`.
        hidden: The weights of a fixed tanh layer on the pose code, with the biases in the last row.
        heads: The linear map from the features of `expand_pose_code` to the coefficient of each basis.
        bases: The offsets of each region's nodes, `OFFSET_CHANNELS` values per node, in the canonical pose's axes.
        nodes: The indices of the nodes that each Gaussian interpolates.
        shares: The interpolation weight of each of `nodes`.
    """

    mean: Float[Tensor, " entries"]
    encoder: Float[Tensor, "entries code"]
    hidden: Float[Tensor, "code_and_one units"]
    heads: Float[Tensor, "regions bases features"]
    bases: Float[Tensor, "regions bases values"]
    nodes: Int[Tensor, "n k"]
    shares: Float[Tensor, "n k"]

    def to(self, device: torch.device | str) -> Self:
        """Return the dynamics with all tensors on `device`."""
        return type(self)(*(tensor.to(device) for tensor in self))

    def compute_coefficients(self, articulation: Float[Tensor, "joints 3 4"]) -> Float[Tensor, "regions bases"]:
        """Return the coefficient of each basis for an `articulation` from `Rig.compute_articulation`."""
        code = encode_pose(articulation.to(self.mean).flatten(), self.mean, self.encoder)
        return self.heads @ expand_pose_code(code, self.hidden)

    def compute_offsets(self, coefficients: Float[Tensor, "regions bases"]) -> Float[Tensor, "channels n"]:
        """Combine the bases with `coefficients`, and return each Gaussian's offsets for `apply_offsets`."""
        node_offsets = (coefficients[:, None] @ self.bases).view(-1, OFFSET_CHANNELS)
        return F.embedding_bag(self.nodes, node_offsets, per_sample_weights=self.shares, mode="sum").T.contiguous()

    def check_shapes(self, gaussian_count: int) -> None:
        """Raise an error if the tensors are inconsistent with each other or with `gaussian_count`."""
        offsets = self.compute_offsets(self.compute_coefficients(torch.zeros_like(self.mean)))
        if offsets.shape != (OFFSET_CHANNELS, gaussian_count):
            raise ValueError(f"Avatar.dynamics must be for {gaussian_count} Gaussians, got {offsets.shape[1]}.")


def encode_pose(
    articulation: Float[Tensor, "*batch entries"],
    mean: Float[Tensor, " entries"],
    encoder: Float[Tensor, "entries code"],
) -> Float[Tensor, "*batch code"]:
    """Return the principal components of a flattened `articulation`, in standard deviations.

    They are clamped to [-2, 2], which keeps unseen poses near the training poses (AvatarVTON, Sec. IV-C). `mean` and
    `encoder` are as in `Dynamics`.
    """
    return ((articulation - mean) @ encoder).clamp(-_MAX_STANDARD_DEVIATIONS, _MAX_STANDARD_DEVIATIONS)


def expand_pose_code(
    code: Float[Tensor, "*batch code"], hidden: Float[Tensor, "code_and_one units"]
) -> Float[Tensor, "*batch f"]:
    """Concatenate `code` and the output of the tanh layer `hidden`, whose last row contains the biases."""
    return torch.cat([code, (code @ hidden[:-1] + hidden[-1]).tanh()], -1)
