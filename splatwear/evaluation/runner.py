"""Run a paper's evaluation protocol and write its results: `splatwear evaluate`."""

import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from splatwear.evaluation.protocol import Protocol
from splatwear.evaluation.report.summary_page import render_report
from splatwear.evaluation.report.user_study import create_study_files, select_study_methods
from splatwear.evaluation.result_store import (
    REPORT_FILE,
    RESULTS_CSV_FILE,
    RESULTS_JSON_FILE,
    ResultStore,
    check_output_directory,
)
from splatwear.evaluation.results import format_csv, summarize_results
from splatwear.utils.device import set_local_cuda_device
from splatwear.utils.distributed import get_process_rank
from splatwear.utils.errors import SplatwearError, check_choice
from splatwear.utils.files import write_bytes
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

# Import paths, so that only the selected protocol is imported.
_PROTOCOL_CLASS_PATHS = {
    "avatarmix": "splatwear.evaluation.avatarmix.protocol:AvatarMixProtocol",
    "avatarvton": "splatwear.evaluation.avatar_vton.protocol:AvatarVTONProtocol",
}


def evaluate(
    paper: Literal["avatarmix", "avatarvton"],
    out: Path | str,
    study: bool | Sequence[str] = False,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any] | None:
    """Run a paper's evaluation, and write results.json, results.csv and report.html.

    An interrupted run resumes. Under torchrun or srun, the cases are distributed over the ranks.

    Args:
        paper: The protocol to run.
        out: The output directory, which every rank must be able to access.
        study: Also write a blinded user study, of the named methods or, if True, of the protocol's default ones.
        overwrite: Replace existing result files. Stored scores are still reused if their inputs, weights, settings and
            code are unchanged.
        options: Passed to `AvatarMixProtocol` or `AvatarVTONProtocol`.

    Returns:
        The contents of results.json on rank 0, and None on the other ranks.
    """
    check_choice("paper", paper, _PROTOCOL_CLASS_PATHS)
    check_output_directory(out := Path(out), bool(study), overwrite)
    for directory in options.get("images", ()):
        if Path(directory).resolve().is_relative_to((out / "images").resolve()):
            raise SplatwearError(f"{directory} is inside {out / 'images'}, which this run writes. Copy it elsewhere.")
    rank = get_process_rank()
    set_local_cuda_device()
    protocol: Protocol = pkgutil.resolve_name(_PROTOCOL_CLASS_PATHS[paper])(**options)
    if not protocol.methods:
        raise SplatwearError("There is no method to score. Pass names to --methods, or pass --images.")
    study_methods = select_study_methods(protocol, study)
    store = ResultStore(out, protocol)
    for case in rank.select_partition(protocol.cases):
        logger.info(f"{int(case.name)} of {len(protocol.cases)}: {', '.join(case.inputs.values())}")
        store.load_or_score(case)
    if rank.global_rank:
        return None
    # In reverse order, rank 0 scores the cases that no rank has started, and waits only for those in progress.
    reversed_items = [(case.name, store.load_or_score(case)) for case in reversed(protocol.cases)]
    samples_by_case = dict(reversed(reversed_items))
    results = summarize_results(protocol, samples_by_case)
    files = {
        **(create_study_files(protocol, study_methods, out) if study_methods else {}),
        RESULTS_CSV_FILE: format_csv(protocol, samples_by_case, list(results["metrics"])),
        REPORT_FILE: render_report(protocol, results, samples_by_case, out),
        RESULTS_JSON_FILE: json.dumps(results, indent=1, allow_nan=False).encode(),
    }
    for name, content in files.items():
        write_bytes(out / name, content, overwrite)
    return results
