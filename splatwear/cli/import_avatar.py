"""The `import` command."""

from argparse import Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import Subparsers, add_command, select_options
from splatwear.utils.errors import SplatwearError

_MEASUREMENT_HELP = {
    "chest": "the girth at the fullest part of the chest",
    "waist": "the girth at the natural waist",
    "hips": "the girth at the fullest part of the buttocks",
    "inseam": "the height of the crotch above the floor, without shoes",
}


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    parser = add_command(subparsers, "import", "create an avatar from a scan, splats or photos", run_import, "X.avatar")
    parser.add_argument(
        "input",
        type=Path,
        help="a GLB, glTF, OBJ, PLY, SPZ or .splat file, or a capture directory; "
        "or a directory of these, with --out DIRECTORY",
    )
    parser.add_argument(
        "--height", type=float, metavar="METERS", help="the subject's height, for an input without metric scale"
    )
    parser.add_argument(
        "--quality",
        choices=("draft", "standard", "high"),
        default="standard",
        help="trade time for sharpness (default: standard)",
    )
    parser.add_argument("--sex", choices=("female", "male"), help="the sex of the body (default: estimated)")
    for name, description in _MEASUREMENT_HELP.items():
        parser.add_argument(f"--{name}", type=float, metavar="CM", help=f"{description}, which binds the body fit")
    parser.add_argument("--body-model", help="anny (default), smplx, smplx-female or smplx-male")
    parser.add_argument(
        "--frame", type=int, default=0, help="frame index in an AvatarReX, THuman4.0 or ActorsHQ sequence (default: 0)"
    )
    parser.add_argument(
        "--labels", type=Path, metavar="FILE", help="the part label of each vertex or Gaussian, as NPY or text"
    )
    parser.add_argument(
        "--parser",
        metavar="NAME",
        help="label the parts with this DINOv2 model or human parser, from the Hub or a directory; "
        "none uses color and geometry, without a download (default: facebook/dinov2-small)",
    )


def run_import(options: Namespace) -> None:
    """Import one subject, or every subject in a directory, and print a summary."""
    from splatwear.avatar.serialization import is_avatar_file
    from splatwear.formats.calibrations import find_calibration
    from splatwear.pipelines.import_avatar import get_preview_path

    settings = select_options(options, "out", "overwrite", "body_model", "height", "frame", "labels", "parser")
    settings |= select_options(options, "quality", "sex", *_MEASUREMENT_HELP)
    if options.input.is_dir() and not is_avatar_file(options.out) and not find_calibration(options.input):
        written, skipped, failed = splatwear.import_folder(options.input, **settings)
        print(f"Wrote {len(written)} avatars to {options.out}; skipped {len(skipped)} that already exist.")
        if failed:
            raise SplatwearError("\n  ".join([f"{len(failed)} could not be imported:", *failed.values()]))
        return
    avatar = splatwear.import_avatar(options.input, **settings)
    print(f"Wrote {options.out}, {avatar.height:.2f} m tall")
    if not is_avatar_file(options.input):
        print(f"Body fit: confidence {avatar.report['fit_confidence']:.2f}, preview in {get_preview_path(options.out)}")
