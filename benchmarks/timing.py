"""Measure the time and memory of jobs, and compare an optimized implementation with its baseline."""

import ctypes
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch

# On a GPU, a job's first runs select and compile its kernels, so they are not timed.
GPU_WARM_UP_RUNS = 3
_MAX_WARM_UP_SECONDS = 2.0
# On a GPU, short jobs are repeated until they have run for this long in total.
_MIN_GPU_TIMING_SECONDS = 1.0
_MEMORY_POLL_SECONDS = 0.002


class ClockTimes(NamedTuple):
    """Wall-clock time and this process's CPU time, as either a reading or a duration."""

    wall_seconds: float
    cpu_seconds: float


class Timing[T](NamedTuple):
    """The summary of several runs of one job.

    Args:
        seconds: The median wall-clock time.
        result: The return value of the last run.
        cpu_seconds: The median CPU time of the process.
        spread: The range of the wall-clock times, divided by their median.
    """

    seconds: float
    result: T
    cpu_seconds: float
    spread: float


def read_clocks() -> ClockTimes:
    """Wait for any queued GPU work, and return the current times."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return ClockTimes(time.perf_counter(), time.process_time())


def time_jobs[T](jobs: Sequence[Callable[[], T]], repeat_count: int) -> list[Timing[T]]:
    """Time each of `jobs` at least `repeat_count` times. An untimed run of the last job first fills their caches."""
    jobs[-1]()
    return _time_interleaved(jobs, repeat_count)


def compare_with_baseline[T](
    baseline: Callable[[], T],
    optimized: Callable[[], T],
    repeat_count: int,
    compute_difference: Callable[[T, T], float],
    tolerance: float,
) -> dict[str, Any]:
    """Check that two implementations agree, and time them.

    Each first runs once untimed, which provides its peak memory and the result that is checked.

    Args:
        baseline: The reference implementation.
        optimized: Splatwear's implementation.
        repeat_count: The minimum number of timed runs of each.
        compute_difference: Takes the results of `baseline` and `optimized`, in that order.
        tolerance: The largest accepted difference.

    Returns:
        The speedups `ratio` (wall-clock) and `cpu_ratio`; the `difference`; and `seconds`, `cpu_seconds`, `spread` and
        `peak_mb` for `optimized`, and again with the prefix `baseline_` for `baseline`.

    Raises:
        AssertionError: If the difference exceeds `tolerance` or is NaN.
    """
    expected, baseline_peak_mb = _run_with_peak_mb(baseline)
    actual, optimized_peak_mb = _run_with_peak_mb(optimized)
    difference = compute_difference(expected, actual)
    if not difference <= tolerance:
        raise AssertionError(f"The difference from the baseline must be at most {tolerance:g}, got {difference:.2g}.")
    baseline_timing, optimized_timing = _time_interleaved([baseline, optimized], repeat_count)
    return {
        "ratio": baseline_timing.seconds / optimized_timing.seconds,
        "cpu_ratio": baseline_timing.cpu_seconds / optimized_timing.cpu_seconds,
        "baseline_seconds": baseline_timing.seconds,
        "baseline_cpu_seconds": baseline_timing.cpu_seconds,
        "baseline_spread": baseline_timing.spread,
        "baseline_peak_mb": baseline_peak_mb,
        "seconds": optimized_timing.seconds,
        "cpu_seconds": optimized_timing.cpu_seconds,
        "spread": optimized_timing.spread,
        "peak_mb": optimized_peak_mb,
        "difference": difference,
    }


def summarize_cases(cases: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the geometric means of `ratio` and `cpu_ratio` over `cases`, the `lowest_ratio`, and the `cases`."""
    means = {key: statistics.geometric_mean(case[key] for case in cases.values()) for key in ("ratio", "cpu_ratio")}
    return {**means, "lowest_ratio": min(case["ratio"] for case in cases.values()), "cases": cases}


@contextmanager
def track_memory() -> Iterator[list[int]]:
    """Yield a list that receives samples of the memory in use, in bytes: reserved on any GPU, and otherwise resident.

    After the block, the first sample is the usage at its start and the largest is its peak.
    """
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        samples = [torch.cuda.memory_reserved()]
        yield samples
        samples.append(torch.cuda.max_memory_reserved())
        return
    if sys.platform == "linux":
        # Otherwise the block would reuse freed heap memory, which does not increase the resident size.
        ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    stop_event = threading.Event()
    samples = [process.memory_info().rss]

    def poll_memory() -> None:
        while not stop_event.wait(_MEMORY_POLL_SECONDS):
            samples.append(process.memory_info().rss)

    threading.Thread(target=poll_memory).start()
    try:
        yield samples
    finally:
        stop_event.set()


def _run_with_peak_mb[T](job: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `job`, and its peak memory above the usage at its start."""
    with track_memory() as memory_samples:
        result = job()
    return result, (max(memory_samples) - memory_samples[0]) / 1e6


def _time_interleaved[T](jobs: Sequence[Callable[[], T]], repeat_count: int) -> list[Timing[T]]:
    """Run `jobs` in round-robin order, so that changes in the machine's load affect all of them equally."""
    min_total_seconds = 0.0
    if torch.cuda.is_available():
        min_total_seconds = _MIN_GPU_TIMING_SECONDS
        for job in jobs:
            _warm_up_job(job)
    durations: list[list[ClockTimes]] = [[] for _ in jobs]
    last_results = {}
    loop_start = time.perf_counter()
    while len(durations[0]) < repeat_count or time.perf_counter() - loop_start < min_total_seconds:
        for index, job in enumerate(jobs):
            start = read_clocks()
            last_results[index] = job()
            end = read_clocks()
            duration = ClockTimes(end.wall_seconds - start.wall_seconds, end.cpu_seconds - start.cpu_seconds)
            durations[index].append(duration)
    return [_summarize_runs(durations[index], result) for index, result in last_results.items()]


def _summarize_runs[T](durations: Sequence[ClockTimes], result: T) -> Timing[T]:
    wall_seconds, cpu_seconds = zip(*durations, strict=True)
    median_seconds = statistics.median(wall_seconds)
    spread = (max(wall_seconds) - min(wall_seconds)) / median_seconds
    return Timing(median_seconds, result, statistics.median(cpu_seconds), spread)


def _warm_up_job(job: Callable[[], object]) -> None:
    start = read_clocks().wall_seconds
    for _ in range(GPU_WARM_UP_RUNS):
        job()
        if read_clocks().wall_seconds - start > _MAX_WARM_UP_SECONDS:
            return
