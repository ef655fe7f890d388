"""The methods that are scored on a swap: the final avatar, the paper's refined 2D images, and the ablations."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple

import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.editing.composition import compose_avatar
from splatwear.editing.portrait import feather_mask
from splatwear.evaluation.avatarmix.scene import SwapScene, TurntableRenderer
from splatwear.evaluation.frames import EvaluationFrame
from splatwear.metrics.crops import CropBox
from splatwear.model_zoo.adapter import Variant
from splatwear.model_zoo.avatar_refiner import AvatarRefiner
from splatwear.model_zoo.inference import InferenceRefiner
from splatwear.pipelines.mix import ALL_VARIANTS

# `composed` is the swap before refinement, and `final` has both refiners' output fitted into its Gaussians.
# `no_gsreshape` and `no_skin_tone` are `composed` without that step, and `model` is the unchanged input.
AvatarKind = Literal["final", "composed", "no_gsreshape", "no_skin_tone", "model"]

_PORTRAIT_MARGIN_FRACTION = 0.12
_FULL_BODY_MARGIN_FRACTION = 0.01


class AblationSpec(NamedTuple):
    """How one method's images are produced.

    Args:
        label: The display name.
        avatar_kind: The avatar that is rendered.
        refiners: The refiners that are applied to each rendered image, in order.
        against: Name of the method that this one is compared with.
    """

    label: str
    avatar_kind: AvatarKind
    refiners: tuple[Variant, ...] = ()
    against: str | None = "refined"

    @property
    def is_refined(self) -> bool:
        """Whether the images depend on a refiner's weights."""
        return bool(self.refiners) or self.avatar_kind == "final"


ABLATIONS = {
    "avatar": AblationSpec("Final 3D avatar", "final"),
    "refined": AblationSpec("Refined 2D images", "composed", ALL_VARIANTS, against=None),
    "no_gsreshape": AblationSpec("2D, no GSReshape", "no_gsreshape", ALL_VARIANTS),
    "no_skin_tone": AblationSpec("2D, no skin tone", "no_skin_tone", ALL_VARIANTS),
    "no_seamfix": AblationSpec("2D, no SeamFix", "composed", ("fullbodyfix",)),
    "no_fullbodyfix": AblationSpec("2D, no FullbodyFix", "composed", ("seamfix",)),
    "unrefined": AblationSpec("3D, neither refiner", "composed"),
    "model": AblationSpec("The model, unchanged", "model"),
}


class SwapVariants:
    """Renders the methods in `ABLATIONS` for the swap in `scene`, with `refiner`. Each avatar is built only once."""

    def __init__(self, scene: SwapScene, refiner: AvatarRefiner) -> None:
        self._scene = scene
        self._refiner = refiner
        self._renderers: dict[AvatarKind, TurntableRenderer] = {}

    def get_renderer(self, kind: AvatarKind) -> TurntableRenderer:
        """Return the renderer of the avatar of this `kind`, which is built on the first call."""
        if kind not in self._renderers:
            self._renderers[kind] = TurntableRenderer(self._build_avatar(kind), self._scene.cameras)
        return self._renderers[kind]

    def render_frames(self, method_names: Sequence[str], yaw: int) -> dict[str, EvaluationFrame]:
        """Return the frame of each of `method_names` at `yaw` degrees. Steps common to several methods run once."""
        specs = {name: ABLATIONS[name] for name in method_names}
        # By the avatar and the refiners that have been applied so far.
        frames: dict[tuple[AvatarKind, tuple[Variant, ...]], EvaluationFrame] = {}
        seam_masks = {}
        for kind in dict.fromkeys(spec.avatar_kind for spec in specs.values()):
            frames[kind, ()], seam_masks[kind] = self.get_renderer(kind)(yaw)
        # The refiners are the outer loop, because they share a backbone that has one adapter merged at a time.
        for variant in ALL_VARIANTS:
            input_keys = {
                (spec.avatar_kind, spec.refiners[: spec.refiners.index(variant)])
                for spec in specs.values()
                if variant in spec.refiners
            }
            if not input_keys:
                continue
            refiner = self._refiner.select_refiner(variant)
            width, height = self._refiner.get_adapter(variant).size
            for kind, applied in input_keys:
                frame = frames[kind, applied]
                if variant == "seamfix":
                    box = CropBox.from_mask(frame.region, _PORTRAIT_MARGIN_FRACTION, 1)
                    mask = seam_masks[kind]
                else:
                    box = CropBox.from_mask(frame.person, _FULL_BODY_MARGIN_FRACTION, width / height)
                    mask = frame.person
                frames[kind, (*applied, variant)] = frame.replace_rgb(_refine_region(frame.rgb, box, mask, refiner))
        return {name: frames[spec.avatar_kind, spec.refiners] for name, spec in specs.items()}

    def _build_avatar(self, kind: AvatarKind) -> Avatar:
        user, model = self._scene.user, self._scene.model
        if kind == "model":
            return model
        if kind == "final":
            return reduce(self._refiner, ALL_VARIANTS, self.get_renderer("composed").avatar)
        return compose_avatar(user, model, None if kind == "no_skin_tone" else "shared", refit=kind != "no_gsreshape")


def _refine_region(
    rgb: Float[Tensor, "3 h w"], box: CropBox, mask: Bool[Tensor, "1 h w"], refiner: InferenceRefiner
) -> Float[Tensor, "3 h w"]:
    """Crop `rgb` to `box`, refine it, and blend it back inside `mask` dilated by one pixel (AvatarMix, B.2)."""
    crop = box.crop(rgb)
    dilated_mask = F.max_pool2d(box.crop(mask.float()), 3, 1, 1) > 0
    correction = (refiner.refine_at_trained_size(crop) - crop) * feather_mask(dilated_mask)
    return rgb + box.uncrop(correction, *rgb.shape[1:])
