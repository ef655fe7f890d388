"""The garment template: an avatar whose Gaussians are split into a trainable and a fixed range."""

from typing import NamedTuple, Self

from splatwear.avatar.avatar import Avatar


class GarmentTemplate(NamedTuple):
    """A dressed avatar whose new Gaussians come first.

    Args:
        avatar: The avatar, in the canonical pose.
        trainable_count: Number of leading Gaussians that the try-on created. The rest are the person's original ones.
    """

    avatar: Avatar
    trainable_count: int

    @classmethod
    def from_avatar(cls, avatar: Avatar) -> Self:
        """Create a template in which every Gaussian of `avatar` is trainable."""
        return cls(avatar, len(avatar.gaussians))
