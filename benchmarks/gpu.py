"""The checks and benchmarks that need a GPU, on random weights and offline: python -m benchmarks.gpu [STAGE...]

The correctness checks come first. Each stage runs in its own process and writes STAGE.json, and a stage whose file
exists is skipped, so an interrupted run loses at most one stage.
"""

import argparse
import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.__main__ import print_measurements
from splatwear.rendering.cuda import get_render_device
from splatwear.utils.files import write_bytes

_MAX_TRAINING_GB = 24
_MAX_INFERENCE_GB = 16
_CONFIG_NAMES = ("seamfix", "fullbodyfix", "avatarvton")
# `reshape` is omitted because its solver runs on the CPU on any machine.
_BENCHMARKS = ("render", "render_views", "refiner_train", "refiner_infer", "teacher", "avatarvton_train", "playback")


def check_rasterizer(_: argparse.Namespace) -> dict[str, Any]:
    """Compare gsplat's image and gradients with those of the CPU rasterizer."""
    from benchmarks.render import RELATIVE_TOLERANCE, render_rgb, render_with_gradients
    from splatwear.geometry.camera import fit_camera_to_points
    from tests.fixtures.avatars import create_body_gaussians
    from tests.fixtures.tensors import compute_relative_difference

    gaussians = create_body_gaussians(200_000)
    image_gradient = torch.rand(3, 512, 512)
    render_image = partial(render_rgb, fit_camera_to_points(gaussians.means, 30))
    expected = render_with_gradients(render_image, gaussians, image_gradient)
    actual = render_with_gradients(render_image, gaussians.to("cuda"), image_gradient.cuda())
    difference = compute_relative_difference(expected, [tensor.cpu() for tensor in actual])
    return {"difference": difference, "passed": difference < RELATIVE_TOLERANCE}


def check_commands(options: argparse.Namespace) -> dict[str, Any]:
    """Check that `import`, `mix` and `tryon` on `options.inputs` give the same results on the GPU as on the CPU."""
    from benchmarks import device_agreement

    user, model, garment = options.inputs
    measurements = device_agreement.run(user, model, garment, options.out / "commands.png")
    cases = measurements["cases"]
    passed = all(cases[command]["psnr"] >= min_psnr for command, min_psnr in device_agreement.MIN_PSNR_DB.items())
    return measurements | {"passed": passed}


def check_merged_refiners(_: argparse.Namespace) -> dict[str, Any]:
    """Check that each full-size refiner gives the same images once merged, within the memory limit for inference."""
    from benchmarks import full_size

    cases = full_size.measure_refiners()
    return {"cases": cases, "passed": all(case["inference_gb"] <= _MAX_INFERENCE_GB for case in cases.values())}


def check_training(config_name: str, _: argparse.Namespace) -> dict[str, Any]:
    """Time `fit` for the packaged config `config_name` at the paper's size, and check its peak memory."""
    from benchmarks import recipe_steps

    measurements = recipe_steps.run(config_name)
    return measurements | {"passed": measurements["peak_gb"] <= _MAX_TRAINING_GB}


def run_benchmark(name: str, _: argparse.Namespace) -> dict[str, Any]:
    """Return the measurements of the benchmark `name`."""
    return importlib.import_module(f"benchmarks.{name}").run()


# Each stage takes the command-line options and returns its measurements, with `passed` if it is a check.
_STAGES: dict[str, Callable[[argparse.Namespace], dict[str, Any]]] = {
    "rasterizer": check_rasterizer,
    "commands": check_commands,
    "merged_refiners": check_merged_refiners,
    **{f"fit_{name}": partial(check_training, name) for name in _CONFIG_NAMES},
    **{name: partial(run_benchmark, name) for name in _BENCHMARKS},
}


def run_stage(name: str, options: argparse.Namespace) -> bool:
    """Run the stage `name` in this process, and return whether it passed.

    Its measurements are written to STAGE.json in `options.out`, or to STAGE.failed.json if it did not pass.
    """
    measurements = _STAGES[name](options) | {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    print_measurements(name, measurements)
    passed = bool(measurements.get("passed", True))
    path = options.out / (f"{name}.json" if passed else f"{name}.failed.json")
    write_bytes(path, json.dumps(measurements, indent=2).encode(), overwrite=True)
    return passed


def main() -> None:
    """Run each selected stage that has no result yet, and exit with code 1 if any fails."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", choices=_STAGES, metavar="STAGE", help=f"any of {', '.join(_STAGES)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="output directory (default: %(default)s)")
    inputs_help = "two scans and a photo of a top, without which the commands stage is skipped"
    parser.add_argument("--inputs", type=Path, nargs=3, metavar=("USER", "MODEL", "GARMENT"), help=inputs_help)
    options = parser.parse_args()
    if "commands" in options.stages and options.inputs is None:
        parser.error("the commands stage requires --inputs")
    if get_render_device().type != "cuda":
        sys.exit("These stages require a CUDA GPU on which gsplat runs. Without one, run python -m benchmarks.")
    options.out.mkdir(parents=True, exist_ok=True)
    names = options.stages or [name for name in _STAGES if name != "commands" or options.inputs]
    pending = [name for name in names if not (options.out / f"{name}.json").exists()]
    if len(pending) == 1:
        failed = [] if run_stage(pending[0], options) else pending
    else:
        flags = [f"--out={options.out}", *(["--inputs", *options.inputs] if options.inputs else [])]
        command = [sys.executable, "-m", "benchmarks.gpu"]
        failed = [name for name in pending if subprocess.run([*command, name, *flags], check=False).returncode]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
