"""The `export` command."""

from argparse import Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import Subparsers, add_command
from splatwear.cli.motion_options import add_motion_options, load_selected_motion
from splatwear.utils.files import check_output_path


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    summary = "write splats or a skinned mesh for other tools"
    parser = add_command(subparsers, "export", summary, run_export, "X.ply|X.spz|X.glb")
    parser.add_argument("avatar", type=Path)
    add_motion_options(parser)
    parser.add_argument(
        "--frame", type=int, help="export only this frame of the motion (default: all for GLB, otherwise 0)"
    )


def run_export(options: Namespace) -> None:
    """Write the avatar in the format that the suffix of `--out` selects."""
    from splatwear.pipelines.export import EXPORT_SUFFIXES

    check_output_path(options.out, options.overwrite, *EXPORT_SUFFIXES)
    avatar = splatwear.Avatar.load(options.avatar)
    splatwear.export(avatar, options.out, options.overwrite, load_selected_motion(options, avatar), options.frame)
    print(f"Wrote {options.out}")
