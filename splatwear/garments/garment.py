"""Garment photos, and finding them in a flat directory or in the layout of VITON-HD or DressCode."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from jaxtyping import Float
from torch import Tensor

from splatwear.formats.images import IMAGE_SUFFIXES, read_rgba, read_soft_mask
from splatwear.garments.foreground_mask import segment_foreground
from splatwear.geometry.views import resize_image
from splatwear.utils.cache import compute_cache_key, hash_file
from splatwear.utils.errors import SplatwearError, check_choice, wrap_read_errors
from splatwear.utils.files import check_file_exists, read_text

Category = Literal["upper", "lower", "dress"]
CATEGORIES: tuple[Category, ...] = get_args(Category)
_DRESS_CODE_CATEGORIES: dict[str, Category] = {"upper_body": "upper", "lower_body": "lower", "dresses": "dress"}
_DEFAULT_CAPTIONS = {"upper": "shirts", "lower": "pants", "dress": "dress"}
_LONGEST_SIDE_PIXELS = 1024
_BACK_SUFFIX = "_back"
_GENERIC_DIRECTORY_NAMES = ("cloth", "images")  # Omitted from garment names.


@dataclass(frozen=True)
class Garment:
    """Photos of one garment on a uniform or transparent background, without a person wearing it.

    Args:
        front: Path of the front photo.
        category: `upper`, `lower` or `dress`.
        back: Path of the back photo, if there is one.
        mask: Path of the front photo's mask, if a dataset provides one.
        caption: A short description, for teachers that take a text prompt.
    """

    front: Path
    category: Category
    back: Path | None = None
    mask: Path | None = None
    caption: str | None = None

    def __post_init__(self) -> None:
        check_choice("category", self.category, CATEGORIES)

    @property
    def words(self) -> str:
        """The `caption`, or the category's default caption."""
        return self.caption or _DEFAULT_CAPTIONS[self.category]

    @cached_property
    def key(self) -> str:
        """A cache key of the files' contents, the category and the caption."""
        paths = (self.front, self.back, self.mask)
        for path in filter(None, paths):
            check_file_exists(path)
        return compute_cache_key([path and hash_file(path) for path in paths], self.category, self.words)

    @cached_property
    def photos(self) -> list[Float[Tensor, "4 h w"]]:
        """The front photo and any back photo, RGB in [0, 1] with the garment's mask as alpha."""
        return [_load_photo(path, mask) for path, mask in ((self.front, self.mask), (self.back, None)) if path]


def _load_photo(path: Path, mask_path: Path | None) -> Float[Tensor, "4 h w"]:
    """Read and resize a photo. Its alpha comes from `mask_path`, the file's own alpha, or segmentation, in order."""
    check_file_exists(path)
    rgba = read_rgba(path, upright=True).permute(2, 0, 1) / 255
    # Composite over white first, so that the color of transparent pixels cannot bleed into the edge.
    rgba[:3] = 1 + (rgba[:3] - 1) * rgba[3]
    # Transparent padding around an opaque photo is not a garment mask, so crop it.
    if mask_path is None and len(opaque_pixels := (rgba[3] > 0.5).nonzero()):
        top, left = opaque_pixels.amin(0)
        bottom, right = opaque_pixels.amax(0) + 1
        if len(opaque_pixels) > 0.99 * (bottom - top) * (right - left):
            rgba = rgba[:, top:bottom, left:right]
    height, width = (max(1, round(side * _LONGEST_SIDE_PIXELS / max(rgba.shape[1:]))) for side in rgba.shape[1:])
    rgba = resize_image(rgba, height, width)
    if mask_path is not None:
        rgba[3:] = read_soft_mask(mask_path, rgba.shape[1:], upright=True)
    elif (rgba[3] < 0.5).float().mean() < 0.02:
        rgba[3] = segment_foreground(rgba[:3], str(path))
    if (rgba[3] > 0.5).float().mean() < 0.01:
        raise SplatwearError(
            f"No garment found in {path}: the foreground is under 1% of the image. "
            "Use a closer photo, or one with a transparent background."
        )
    return rgba


def find_garments(directory: Path, category: Category | None) -> dict[str, Garment]:
    """Find the garments in a directory.

    Args:
        directory: A DressCode or VITON-HD directory, or one of photos, in which `NAME_back` is the back of `NAME`.
        category: Filters a dataset's garments. It is required for a directory of photos, and applies to all of them.

    Returns:
        The garments by name. A name is the front photo's relative path, without generic directories and the suffix.
    """
    dress_code_directories = [
        path
        for path in (directory, *sorted(directory.iterdir()))
        if path.absolute().name in _DRESS_CODE_CATEGORIES and (path / "images").is_dir()
    ]
    viton_hd_directories = [
        path for path in (directory, directory / "test", directory / "train") if (path / "cloth").is_dir()
    ]
    if dress_code_directories:
        garments = [
            garment
            for path in dress_code_directories
            for garment in _list_dress_code_garments(path)
            if category in (None, garment.category)
        ]
    elif viton_hd_directories:
        garments = [
            garment
            for path in viton_hd_directories
            for garment in _list_viton_hd_garments(path)
            if category in (None, "upper")
        ]
    elif category is None:
        raise SplatwearError(f"The garment category of {directory} is unknown. Pass --category upper, lower or dress.")
    else:
        photos = _list_images(directory)
        photos_by_stem = {path.stem.lower(): path for path in photos}
        backs = {path: photos_by_stem.get(path.stem.lower() + _BACK_SUFFIX) for path in photos}
        garments = [Garment(path, category, back) for path, back in backs.items() if path not in backs.values()]
    if not garments:
        raise SplatwearError(f"{directory} contains no photos of {f'{category} ' if category else ''}garments.")

    paths = [garment.front.relative_to(directory) for garment in garments]
    # If two photos differ only in their suffix, the names keep their suffixes.
    stems_are_unique = len({str(path.with_suffix("")).lower() for path in paths}) == len(paths)
    names = []
    for path in paths:
        parents = [part for part in path.parent.parts if part not in _GENERIC_DIRECTORY_NAMES]
        names.append("/".join([*parents, path.stem if stems_are_unique else path.name]))
    return dict(zip(names, garments, strict=True))


def _list_images(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir())
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")]


def _list_viton_hd_garments(directory: Path) -> list[Garment]:
    captions = {}
    for path in directory.glob("vitonhd_*_tagged.json"):
        with wrap_read_errors(path):
            for entry in json.loads(path.read_bytes())["data"]:
                tags = {tag["tag_name"]: tag["tag_category"] for tag in entry["tag_info"]}
                words = filter(None, map(tags.get, ("sleeveLength", "neckLine", "item")))
                captions[entry["file_name"]] = " ".join(words)
    masks = {path.stem: path for path in directory.glob("cloth-mask/*")}
    photos = _list_images(directory / "cloth")
    return [Garment(path, "upper", None, masks.get(path.stem), captions.get(path.name)) for path in photos]


def _list_dress_code_garments(directory: Path) -> list[Garment]:
    caption_path = directory / "dc_caption.txt"
    rows = [line.split() for line in read_text(caption_path).splitlines()] if caption_path.is_file() else []
    captions = {row[0].lower(): " ".join(row[1:]) for row in rows if row}
    category = _DRESS_CODE_CATEGORIES[directory.absolute().name]
    photos = [path for path in _list_images(directory / "images") if path.stem.endswith("_1")]
    return [Garment(path, category, caption=captions.get(path.name.lower())) for path in photos]
