"""Render report.html: the score tables, comparison grids, turntables and worst samples, in one file."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from splatwear.evaluation.protocol import MetricSpec, Protocol
from splatwear.evaluation.report.html import ReportImages, render_page
from splatwear.evaluation.results import SamplesByCase

_MAX_SHOWN_CASES = 6


def render_report(protocol: Protocol, results: dict[str, Any], samples_by_case: SamplesByCase, out: Path) -> bytes:
    """Return the contents of report.html.

    Args:
        protocol: The protocol that was run.
        results: The output of `summarize_results`.
        samples_by_case: The per-sample scores.
        out: The evaluation's output directory, which contains the scored images.
    """
    labels = {**protocol.references, **{method.name: method.label for method in protocol.methods}}
    computed_metrics = [metric for metric in protocol.metrics if metric.name in results["metrics"]]
    main_method = protocol.methods[0]
    return render_page(
        "report.html",
        title=protocol.title,
        results=results,
        all_metrics=protocol.metrics,
        computed_metrics=computed_metrics,
        labels=labels,
        reference_names=list(protocol.references),
        main_method=main_method,
        sample_name=protocol.sample_name,
        sample_indices=protocol.sample_indices,
        frames_per_second=protocol.frames_per_second,
        shown_cases=protocol.cases[:_MAX_SHOWN_CASES],
        worst_samples=_find_worst_samples(samples_by_case, main_method.name, computed_metrics),
        load_images=cache(lambda case_name: ReportImages(out, case_name, list(labels))),
    )


def _find_worst_samples(
    samples_by_case: SamplesByCase, method_name: str, metrics: Sequence[MetricSpec]
) -> dict[tuple[str, int], list[tuple[MetricSpec, float]]]:
    """Map a case name and a sample index to the metrics on which that sample is the method's worst, with the values."""
    worst_samples: dict[tuple[str, int], list[tuple[MetricSpec, float]]] = {}
    for metric in metrics:
        candidates = [
            (scores[metric.name], case_name, index)
            for case_name, samples_by_method in samples_by_case.items()
            for index, scores in samples_by_method[method_name].items()
            if metric.name in scores
        ]
        if candidates:
            value, case_name, index = min(candidates) if metric.higher_is_better else max(candidates)
            worst_samples.setdefault((case_name, index), []).append((metric, value))
    return worst_samples
