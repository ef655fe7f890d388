"""Body shape and appearance parameters of synthetic subjects, which are independent of the outfit."""

from dataclasses import dataclass
from random import Random
from typing import Literal

from splatwear.body.anny_body import SHAPE_NAMES
from splatwear.people.colors import Rgb, jitter_color, mix_colors, parse_hex_colors

HairStyle = Literal["bald", "cropped", "short", "afro", "bob", "long", "bun", "ponytail"]

# From lightest to darkest.
_SKIN_COLORS = parse_hex_colors("f3cfb6 ebbf9f dfac88 cb966e b07a54 966444 7a4f36 5e3d2c")
_DARK_HAIR_COLORS = parse_hex_colors("25201f 30251f 412f24")
_LIGHT_HAIR_COLORS = parse_hex_colors("553a26 74502f 8f4a26 ab844f d0b07a")
_GRAY_HAIR_COLORS = parse_hex_colors("7d7975 aba7a1")
_DARK_EYE_COLORS = parse_hex_colors("3a2315 54331b")
_LIGHT_EYE_COLORS = parse_hex_colors("76602f 5a7350 56789a 75858c")
_FEMININE_STYLE_WEIGHTS: dict[HairStyle, int] = {"short": 1, "afro": 3, "bob": 4, "long": 5, "bun": 3, "ponytail": 3}
_MASCULINE_STYLE_WEIGHTS: dict[HairStyle, int] = {"bald": 3, "cropped": 5, "short": 10, "afro": 2, "bob": 1, "bun": 1}
_FACE_SHAPE_PREFIXES = ("head", "forehead", "cheek", "chin", "nose", "mouth", "eye", "ear")


@dataclass(frozen=True)
class Person:
    """An adult's body shape and appearance.

    Args:
        shape: Anny's shape coefficients, in the order of `SHAPE_NAMES`.
        skin: Skin color, sRGB in [0, 1].
        eyes: Iris color, sRGB in [0, 1].
        hair: Hair color, sRGB in [0, 1].
        hair_style: Shape of the hair.
        hair_volume: Thickness of the hair, from 0 to 1. It also varies the length of hanging styles.
        brow_weight: Thickness of the eyebrows, from 0 to 1.
        beard: Opacity of the beard, from 0 (none) to 1.
        lip_color: Intensity of the lip and eyelash color, from 0 to 1.
        grain: Random seed of the fine detail of skin and hair.
    """

    shape: tuple[float, ...]
    skin: Rgb
    eyes: Rgb
    hair: Rgb
    hair_style: HairStyle
    hair_volume: float
    brow_weight: float
    beard: float
    lip_color: float
    grain: int


def is_feminine(seed: int) -> bool:
    """Sample the only random choice that `random_person(seed)` and `random_outfit(seed)` have in common."""
    return Random(f"femininity {seed}").random() < 0.5


def random_person(seed: int) -> Person:
    """Sample an adult's body shape and appearance from `seed`."""
    rng = Random(f"person {seed}")
    feminine = is_feminine(seed)
    skin_darkness = rng.random()
    shape = _sample_shape(rng, feminine, skin_darkness)
    color_index, fraction = divmod(skin_darkness * (len(_SKIN_COLORS) - 1), 1)
    skin_color = mix_colors(_SKIN_COLORS[int(color_index)], _SKIN_COLORS[int(color_index) + 1], fraction)
    has_light_features = rng.random() > skin_darkness * 1.7
    has_gray_hair = shape["age"] > 1 and rng.random() < 0.5
    natural_hair_colors = _LIGHT_HAIR_COLORS if has_light_features else _DARK_HAIR_COLORS
    styles = _FEMININE_STYLE_WEIGHTS if feminine else _MASCULINE_STYLE_WEIGHTS
    style_weights = [weight * (2 * skin_darkness if style == "afro" else 1) for style, weight in styles.items()]
    return Person(
        shape=tuple(shape.values()),
        skin=jitter_color(skin_color, rng, 0.012),
        eyes=rng.choice(_LIGHT_EYE_COLORS if has_light_features else _DARK_EYE_COLORS),
        hair=jitter_color(rng.choice(_GRAY_HAIR_COLORS if has_gray_hair else natural_hair_colors), rng, 0.01),
        hair_style=rng.choices(list(styles), style_weights)[0],
        hair_volume=rng.random(),
        brow_weight=rng.uniform(0, 0.5) if feminine else rng.uniform(0.4, 1),
        beard=0.0 if feminine or rng.random() < 0.4 else rng.uniform(0.2, 1),
        lip_color=rng.uniform(0.4, 1) if feminine else rng.uniform(0, 0.3),
        grain=rng.getrandbits(31),
    )


def _sample_shape(rng: Random, feminine: bool, skin_darkness: float) -> dict[str, float]:
    """Sample Anny's shape coefficients by name, in the order of `SHAPE_NAMES`."""
    scales = {name: 0.9 if name.startswith(_FACE_SHAPE_PREFIXES) else 0.4 for name in SHAPE_NAMES}
    shape = {name: rng.triangular(-1.6, 1.6) * scale for name, scale in scales.items()}
    return shape | {
        "femininity": rng.uniform(1.2, 1.7) if feminine else rng.uniform(-1.4, -0.8),
        "age": rng.uniform(-0.5, 1.6),
        "muscle": rng.uniform(-1, 0.4 if feminine else 1),
        "weight": rng.triangular(-1.3, 2.3, 0),
        "height": rng.triangular(-1.3, 1.3) + (-0.5 if feminine else -1),
        "bust": rng.uniform(-0.6, 0.8) if feminine else -0.3,
        "african": skin_darkness * 1.6 - 0.7 + rng.uniform(-0.4, 0.4),
        "asian": rng.uniform(-0.8, 1) * (1 - skin_darkness),
        "stomach-pregnant": rng.uniform(-0.2, 0.4),
        "mouth-angles-up": rng.uniform(0.4, 1.8),
        "neck-height": rng.uniform(-0.2, 1),
        "neck-circ": rng.uniform(-0.6, 0.4) - 0.5 * feminine,
        "chin-width": rng.uniform(-1, 1) - 0.5 * feminine,
        "head-age": rng.uniform(-0.2, 1.2),
        "eye-scale": rng.uniform(0, 1.2),
    }
