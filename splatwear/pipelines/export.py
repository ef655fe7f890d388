"""Write an avatar in other tools' formats: `splatwear export`."""

from pathlib import Path

from splatwear.avatar.avatar import AvatarLike, resolve_avatar
from splatwear.formats.skinned_glb import encode_glb
from splatwear.formats.splat_ply import encode_splat_ply
from splatwear.formats.spz import encode_spz
from splatwear.pipelines.render import MotionLike, posed, resolve_motion
from splatwear.utils.files import check_output_path, write_bytes

EXPORT_SUFFIXES = (".ply", ".spz", ".glb")


def export(
    avatar: AvatarLike,
    path: Path | str,
    overwrite: bool = False,
    motion: MotionLike | None = None,
    frame: int | None = None,
) -> None:
    """Write the Gaussians as PLY or SPZ, or the textured and skinned mesh as GLB.

    Args:
        avatar: An avatar or the path of an avatar file.
        path: The output file. Its suffix selects the format.
        overwrite: Replace `path` if it exists.
        motion: A `Motion`, a preset's name or a motion file. By default the avatar keeps its own pose.
        frame: Index of the only frame of `motion` to write. By default GLB gets all frames, and PLY and SPZ frame 0.
    """
    path = Path(path)
    check_output_path(path, overwrite, *EXPORT_SUFFIXES)
    avatar = resolve_avatar(avatar)
    suffix = path.suffix.lower()
    animation = None
    if motion is not None and suffix == ".glb" and frame is None:
        motion = resolve_motion(avatar, motion)
        animation = motion.poses, motion.translations, motion.fps
    elif motion is not None:
        avatar = posed(avatar, motion, frame or 0)
    if suffix == ".glb":
        content = encode_glb(avatar, animation)
    else:
        content = encode_splat_ply(avatar.gaussians) if suffix == ".ply" else encode_spz(avatar.gaussians)
    write_bytes(path, content, overwrite)
