"""Outfit parameters of synthetic subjects, which are independent of the wearer."""

from dataclasses import dataclass
from random import Random
from typing import Literal

from splatwear.people.colors import Rgb, jitter_color, parse_hex_colors
from splatwear.people.person import is_feminine

Neckline = Literal["crew", "v", "scoop", "collar", "turtle"]
Sleeves = Literal["none", "short", "long"]
Bottom = Literal["shorts", "trousers", "skirt", "dress", "coat"]
Pattern = Literal["plain", "stripes", "checks", "dots", "motif"]

_LIGHT_COLORS = parse_hex_colors("f4f2ec e9dfc8 bcd3e8 ecc3c6 c5d9c0 c9c9cc e6b94a cdbfe0")
_DARK_COLORS = parse_hex_colors("25345a 2a2a2e b8323a 2f6b4f 3c6fb4 7a2b43 cf6a35 24808a 6b7144 61478c")
_LOWER_GARMENT_COLORS = parse_hex_colors("2d3d5e 48648c 7793b5 2b2b30 55575d b7a37e 5d6243 684a36 d9d2c0")
_SHOE_COLORS = parse_hex_colors("efeeea 29282b 29282b 5e3c26 8d6239 2f3b5c 85878c 9c3030")
_SOLE_COLORS = parse_hex_colors("f0eee8 f0eee8 35302d b08d5c")
_NECKLINES: tuple[Neckline, ...] = ("crew", "v", "scoop", "collar", "turtle")
_SLEEVES: tuple[Sleeves, ...] = ("none", "short", "long")
_BOTTOMS: tuple[Bottom, ...] = ("shorts", "trousers", "skirt", "dress")
_PATTERNS: tuple[Pattern, ...] = ("plain", "stripes", "checks", "dots", "motif")


@dataclass(frozen=True)
class Fabric:
    """A two-color printed fabric.

    Args:
        pattern: The print. "motif" is a single off-center emblem, which appears only on the front of a top.
        ground: Base color, sRGB in [0, 1].
        ink: Print color, sRGB in [0, 1].
        repeat: Approximate period of the pattern, in meters.
    """

    pattern: Pattern
    ground: Rgb
    ink: Rgb
    repeat: float


@dataclass(frozen=True)
class Outfit:
    """Garments and shoes that fit any body shape.

    Args:
        neckline: Style of the top's neck.
        sleeves: Length of the top's sleeves.
        bottom: The garment below the waist. "dress" continues the top, and "coat" continues it over trousers.
        upper_fabric: Fabric of the top, and of a whole dress or coat.
        lower_fabric: Fabric of the shorts, trousers or skirt. A dress does not use it.
        shoes: Shoe color, sRGB in [0, 1].
        soles: Color of the soles and laces, sRGB in [0, 1].
        tucked: Whether the top is tucked into shorts or trousers. It is always tucked into a skirt.
        looseness: From 0 (tight) to 1.
        length: Hem length, from 0 (short) to 1.
        neck_depth: Depth of the neckline, from 0 (high) to 1.
        grain: Random seed of the wrinkles and the motif.
    """

    neckline: Neckline
    sleeves: Sleeves
    bottom: Bottom
    upper_fabric: Fabric
    lower_fabric: Fabric
    shoes: Rgb
    soles: Rgb
    tucked: bool
    looseness: float
    length: float
    neck_depth: float
    grain: int

    @property
    def has_skirt(self) -> bool:
        """Whether `bottom` is a skirt or a dress."""
        return self.bottom in ("skirt", "dress")


def random_outfit(seed: int) -> Outfit:
    """Sample an outfit from `seed`, in a style that matches `random_person(seed)`. It is never a coat."""
    rng = Random(f"outfit {seed}")
    feminine = is_feminine(seed)
    neckline = rng.choices(_NECKLINES, (2, 3, 3, 2, 1.5) if feminine else (4, 2, 0.5, 4, 1.5))[0]
    bottom = rng.choices(_BOTTOMS, (1, 3, 3, 3) if feminine else (1, 3, 0, 0))[0]
    sleeveless_weight = 0 if neckline in ("collar", "turtle") else 3 if feminine else 1
    pattern_weights = (4, 2, 4 if neckline == "collar" else 1, 2 * feminine, 3 * (neckline != "collar"))
    upper_fabric = _sample_fabric(rng, pattern_weights)
    lower_color = jitter_color(rng.choice(_LOWER_GARMENT_COLORS), rng, 0.03)
    unprinted_fabric = Fabric("plain", lower_color, upper_fabric.ink, upper_fabric.repeat)
    has_printed_skirt = bottom == "skirt" and upper_fabric.pattern in ("plain", "motif")
    return Outfit(
        neckline=neckline,
        sleeves=rng.choices(_SLEEVES, (sleeveless_weight, 1 if neckline == "turtle" else 4, 4))[0],
        bottom=bottom,
        upper_fabric=upper_fabric,
        lower_fabric=_sample_fabric(rng, (2, 1, 2, 2, 0)) if has_printed_skirt else unprinted_fabric,
        shoes=rng.choice(_SHOE_COLORS),
        soles=rng.choice(_SOLE_COLORS),
        tucked=rng.random() < 0.3,
        looseness=rng.random(),
        length=rng.random(),
        neck_depth=rng.random(),
        grain=rng.getrandbits(31),
    )


def _sample_fabric(rng: Random, pattern_weights: tuple[int, ...]) -> Fabric:
    """Sample a fabric with one light and one dark color. `pattern_weights` are in the order of `_PATTERNS`."""
    base_color, print_color = rng.sample([rng.choice(_LIGHT_COLORS), rng.choice(_DARK_COLORS)], 2)
    return Fabric(
        pattern=rng.choices(_PATTERNS, pattern_weights)[0],
        ground=jitter_color(base_color, rng, 0.04),
        ink=jitter_color(print_color, rng, 0.04),
        repeat=rng.uniform(0.03, 0.075),
    )
