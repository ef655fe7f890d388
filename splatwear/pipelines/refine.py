"""Apply SeamFix or FullbodyFix to image files: `splatwear refine`."""

from collections import Counter
from pathlib import Path

import torch
from jaxtyping import Bool
from torch import Tensor

from splatwear.editing.portrait import feather_mask
from splatwear.formats.images import IMAGE_SUFFIXES, encode_png, read_rgba, read_soft_mask
from splatwear.geometry.views import resize_image
from splatwear.model_zoo.loading import RefinerLoader
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_writable, write_bytes
from splatwear.utils.progress import track_progress

_MAX_RELATIVE_ASPECT_ERROR = 0.02


def refine_images(
    images: Path | str,
    weights: str | Path,
    out: Path | str,
    masks: Path | str | None = None,
    backbone: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Refine images, write each as a PNG of the same stem and size, and return the written paths.

    Args:
        images: An image or a directory of images, of people on a black or transparent background.
        weights: The adapter: a name from the zoo, a file, a directory, a run or a Hub repository.
        out: The output directory.
        masks: A directory with a mask of the same stem for each image. Pixels outside the mask are unchanged.
        backbone: A local copy of the adapter's backbone.
        overwrite: Replace existing output files.
    """
    image_paths = _find_images_by_stem(Path(images))
    mask_paths = {} if masks is None else _find_images_by_stem(Path(masks))
    if masks is not None and (unmasked_stems := image_paths.keys() - mask_paths.keys()):
        raise SplatwearError(f"{masks} has no mask named {min(unmasked_stems)}. Add a mask with each image's name.")
    output_paths = {stem: Path(out) / f"{path.stem}.png" for stem, path in image_paths.items()}
    input_paths = {path.resolve() for path in (*image_paths.values(), *mask_paths.values())}
    for path in output_paths.values():
        if path.resolve() in input_paths:
            raise SplatwearError(f"{path} is one of the inputs. Pass another directory to --out.")
        check_writable(path, overwrite)
    adapter, refiner = RefinerLoader(backbone).load(weights, "--weights")
    refiner.use(adapter)
    for stem in track_progress(list(image_paths), "Refining"):
        rgba = read_rgba(image_paths[stem], upright=True).permute(2, 0, 1) / 255
        rgb, alpha = rgba[:3], rgba[3:]
        # Refiners are trained on a black background, so they get premultiplied colors. Their correction is weighted by
        # alpha, so a transparent pixel keeps its color.
        blend_weights = alpha * (feather_mask(_read_mask(mask_paths[stem], *rgba.shape[1:])) if mask_paths else 1)
        rgb = rgb + blend_weights * (refiner.refine_at_trained_size(rgb * alpha) - rgb * alpha)
        write_bytes(output_paths[stem], encode_png(torch.cat([rgb, alpha]) if alpha.min() < 1 else rgb), overwrite)
    return list(output_paths.values())


def _read_mask(path: Path, height: int, width: int) -> Bool[Tensor, "1 h w"]:
    """Read a mask and resize it to its image's `height` and `width`, which must have the same aspect ratio."""
    mask = read_soft_mask(path, upright=True)
    mask_height, mask_width = mask.shape[1:]
    if abs(mask_width * height / (mask_height * width) - 1) > _MAX_RELATIVE_ASPECT_ERROR:
        raise SplatwearError(
            f"{path} is {mask_width}x{mask_height}, but its image is {width}x{height}. Match their aspect ratios."
        )
    return resize_image(mask, height, width) > 0.5


def _find_images_by_stem(path: Path) -> dict[str, Path]:
    """Map each case-folded stem to its image, for one image file or for the non-hidden images in a directory."""
    candidates = [path] if path.is_file() else sorted(path.glob("[!.]*"))
    files = [file for file in candidates if file.is_file() and file.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise SplatwearError(f"{path} is neither an image nor a directory of images ({', '.join(IMAGE_SUFFIXES)}).")
    stem, count = Counter(file.stem.casefold() for file in files).most_common(1)[0]
    if count > 1:
        raise SplatwearError(f"{path} contains {count} images named {stem}. Rename all but one.")
    return {file.stem.casefold(): file for file in files}
