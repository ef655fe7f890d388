"""The `info` command."""

import json
from argparse import Namespace
from pathlib import Path

import splatwear
from splatwear.cli.common import Subparsers, add_command, print_avatar_report


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    parser = add_command(subparsers, "info", "describe an avatar", run_info)
    parser.add_argument("avatar", type=Path)
    parser.add_argument("--json", action="store_true", help="print every field, including the joints, as JSON")


def run_info(options: Namespace) -> None:
    """Print the avatar's description as text or as JSON."""
    description = splatwear.describe(options.avatar)
    if options.json:
        print(json.dumps(description))
        return
    print("{gaussians:,} Gaussians on {faces:,} faces, {height_m:.2f} m tall".format(**description))
    print("Parts:", ", ".join(f"{name} {count:,}" for name, count in description["parts"].items() if count))
    print_avatar_report(description["report"])
    for model in description["models"]:
        print("Made with {name}: {source}. License: {licence}".format(**model))
