"""The `pairs` command."""

from argparse import Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import REFINER_VARIANTS, Subparsers, add_command, select_options


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    parser = add_command(subparsers, "pairs", "write double-swap shards ahead of training", run_pairs, "DIRECTORY")
    parser.add_argument("people", type=Path, help="a directory of scans or avatars")
    parser.add_argument(
        "--variant",
        choices=REFINER_VARIANTS,
        default="seamfix",
        help="portraits (seamfix, the default) or full-body images (fullbodyfix)",
    )
    parser.add_argument("--split", type=Path, metavar="FILE", help="the subjects to hold out, one per line")
    parser.add_argument(
        "--samples", type=int, default=19_000, help="maximum number of training images (default: %(default)s)"
    )
    parser.add_argument("--size", type=int, help="image height in pixels (default: 512, or 896 for fullbodyfix)")
    parser.add_argument("--views", type=int, default=72, help="images per swap (default: %(default)s)")
    parser.add_argument("--partners", type=int, default=1, help="swap partners per subject (default: %(default)s)")


def run_pairs(options: Namespace) -> None:
    """Write the shards and print their count."""
    settings = select_options(options, "size", "views", "partners", "overwrite", "variant", "split", "samples")
    shards = splatwear.write_pairs(options.people, options.out, **settings)
    print(f"Wrote {len(shards)} shards to {options.out}")
