"""Parser helpers, help texts and output formatting that several commands use."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from splatwear.utils.errors import SplatwearError

type Subparsers = argparse._SubParsersAction[ArgumentParser]

REFINER_VARIANTS = ("seamfix", "fullbodyfix")
GARMENT_CATEGORIES = ("upper", "lower", "dress")
TRAINING_PROFILES = ("auto", "paper", "cpu", "quick")
WEIGHTS_HELP = "a name from the zoo, a file, a directory, a run, or a Hub repository as owner/name[@revision]"
BACKBONE_HELP = "a local copy of the adapter's backbone"


def add_command(
    subparsers: Subparsers,
    name: str,
    summary: str,
    run: Callable[[Namespace], None],
    output_metavar: str | None = None,
) -> ArgumentParser:
    """Register a command and return its parser.

    Args:
        subparsers: The group that the command belongs to.
        name: The command as it is typed.
        summary: One line for the group's help and for the command's own.
        run: Called with the parsed options.
        output_metavar: If given, the command gets `--out` with this placeholder, and `--overwrite`.
    """
    parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    if output_metavar is not None:
        parser.add_argument("--out", type=Path, required=True, metavar=output_metavar, help="the output path")
        parser.add_argument("--overwrite", action="store_true", help="replace existing output")
    return parser


def select_options(options: Namespace, *names: str) -> dict[str, Any]:
    """Return the values of the options `names`, as keyword arguments."""
    return {name: getattr(options, name) for name in names}


def reject_options(options: Namespace, *names: str, reason: str) -> None:
    """Raise `SplatwearError` with the message "--NAME `reason`." if any of the options `names` was passed."""
    for name in names:
        value = getattr(options, name, None)
        if value is not None and value is not False:
            raise SplatwearError(f"--{name.replace('_', '-')} {reason}.")


def print_avatar_report(report: Mapping[str, float]) -> None:
    """Print each metric of an avatar's `report` on its own line."""
    for name, value in report.items():
        print(f"{name.replace('_', ' ').capitalize()}: {value:g}")
