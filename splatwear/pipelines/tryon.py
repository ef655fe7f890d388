"""Dress a person in a garment from its photo with AvatarVTON: `splatwear tryon`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from splatwear.avatar.avatar import Avatar
from splatwear.garments.garment import Category, Garment, find_garments
from splatwear.pipelines.teacher_preview import write_teacher_preview
from splatwear.training.fitting_room import FittingRoom, PersonLike
from splatwear.utils.device import set_local_cuda_device
from splatwear.utils.distributed import get_process_rank
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_output_path, write_bytes
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)


def tryon(
    person: PersonLike,
    garment: Path | str,
    category: Category = "upper",
    back: Path | str | None = None,
    caption: str | None = None,
    out: Path | str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Avatar:
    """Dress a person in a garment, and return an avatar that can be animated.

    Args:
        person: An avatar, an avatar file, any input of `import_avatar`, or a captured sequence with `smpl_params.npz`.
        garment: A shop photo with a uniform or transparent background.
        category: `upper`, `lower` or `dress`.
        back: A photo of the garment's back.
        caption: A short description of the garment, for a text-conditioned teacher.
        out: If given, the avatar is saved to this `NAME.avatar`, and a preview of the teacher's frames to
            `NAME.teacher.png`. The `warp` teacher with `steps=0` writes no preview.
        overwrite: Replace `out` and the preview if they exist. An interrupted run resumes without it.
        options: Passed to `FittingRoom`.
    """
    new_garment = Garment(Path(garment), category, None if back is None else Path(back), caption=caption)
    new_garment.photos  # noqa: B018 (reading the photos validates them before any slow work)
    if out is None:
        return FittingRoom(person, **options).dress(new_garment)
    check_output_path(out := Path(out), overwrite, ".avatar")
    save_avatar = partial(Avatar.save, path=out, overwrite=overwrite)
    fitting_room = FittingRoom(person, **options)
    write_teacher_preview(fitting_room, new_garment, out, overwrite)
    return fitting_room.dress(new_garment, save=save_avatar)


def tryon_folder(
    person: PersonLike,
    garments: Path | str,
    out: Path | str,
    category: Category | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, str]:
    """Write an avatar for each garment in a directory.

    A failed garment does not stop the others, and a second call resumes an interrupted one. Under torchrun or srun,
    each rank processes and reports its own partition of the garments.

    Args:
        person: As for `tryon`.
        garments: A directory of shop photos, or the VITON-HD or DressCode data set.
        out: The output directory, for `NAME.avatar`, `NAME.teacher.png` and `NAME.status.json`.
        category: `upper`, `lower` or `dress`. VITON-HD and DressCode do not require it.
        overwrite: Replace existing files, and do not skip finished garments.
        options: Passed to `FittingRoom`.

    Returns:
        The status of each garment by its name: `done`, `skipped`, or an error message.
    """
    out = Path(out)
    rank = get_process_rank()
    if out.suffix.lower() == ".avatar" or out.is_file():
        raise SplatwearError(f"{garments} contains several garments, so --out must be a directory, got {out}.")
    if out.resolve() == Path(garments).resolve():
        raise SplatwearError(f"{out} contains the garments. Pass another directory to --out.")
    set_local_cuda_device()
    garment_by_name = find_garments(Path(garments), category)
    fitting_room = FittingRoom(person, **options)
    if fitting_room.takes_one_garment and len(garment_by_name) > 1:
        raise SplatwearError(
            f"A teacher directory contains the images of one garment, but {garments} has {len(garment_by_name)}."
        )
    fitting_room.prepare()
    names = rank.select_partition(list(garment_by_name))
    statuses = {}
    for index, name in enumerate(names):
        logger.info(f"{index + 1} of {len(names)}: {name}")
        # `pop` releases the photos that a garment caches.
        statuses[name] = _dress_unless_done(fitting_room, garment_by_name.pop(name), out / f"{name}.avatar", overwrite)
    return statuses


def _dress_unless_done(fitting_room: FittingRoom, garment: Garment, path: Path, overwrite: bool) -> str:
    """Write the try-on to `path` unless its status file shows that it is up to date, and return its status."""
    status_path = path.with_suffix(".status.json")
    previous = _read_status(status_path)
    if status_path.is_dir() or (status_path.exists() and not previous and not overwrite):
        return f"{status_path} already exists and is not a try-on's status file. Move it or pass --overwrite."

    def write_status(**fields: str) -> None:
        write_bytes(status_path, json.dumps(fields).encode(), overwrite=True)

    def save_avatar(avatar: Avatar) -> None:
        # With this order, no interruption can pair `made_from` with an avatar that came from other inputs.
        write_status(status="saving")
        avatar.save(path, overwrite=True)
        write_status(status="done", made_from=key)

    try:
        key = fitting_room.key(garment)
        if path.exists() and not overwrite and previous.get("status") != "saving":
            if previous.get("made_from") != key:
                raise SplatwearError(f"{path} was made from another person, photo or setting. Pass --overwrite.")
            return "skipped"
        write_teacher_preview(fitting_room, garment, path, overwrite)
        fitting_room.dress(garment, save=save_avatar)
    except Exception as error:  # No error in one garment may abort the batch.
        reason = str(error) if isinstance(error, SplatwearError) else f"{garment.front}: {error!r}"
        if not path.exists():
            write_status(status="failed", reason=reason)
        return reason
    return "done"


def _read_status(path: Path) -> dict[str, str]:
    """Return the fields of the status file at `path`, or an empty dict if there is no valid one."""
    try:
        fields = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return fields if isinstance(fields, dict) and fields.get("status") in ("saving", "done", "failed") else {}
