"""The `tryon` command."""

from argparse import Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import GARMENT_CATEGORIES, TRAINING_PROFILES, Subparsers, add_command, select_options
from splatwear.utils.errors import SplatwearError


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    parser = add_command(subparsers, "tryon", "dress a person in a garment from its shop photo", run_tryon, "X.avatar")
    parser.add_argument("person", type=Path, help="an avatar, a scan, or a captured sequence with smpl_params.npz")
    parser.add_argument(
        "garment", type=Path, help="a photo; or a directory of photos, VITON-HD or DressCode, with --out DIRECTORY"
    )
    parser.add_argument(
        "--category",
        type=str.lower,
        choices=GARMENT_CATEGORIES,
        help="a top (upper), trousers or a skirt (lower), or a dress; not required for VITON-HD and DressCode",
    )
    parser.add_argument("--back", type=Path, metavar="PHOTO", help="a photo of the garment's back")
    parser.add_argument(
        "--caption", metavar="WORDS", help="the garment's description for IDM-VTON, such as: short sleeve t-shirt"
    )
    parser.add_argument(
        "--teacher",
        metavar="NAME",
        help="warp, idm, or a directory for another model's images (default: idm on CUDA, warp elsewhere)",
    )
    parser.add_argument("--teacher-weights", metavar="DIRECTORY", help="a local copy of yisol/IDM-VTON")
    parser.add_argument(
        "--teacher-dresscode-weights",
        metavar="DIRECTORY",
        help="a local copy of yisol/IDM-VTON-DC, which is used for the lower and dress categories",
    )
    training_length = parser.add_mutually_exclusive_group()
    training_length.add_argument("--steps", type=int, help="training steps per garment (default: from the profile)")
    training_length.add_argument(
        "--preview", dest="steps", action="store_const", const=0, help="skip training; takes seconds with warp"
    )
    parser.add_argument(
        "--profile", type=str.lower, choices=TRAINING_PROFILES, default="auto", help="training scale (default: auto)"
    )
    parser.add_argument(
        "--config", action="append", default=[], metavar="FILE", help="a file of overrides for avatarvton.yaml"
    )


def run_tryon(options: Namespace) -> None:
    """Try on one garment, or every garment in a directory, and print the outcome."""
    settings = select_options(options, "person", "out", "category", "overwrite", "steps", "profile")
    settings |= select_options(options, "teacher", "teacher_weights", "teacher_dresscode_weights")
    settings["configs"] = options.config
    if not options.garment.is_dir():
        if options.category is None:
            raise SplatwearError(
                f"The category of {options.garment} is unknown. Pass --category upper, lower or dress."
            )
        splatwear.tryon(garment=options.garment, back=options.back, caption=options.caption, **settings)
        print(f"Wrote {options.out}")
        return
    if options.back or options.caption:
        raise SplatwearError(
            "--back and --caption apply to a single photo. In a directory, name a back photo NAME_back.jpg."
        )
    statuses = splatwear.tryon_folder(garments=options.garment, **settings)
    for name, status in statuses.items():
        print(f"{name}: {status}")
    if failure_count := sum(status not in ("done", "skipped") for status in statuses.values()):
        raise SplatwearError(f"{failure_count} of {len(statuses)} garments failed. The others are in {options.out}.")
