"""Render self-contained HTML pages: all text is escaped, and images are embedded as data URIs."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from splatwear.evaluation.result_store import get_image_directory

Bounds = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.

_CROP_MARGIN_PIXELS = 4
# Half of a close-up's side, as a fraction of the longer side of the region's bounding box.
_CLOSE_UP_HALF_SIDE_FRACTION = 0.62


def render_page(template: str, **variables: Any) -> bytes:
    """Render the Jinja file `template` in this package with `variables`, as UTF-8. An undefined variable raises."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(**variables).encode(errors="replace")


class ReportImages:
    """Encodes one case's saved images as WebP data URIs, all cropped to one box so that their scales are comparable.

    An image set without masks, such as a garment's photo, is shown as its first image, uncropped.

    Args:
        out: The evaluation's output directory.
        case_name: The case.
        names: The methods and references to look for. `name in images` tells whether any image of one was found.
    """

    def __init__(self, out: Path, case_name: str, names: Sequence[str]) -> None:
        self._paths: dict[str, dict[int, Path]] = {}
        self._unmasked_names = set()
        mask_paths = []
        for name in names:
            if paths := sorted(get_image_directory(out, name, case_name).glob("[0-9][0-9][0-9].png")):
                self._paths[name] = {int(path.stem): path for path in paths}
                if _get_mask_path(paths[0]).exists():
                    mask_paths += [_get_mask_path(path) for path in paths]
                else:
                    self._unmasked_names.add(name)
        self._crop_bounds = _compute_padded_union([_read_png(path).getbbox() for path in mask_paths])

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def encode_image(self, name: str, index: int, height: int) -> str:
        """Return sample `index` of the image set `name`, resized to `height` pixels."""
        return _encode_data_uri([self._load_cropped_image(name, index, height)])

    def encode_close_up(self, name: str, index: int, size: int) -> str:
        """Return a square of `size` pixels around the region of interest in sample `index` of the image set `name`."""
        if name in self._unmasked_names:
            return self.encode_image(name, index, size)
        path = self._paths[name][index]
        image = _read_png(path)
        region_mask = _read_png(_get_mask_path(path)).getchannel("R")
        left, top, right, bottom = region_mask.getbbox() or (0, 0, *image.size)
        x, y = (left + right) // 2, (top + bottom) // 2
        half_side = round(_CLOSE_UP_HALF_SIDE_FRACTION * max(right - left, bottom - top))
        close_up = image.crop((x - half_side, y - half_side, x + half_side, y + half_side))
        return _encode_data_uri([close_up.resize((size, size))])

    def encode_animation(self, name: str, indices: Sequence[int], height: int, frames_per_second: float) -> str:
        """Return the samples `indices` of the image set `name` as an animation that is `height` pixels high."""
        indices = indices[:1] if name in self._unmasked_names else indices
        frames = [self._load_cropped_image(name, index, height) for index in indices]
        return _encode_data_uri(frames, round(1000 / frames_per_second))

    def _load_cropped_image(self, name: str, index: int, height: int) -> Image.Image:
        paths = self._paths[name]
        if name in self._unmasked_names:
            image = _read_png(min(paths.values()))
        else:
            image = _read_png(paths[index]).crop(self._crop_bounds)
        return image.resize((max(1, round(image.width * height / image.height)), height))


def _read_png(path: Path) -> Image.Image:
    with Image.open(path, formats=["PNG"]) as image:
        return image.convert("RGB")


def _get_mask_path(image_path: Path) -> Path:
    return image_path.with_suffix(".parts.png")


def _compute_padded_union(boxes: Sequence[Bounds | None]) -> Bounds | None:
    """Return the box that contains all `boxes`, with a margin. None stands for an empty box."""
    if not any(boxes):
        return None
    lefts, tops, rights, bottoms = zip(*filter(None, boxes), strict=True)
    margin = _CROP_MARGIN_PIXELS
    return min(lefts) - margin, min(tops) - margin, max(rights) + margin, max(bottoms) + margin


def _encode_data_uri(frames: Sequence[Image.Image], frame_duration_ms: int = 0) -> str:
    """Encode one frame as a still WebP, or several as an animated one."""
    buffer = io.BytesIO()
    options = {"save_all": True, "append_images": frames[1:], "duration": frame_duration_ms} if len(frames) > 1 else {}
    frames[0].save(buffer, "WEBP", quality=85, method=2, **options)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
