"""The `view` command."""

from argparse import SUPPRESS, Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import Subparsers, add_command, reject_options
from splatwear.cli.motion_options import add_motion_options, load_selected_motion


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    parser = add_command(subparsers, "view", "show avatars in a browser, and correct part labels", run_view)
    parser.add_argument("avatars", type=Path, nargs="+", metavar="avatar")
    parser.add_argument(
        "--port", type=int, default=8080, help="the port on 127.0.0.1 (default: 8080, or the next free one)"
    )
    # `main` validates `out` whenever the attribute exists, so it has no default.
    parser.add_argument(
        "--out",
        type=Path,
        default=SUPPRESS,
        metavar="X.avatar",
        help="relabel regions of one avatar by clicking, and save the result to this file",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing output")
    add_motion_options(parser)


def run_view(options: Namespace) -> None:
    """Serve the avatars until interrupted."""
    from splatwear.pipelines.label_panel import OutputFile
    from splatwear.pipelines.view import Viewer

    output_file = OutputFile(options.out, options.overwrite) if "out" in options else None
    if output_file is None:
        reject_options(options, "overwrite", reason="requires --out")
    avatars = {str(path): splatwear.Avatar.load(path) for path in options.avatars}
    motions = {}
    for name, avatar in avatars.items():
        if (motion := load_selected_motion(options, avatar)) is not None:
            motions[name] = motion
    Viewer(avatars, motions, options.port, output_file).run()
