"""Score other methods from their images, stored as the evaluation stores its own: DIRECTORY/CASE/VIEW.png."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.evaluation.frames import EvaluationFrame
from splatwear.evaluation.protocol import Case, Method
from splatwear.formats.images import IMAGE_SUFFIXES, read_rgba
from splatwear.geometry.views import resize_image
from splatwear.utils.cache import compute_cache_key, hash_file
from splatwear.utils.errors import SplatwearError

_MASK_STEM_SUFFIX = ".parts"
_MAX_BACKGROUND_INTENSITY = 0.05
_MAX_RELATIVE_ASPECT_ERROR = 0.01


class ExternalMethod:
    """One other method's images. The constructor locates all of them, so a missing one fails before any slow work.

    Args:
        directory: Contains one subdirectory per case, with `VIEW.png` and optionally the masks `VIEW.parts.png`.
        ordinal: The one-based position among the external methods, which names this one `other_N`.
        cases: The evaluation's cases.
        views: The yaw angles or frame indices that every case must have.
        against: Name of the method that this one is compared with.
    """

    def __init__(
        self, directory: Path, ordinal: int, cases: Sequence[Case], views: Sequence[int], against: str
    ) -> None:
        if not directory.is_dir():
            raise SplatwearError(f"{directory} is not a directory. Pass one with a subdirectory per case to --images.")
        self.directory = directory
        self._path_by_case_and_stem: dict[tuple[str, str], Path] = {}
        case_directories = _index_by_normalized_name(filter(Path.is_dir, directory.iterdir()), lambda path: path.name)
        for case in cases:
            case_directory = case_directories.get(_normalize_name(case.name))
            candidates = case_directory.iterdir() if case_directory else ()
            image_paths = [path for path in candidates if path.suffix.lower() in IMAGE_SUFFIXES]
            path_by_stem = _index_by_normalized_name(image_paths, lambda path: path.stem)
            if missing := [view for view in views if str(view) not in path_by_stem]:
                raise SplatwearError(
                    f"{directory} is missing {case.name}/{missing[0]:03}.png. Use the layout of images/METHOD/."
                )
            expected_stems = {f"{view}{suffix}" for view in views for suffix in ("", _MASK_STEM_SUFFIX)}
            for stem in sorted(expected_stems & path_by_stem.keys()):
                self._path_by_case_and_stem[case.name, stem] = path_by_stem[stem]
        self.is_missing_masks = len(self._path_by_case_and_stem) < 2 * len(cases) * len(views)
        key = compute_cache_key([(name, hash_file(path)) for name, path in self._path_by_case_and_stem.items()])
        self.method = Method(f"other_{ordinal}", directory.resolve().name, key, against)

    def read_frame(
        self, case: Case, view: int, shape: Sequence[int], get_fallback_frame: Callable[[], EvaluationFrame]
    ) -> EvaluationFrame:
        """Read one image and its masks.

        Args:
            case: The case to read from.
            view: The yaw angle or the frame index.
            shape: The height and width in pixels to resize to.
            get_fallback_frame: Returns a frame whose masks are used if the image has no mask file.
        """
        path = self._path_by_case_and_stem[case.name, str(view)]
        rgb = _read_image(path, *shape)
        edge_columns = torch.cat([rgb[:, :, 0], rgb[:, :, -1]], 1)
        if edge_columns.amax(0).median() > _MAX_BACKGROUND_INTENSITY:
            raise SplatwearError(f"{path} has a background. Save the person on black, or with transparency.")
        mask_path = self._path_by_case_and_stem.get((case.name, f"{view}{_MASK_STEM_SUFFIX}"))
        if mask_path is None:
            fallback = get_fallback_frame()
            region, rest, skin = fallback.region, fallback.rest, fallback.skin
        else:
            region, rest, skin = (_read_image(mask_path, *shape) > 0.5)[:, None]
        return EvaluationFrame(rgb, region, rest, skin).replace_rgb(rgb)


def load_external_methods(
    directories: Sequence[Path | str], cases: Sequence[Case], views: Sequence[int], against: str
) -> dict[str, ExternalMethod]:
    """Return an `ExternalMethod` for each of `directories`, by method name. The other arguments are passed on.

    A method's label is its directory's name, or the directory's path if several have the same name.
    """
    externals = [
        ExternalMethod(Path(directory), ordinal, cases, views, against)
        for ordinal, directory in enumerate(directories, 1)
    ]
    labels = [external.method.label for external in externals]
    for external in externals:
        if labels.count(external.method.label) > 1:
            external.method = external.method._replace(label=str(external.directory))
    return {external.method.name: external for external in externals}


def describe_missing_masks(externals: Iterable[ExternalMethod]) -> list[str]:
    """Return a note for the report about each of `externals` that is missing mask files."""
    return [
        f"Some images of {external.method.label} have no .parts.png and use Splatwear's masks, which favors Splatwear."
        for external in externals
        if external.is_missing_masks
    ]


def _read_image(path: Path, height: int, width: int) -> Float[Tensor, "3 height width"]:
    """Read an image, composite it over black, and resize it without changing its aspect ratio."""
    rgba = read_rgba(path, upright=True).permute(2, 0, 1) / 255
    file_height, file_width = rgba.shape[1:]
    if abs(file_width * height / (file_height * width) - 1) > _MAX_RELATIVE_ASPECT_ERROR:
        raise SplatwearError(f"{path} is {file_width}x{file_height}. Render it with the aspect ratio {width}:{height}.")
    return resize_image(rgba[:3] * rgba[3:], height, width)


def _index_by_normalized_name(paths: Iterable[Path], get_name: Callable[[Path], str]) -> dict[str, Path]:
    path_by_name: dict[str, Path] = {}
    for path in sorted(paths):
        name = _normalize_name(get_name(path))
        if path_by_name.setdefault(name, path) != path:
            raise SplatwearError(f"{path_by_name[name]} and {path.name} have the same index. Remove one.")
    return path_by_name


def _normalize_name(name: str) -> str:
    """Fold the letter case and strip leading zeros, so that 10, 010 and 0010 are equal."""
    prefix, dot, suffix = name.casefold().partition(".")
    return f"{int(prefix) if prefix.isdecimal() else prefix}{dot}{suffix}"
