"""`NAME.teacher.png`, the preview of a try-on's teacher frames, which records the try-on that it belongs to."""

import io
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from splatwear.callbacks.try_on import render_teacher_preview
from splatwear.garments.garment import Garment
from splatwear.model_zoo.teachers.warp import Warp
from splatwear.training.fitting_room import FittingRoom
from splatwear.utils.files import check_writable, write_bytes
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

# The PNG text chunk that contains `FittingRoom.key`.
_KEY_CHUNK_NAME = "splatwear.tryon"


def write_teacher_preview(fitting_room: FittingRoom, garment: Garment, avatar_path: Path, overwrite: bool) -> None:
    """Write `NAME.teacher.png` beside `avatar_path`, unless the result is the `warp` teacher's untrained template.

    Without `overwrite`, the preview that an interrupted run of the same try-on wrote is kept, so that the run resumes.

    Raises:
        SplatwearError: Any other file exists at that path and `overwrite` is false. The teacher has not run yet.
    """
    if not fitting_room.step_count and isinstance(fitting_room.teacher, Warp):
        return
    garment.photos  # noqa: B018 (reading the photos validates them before any slow work)
    path = avatar_path.with_suffix(".teacher.png")
    key = fitting_room.key(garment)
    if overwrite or _read_key(path) != key:
        check_writable(path, overwrite)
        content = render_teacher_preview(fitting_room.create_datamodule(garment))
        write_bytes(path, _embed_key(content, key), overwrite)
    logger.info(f"The teacher's frames are shown in {path}")


def _embed_key(png_content: bytes, key: str) -> bytes:
    chunks = PngInfo()
    chunks.add_text(_KEY_CHUNK_NAME, key)
    buffer = io.BytesIO()
    with Image.open(io.BytesIO(png_content)) as image:
        image.save(buffer, "PNG", pnginfo=chunks, compress_level=3)
    return buffer.getvalue()


def _read_key(path: Path) -> str | None:
    """Return the key in the preview at `path`, or None if the file is missing or is not a preview."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_KEY_CHUNK_NAME)
    except OSError, ValueError, Image.DecompressionBombError:
        return None
