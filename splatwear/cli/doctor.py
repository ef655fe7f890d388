"""The `doctor` command."""

from argparse import Namespace

import splatwear
from splatwear.cli.common import Subparsers, add_command


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    add_command(subparsers, "doctor", "list the device, the renderer and each optional model", run_doctor)


def run_doctor(options: Namespace) -> None:
    """Print the diagnostics."""
    print(splatwear.doctor())
