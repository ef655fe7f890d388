"""Map the class names of any human parser to the categories of part labels."""

import re
from enum import IntEnum

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.utils.errors import SplatwearError


class Category(IntEnum):
    """What a parser decides. The fitted body then divides skin into its parts."""

    SKIN = 0
    HAIR = 1
    UPPER_GARMENT = 2
    LOWER_GARMENT = 3
    SHOES = 4
    OBJECT = 5


# Patterns of whole words in the singular. The first match wins, so a garment takes precedence over the body part that
# qualifies it, as in "leg warmer". "Upper" and "lower" alone decide nothing, since they also qualify lips and limbs.
_CLASS_PATTERNS = (
    (Category.HAIR, r"hair|hat|cap|headwear|headband|head covering|helmet|beard"),
    (Category.OBJECT, r"(hand)?bag|backpack|purse|wallet|umbrella"),
    (Category.SHOES, r"shoe|boot|sock|footwear|sneaker|sandal|heel|slipper|loafer"),
    (
        Category.LOWER_GARMENT,
        r"lower ?(body )?(cloth(e|ing)?|garment)|lower$|bottom|pant|trouser|jean|skirt|shorts|belt|tights|legging"
        r"|stocking|leg warmer",
    ),
    (
        Category.UPPER_GARMENT,
        r"upper ?(body )?(cloth(e|ing)?|garment)|upper$|top|(t|sweat)?shirt|blouse|coat|jacket|blazer|dress|scarf"
        r"|jumpsuit|romper|sweater|cardigan|hoodie|hood|vest|cape|glove|tie|outer(wear)?|sleeve|collar|lapel",
    ),
    (
        Category.SKIN,
        r"skin|face|head|neck|torso|(fore)?arm|hand|leg|thigh|foot|feet|lip|mouth|teeth|tongue|nose|ear|eye"
        r"|(eye)?brow|(sun|eye)?glass",
    ),
)
_FEET_PATTERN = r"\b(foot|feet)\b"
_REQUIRED_CATEGORIES = (Category.SKIN, Category.HAIR, Category.UPPER_GARMENT, Category.LOWER_GARMENT)


def classify_parser_classes(class_names: list[str]) -> list[Category | None]:
    """Return the category of each of a parser's `class_names`, or None for the background and for accessories.

    Feet are bare skin if the parser has a class for shoes, and are shoes otherwise.
    """
    names = [_normalize_class_name(name) for name in class_names]
    categories = [
        next((category for category, pattern in _CLASS_PATTERNS if re.search(rf"\b({pattern})(e?s)?\b", name)), None)
        for name in names
    ]
    if Category.SHOES in categories:
        return categories
    return [
        Category.SHOES if re.search(_FEET_PATTERN, name) else category
        for name, category in zip(names, categories, strict=True)
    ]


def map_parser_classes(class_names: list[str], parser_name: str) -> Float[Tensor, "categories classes"]:
    """Return a 0/1 matrix with a row per `Category` and a column per name in `class_names`.

    Raises:
        SplatwearError: If skin, hair or a garment has no class. The message includes `parser_name`.
    """
    categories = classify_parser_classes(class_names)
    if missing := [name.name.lower().replace("_", " ") for name in _REQUIRED_CATEGORIES if name not in categories]:
        raise SplatwearError(
            f"{parser_name} has no class for {', '.join(missing)}. Pass --parser a model that segments clothed people."
        )
    return torch.tensor([[category is row for category in categories] for row in Category]).float()


def _normalize_class_name(name: str) -> str:
    """Return `name` as lowercase words with single spaces, splitting camel case and dropping punctuation."""
    return " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
