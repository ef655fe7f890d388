"""Read images and masks, and encode PNG files."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import ExifTags, Image, ImageCms, ImageOps
from torch import Tensor

from splatwear.geometry.views import resize_image
from splatwear.utils.errors import wrap_read_errors

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
# Pillow decodes some of its other formats by running external programs.
_ALLOWED_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "TGA", "PPM")
_MAX_PIXEL_COUNT = 12288**2


def encode_png(image: Float[Tensor, "channels h w"]) -> bytes:
    """Encode a grayscale, RGB or RGBA `image` in [0, 1] as an 8-bit PNG file."""
    pixels = (image.detach().cpu().float().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2)
    buffer = io.BytesIO()
    Image.fromarray(pixels.contiguous().numpy()).save(buffer, format="PNG", compress_level=3)
    return buffer.getvalue()


def decode_png(content: bytes) -> Float[Tensor, "3 h w"]:
    """Decode the PNG file in `content` to RGB in [0, 1]. An alpha channel is discarded."""
    with _open_image(io.BytesIO(content)) as image:
        pixels = np.array(image.convert("RGB"))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


@contextlib.contextmanager
def _open_image(source: Path | IO[bytes], upright: bool = False) -> Iterator[Image.Image]:
    """Open an image after checking its format and size. With `upright`, apply its EXIF orientation."""
    # Given a path, Pillow 13.0 memory-maps a grayscale TIFF and then loses its orientation.
    with source.open("rb") if isinstance(source, Path) else contextlib.nullcontext(source) as file:
        try:
            image = Image.open(file, formats=_ALLOWED_FORMATS)
        except Image.DecompressionBombError:
            image = None
        except Image.UnidentifiedImageError:
            raise ValueError(f"it is corrupt, or its format is not one of {', '.join(_ALLOWED_FORMATS)}") from None
        if image is None or image.width * image.height > _MAX_PIXEL_COUNT:
            raise ValueError("it exceeds the limit of 150 million pixels; downscale it to 8K")
        yield ImageOps.exif_transpose(image) if upright else image


def read_rgba(source: Path | IO[bytes], upright: bool = False) -> UInt8[Tensor, "h w 4"]:
    """Read an image as 8-bit sRGB with straight alpha, applying its ICC profile if it has one.

    Args:
        source: A path, or a binary stream of an embedded texture.
        upright: Whether to apply the EXIF orientation.
    """
    with wrap_read_errors(source if isinstance(source, Path) else "A texture"), _open_image(source, upright) as file:
        image: Image.Image = file
        profile = image.info.get("icc_profile")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.array(image) / 257).round().astype(np.uint8))
        rgba = image.convert("RGBA")
        if profile and image.mode in ("RGB", "RGBA", "CMYK"):
            colors = image.convert("RGB") if image.mode == "RGBA" else image
            srgb_profile = ImageCms.createProfile("sRGB")
            srgb = ImageCms.profileToProfile(colors, io.BytesIO(profile), srgb_profile, outputMode="RGB")
            assert srgb is not None
            srgb.putalpha(rgba.getchannel("A"))
            rgba = srgb
        return torch.from_numpy(np.array(rgba))


def read_soft_mask(path: Path, size: Sequence[int] | None = None, upright: bool = False) -> Float[Tensor, "1 h w"]:
    """Read a mask and scale it so that its maximum is 1.

    Args:
        path: An image that stores the mask as alpha, grayscale of any bit depth, zeros and ones, palette classes, or a
            color on black.
        size: Height and width to resize to, in pixels. None keeps the stored size.
        upright: Whether to apply the EXIF orientation.
    """
    with wrap_read_errors(path), _open_image(path, upright) as image:
        alpha = np.array(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
        if alpha is not None and alpha.min() < 255:
            values = alpha
        elif image.mode.startswith(("I", "F")):
            values = np.array(image)
        else:
            values = np.array(image.convert("RGB")).max(2)
            # The entries of a small palette are class labels, so their brightness is irrelevant.
            values = values > 0 if image.mode == "P" and len(np.unique(values)) <= 32 else values
    mask = torch.from_numpy(values.astype(np.float32))[None]
    mask = mask / mask.max().clamp_min(1e-6)
    return mask if size is None else resize_image(mask, *size)


def read_exif_rotation(path: Path) -> int:
    """Return the number of counterclockwise 90-degree rotations that the EXIF orientation of `path` specifies."""
    with wrap_read_errors(path), _open_image(path) as image:
        return {3: 2, 6: 3, 8: 1}.get(image.getexif().get(ExifTags.Base.Orientation, 1), 0)
