"""The layout of an evaluation's output directory, and the stored per-case scores from which a run resumes."""

import json
import shutil
from functools import cache, cached_property
from pathlib import Path

from filelock import FileLock

from splatwear.evaluation.protocol import Case, Method, Protocol, Samples
from splatwear.utils.cache import compute_cache_key
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_writable, write_bytes
from splatwear.utils.source_hash import hash_source_code

RESULTS_JSON_FILE = "results.json"
RESULTS_CSV_FILE = "results.csv"
REPORT_FILE = "report.html"
STUDY_FILE = "study.html"
STUDY_KEY_FILE = "study-key.json"
_SCORES_FILE = "scores.json"
# Shows that an evaluation created the managed subdirectories, and may therefore delete files in them.
_MARKER_FILE = ".splatwear-evaluation"
_MANAGED_SUBDIRECTORIES = ("images", "inputs", "runs")


def check_output_directory(out: Path, study: bool, overwrite: bool) -> None:
    """Raise `SplatwearError` if an evaluation in `out` would destroy existing data.

    Args:
        out: The output directory, which need not exist.
        study: Whether the user study's files will be written too.
        overwrite: Allow replacing an earlier evaluation's result files.
    """
    if out.exists() and not out.is_dir():
        raise SplatwearError(f"{out} is a file. Pass a directory to --out.")
    for name in (RESULTS_JSON_FILE, RESULTS_CSV_FILE, REPORT_FILE, *((STUDY_FILE, STUDY_KEY_FILE) if study else ())):
        check_writable(out / name, overwrite)
    existing = [out / name for name in _MANAGED_SUBDIRECTORIES if (out / name).exists()]
    if existing and not (out / _MARKER_FILE).exists():
        raise SplatwearError(f"{existing[0]} exists and is not an evaluation's. Pass another directory to --out.")


def get_image_directory(out: Path, name: str, case_name: str) -> Path:
    """Return the directory under `out` for the images of the method or reference `name` in the case `case_name`."""
    return out / "images" / name / case_name


class ResultStore:
    """Stores each case's scores under the output directory `out`, as soon as `protocol` has computed them."""

    def __init__(self, out: Path, protocol: Protocol) -> None:
        self._out = out
        self._protocol = protocol
        write_bytes(out / _MARKER_FILE, b"", overwrite=True)

    def load_or_score(self, case: Case) -> dict[str, Samples]:
        """Return each method's samples for `case`, by method name.

        Stored scores are reused if their inputs, weights, settings and code are unchanged. The call blocks while
        another process scores the same case.
        """
        with FileLock(self._out / "images" / f".{case.name}.lock"):
            return self._load_or_score_locked(case)

    def _load_or_score_locked(self, case: Case) -> dict[str, Samples]:
        methods = self._protocol.methods
        samples = {
            method.name: stored for method in methods if (stored := self._load_samples(case, method)) is not None
        }
        pending = [method for method in methods if method.name not in samples]
        # This file records which inputs and settings the reference images belong to.
        references_key_path = self._out / "images" / f".{case.name}.key"
        references_key = compute_cache_key(self._protocol_key, case.key).encode()
        if not pending and not (references_key_path.is_file() and references_key_path.read_bytes() == references_key):
            # A failed run or one with other subjects replaced the reference images. Scoring any method restores them.
            pending = methods[-1:]
        if pending:
            references_key_path.unlink(missing_ok=True)
            samples |= self._score_and_store(case, pending)
            write_bytes(references_key_path, references_key)
        return {method.name: samples[method.name] for method in methods}

    def _score_and_store(self, case: Case, methods: list[Method]) -> dict[str, Samples]:
        @cache
        def clear_directory_once(name: str) -> Path:
            if (directory := get_image_directory(self._out, name, case.name)).exists():
                shutil.rmtree(directory)
            return directory

        # An earlier run may have left the images of a different case under this case's name.
        for name in (*self._protocol.references, *(method.name for method in methods)):
            clear_directory_once(name)
        samples = self._protocol.score_case(case, methods, self._out, clear_directory_once)
        for method in methods:
            record = {"key": self._compute_scores_key(case, method), "samples": samples[method.name]}
            write_bytes(self._get_scores_path(case, method), json.dumps(record).encode())
        return samples

    def _load_samples(self, case: Case, method: Method) -> Samples | None:
        """Return the stored samples, or None if they are missing or stale."""
        if not (path := self._get_scores_path(case, method)).is_file():
            return None
        record = json.loads(path.read_bytes())
        if record["key"] != self._compute_scores_key(case, method):
            return None
        return {int(index): scores for index, scores in record["samples"].items()}

    def _get_scores_path(self, case: Case, method: Method) -> Path:
        return get_image_directory(self._out, method.name, case.name) / _SCORES_FILE

    def _compute_scores_key(self, case: Case, method: Method) -> str:
        return compute_cache_key(self._protocol_key, case.key, method.name, method.key)

    @cached_property
    def _protocol_key(self) -> str:
        """A hash of what all scores depend on: the code, the protocol's settings and the metrics' weights."""
        digests = {name: checkpoint["sha256"] for name, checkpoint in self._protocol.networks.checkpoints.items()}
        source_hash = hash_source_code(type(self._protocol), ResultStore)
        return compute_cache_key(source_hash, self._protocol.title, self._protocol.settings, digests)
