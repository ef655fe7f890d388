"""Time Splatwear's stages against their baselines: python -m benchmarks [NAME...] [--json FILE] [--overwrite]"""

import argparse
import gc
import importlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_writable, write_bytes

# Modules of this package. Each has a `run` that returns its measurements by name.
_BENCHMARK_NAMES = (
    "render",
    "render_views",
    "refiner_train",
    "refiner_infer",
    "teacher",
    "avatarvton_train",
    "reshape",
    "tryon_warm_start",
    "playback",
)


def run_benchmarks(names: Iterable[str], json_path: Path | None = None) -> None:
    """Run the benchmarks `names` and print their measurements.

    Any `json_path` is rewritten after each benchmark, so that a failure does not lose the earlier results.
    """
    results = {}
    for name in names:
        results[name] = importlib.import_module(f"benchmarks.{name}").run()
        print_measurements(name, results[name])
        if json_path:
            write_bytes(json_path, json.dumps(results, indent=2).encode(), overwrite=True)
        gc.collect()


def print_measurements(title: str, measurements: dict[str, Any]) -> None:
    """Print `title` and the numeric `measurements` on one line, then an indented line for each of their `cases`."""
    entries = (f"{name} {value:.4g}" for name, value in measurements.items() if isinstance(value, float | int))
    print(f"{title}: {', '.join(entries)}", flush=True)
    for case_name, case_measurements in measurements.get("cases", {}).items():
        print_measurements(f"  {case_name}", case_measurements)


def main() -> None:
    """Run the benchmarks that the command line selects."""
    choices = ", ".join(_BENCHMARK_NAMES)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {choices} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all measurements to this file")
    parser.add_argument("--overwrite", action="store_true", help="replace the --json file if it exists")
    options = parser.parse_args()
    if unknown_names := set(options.names) - set(_BENCHMARK_NAMES):
        parser.error(f"NAME must be one of {choices}, got {', '.join(sorted(unknown_names))}")
    try:
        if options.json:
            check_writable(options.json, options.overwrite)
        run_benchmarks(options.names or _BENCHMARK_NAMES, options.json)
    except SplatwearError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
