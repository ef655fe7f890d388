"""Compare outfit swaps of synthetic subjects with their ground truth: python -m benchmarks.swap_accuracy [--pairs N]"""

import argparse
from typing import Literal

import torch

from splatwear import mix
from splatwear.evaluation.avatarmix.synthetic_swaps import SyntheticSwap, align_ground_truth
from splatwear.metrics.shape import compute_girth_errors, compute_surface_distance
from splatwear.reconstruction.appearance.detail import Detail


def measure_swap(swap: SyntheticSwap, reshape: Literal["solve", "offsets", "paper"]) -> dict[str, float]:
    """Mix `swap` with the method `reshape` and no refinement, and return its shape errors and the avatar's report."""
    mixed = mix(*swap.build_avatars(Detail(steps=0)), reshape=reshape, refine="none")
    actual, expected = align_ground_truth(mixed, swap.build_ground_truth())
    girth_errors = {f"{name}_percent": 100 * error for name, error in compute_girth_errors(actual, expected).items()}
    return {"surface_mm": 1000 * compute_surface_distance(actual, expected), **girth_errors, **mixed.report}


def main() -> None:
    """Print the measurements of each swap, and then their means and maxima."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30, help="number of swaps (default: %(default)s)")
    reshape_help = "as for splatwear mix (default: %(default)s)"
    parser.add_argument("--reshape", choices=("solve", "offsets", "paper"), default="solve", help=reshape_help)
    options = parser.parse_args()
    rows = []
    for swap in map(SyntheticSwap.from_index, range(options.pairs)):
        measurements = measure_swap(swap, options.reshape)
        rows.append(measurements)
        print(f"{swap.name}:", ", ".join(f"{name} {value:.3g}" for name, value in measurements.items()), flush=True)
    for name in rows[0]:
        values = torch.tensor([float(row[name]) for row in rows])
        print(f"{name}: mean {values.mean():.2f}, maximum {values.max():.2f}")


if __name__ == "__main__":
    main()
