"""The `mix` command."""

from argparse import Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import (
    BACKBONE_HELP,
    REFINER_VARIANTS,
    WEIGHTS_HELP,
    Subparsers,
    add_command,
    print_avatar_report,
    select_options,
)
from splatwear.utils.files import check_output_path


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    summary = "combine the user's head, body shape and skin tone with the model's outfit"
    parser = add_command(subparsers, "mix", summary, run_mix, "X.avatar")
    parser.add_argument("user", type=Path, help="an avatar or a scan")
    parser.add_argument("model", type=Path, help="an avatar or a scan")
    parser.add_argument(
        "--skin-tone",
        choices=("shared", "face"),
        default="shared",
        help="estimate the tone from the skin that is bare on both (shared, the default), "
        "or from the user's face, as in the paper",
    )
    parser.add_argument(
        "--reshape",
        choices=("solve", "offsets", "paper"),
        default="solve",
        help="solve with collision handling (default), apply only the offsets between the bodies, "
        "or solve with the paper's slow settings",
    )
    parser.add_argument(
        "--refine",
        choices=("auto", "none", "seam", "full"),
        default="auto",
        help="run SeamFix (seam), SeamFix and FullbodyFix (full), "
        "or add FullbodyFix only if the clothes need it (auto, the default)",
    )
    for variant in REFINER_VARIANTS:
        parser.add_argument(
            f"--{variant}", default=f"{variant}-compact", metavar="NAME", help=f"{WEIGHTS_HELP} (default: %(default)s)"
        )
    parser.add_argument("--backbone", metavar="NAME", help=BACKBONE_HELP)


def run_mix(options: Namespace) -> None:
    """Write the mixed avatar and print its report."""
    check_output_path(options.out, options.overwrite, ".avatar")
    settings = select_options(options, "skin_tone", "reshape", "refine", "seamfix", "fullbodyfix", "backbone")
    avatar = splatwear.mix(options.user, options.model, **settings)
    avatar.save(options.out, options.overwrite)
    print(f"Wrote {options.out}")
    print_avatar_report(avatar.report)
