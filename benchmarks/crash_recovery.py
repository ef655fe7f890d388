"""Repeatedly kill and restart a command, and compare its output files with those of an uninterrupted run.

python -m benchmarks.crash_recovery --kills 8 --within 3 -- pairs /data/people --out out
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from splatwear.utils.cache import hash_file

_OUTPUT_SUFFIXES = (".tar", ".avatar", ".png", ".safetensors")
# Acquiring a lock starts a unit of work. Configs and logs do not show progress, since they are written before any.
_PROGRESS_SUFFIXES = (".lock", ".ckpt")
# Reacquiring the lock of a killed process modifies no file, so after this time the work is assumed to have started.
_STARTUP_TIMEOUT_NS = 10 * 10**9
_POLL_INTERVAL_SECONDS = 0.05


def _start_command(arguments: list[str], directory: Path) -> subprocess.Popen:
    """Start `splatwear` in a new process group, with `directory` as its working directory and its cache's parent."""
    directory.mkdir(exist_ok=True)
    command = [sys.executable, str(Path(__file__).parents[1] / "train.py"), *arguments]
    environment = os.environ | {"SPLATWEAR_CACHE": str(directory / "cache")}
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, start_new_session=True)


def _get_last_progress_ns(directory: Path) -> int:
    """Return the latest modification time of a lock or checkpoint, or the current time if one was just deleted."""
    with contextlib.suppress(FileNotFoundError):
        paths = (path for path in directory.rglob("*") if path.suffix in _PROGRESS_SUFFIXES)
        return max((path.stat().st_mtime_ns for path in paths), default=0)
    return time.time_ns()


def _hash_outputs(directory: Path) -> dict[str, str]:
    """Return the hash of the newest output file of each name.

    Training's sample images are excluded, since they are spread over one run directory for each restart.
    """
    paths = sorted(directory.rglob("*"), key=lambda path: path.stat().st_mtime_ns)
    included = (path for path in paths if {"cache", "samples"}.isdisjoint(path.relative_to(directory).parts))
    return {path.name: hash_file(path) for path in included if path.suffix in _OUTPUT_SUFFIXES}


def _run_with_kills(arguments: list[str], directory: Path, max_kills: int, max_delay_seconds: float) -> tuple[int, int]:
    """Kill and restart the command until it exits by itself, and return its exit code and the number of kills."""
    rng = random.Random(0)
    kill_count = 0
    while True:
        start_ns = time.time_ns()
        process = _start_command(arguments, directory)
        deadline_ns = start_ns + _STARTUP_TIMEOUT_NS
        while process.poll() is None and _get_last_progress_ns(directory) < start_ns and time.time_ns() < deadline_ns:
            time.sleep(_POLL_INTERVAL_SECONDS)
        timeout = rng.uniform(0, max_delay_seconds) if kill_count < max_kills else None
        try:
            return process.wait(timeout), kill_count
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            kill_count += 1


def main() -> None:
    """Run the command line's command with and without kills, and exit with code 1 unless the outputs are identical."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crash_recovery", description=__doc__)
    parser.add_argument("--kills", type=int, default=8, help="maximum number of kills (default: %(default)s)")
    delay_help = "maximum seconds from the start of the work to each kill (default: %(default)s)"
    parser.add_argument("--within", type=float, default=3, help=delay_help)
    parser.add_argument("arguments", nargs="+", help="a splatwear command, with absolute inputs and a relative output")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        reference_directory = Path(root, "uninterrupted")
        interrupted_directory = Path(root, "interrupted")
        if exit_code := _start_command(options.arguments, reference_directory).wait():
            sys.exit(f"The uninterrupted run failed with exit code {exit_code}.")
        exit_code, kill_count = _run_with_kills(options.arguments, interrupted_directory, options.kills, options.within)
        expected = _hash_outputs(reference_directory)
        is_identical = exit_code == 0 and bool(expected) and _hash_outputs(interrupted_directory) == expected
        print(
            f"After {kill_count} kills, {len(expected)} files are {'identical' if is_identical else 'NOT identical'}."
        )
        sys.exit(not is_identical)


if __name__ == "__main__":
    main()
