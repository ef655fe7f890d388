"""Reading and writing images and masks."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from splatwear import SplatwearError
from splatwear.formats.images import decode_png, encode_png, read_rgba, read_soft_mask
from tests.fixtures.random_geometry import PROPERTY_SEEDS
from tests.fixtures.tensors import create_noise
from tests.fixtures.working_directory import non_ascii_working_directory  # noqa: F401

pytestmark = pytest.mark.usefixtures("non_ascii_working_directory")

# The axes along which each EXIF orientation flips the stored image. Orientations 5 to 8 transpose it first.
EXIF_FLIP_AXES = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}


def create_png(width, height, bit_depth=8, scanlines=b""):
    """Assemble an RGB PNG file. Pillow writes neither 16-bit RGB nor a header without the matching pixels."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bit_depth, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(scanlines),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_png_round_trip_is_exact(seed):
    torch.manual_seed(seed)
    height, width = torch.randint(1, 20, (2,)).tolist()
    image = torch.randint(256, (3, height, width)) / 255
    assert torch.equal(decode_png(encode_png(image)), image)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", EXIF_FLIP_AXES)
def test_image_and_mask_readers_apply_exif_orientation(orientation, suffix):
    expected = (255 * create_noise(6, 4, 3)).byte().numpy()
    stored = np.flip(expected.transpose(1, 0, 2) if orientation > 4 else expected, EXIF_FLIP_AXES[orientation])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = Path(f"image{suffix}")
    Image.fromarray(stored).save(path, exif=exif, lossless=True)
    assert np.array_equal(read_rgba(path, upright=True)[..., :3], expected)
    assert np.allclose(read_soft_mask(path, upright=True)[0], expected.max(2) / expected.max())


def test_read_rgba_is_invariant_to_format_and_mode():
    gray = Image.new("L", (8, 8), 90)
    modes = {"l.jpg": "L", "cmyk.jpg": "CMYK", "la.png": "LA", "p.png": "P", "rgba.webp": "RGBA", "RGB.BMP": "RGB"}
    for name, mode in modes.items():
        gray.convert(mode).save(name)
    Path("16_bit.png").write_bytes(create_png(1, 1, 16, b"\0" + struct.pack(">3H", *[257 * 90] * 3)))
    for name in (*modes, "16_bit.png"):
        assert read_rgba(Path(name))[0, 0].tolist() == pytest.approx([90, 90, 90, 255], abs=2), name


def test_read_rgba_converts_bit_depth_and_color_space_to_srgb():
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With the red and green primaries swapped, stored green is sRGB's red.
    swapped_profile = srgb_profile.replace(b"rXYZ", b"_XYZ").replace(b"gXYZ", b"rXYZ").replace(b"_XYZ", b"gXYZ")
    cases = {
        "gray.png": (Image.fromarray(np.full((4, 4), 257 * 90, np.uint16)), {}, [90, 90, 90]),
        "cmyk.tif": (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), {}, [255, 0, 0]),
        "profile.png": (Image.new("RGB", (4, 4), (0, 255, 0)), {"icc_profile": swapped_profile}, [255, 0, 0]),
    }
    for name, (image, save_options, expected) in cases.items():
        image.save(name, **save_options)
        assert read_rgba(Path(name))[0, 0].tolist() == pytest.approx([*expected, 255], abs=2), name


def test_read_soft_mask_is_invariant_to_bit_depth_and_mode():
    foreground = np.zeros((32, 32), np.uint8)
    foreground[8:24, 8:16] = 1
    palette_image = Image.fromarray(foreground)
    palette_image.putpalette([0, 0, 0, 128, 0, 0])
    images = {
        "zero_one.png": Image.fromarray(foreground),
        "1_bit.png": Image.fromarray(foreground > 0),
        "8_bit.jpg": Image.fromarray(255 * foreground),
        "16_bit.png": Image.fromarray(65535 * foreground.astype(np.uint16)),
        "palette.png": palette_image,
        "alpha.png": Image.fromarray(np.dstack([255 - foreground] * 3 + [255 * foreground])),
    }
    for name, image in images.items():
        image.save(name)
        assert (read_soft_mask(Path(name))[0] - torch.tensor(foreground)).abs().max() < 0.03, name


def test_read_rgba_rejects_oversized_image_from_header():
    Path("oversized.png").write_bytes(create_png(60_000, 60_000))
    with pytest.raises(SplatwearError, match=r"oversized\.png.*150 million pixels"):
        read_rgba(Path("oversized.png"))
