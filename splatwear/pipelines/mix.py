"""Swap outfits with AvatarMix: `splatwear mix`."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.serialization import is_avatar_file
from splatwear.editing.composition import compose_avatar
from splatwear.editing.gsreshape.settings import DEFAULT, PAPER, Reshaping
from splatwear.editing.quality import measure_neck_gap, needs_full_body_refinement
from splatwear.editing.skin_tone import ToneSource, measure_tone_difference
from splatwear.pipelines.import_avatar import import_avatar
from splatwear.reconstruction.body_fit.conversion import convert_body_model
from splatwear.reconstruction.sources import list_source_files, resolve_single_input
from splatwear.utils.errors import check_choice
from splatwear.utils.progress import get_logger

if TYPE_CHECKING:
    from splatwear.model_zoo.adapter import Variant

logger = get_logger(__name__)

# The refiners, in the order in which they are applied.
ALL_VARIANTS: "tuple[Variant, ...]" = ("seamfix", "fullbodyfix")
_VARIANTS_BY_REFINE_MODE = {"auto": ALL_VARIANTS, "none": (), "seam": ALL_VARIANTS[:1], "full": ALL_VARIANTS}
_SETTINGS_BY_RESHAPE_MODE = {"solve": DEFAULT, "offsets": None, "paper": PAPER}


def mix(
    user: Avatar | Path | str,
    model: Avatar | Path | str,
    skin_tone: ToneSource = "shared",
    reshape: Literal["solve", "offsets", "paper"] | Reshaping = "solve",
    refine: Literal["auto", "none", "seam", "full"] = "auto",
    seamfix: str | Path = "seamfix-compact",
    fullbodyfix: str | Path = "fullbodyfix-compact",
    backbone: str | None = None,
) -> Avatar:
    """Combine the user's head, body shape and skin tone with the model's outfit and pose.

    Args:
        user: Provides the identity. An avatar, an avatar file, or any input of `import_avatar`.
        model: Provides the outfit and the pose. It takes the same forms as `user`.
        skin_tone: Estimate the tone from the skin that is bare on both (`shared`), or from the user's `face`.
        reshape: `solve` preserves the garments' cut and prevents intersections. `offsets` is faster and ignores
            collisions. `paper` solves with the paper's settings, which is much slower. A `Reshaping` is used as given.
        refine: `seam` runs SeamFix, `full` runs SeamFix and then FullbodyFix, and `none` runs neither. `auto` runs
            SeamFix, and adds FullbodyFix if the clothes need it.
        seamfix: SeamFix's weights: a name from the zoo, a file, a directory, a run or a Hub repository.
        fullbodyfix: FullbodyFix's weights, in the same forms.
        backbone: A local copy of the adapters' backbone.

    Returns:
        The mixed avatar. Its `report` contains quality metrics such as `neck_gap_mm` and `skin_delta_e`.
    """
    check_choice("skin_tone", skin_tone, ("shared", "face"))
    if not isinstance(reshape, Reshaping):
        check_choice("reshape", reshape, _SETTINGS_BY_RESHAPE_MODE)
    check_choice("refine", refine, _VARIANTS_BY_REFINE_MODE)
    weights: dict[Variant, str | Path] = {"seamfix": seamfix, "fullbodyfix": fullbodyfix}
    variants = _VARIANTS_BY_REFINE_MODE[refine]
    refiner = None
    if variants:
        # Deferred because it imports diffusers, which takes seconds.
        from splatwear.model_zoo.avatar_refiner import AvatarRefiner

        refiner = AvatarRefiner({variant: weights[variant] for variant in variants}, backbone)
    user, model = _load_avatars(user, model)
    reshaping = reshape if isinstance(reshape, Reshaping) else _SETTINGS_BY_RESHAPE_MODE[reshape]
    mixed = compose_avatar(user, model, skin_tone, reshaping)
    if refine == "auto":
        needs_full_body, reason = needs_full_body_refinement(mixed.report)
        logger.info(f"Refining the {'whole body too' if needs_full_body else 'seam only'}: {reason}.")
        variants = _VARIANTS_BY_REFINE_MODE["full" if needs_full_body else "seam"]
    if refiner is not None:
        mixed = reduce(refiner, variants, mixed)
    metrics = {"neck_gap_mm": 1000 * measure_neck_gap(mixed)}
    if (tone_difference := measure_tone_difference(user, mixed, skin_tone)) is None:
        logger.warning("The skin tone was not changed, because the user or the model has no visible skin.")
    else:
        metrics["skin_delta_e"] = tone_difference
    return replace(mixed, report={name: round(value, 3) for name, value in (metrics | mixed.report).items()})


def _load_avatars(user: Avatar | Path | str, model: Avatar | Path | str) -> tuple[Avatar, Avatar]:
    """Load or import both inputs, and convert `user` to the body model of `model`."""
    # Importing is slow, so both inputs are validated first.
    for source in (user, model):
        if not isinstance(source, Avatar):
            list_source_files(resolve_single_input(Path(source)))
    user, model = (
        Avatar.load(source) if not isinstance(source, Avatar) and is_avatar_file(Path(source)) else source
        for source in (user, model)
    )
    # A scan is fitted with the body model of the avatar that it is mixed with.
    if not isinstance(user, Avatar):
        user = import_avatar(user, model.body.model if isinstance(model, Avatar) else None)
    if not isinstance(model, Avatar):
        model = import_avatar(model, user.body.model)
    return convert_body_model(user, model.body.model), model
