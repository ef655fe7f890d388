"""Create avatars from scans, splat files and multi-view captures: `splatwear import`."""

from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.serialization import is_avatar_file
from splatwear.reconstruction.appearance.detail import Quality, get_detail
from splatwear.reconstruction.body_fit.constraints import BodyConstraints
from splatwear.reconstruction.body_fit.validation import LOW_CONFIDENCE_THRESHOLD
from splatwear.reconstruction.sources import find_inputs, resolve_single_input
from splatwear.reconstruction.subjects import FileSubject
from splatwear.utils.device import set_local_cuda_device
from splatwear.utils.distributed import get_process_rank
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_file_exists, check_output_path, check_writable, write_bytes
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)


class BatchImportResult(NamedTuple):
    """The outcome of `import_folder`.

    Args:
        written: The avatar files that were written.
        skipped: The avatar files that already existed.
        failed: The error message for each input path that could not be imported.
    """

    written: list[Path]
    skipped: list[Path]
    failed: dict[Path, str]


def import_avatar(
    path: Path | str,
    body_model: str | None = None,
    height: float | None = None,
    frame: int = 0,
    labels: Path | str | None = None,
    parser: str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
    quality: Quality = "standard",
    sex: str | None = None,
    chest: float | None = None,
    waist: float | None = None,
    hips: float | None = None,
    inseam: float | None = None,
) -> Avatar:
    """Create an avatar of the single person in a scan, a splat file or a multi-view capture.

    Args:
        path: The input file, or the capture's directory.
        body_model: `anny`, or `smplx`, `smplx-female` or `smplx-male`, which require the licensed files. The default is
            `anny`, or `smplx-male` for a THuman2.0 scan if that model is set up.
        height: Meters from the floor to the top of the head, for an input without metric scale.
        frame: Frame index in an AvatarReX, THuman4.0 or ActorsHQ sequence.
        labels: A file with the `Part` of each vertex or Gaussian.
        parser: The Hugging Face Hub repository or local copy of a DINOv2 model or a human parser that labels the parts.
            The default downloads DINOv2. `none` labels by color and geometry, without a download.
        out: If given, the avatar is saved to this `NAME.avatar`, and a preview of the body fit to `NAME.fit.png`.
        overwrite: Replace `out` and its preview if they exist.
        quality: `draft`, `standard` or `high`, which trade time for the sharpness of the Gaussians.
        sex: `female` or `male`. By default, it is estimated from the scan.
        chest: The girth at the fullest part of the chest, in centimeters. Like the next three, it binds the body fit.
        waist: The girth at the natural waist, in centimeters.
        hips: The girth at the fullest part of the buttocks, in centimeters.
        inseam: The height of the crotch above the floor without shoes, in centimeters.
    """
    if labels is not None:
        check_file_exists(labels := Path(labels))
    subject = FileSubject(
        resolve_single_input(Path(path)),
        detail=get_detail(quality),
        body_model=body_model,
        height=height,
        frame=frame,
        labels=labels,
        parser=parser,
        constraints=BodyConstraints(sex, chest, waist, hips, inseam),
    )
    if out is not None:
        check_output_path(out := Path(out), overwrite, ".avatar")
        if not subject.is_avatar:
            _check_preview_path(get_preview_path(out), subject, overwrite)
    avatar = subject.load_avatar()
    if (confidence := avatar.report.get("fit_confidence", 1)) < LOW_CONFIDENCE_THRESHOLD:
        logger.warning(
            f"The body fit to {subject.name} has low confidence ({confidence:.2f}). Check its preview image."
        )
    if out is not None:
        if not subject.is_avatar:
            _check_preview_path(get_preview_path(out), subject, overwrite)
            write_bytes(get_preview_path(out), subject.load_fit_preview(), overwrite=True)
        # Written last, because `import_folder` skips every input whose avatar file exists.
        avatar.save(out, overwrite)
    return avatar


def import_folder(folder: Path | str, out: Path | str, overwrite: bool = False, **options: Any) -> BatchImportResult:
    """Import every subject under a directory, at any depth. A failed input does not stop the others.

    Under torchrun or srun, each rank imports and reports its own partition of the inputs.

    Args:
        folder: The input directory.
        out: The output directory, which mirrors the layout of `folder`.
        overwrite: Replace existing avatars instead of skipping them.
        options: Passed to `import_avatar`.
    """
    # An invalid option would otherwise fail once for each input.
    get_detail(options.get("quality", "standard"))
    BodyConstraints(**{field.name: options.get(field.name) for field in fields(BodyConstraints)})
    set_local_cuda_device()
    folder, out = Path(folder), Path(out)
    if is_avatar_file(out) or out.is_file():
        raise SplatwearError(f"{folder} contains several subjects, so --out must be a directory, got {out}.")
    inputs = [path for path in find_inputs(folder) if not is_avatar_file(path)]
    if not inputs:
        raise SplatwearError(f"{folder} contains no scans, splat files or captures.")
    result = BatchImportResult([], [], {})
    stem_counts = Counter(str(path.with_suffix("")).lower() for path in inputs)
    for index, path in get_process_rank().select_partition(list(enumerate(inputs))):
        # Files that differ only in their suffix keep it, so that their outputs do not collide.
        has_unique_stem = path.is_file() and stem_counts[str(path.with_suffix("")).lower()] == 1
        relative_name = (path.with_suffix("") if has_unique_stem else path).relative_to(folder)
        output_path = out / f"{relative_name}.avatar"
        if output_path.exists() and not overwrite:
            result.skipped.append(output_path)
            continue
        logger.info(f"{index + 1} of {len(inputs)}: {path}")
        try:
            import_avatar(path, out=output_path, overwrite=overwrite, **options)
            result.written.append(output_path)
        except Exception as error:  # No error in one input may abort a batch that takes hours.
            result.failed[path] = str(error) if isinstance(error, SplatwearError) else f"{path}: {error!r}"
    return result


def get_preview_path(avatar_path: Path) -> Path:
    """Return the path of the body-fit preview that belongs to `avatar_path`."""
    return avatar_path.with_suffix(".fit.png")


def _check_preview_path(path: Path, subject: FileSubject, overwrite: bool) -> None:
    """Run `check_writable`, unless `path` already contains the preview of `subject`, as after an interrupted import."""
    if not (path.is_file() and subject.is_cached and path.read_bytes() == subject.load_fit_preview()):
        check_writable(path, overwrite)
