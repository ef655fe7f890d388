"""Measure time and memory for inputs of a typical size and 10 times that: python -m benchmarks.input_scaling

It runs only on Linux.
"""

import json
import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import trimesh
from PIL import Image

from splatwear.formats.images import read_rgba
from splatwear.formats.scans import read_scan
from splatwear.formats.splat_ply import encode_splat_ply
from splatwear.formats.splats import read_splats
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.reconstruction.alignment.mesh_cleanup import clean_scan
from splatwear.reconstruction.sources import find_inputs, list_source_files
from splatwear.rendering.splats import render

_WARM_UP_SIZE = 1000


class _Case(NamedTuple):
    """How to generate an input of a given size, the operation to measure on it, and its typical size."""

    write_input: Callable[[Path, int], None]
    process_input: Callable[[Path], object]
    typical_size: int


def _write_photo(path: Path, pixel_count: int) -> None:
    side = round(pixel_count**0.5)
    Image.radial_gradient("L").convert("RGB").resize((side, side)).save(path)


def _write_scan(path: Path, triangle_count: int) -> None:
    section_count = round((triangle_count / 2) ** 0.5)
    mesh = trimesh.creation.torus(0.5, 0.2, section_count, section_count)
    mesh.visual.vertex_colors = (127 + 127 * mesh.vertices).astype(np.uint8)
    mesh.export(path)


def _write_splats(path: Path, count: int) -> None:
    """Write `count` random Gaussians. The first is large enough to cover the whole image."""
    torch.manual_seed(0)
    scales = torch.full((count, 3), count**-0.5)
    scales[0] = 10
    means = torch.rand(count, 3) - 0.5
    gaussians = Gaussians(means, torch.randn(count, 4), scales, torch.rand(count), torch.rand(count, 3))
    path.write_bytes(encode_splat_ply(gaussians))


def _write_capture(path: Path, frame_count: int) -> None:
    """Write a one-camera capture in AvatarReX's layout, whose image files are empty."""
    (path / "0/mask/pha").mkdir(parents=True)
    for frame_index in range(frame_count):
        for directory in ("0", "0/mask/pha"):
            (path / directory / f"{frame_index:08}.jpg").touch()
    camera = {"K": np.eye(3).tolist(), "R": np.eye(3).tolist(), "T": [0, 0, 0], "imgSize": [8, 8]}
    (path / "calibration_full.json").write_text(json.dumps({"0": camera}))


def _read_and_clean_scan(path: Path) -> object:
    return clean_scan(read_scan(path))


def _read_and_render_splats(path: Path) -> object:
    return render(read_splats(path), Camera.orbit(torch.zeros(3), 2.5))


def _list_frame_files(path: Path) -> object:
    return [list_source_files(capture, frame=7) for capture in find_inputs(path.parent)]


# The keys are the inputs' file names.
_CASES = {
    "photo.jpg": _Case(_write_photo, read_rgba, 12_000_000),
    "scan.ply": _Case(_write_scan, _read_and_clean_scan, 200_000),
    "scan.glb": _Case(_write_scan, _read_and_clean_scan, 200_000),
    "scan.obj": _Case(_write_scan, _read_and_clean_scan, 200_000),
    "splats.ply": _Case(_write_splats, _read_and_render_splats, 200_000),
    "capture": _Case(_write_capture, _list_frame_files, 3200),
}


def _measure_usage(process_input: Callable[[Path], object], warm_up_path: Path, path: Path) -> str:
    """Return a summary of the CPU time of `process_input(path)` and of its increase in the peak resident memory."""
    process_input(warm_up_path)
    before = resource.getrusage(resource.RUSAGE_SELF)
    process_input(path)
    after = resource.getrusage(resource.RUSAGE_SELF)
    user_seconds = after.ru_utime - before.ru_utime
    system_seconds = after.ru_stime - before.ru_stime
    peak_increase_mb = (after.ru_maxrss - before.ru_maxrss) / 1024
    return f"{user_seconds:.3f} s user, {system_seconds:.3f} s system, {peak_increase_mb:.0f} MB"


def _call_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a forked process, so that its peak memory does not affect other measurements."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    """Print the measurements of every case at both sizes."""
    for name, case in _CASES.items():
        sizes = (case.typical_size, 10 * case.typical_size)
        with tempfile.TemporaryDirectory() as directory:
            paths = {size: Path(directory, str(size), name) for size in (_WARM_UP_SIZE, *sizes)}
            for size, path in paths.items():
                path.parent.mkdir()
                _call_in_subprocess(case.write_input, path, size)
            for size in sizes:
                summary = _call_in_subprocess(_measure_usage, case.process_input, paths[_WARM_UP_SIZE], paths[size])
                print(f"{name}, {size:,}: {summary}", flush=True)


if __name__ == "__main__":
    main()
