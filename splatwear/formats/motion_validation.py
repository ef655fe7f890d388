"""Checks that apply to every motion file format."""

from pathlib import Path

from jaxtyping import Float
from torch import Tensor

from splatwear.utils.errors import SplatwearError

MAX_FRAMES = 50_000


def check_frame_count(source: Path | str, count: int) -> None:
    """Raise a `SplatwearError` that names `source` unless `count` is in [1, MAX_FRAMES]."""
    if count < 1:
        raise SplatwearError(f"{source} has no frames. Export it again.")
    if count > MAX_FRAMES:
        raise SplatwearError(f"{source} has {count:,} frames, but the limit is {MAX_FRAMES:,}. Split it into parts.")


def check_frame_values(path: Path, values: Float[Tensor, "frames values"]) -> None:
    """Raise a `SplatwearError` that names `path` and the first invalid frame if `values` contains NaN or infinity."""
    invalid_frames = (~values.isfinite()).any(1).nonzero()[:, 0].tolist()
    if invalid_frames:
        others = f" and {len(invalid_frames) - 1} more" if invalid_frames[1:] else ""
        raise SplatwearError(
            f"{path} has NaN or infinite values in frame {invalid_frames[0]}{others}. Fix or remove those frames."
        )
