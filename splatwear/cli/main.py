"""The `splatwear` entry point. Commands defer their heavy imports until they run, so that `--help` is immediate."""

import argparse
import gc
import importlib.metadata
import sys

from splatwear.cli import (
    demo,
    doctor,
    evaluate,
    export,
    import_avatar,
    info,
    mix,
    pairs,
    refine,
    render,
    tryon,
    view,
    zoo,
)
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_local_path

# In the order of `splatwear --help`.
_COMMAND_MODULES = (import_avatar, mix, tryon, demo, refine, render, export, view, doctor, evaluate, info, pairs, zoo)
# LightningCLI parses these commands' options itself, and `cli.fit` is too heavy to import for the help text.
_TRAINING_COMMANDS = {
    "fit": "train a model, for example: fit --config seamfix.yaml",
    "validate": "evaluate a model on held-out subjects",
    "test": "the same, through Lightning's test loop",
    "predict": "write refined images of held-out subjects",
}
_GC_THRESHOLD_OBJECTS = 20_000
_INTERRUPTED_EXIT_CODE = 130


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`). A user error exits with a one-line message and code 1."""
    if arguments is None:
        arguments = sys.argv[1:]
        # Importing the libraries allocates a million long-lived objects, and scanning them for cycles would take much
        # of a short command's time. The collection at exit must stay: without it, Triton reports its objects as leaks.
        gc.set_threshold(_GC_THRESHOLD_OBJECTS)
    try:
        if arguments and arguments[0] in _TRAINING_COMMANDS:
            from splatwear.cli.fit import run_training

            run_training(arguments)
            return
        options = _create_parser().parse_args(arguments)
        if "out" in options:
            check_local_path(options.out)
        options.run(options)
    except (SplatwearError, OSError) as error:
        sys.exit(f"splatwear: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="splatwear", description="Dress 3D Gaussian avatars.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("splatwear"))
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in _COMMAND_MODULES:
        module.add_parser(subparsers)
    for name, summary in _TRAINING_COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    return parser
