"""Refining image files within their masks."""

import pytest
import torch
from PIL import ExifTags, Image

from splatwear import SplatwearError, refine_images
from splatwear.formats.images import encode_png, read_rgba
from tests.fixtures.refiners import write_red_fill_adapter
from tests.fixtures.tensors import create_noise


@pytest.fixture(autouse=True)
def input_directories(tmp_path):
    """Create the empty directories `images` and `masks` in `tmp_path`."""
    (tmp_path / "images").mkdir()
    (tmp_path / "masks").mkdir()


def test_refine_images_preserves_size_alpha_and_pixels_outside_mask(tmp_path):
    adapter_path, backbone = write_red_fill_adapter(tmp_path, "seamfix", (32, 32))
    image_path = tmp_path / "images/A b.png"
    image_path.write_bytes(encode_png(create_noise(4, 50, 70)))
    mask = torch.zeros(50, 70, dtype=torch.bool)
    mask[10:30, 10:40] = True
    # The mask's pixel values are 0 and 1, and its name differs from the image's in letter case and suffix.
    Image.fromarray(mask.byte().numpy()).save(tmp_path / "masks/a b.BMP")

    (output_path,) = refine_images(tmp_path / "images", adapter_path, tmp_path / "out", tmp_path / "masks", backbone)
    is_changed = read_rgba(output_path) != read_rgba(image_path)
    assert is_changed[mask].any()
    assert not is_changed[~mask].any()
    assert not is_changed[..., 3].any()


def test_refine_images_does_not_overwrite_inputs(tmp_path):
    adapter_path, backbone = write_red_fill_adapter(tmp_path, "seamfix", (32, 32))
    (tmp_path / "images/A b.png").write_bytes(encode_png(create_noise(4, 50, 70)))
    with pytest.raises(SplatwearError, match="is one of the inputs"):
        refine_images(tmp_path / "images", adapter_path, tmp_path / "images", backbone=backbone, overwrite=True)


@pytest.mark.parametrize(("orientation", "suffix"), [(6, ".png"), (5, ".png"), (8, ".tif")])
def test_refine_images_applies_exif_orientation_to_image_and_mask(tmp_path, orientation, suffix):
    adapter_path, backbone = write_red_fill_adapter(tmp_path, "seamfix", (32, 32))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (60, 40), "gray").save(tmp_path / f"images/a{suffix}", exif=exif)
    mask = Image.new("L", (60, 40))
    mask.paste(255, (0, 0, 20, 15))
    mask.save(tmp_path / f"masks/a{suffix}", exif=exif)

    (output_path,) = refine_images(tmp_path / "images", adapter_path, tmp_path / "out", tmp_path / "masks", backbone)
    is_changed = (read_rgba(output_path)[..., :3] != 128).any(2)
    upright_mask = read_rgba(tmp_path / f"masks/a{suffix}", upright=True)[..., 0] > 0
    assert is_changed.shape == (60, 40)
    assert is_changed[upright_mask].any()
    assert not is_changed[~upright_mask].any()
