"""Per-Gaussian offsets, packed into one channel-first tensor."""

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians

# The number of channels of each kind of offset. Zero offsets leave a Gaussian unchanged.
OFFSET_SIZES = (
    3,  # Translation, in meters.
    3,  # Logarithm of the scale factor.
    4,  # Rotation in the Gaussian's own frame, as a wxyz quaternion minus the identity.
    1,  # Added to the opacity.
    3,  # Added to the color.
    1,  # Color gain minus 1.
)
OFFSET_CHANNELS = sum(OFFSET_SIZES)


def multiply_quats(a: Float[Tensor, "4 n"], b: Float[Tensor, "4 n"]) -> Float[Tensor, "4 n"]:
    """Return the product `a * b` of wxyz quaternions. They are channel-first, so each term reads contiguous memory."""
    (aw, ax, ay, az), (bw, bx, by, bz) = a, b
    return torch.stack(
        [
            aw * bw - ax * bx - ay * by - az * bz,
            aw * bx + ax * bw + ay * bz - az * by,
            aw * by - ax * bz + ay * bw + az * bx,
            aw * bz + ax * by - ay * bx + az * bw,
        ]
    )


def apply_offsets(gaussians: Gaussians, offsets: Float[Tensor, "channels n"]) -> Gaussians:
    """Apply `offsets`, laid out as in `OFFSET_SIZES`, to `gaussians`.

    Opacities and colors are clamped to [0, 1] with a straight-through gradient, so that saturated values can recover.
    """
    translations, log_scales, rotations, opacities, colors, gains = offsets.split(OFFSET_SIZES)
    return Gaussians(
        gaussians.means + translations.T,
        gaussians.quats + multiply_quats(gaussians.quats.T, rotations).T,
        gaussians.scales * log_scales.exp().T,
        _clamp_straight_through(gaussians.opacities + opacities[0]),
        _clamp_straight_through((gaussians.colors + colors.T) * (1 + gains.T)),
    )


def _clamp_straight_through(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Clamp `values` to [0, 1], with the gradient of the identity."""
    return values.detach().clamp(0, 1) + (values - values.detach()) if values.requires_grad else values.clamp(0, 1)
