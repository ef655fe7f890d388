"""Separating a garment from the background of its product photo."""

import pytest
import torch
from PIL import ExifTags, Image, ImageDraw
from torchvision.transforms.functional import to_tensor

from splatwear import SplatwearError
from splatwear.garments.garment_parser import parse_garment
from tests.fixtures.garments import RED, compute_color_mask, create_shirt_photo, save_garment
from tests.fixtures.overlap import compute_iou


def draw_white_logo(canvas):
    canvas.ellipse([205, 170, 265, 230], "white")


def draw_white_stripes(canvas):
    for top in range(130, 400, 60):
        canvas.rectangle([0, top, 384, top + 24], "white")


def draw_white_placket(canvas):
    canvas.rectangle([184, 0, 200, 512], "white")


@pytest.mark.parametrize(("color", "background"), [(RED, "white"), ((251, 251, 251), "#f2f2f2"), (RED, "#303840")])
def test_foreground_mask_matches_garment_on_uniform_background(tmp_path, color, background):
    expected = compute_color_mask(to_tensor(create_shirt_photo().resize((768, 1024))), RED)
    image = create_shirt_photo(color=color, background=background)
    actual = save_garment(tmp_path, image, name="front.jpg", quality=95).photos[0][3]
    assert compute_iou(actual, expected) > 0.95


def test_photo_is_rotated_by_exif_orientation(tmp_path):
    image = create_shirt_photo(logo=True)
    expected = save_garment(tmp_path, image).photos[0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    actual = save_garment(tmp_path, image.rotate(90, expand=True), name="rotated.png", exif=exif).photos[0]
    assert torch.equal(actual, expected)


def test_transparent_photo_matches_photo_on_white_background(tmp_path):
    expected = save_garment(tmp_path, create_shirt_photo(logo=True)).photos[0]
    image = create_shirt_photo(logo=True, background="lime")
    image.putalpha(create_shirt_photo(color=(255, 255, 255), background="black").convert("L"))
    actual = save_garment(tmp_path, image, name="transparent.png").photos[0]
    assert (actual[:3] - expected[:3]).abs().max() < 0.01
    assert (actual[3] - expected[3]).abs().mean() < 0.01


def test_photo_without_foreground_is_rejected(tmp_path):
    garment = save_garment(tmp_path, Image.new("RGB", (90, 120), "white"))
    with pytest.raises(SplatwearError, match=r"No garment found in .*front\.png"):
        _ = garment.photos


def test_photo_with_nonuniform_background_is_rejected(tmp_path):
    garment = save_garment(tmp_path, Image.effect_noise((24, 32), 90).resize((384, 512)))
    with pytest.raises(SplatwearError, match=r"The background of .* is not uniform"):
        _ = garment.photos


@pytest.mark.parametrize("draw_pattern", [draw_white_logo, draw_white_stripes, draw_white_placket])
def test_foreground_mask_includes_fabric_with_background_color(tmp_path, draw_pattern):
    expected = save_garment(tmp_path, create_shirt_photo(), name="solid.png").photos[0]
    image = create_shirt_photo()
    draw_pattern(ImageDraw.Draw(image))
    actual = save_garment(tmp_path, image).photos[0]
    assert compute_iou(actual[3], expected[3]) > 0.9
    assert parse_garment(actual, "upper").body.end == pytest.approx(parse_garment(expected, "upper").body.end, abs=0.02)
