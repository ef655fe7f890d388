"""A synthetic teacher with known ground truth, for evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.model_zoo.teachers.base import Teacher, TryOnInputs, paste_into_region
from splatwear.people.outfit import Fabric, Outfit, Pattern, Sleeves, random_outfit
from splatwear.utils.errors import SplatwearError
from splatwear.vton.flow_rectifier import warp_frame
from splatwear.vton.frame_sources import SyntheticFrameSource, SyntheticRenderer
from splatwear.vton.frames import Frame

_PATTERN_PERIOD_METERS = 0.06
_get_cached_renderer = lru_cache(1)(SyntheticRenderer)


class Known(Teacher):
    """Render a synthetic subject in another top, and degrade each training frame to mimic a 2D model's inconsistency.

    Held-out frames are the exact ground truth. The garment's photo is ignored.

    Args:
        outfit: Seed of the top's colors.
        pattern: The top's fabric pattern.
        sleeves: The top's sleeves. By default they are those of the subject's original top.
        warp: Root mean square of each frame's smooth random warp, as a fraction of the frame's height.
        flicker: Standard deviation of each frame's random brightness factor.
        seed: Seed of the warps and the brightness factors.
    """

    def __init__(
        self,
        outfit: int = 1,
        pattern: Pattern = "checks",
        sleeves: Sleeves | None = None,
        warp: float = 0.006,
        flicker: float = 0.03,
        seed: int = 0,
    ) -> None:
        self.outfit = outfit
        self.pattern = pattern
        self.sleeves = sleeves
        self.warp = warp
        self.flicker = flicker
        self.seed = seed

    def compute_key(self, inputs: TryOnInputs) -> object:
        """Return all settings."""
        return "known", self.outfit, self.pattern, self.sleeves, self.warp, self.flicker, self.seed

    def dress_frames(self, inputs: TryOnInputs, frames: Sequence[Frame], held_out: bool) -> list[Frame]:
        """Render the ground truth for `frames`, and degrade it unless they are `held_out`."""
        renderer = self.get_renderer(inputs)
        dressed = []
        for frame in frames:
            rgba = renderer.render_frame(frame)
            dressed.append(paste_into_region(frame, rgba if held_out else self.degrade_frame(frame, rgba)))
        return dressed

    def create_outfit(self, original: Outfit) -> Outfit:
        """Return the subject's `original` outfit with this teacher's top."""
        colors = random_outfit(self.outfit).upper_fabric
        fabric = Fabric(self.pattern, colors.ground, colors.ink, _PATTERN_PERIOD_METERS)
        return replace(original, upper_fabric=fabric, sleeves=self.sleeves or original.sleeves)

    def get_renderer(self, inputs: TryOnInputs) -> SyntheticRenderer:
        """Return the ground-truth renderer of the person in `inputs`, who must be a synthetic subject."""
        if not isinstance(inputs.frame_source, SyntheticFrameSource):
            raise SplatwearError("Only synthetic subjects have a ground truth. Omit --data.people.")
        original = inputs.frame_source.renderer
        return _get_cached_renderer(original.seed, self.create_outfit(original.outfit))

    def compute_injected_flow(self, frame: Frame) -> Float[Tensor, "2 h w"]:
        """Return the warp that is applied to `frame`, as x and y in pixels. It fades to zero at the region's border."""
        height = frame.rgba.shape[1]
        coarse = torch.randn(1, 2, 12, 9, generator=self._create_generator(frame))
        field = F.interpolate(coarse, frame.rgba.shape[1:], mode="bicubic")[0]
        fade_radius = max(1, round(1.5 * self.warp * height))
        coverage = F.avg_pool2d(frame.region, 2 * fade_radius + 1, 1, fade_radius)
        return self.warp * height * field / field.square().sum(0).mean().sqrt() * (2 * coverage - 1).clamp_min(0)

    def degrade_frame(self, frame: Frame, ground_truth: Float[Tensor, "4 h w"]) -> Float[Tensor, "4 h w"]:
        """Apply the warp and the brightness factor of `frame` to its RGBA `ground_truth`."""
        height, width = ground_truth.shape[1:]
        rgba = warp_frame(ground_truth, self.compute_injected_flow(frame), (0, 0, width, height))
        rgba[:3] *= 1 + self.flicker * torch.randn((), generator=self._create_generator(frame))
        return rgba.clamp(0, 1)

    def _create_generator(self, frame: Frame) -> torch.Generator:
        return torch.Generator().manual_seed(1_000_003 * self.seed + int(frame.number))
