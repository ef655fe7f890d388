"""Mapping the class names of published human parsers to categories."""

import pytest

from splatwear import SplatwearError
from splatwear.reconstruction.segmentation.parser_classes import Category, classify_parser_classes, map_parser_classes

SKIN, HAIR, UPPER, LOWER, SHOES, OBJECT = Category
LIMBS = "Left-arm, Right-arm, Left-leg, Right-leg"
# Every class of each label set, by its expected category.
LABEL_SETS = {
    "atr": {
        None: "Background",
        SKIN: f"Sunglasses, Face, {LIMBS}",
        HAIR: "Hat, Hair",
        UPPER: "Upper-clothes, Dress, Scarf",
        LOWER: "Skirt, Pants, Belt",
        SHOES: "Left-shoe, Right-shoe",
        OBJECT: "Bag",
    },
    "lip": {
        None: "Background",
        SKIN: f"Sunglasses, Face, {LIMBS}",
        HAIR: "Hat, Hair",
        UPPER: "Glove, Upper-clothes, Dress, Coat, Jumpsuits, Scarf",
        LOWER: "Pants, Skirt",
        SHOES: "Socks, Left-shoe, Right-shoe",
    },
    "cihp": {
        None: "Background",
        SKIN: f"Sunglasses, Torso-skin, Face, {LIMBS}",
        HAIR: "Hat, Hair",
        UPPER: "Glove, UpperClothes, Dress, Coat, Scarf",
        LOWER: "Pants, Skirt",
        SHOES: "Socks, Left-shoe, Right-shoe",
    },
    "ccihp": {
        None: "background, facemask, others",
        SKIN: f"sunglasses, torso-skin, face, {LIMBS.lower()}",
        HAIR: "hat, hair",
        UPPER: "glove, upperclothes, coat, scarf",
        LOWER: "pants, skirt",
        SHOES: "socks, left-shoe, right-shoe",
        OBJECT: "bag",
    },
    "vip": {
        None: "background",
        SKIN: f"sun-glasses, torso-skin, face, {LIMBS.lower()}",
        HAIR: "hat, hair",
        UPPER: "gloves, upper-clothes, dress, coat, scarf",
        LOWER: "pants, skirt",
        SHOES: "socks, left-shoe, right-shoe",
    },
    "fashn": {
        None: "background, jewelry",
        SKIN: "face, glasses, arms, hands, legs, torso",
        HAIR: "hair, hat",
        UPPER: "top, dress, scarf",
        LOWER: "skirt, pants, belt",
        SHOES: "feet",
        OBJECT: "bag",
    },
    "sapiens": {
        None: "Background, Apparel",
        SKIN: "Eyeglass, Face_Neck, Torso, Lower_Lip, Upper_Lip, Lower_Teeth, Upper_Teeth, Tongue, "
        "Left_Foot, Left_Hand, Left_Lower_Arm, Left_Lower_Leg, Left_Upper_Arm, Left_Upper_Leg, "
        "Right_Foot, Right_Hand, Right_Lower_Arm, Right_Lower_Leg, Right_Upper_Arm, Right_Upper_Leg",
        HAIR: "Hair",
        UPPER: "Upper_Clothing",
        LOWER: "Lower_Clothing",
        SHOES: "Left_Shoe, Left_Sock, Right_Shoe, Right_Sock",
    },
}


@pytest.mark.parametrize("label_set", LABEL_SETS)
def test_every_class_of_published_label_set_gets_its_category(label_set):
    expected = {name: category for category, names in LABEL_SETS[label_set].items() for name in names.split(", ")}
    assert dict(zip(expected, classify_parser_classes(list(expected)), strict=True)) == expected
    columns = map_parser_classes(list(expected), label_set).T
    assert [int(column.argmax()) if column.any() else None for column in columns] == list(expected.values())


def test_garment_takes_precedence_over_word_that_qualifies_it():
    expected = {"leg warmer": LOWER, "top, t-shirt, sweatshirt": UPPER, "cape": UPPER, "short sleeve top": UPPER}
    assert classify_parser_classes(list(expected)) == list(expected.values())


@pytest.mark.parametrize(
    ("class_names", "missing"),
    [
        (["road", "car", "laptop", "chair"], "skin, hair, upper garment, lower garment"),
        (
            ["Head", "Torso", "Upper Arms", "Lower Arms", "Upper Legs", "Lower Legs"],
            "hair, upper garment, lower garment",
        ),
    ],
    ids=["scene", "pascal"],
)
def test_map_parser_classes_rejects_model_without_clothing_classes(class_names, missing):
    with pytest.raises(SplatwearError, match=f"parser has no class for {missing}. Pass --parser"):
        map_parser_classes(class_names, "parser")
