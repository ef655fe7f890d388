"""The `render` command."""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import Subparsers, add_command, reject_options, select_options
from splatwear.cli.motion_options import add_motion_options, load_selected_motion
from splatwear.utils.files import check_output_path, write_bytes

_DEFAULT_FPS = 30.0


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    parser = add_command(subparsers, "render", "render an avatar to an image or a video", run_render, "X.png|X.mp4")
    parser.add_argument("avatar", type=Path)
    parser.add_argument("--yaw", type=float, default=0.0, help="camera azimuth in degrees; 180 is from behind")
    parser.add_argument("--pitch", type=float, default=0.0, help="camera elevation in degrees")
    parser.add_argument("--size", type=int, default=1024, help="width and height in pixels (default: %(default)s)")
    parser.add_argument("--portrait", action="store_true", help="show only the head and neck")
    parser.add_argument(
        "--background", type=_parse_color, default="black", help="a color name or #rrggbb (default: black)"
    )
    parser.add_argument(
        "--orbit",
        type=float,
        nargs="?",
        const=360.0,
        metavar="DEGREES",
        help="the camera's total rotation in a video (360 without a value; default: 0 with a motion, otherwise 360)",
    )
    parser.add_argument("--fps", type=float, help=f"a video's frame rate (default: {_DEFAULT_FPS:g})")
    add_motion_options(parser)
    parser.add_argument("--frame", type=int, help="index of the motion's frame, for an image (default: 0)")


def run_render(options: Namespace) -> None:
    """Write a PNG or an MP4, depending on the suffix of `--out`."""
    from splatwear.formats.images import encode_png

    check_output_path(options.out, options.overwrite, ".png", ".mp4")
    avatar = splatwear.Avatar.load(options.avatar)
    settings = select_options(options, "yaw", "pitch", "size", "portrait", "background")
    settings["motion"] = load_selected_motion(options, avatar)
    if options.out.suffix.lower() == ".mp4":
        reject_options(options, "frame", reason="applies only to images. Write a .png, or omit it")
        fps = _DEFAULT_FPS if options.fps is None else options.fps
        splatwear.film(avatar, options.out, **settings, orbit=options.orbit, fps=fps, overwrite=options.overwrite)
    else:
        reject_options(options, "orbit", "fps", reason="applies only to videos. Write an .mp4, or omit it")
        image = splatwear.picture(avatar, **settings, frame=options.frame or 0)
        write_bytes(options.out, encode_png(image), options.overwrite)
    print(f"Wrote {options.out}")


def _parse_color(text: str) -> list[float]:
    """Convert a CSS color to RGB in [0, 1]."""
    from PIL import ImageColor

    try:
        return [channel / 255 for channel in ImageColor.getrgb(text)[:3]]
    except ValueError as error:
        raise ArgumentTypeError(f"invalid color value: {text!r}") from error
