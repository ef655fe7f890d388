"""Parsing a product photo into body and sleeve panels."""

import pytest
import torch
from PIL import Image

from splatwear.garments.garment_parser import parse_garment
from tests.fixtures.garments import create_bottoms_photo, create_shirt_photo, save_garment

SHIRT_HEIGHT_PIXELS = 350


def parse_image(directory, image, category="upper"):
    return parse_garment(save_garment(directory, image, category).photos[0], category)


def measure_pattern(directory, image, category="upper"):
    """Return whether the garment in `image` has legs, followed by the length of each panel in meters."""
    pattern = parse_image(directory, image, category)
    return [pattern.has_legs, *(panel.end for panel in (pattern.body, *pattern.sleeves))]


@pytest.mark.parametrize(("sleeves", "length_range"), [("none", None), ("short", (0.15, 0.3)), ("long", (0.52, 0.7))])
def test_parse_garment_detects_sleeve_count_and_length(tmp_path, sleeves, length_range):
    panels = parse_image(tmp_path, create_shirt_photo(sleeves)).sleeves
    assert len(panels) == (2 if length_range else 0)
    assert all(length_range[0] < panel.end < length_range[1] for panel in panels)


@pytest.mark.parametrize("depth_pixels", [50, 90])
def test_parse_garment_removes_inner_back_from_neckline(tmp_path, depth_pixels):
    body = parse_image(tmp_path, create_shirt_photo(neckline_depth=depth_pixels)).body
    depths = torch.linspace(0, 0.3, 301)
    centerline_alpha = body.sample(torch.zeros_like(depths), depths)[:, 3]
    neckline_depth = depths[centerline_alpha > 0.5][0]
    assert abs(neckline_depth - depth_pixels / SHIRT_HEIGHT_PIXELS * body.end) < 0.02


def test_parse_garment_ignores_transparent_padding(tmp_path):
    padded = Image.new("RGBA", (600, 600))
    padded.paste(create_shirt_photo(), (100, 40))
    expected = measure_pattern(tmp_path, create_shirt_photo())
    assert measure_pattern(tmp_path, padded) == pytest.approx(expected, abs=0.03)


def test_parse_garment_ignores_open_front(tmp_path):
    alpha = create_shirt_photo(color=(255, 255, 255), background="black").convert("L")
    alpha.paste(0, (180, 0, 204, 512))
    open_jacket = create_shirt_photo()
    open_jacket.putalpha(alpha)
    expected = measure_pattern(tmp_path, create_shirt_photo())
    assert measure_pattern(tmp_path, open_jacket) == pytest.approx(expected, abs=0.03)


def test_parse_garment_ignores_tight_crop(tmp_path):
    skirt = create_bottoms_photo(legs=False)
    expected = measure_pattern(tmp_path, skirt, "lower")
    assert measure_pattern(tmp_path, skirt.crop((64, 90, 320, 400)), "lower") == pytest.approx(expected, abs=0.03)
