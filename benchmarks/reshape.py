"""Time GSReshape initialized from the offsets between the bodies, against the paper's skeleton initialization.

Both use the same solver and otherwise the same settings.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.timing import time_jobs
from splatwear.editing.gsreshape.offsets import BodyOffsets
from splatwear.editing.gsreshape.proxy_meshes import build_proxy_meshes
from splatwear.editing.gsreshape.retarget import retarget_clothes
from splatwear.editing.gsreshape.settings import DEFAULT
from splatwear.editing.reshape import reshape, transfer_body_shape
from splatwear.editing.surface_layers import BodySurface
from splatwear.evaluation.avatarmix.synthetic_swaps import SyntheticSwap, align_ground_truth
from splatwear.metrics.shape import compute_surface_distance
from splatwear.reconstruction.appearance.detail import Detail

_SWAP_COUNT = 5  # One for each pair of body shapes.
# The keys are the prefixes of the measurements' names.
_SETTINGS_BY_PREFIX = {"baseline_": replace(DEFAULT, start="skeleton"), "": DEFAULT}


def run() -> dict[str, Any]:
    """Return the measurements of each swap, their means, and two speedups.

    `ratio` covers the solver, which is all that the initialization affects. `whole_ratio` also includes the work that
    both have in common: simplifying the mesh, the skeleton pre-pass, and deforming the full mesh and its Gaussians.
    """
    cases = {swap.name: _measure_swap(swap) for swap in map(SyntheticSwap.from_index, range(_SWAP_COUNT))}
    names = next(iter(cases.values())).keys()
    means = {name: sum(case[name] for case in cases.values()) / len(cases) for name in names}
    return {
        "ratio": means["baseline_seconds"] / means["seconds"],
        "whole_ratio": means["baseline_whole_seconds"] / means["whole_seconds"],
        **means,
        "cases": cases,
    }


def _measure_swap(swap: SyntheticSwap) -> dict[str, float]:
    user, model = swap.build_avatars(Detail(steps=0))
    ground_truth = swap.build_ground_truth()
    target_body = transfer_body_shape(user.body, model.body)
    solver_jobs, reshape_jobs = [], []
    for settings in _SETTINGS_BY_PREFIX.values():
        proxies = build_proxy_meshes(model, target_body, settings)
        vertices = proxies.clothes.vertices
        clothes_targets = vertices + BodyOffsets(model.body, target_body).sample(vertices, proxies.weights)
        solver_jobs.append(partial(retarget_clothes, proxies, clothes_targets, BodySurface(target_body), settings))
        reshape_jobs.append(partial(reshape, model, target_body, settings))
    solver_timings = time_jobs(solver_jobs, repeat_count=1)
    reshape_timings = time_jobs(reshape_jobs, repeat_count=1)
    measurements: dict[str, float] = {}
    for prefix, solver_timing, reshape_timing in zip(_SETTINGS_BY_PREFIX, solver_timings, reshape_timings, strict=True):
        error_meters = compute_surface_distance(*align_ground_truth(reshape_timing.result, ground_truth))
        measurements |= {
            f"{prefix}seconds": solver_timing.seconds,
            f"{prefix}whole_seconds": reshape_timing.seconds,
            f"{prefix}steps": solver_timing.result.steps,
            f"{prefix}error_mm": 1000 * error_meters,
        }
    return measurements
