"""The `demo` command."""

from argparse import Namespace

import splatwear
from splatwear.cli.common import Subparsers, add_command


def add_parser(subparsers: Subparsers) -> None:
    """Register the command in `subparsers`."""
    add_command(subparsers, "demo", "create a swap and an animated try-on of synthetic subjects", run_demo, "DIRECTORY")


def run_demo(options: Namespace) -> None:
    """Write the demo's files and print commands that use them."""
    out = options.out
    splatwear.demo(out, options.overwrite)
    print(f"""Wrote {out}. Open swap.png, tryon.png and tryon.mp4. Then try:
  splatwear view {out / "tryon.avatar"} {out / "swap.avatar"}
  splatwear tryon {out / "swap.avatar"} SHOP_PHOTO.jpg --category upper --preview --out mine.avatar
  splatwear mix YOUR_SCAN.glb {out / "model.avatar"} --out me.avatar
  splatwear doctor""")
