"""The settings that trade an import's time for its sharpness."""

from dataclasses import dataclass
from typing import Literal

from splatwear.utils.errors import check_choice, check_range

Quality = Literal["draft", "standard", "high"]


@dataclass(frozen=True)
class Detail:
    """The density and the optimization length of an avatar's Gaussians.

    Args:
        spacing: Distance between surface samples on the body, in meters. It is divided by 2 on the head and collar,
            and by 3.5 on the face.
        steps: Number of optimization steps, each against one view.
        max_gaussians: The samples of a mesh are subdivided where its texture has detail, up to this total, and are
            optimized against close views. With None, or with photos, each sample gets one Gaussian.
    """

    spacing: float = 0.005
    steps: int = 160
    max_gaussians: int | None = None

    def __post_init__(self) -> None:
        check_range("spacing", self.spacing, 0.002, 0.03)
        check_range("steps", self.steps, 0, 100_000)
        if self.max_gaussians is not None:
            check_range("max_gaussians", self.max_gaussians, 1000, 4_000_000)


# Completion adds up to 90,000 Gaussians.
_DETAIL_BY_QUALITY: dict[str, Detail] = {
    "draft": Detail(0.007, 54, 150_000),
    "standard": Detail(0.005, 81, 540_000),
    "high": Detail(0.004, 162, 1_500_000),
}


def get_detail(quality: Quality) -> Detail:
    """Return the settings of the preset `quality`, or raise `SplatwearError` if there is no such preset."""
    check_choice("quality", quality, tuple(_DETAIL_BY_QUALITY))
    return _DETAIL_BY_QUALITY[quality]
