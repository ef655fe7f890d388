"""The `zoo` command and its subcommands `list`, `pull`, `push` and `export`."""

from argparse import Namespace

import splatwear
from splatwear.cli.common import BACKBONE_HELP, WEIGHTS_HELP, Subparsers, add_command
from splatwear.utils.errors import check_choice
from splatwear.utils.files import check_output_path


def add_parser(subparsers: Subparsers) -> None:
    """Register the command and its subcommands in `subparsers`."""
    zoo_parser = subparsers.add_parser("zoo", help="list, download, upload and convert weights")
    subcommands = zoo_parser.add_subparsers(required=True)

    parser = add_command(subcommands, "list", "list the zoo's models, or show one model card", run_list)
    parser.add_argument("name", nargs="?")

    parser = add_command(subcommands, "pull", "download weights for offline use", run_pull)
    parser.add_argument("name", help="a name from the zoo, or owner/name[@revision]")

    parser = add_command(subcommands, "push", "upload weights with a model card to the Hugging Face Hub", run_push)
    parser.add_argument("weights", help=WEIGHTS_HELP)
    parser.add_argument("repository", help="owner/name")
    parser.add_argument("--public", action="store_true", help="upload to a public repository (default: private)")
    parser.add_argument("--overwrite", action="store_true", help="replace existing weights and model card")

    parser = add_command(subcommands, "export", "write an adapter for AvatarMix's code", run_export, "X.safetensors")
    parser.add_argument("weights", help=WEIGHTS_HELP)
    parser.add_argument("--backbone", metavar="NAME", help=BACKBONE_HELP)


def run_list(options: Namespace) -> None:
    """Print one line per model, or the model card of the given name."""
    from splatwear.model_zoo.model_card import format_model_card
    from splatwear.model_zoo.registry import load_registry

    registry = load_registry()
    if options.name is not None:
        check_choice("name", options.name, registry)
        print(format_model_card(registry[options.name]), end="")
        return
    for name, entry in registry.items():
        location = "on the Hub" if entry.revision else "shipped"
        print(f"{name:<23}{location:<12}{entry.architecture}. {entry.licence}.")


def run_pull(options: Namespace) -> None:
    """Download the weights and print their local path."""
    print(splatwear.pull_weights(options.name))


def run_push(options: Namespace) -> None:
    """Upload the weights and print the commit."""
    commit = splatwear.push_weights(options.weights, options.repository, options.public, options.overwrite)
    print(f"Uploaded {options.repository}@{commit}")


def run_export(options: Namespace) -> None:
    """Write the adapter in AvatarMix's format."""
    # `export_weights` checks this too, but only after seconds of imports.
    check_output_path(options.out, options.overwrite, ".safetensors")
    splatwear.export_weights(options.weights, options.out, options.backbone, options.overwrite)
    print(f"Wrote {options.out}")
