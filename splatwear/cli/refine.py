"""The `refine` command."""

from argparse import Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import BACKBONE_HELP, WEIGHTS_HELP, Subparsers, add_command, select_options


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    parser = add_command(subparsers, "refine", "refine renders with SeamFix or FullbodyFix", run_refine, "DIRECTORY")
    parser.add_argument(
        "images", type=Path, help="an image or a directory of images, of people on a black or transparent background"
    )
    parser.add_argument("--weights", required=True, metavar="NAME", help=WEIGHTS_HELP)
    parser.add_argument(
        "--masks", type=Path, metavar="DIRECTORY", help="refine each image only inside the mask of the same name"
    )
    parser.add_argument("--backbone", metavar="NAME", help=BACKBONE_HELP)


def run_refine(options: Namespace) -> None:
    """Write the refined images and print their count."""
    paths = splatwear.refine_images(
        **select_options(options, "images", "weights", "out", "masks", "backbone", "overwrite")
    )
    print(f"Wrote {len(paths)} images to {options.out}")
