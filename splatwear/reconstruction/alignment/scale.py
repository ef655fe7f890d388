"""Decide whether the coordinates of a file are a length in a common unit."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.utils.errors import SplatwearError

# Normalization is exact up to the quantization of a file, whereas a person's size is 2 m to a millimeter by chance.
_NORMALIZATION_TOLERANCE = 5e-4
# The medians among adults. The size of a face is relative to that of the body model's template.
_MEDIAN_STATURE_METERS = 1.7
_MEDIAN_FACE_SCALE = 0.94
# The standard deviations of their logarithms, which include the error of a blurred face, and their correlation.
_LOG_STATURE_STD = 0.06
_LOG_FACE_SCALE_STD = 0.075
_SIZE_CORRELATION = 0.5
_MAX_Z_SCORE = 3.2


def is_normalized(points: Float[Tensor, "n 3"]) -> bool:
    """Return whether the longest side of the bounding box of `points`, or their bounding sphere, has size 1 or 2."""
    low, high = points.aminmax(dim=0)
    box_sizes = [(high - low).max(), (high - low).norm()]
    # A sphere counts only if it is centered on the origin, since that is where normalization puts it.
    is_centered = ((low + high).abs() < 0.5 * (high - low).max()).all()
    sizes = torch.stack([*box_sizes, 2 * points.norm(dim=1).max()] if is_centered else box_sizes[:1])
    return bool(((sizes[:, None] / torch.tensor([1.0, 2.0]) - 1).abs() < _NORMALIZATION_TOLERANCE).any())


def check_body_size(stature: float, face_scale: float) -> None:
    """Raise `SplatwearError` if the size of a face, alone or with a `stature` in meters, implies a wrong scale.

    `face_scale` is relative to the body model's template. Unlike a stature, it differs little between short and tall
    adults.
    """
    face_score = math.log(face_scale / _MEDIAN_FACE_SCALE) / _LOG_FACE_SCALE_STD
    stature_score = math.log(stature / _MEDIAN_STATURE_METERS) / _LOG_STATURE_STD
    size_score = (face_score + stature_score) / math.sqrt(2 + 2 * _SIZE_CORRELATION)
    if max(abs(face_score), abs(size_score)) > _MAX_Z_SCORE:
        raise SplatwearError(
            f"At the input's own scale, the person is {stature:.2f} m tall and the face is "
            f"{face_scale / _MEDIAN_FACE_SCALE:.0%} of the average size, which is implausible. "
            "Pass the person's height in meters to splatwear import --height."
        )
