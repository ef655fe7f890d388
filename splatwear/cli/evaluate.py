"""The `evaluate` command and its subcommands `avatarmix`, `avatarvton` and `tally`."""

from argparse import SUPPRESS, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import splatwear
from splatwear.cli.common import GARMENT_CATEGORIES, REFINER_VARIANTS, TRAINING_PROFILES, Subparsers, add_command

_MODEL_HELP = "a Hub repository, a local copy, or none"


def add_parser(subparsers: Subparsers) -> None:
    """Register the command and its subcommands in `subparsers`."""
    summary = "score results with a paper's protocol, and write tables and a report"
    parser = subparsers.add_parser("evaluate", help=summary, description=summary)
    subcommands = parser.add_subparsers(required=True, metavar="avatarmix|avatarvton|tally")
    _add_avatarmix_parser(subcommands)
    _add_avatarvton_parser(subcommands)
    _add_tally_parser(subcommands)


def run_evaluation(paper: Literal["avatarmix", "avatarvton"], options: Namespace) -> None:
    """Run the protocol of `paper` and print the first method's scores."""
    settings = {name: value for name, value in vars(options).items() if name != "run"}
    if "study" in settings:
        # `--study` without names selects the protocol's default methods.
        settings["study"] = settings["study"] or True
    if (results := splatwear.evaluate(paper, **settings)) is None:
        return
    first_method = next(iter(results["methods"].values()))
    print(f"{first_method['label']}:")
    for name, score in first_method["scores"].items():
        print(f"  {name}: {score['mean']:.4g}")
    if results["not_computed"]:
        print(f"Not computed: {', '.join(results['not_computed'])}. The report gives the reasons.")
    print(f"Wrote results.json, results.csv and report.html to {options.out}")
    if "study" in settings:
        print("Send study.html to the participants, and keep study-key.json private.")


def run_tally(options: Namespace) -> None:
    """Print each method's fraction of the votes on each question."""
    from splatwear.evaluation.report.user_study import tally_votes

    tally = tally_votes(options.folder, options.answers, options.overwrite)
    print(f"Participants: {tally['participants']}. Cases: {tally['cases']}.")
    for question, estimates in tally["shares"].items():
        print(tally["questions"][question])
        for method, estimate in estimates.items():
            low, high = estimate["ci95"]
            print(f"  {tally['methods'][method]}: {estimate['mean']:.1%} ({low:.0%} to {high:.0%})")


def _add_protocol_parser(
    subcommands: Subparsers, paper: Literal["avatarmix", "avatarvton"], summary: str
) -> Callable[..., object]:
    """Register a protocol with the options that both have, and return a function that adds further options.

    An option that is not passed is absent from the namespace, so each default is defined once, in the protocol class.
    """
    parser = add_command(subcommands, paper, summary, partial(run_evaluation, paper), "DIRECTORY")
    add_option = partial(parser.add_argument, default=SUPPRESS)
    add_option("--methods", nargs="*", metavar="NAME", help="the methods to score (default: all)")
    add_option("--images", nargs="+", action="extend", type=Path, metavar="DIRECTORY", help="other methods' images")
    add_option("--study", nargs="*", metavar="METHOD", help="also write a blinded user study")
    add_option("--seed", type=int, help="random seed that selects the cases (default: 0)")
    add_option("--dino", metavar="NAME", help=f"{_MODEL_HELP} (default: facebook/dinov2-small)")
    add_option("--vgg", metavar="NAME", help=f"for LPIPS: {_MODEL_HELP} (default: timm/vgg16.tv_in1k)")
    add_option("--raft", metavar="FILE", help="torchvision's raft_large weights, which add a warping RMSE with RAFT")
    return add_option


def _add_avatarmix_parser(subcommands: Subparsers) -> None:
    add_option = _add_protocol_parser(subcommands, "avatarmix", "score outfit swaps on synthetic subjects or your own")
    add_option("--people", type=Path, metavar="DIRECTORY", help="scans or avatars; the held-out subjects are paired")
    add_option("--split", type=Path, metavar="FILE", help="the held-out subjects, one per line (default: a quarter)")
    add_option("--everyone", action="store_true", help="pair all subjects, for weights that were trained on others")
    add_option("--swaps", type=Path, metavar="CSV", help="a file with the columns user, model and, optionally, truth")
    add_option("--pairs", type=int, help="number of pairs (default: 3 synthetic, one per subject, or every CSV row)")
    add_option("--views", type=int, help="how many of the 36 views to score (default: 36)")
    add_option("--size", type=int, help="image width and height in pixels (default: 512)")
    for variant in REFINER_VARIANTS:
        add_option(f"--{variant}", metavar="NAME", help=f"weights or a run, as for mix (default: {variant}-compact)")
    add_option("--backbone", metavar="NAME", help="a local copy of the adapters' backbone")


def _add_avatarvton_parser(subcommands: Subparsers) -> None:
    summary = "score animated try-ons on synthetic subjects or your own"
    add_option = _add_protocol_parser(subcommands, "avatarvton", summary)
    add_option("--person", type=Path, help="an avatar, a scan or a sequence, as for tryon")
    add_option("--garment", type=Path, metavar="PHOTO", help="a shop photo; requires --person")
    add_option("--category", choices=GARMENT_CATEGORIES, help="the garment's category (default: upper)")
    add_option("--back", type=Path, metavar="PHOTO", help="a photo of the garment's back")
    add_option("--avatar", type=Path, help="a trained try-on or its run directory (default: train one)")
    add_option("--worn", action="store_true", help="the person already wears the garment, and is the ground truth")
    add_option("--tryons", type=Path, metavar="CSV", help="a file with the six options above as its columns")
    add_option("--cases", type=int, help="number of cases (default: 2 synthetic, or every CSV row)")
    add_option("--ablations", action="store_true", help="also train and score the paper's four ablations")
    add_option("--teacher", choices=("warp", "idm"), help="for your own subjects (default: from the profile)")
    add_option("--profile", choices=TRAINING_PROFILES, help="training scale (default: auto)")
    add_option(
        "--config",
        dest="configs",
        action="append",
        type=Path,
        metavar="FILE",
        help="a file of overrides for avatarvton.yaml",
    )
    add_option("--steps", type=int, help="steps per training run (default: from the config)")
    add_option("--size", type=int, help="frame height in pixels (default: from the config)")
    add_option("--motion", metavar="NAME", help="walk, turn, wave or a file (default: turn)")
    add_option("--frames", type=int, help="number of frames to score, at 8 per second (default: 32)")
    add_option("--subject-dino", metavar="NAME", help=f"{_MODEL_HELP} (default: facebook/dino-vitb16)")
    add_option("--clip", metavar="NAME", help=f"{_MODEL_HELP} (default: openai/clip-vit-base-patch32)")
    add_option("--musiq", metavar="NAME", help=f"{_MODEL_HELP} (default: chaofengc/IQA-PyTorch-Weights)")


def _add_tally_parser(subcommands: Subparsers) -> None:
    parser = add_command(subcommands, "tally", "count the votes of a user study", run_tally)
    parser.add_argument("folder", type=Path, metavar="directory", help="the evaluation directory with the study")
    parser.add_argument(
        "answers", type=Path, nargs="+", help="the files that the participants saved, or a directory of them"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing tally")
