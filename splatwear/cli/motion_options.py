"""The motion options of `render`, `export` and `view`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from splatwear.cli.common import reject_options

if TYPE_CHECKING:
    from splatwear.avatar.avatar import Avatar
    from splatwear.motion.motion import Motion


def add_motion_options(parser: ArgumentParser) -> None:
    """Add `--motion` and the options that modify it to `parser`."""
    parser.add_argument(
        "--motion", metavar="NAME|FILE", help="walk, turn or wave; or a BVH, AMASS, smpl_params.npz or AIST++ file"
    )
    parser.add_argument("--in-place", action="store_true", help="remove the motion's horizontal root translation")
    parser.add_argument("--up", type=str.lower, metavar="AXIS", help="the motion file's up axis, as --up=z or --up=-y")
    parser.add_argument("--motion-fps", type=float, metavar="FPS", help="override the motion's frame rate")


def load_selected_motion(options: Namespace, avatar: Avatar) -> Motion | None:
    """Return the motion that `options` select, retargeted to `avatar`, or None without `--motion`."""
    from splatwear.motion.loader import load_motion

    if options.motion is None:
        reject_options(options, "frame", "in_place", "up", "motion_fps", reason="requires a motion. Pass --motion")
        return None
    motion = load_motion(options.motion, avatar, options.up, options.motion_fps)
    return motion.in_place() if options.in_place else motion
