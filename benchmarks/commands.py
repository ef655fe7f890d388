"""Time each command end to end, on generated inputs: python -m benchmarks.commands [NAME...]

`first` is the command's first run, whose caches contain only the body model and kernels that earlier commands added.
`again` is a second run, with the body model and the compiled kernels cached, but no results. `python` is the equivalent
function call, also without cached results, in a process that has already imported the package.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trimesh

import splatwear
from splatwear import Avatar
from splatwear.garments.synthetic_photos import create_synthetic_garment
from splatwear.people.outfit import random_outfit
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.subjects import SyntheticSubject

_FIRST_SEED = 900
_SUBJECT_COUNT = 4
_USER_PATH = "people/0.avatar"
_MODEL_PATH = "people/1.avatar"


class _Job(NamedTuple):
    """The arguments of a `splatwear` command, and the equivalent Python call. Any output goes to `out/`."""

    arguments: str
    call_function: Callable[[], object]


def _create_jobs() -> dict[str, _Job]:
    load_user = partial(Avatar.load, _USER_PATH)

    def export_user(path: str) -> None:
        splatwear.export(load_user(), path)

    jobs = {"info": _Job(f"info {_USER_PATH}", lambda: splatwear.describe(load_user()))}
    for stem in ("scan", "large_scan"):
        import_scan = partial(splatwear.import_avatar, f"{stem}.glb", out="out/x.avatar")
        jobs[f"import_{stem}"] = _Job(f"import {stem}.glb --out out/x.avatar", import_scan)
    for extension in ("ply", "spz", "glb"):
        output_path = f"out/x.{extension}"
        jobs[f"export_{extension}"] = _Job(
            f"export {_USER_PATH} --out {output_path}", partial(export_user, output_path)
        )
    return jobs | {
        "render": _Job(f"render {_USER_PATH} --out out/x.png", lambda: splatwear.picture(load_user())),
        "render_walk": _Job(
            f"render {_USER_PATH} --motion walk --out out/x.mp4",
            lambda: splatwear.film(load_user(), "out/x.mp4", "walk"),
        ),
        "mix": _Job(
            f"mix {_USER_PATH} {_MODEL_PATH} --out out/x.avatar",
            lambda: splatwear.mix(_USER_PATH, _MODEL_PATH).save("out/x.avatar"),
        ),
        "pairs": _Job("pairs people --views 18 --out out", lambda: splatwear.write_pairs("people", "out", views=18)),
        "tryon": _Job(
            f"tryon {_USER_PATH} top.png --category upper --out out/x.avatar",
            lambda: splatwear.tryon(_USER_PATH, "top.png", "upper", out="out/x.avatar"),
        ),
        "evaluate": _Job(
            "evaluate avatarmix --people people --pairs 1 --views 2 --methods avatar --out out",
            lambda: splatwear.evaluate("avatarmix", "out", people=Path("people"), pairs=1, views=2, methods=["avatar"]),
        ),
    }


def _write_inputs() -> None:
    """Write the avatars, the garment photo and the two scans to the working directory."""
    for index in range(_SUBJECT_COUNT):
        SyntheticSubject(_FIRST_SEED + index, Detail(steps=0)).load_avatar().save(f"people/{index}.avatar")
    shutil.copy(create_synthetic_garment(random_outfit(_FIRST_SEED), "upper").front, "top.png")
    user = Avatar.load(_USER_PATH)
    splatwear.export(user, "scan.glb")
    scan = trimesh.load_mesh("scan.glb")
    large_scan = scan.subdivide().subdivide()
    large_scan.export("large_scan.glb")
    triangle_counts = f"{len(scan.faces):,} and {len(large_scan.faces):,}"
    print(f"{len(user.gaussians):,} Gaussians; scans of {triangle_counts} triangles", flush=True)


def _time_uncached(job: Callable[[], object]) -> float:
    """Delete all outputs and cached results except the body model, and return the duration of `job` in seconds."""
    for directory in (Path("out"), *Path("cache").glob("*")):
        if directory.name != "bodies":
            shutil.rmtree(directory, ignore_errors=True)
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def run(names: list[str]) -> None:
    """Print the three timings of each job in `names`, or of all jobs if it is empty."""
    jobs = _create_jobs()
    executable = Path(sys.executable).with_name("splatwear")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        _write_inputs()
        os.environ["SPLATWEAR_CACHE"] = f"{directory}/cache"
        environment = os.environ | {"NUMBA_CACHE_DIR": f"{directory}/kernels"}
        # The package imports each public name's module on first access, which must not be timed.
        for public_name in splatwear.__all__:
            getattr(splatwear, public_name)
        for name in names or jobs:
            command = [executable, *jobs[name].arguments.split()]
            run_command = partial(subprocess.run, command, env=environment, check=True, capture_output=True)
            first_seconds = _time_uncached(run_command)
            second_seconds = _time_uncached(run_command)
            function_seconds = _time_uncached(jobs[name].call_function)
            summary = f"first {first_seconds:.1f} s, again {second_seconds:.1f} s, python {function_seconds:.2f} s"
            print(f"{name}: {summary}", flush=True)


def main() -> None:
    """Run the jobs that the command line selects."""
    job_names = list(_create_jobs())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(job_names)} (default: all)")
    names = parser.parse_args().names
    if unknown_names := set(names) - set(job_names):
        parser.error(f"NAME must be one of {', '.join(job_names)}, got {', '.join(sorted(unknown_names))}")
    run(names)


if __name__ == "__main__":
    main()
