"""A teacher that exchanges images with an external try-on model through a directory."""

from collections.abc import Sequence
from pathlib import Path

from splatwear.formats.images import IMAGE_SUFFIXES, encode_png, read_rgba
from splatwear.geometry.views import resize_image
from splatwear.model_zoo.teachers.base import BACKGROUND_GRAY, Teacher, TryOnInputs, paste_into_region, paste_with_matte
from splatwear.utils.cache import hash_file
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import write_bytes
from splatwear.vton.frames import Frame, composite_over_background

# The largest mean absolute difference between a frame and its saved copy. It is about one 8-bit level.
_MAX_INPUT_DIFFERENCE = 0.004


class MissingImagesError(SplatwearError):
    """The input images have been written, but the external model's results for them do not exist yet."""


class Folder(Teacher):
    """Write each frame's inputs to `people/`, `masks/` and `densepose/`, and read its result from `dressed/`.

    A result has its input's file stem, any image format, and any size with a 3:4 aspect ratio. Its alpha is used if it
    has transparent pixels, and is estimated otherwise.

    Args:
        folder: The directory that contains these subdirectories. It is specific to one person and one garment.
    """

    def __init__(self, folder: Path) -> None:
        self.directory = Path(folder).expanduser()

    def compute_key(self, inputs: TryOnInputs) -> object:
        """Return the hashes of all result images."""
        return "folder", {name: hash_file(path) for name, path in self._find_results().items()}

    def dress_frames(self, inputs: TryOnInputs, frames: Sequence[Frame], held_out: bool) -> list[Frame]:
        """Read the results for `frames`. If any is missing, write its inputs and raise `MissingImagesError`."""
        result_paths = self._find_results()
        key_path = self.directory / "garment.txt"
        if not key_path.exists():
            write_bytes(key_path, inputs.garment.key.encode(), overwrite=True)
        elif key_path.read_bytes() != inputs.garment.key.encode():
            raise SplatwearError(
                f"{self.directory} was created for another garment. Pass a new directory for this try-on."
            )
        split = "val" if held_out else "train"
        frames_by_name = {f"{split}-{int(frame.number):05}": frame for frame in frames}
        for name, frame in frames_by_name.items():
            self._write_or_verify_inputs(inputs, name, frame, has_result=name in result_paths)
        if frames_by_name.keys() - result_paths.keys():
            raise MissingImagesError(
                f"Run your try-on model on each image in {self.directory / 'people'}, save its results under the same "
                f"names in {self.directory / 'dressed'}, and run this again. The masks and DensePose images are in the "
                "masks and densepose directories."
            )
        return [_read_result(inputs, frame, result_paths[name]) for name, frame in frames_by_name.items()]

    def _write_or_verify_inputs(self, inputs: TryOnInputs, name: str, frame: Frame, has_result: bool) -> None:
        """Check that an existing input image matches `frame`. Without one or a result, write the frame's inputs."""
        path = self.directory / "people" / f"{name}.png"
        person = composite_over_background(frame.rgba, BACKGROUND_GRAY)
        if path.exists():
            saved = read_rgba(path)[..., :3].permute(2, 0, 1) / 255
            if saved.shape != person.shape or (saved - person).abs().mean() > _MAX_INPUT_DIFFERENCE:
                raise SplatwearError(
                    f"{path} shows another person, pose or size. Pass a new directory for this try-on."
                )
        elif not has_result:
            conditions = {"masks": frame.region, "densepose": inputs.condition_renderer.render_densepose(frame)}
            for subdirectory, image in conditions.items():
                write_bytes(self.directory / subdirectory / path.name, encode_png(image), overwrite=True)
            write_bytes(path, encode_png(person))

    def _find_results(self) -> dict[str, Path]:
        """Return the images in `dressed/` by lowercase file stem, ignoring hidden files."""
        paths = [path for path in sorted(self.directory.glob("dressed/[!.]*")) if path.suffix.lower() in IMAGE_SUFFIXES]
        paths_by_name = {path.stem.lower(): path for path in paths}
        if duplicates := [path for path in paths if paths_by_name[path.stem.lower()] != path]:
            raise SplatwearError(f"{duplicates[0]} has the same file stem as another image. Keep only one of them.")
        return paths_by_name


def _read_result(inputs: TryOnInputs, frame: Frame, path: Path) -> Frame:
    rgba = read_rgba(path, upright=True).permute(2, 0, 1) / 255
    height, width = rgba.shape[1:]
    if abs(width / height - 0.75) > 0.01:
        raise SplatwearError(f"{path} is {width}x{height}. Save it uncropped, at 3:4 like its input.")
    rgba[:3] *= rgba[3:]
    rgba = resize_image(rgba, *frame.rgba.shape[1:])
    return paste_into_region(frame, rgba) if rgba[3].min() < 0.5 else paste_with_matte(inputs, frame, rgba[:3])
