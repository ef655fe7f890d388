"""Aggregate per-sample scores into the contents of results.json and results.csv."""

import csv
import importlib.metadata
import io
import platform
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from splatwear.evaluation.confidence_intervals import estimate_mean
from splatwear.evaluation.protocol import Method, MetricSpec, Protocol, Samples, Scores
from splatwear.utils.device import get_compute_device
from splatwear.utils.source_hash import hash_source_code

SamplesByCase = Mapping[str, Mapping[str, Samples]]  # By case name, and then by method name.

_REPORTED_PACKAGES = (
    "splatwear",
    "torch",
    "torchmetrics",
    "transformers",
    "diffusers",
    "lpips",
    "scikit-image",
    "gsplat",
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def summarize_results(protocol: Protocol, samples_by_case: SamplesByCase) -> dict[str, Any]:
    """Return the contents of results.json for the scores `samples_by_case` that `protocol` computed.

    Scores are averaged within each case first, and the confidence intervals are over cases.
    """
    case_means = {
        case_name: {method_name: _average_samples(samples) for method_name, samples in samples_by_method.items()}
        for case_name, samples_by_method in samples_by_case.items()
    }
    computed_names = {name for means in case_means.values() for scores in means.values() for name in scores}
    computed_metrics = [metric for metric in protocol.metrics if metric.name in computed_names]
    versions = {name: importlib.metadata.version(name) for name in _REPORTED_PACKAGES}
    versions |= {"python": platform.python_version(), "source": hash_source_code(type(protocol))}
    device = get_compute_device()
    return {
        "protocol": protocol.title,
        "methods": {
            method.name: _summarize_method(method, computed_metrics, case_means) for method in protocol.methods
        },
        "metrics": {
            metric.name: {
                "label": metric.label,
                "higher_is_better": metric.higher_is_better,
                "definition": metric.definition,
                "checkpoint": protocol.networks.checkpoints.get(metric.network or ""),
            }
            for metric in computed_metrics
        },
        "not_computed": {
            metric.name: _explain_missing_metric(protocol, metric)
            for metric in protocol.metrics
            if metric not in computed_metrics
        },
        "cases": {case.name: {"inputs": case.inputs, "means": case_means[case.name]} for case in protocol.cases},
        "notes": protocol.notes,
        "quoted": protocol.published_results._asdict(),
        "settings": protocol.settings | protocol.metadata,
        "versions": versions,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
    }


def format_csv(protocol: Protocol, samples_by_case: SamplesByCase, metric_names: list[str]) -> bytes:
    """Return results.csv: a row for each case, method and sample, with a column for each of `metric_names`."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["case", *protocol.cases[0].inputs, "method", "label", protocol.sample_name, *metric_names])
    for case in protocol.cases:
        input_cells = [_escape_formula(name) for name in case.inputs.values()]
        for method in protocol.methods:
            method_cells = [method.name, _escape_formula(method.label)]
            for index, scores in samples_by_case[case.name][method.name].items():
                score_cells = [f"{scores[name]:.7g}" if name in scores else "" for name in metric_names]
                writer.writerow([case.name, *input_cells, *method_cells, index, *score_cells])
    return buffer.getvalue().encode(errors="backslashreplace")


def _average_samples(samples: Samples) -> Scores:
    """Return each metric's mean over the samples that have it."""
    names = dict.fromkeys(name for scores in samples.values() for name in scores)
    return {name: statistics.fmean(scores[name] for scores in samples.values() if name in scores) for name in names}


def _summarize_method(
    method: Method, metrics: list[MetricSpec], case_means: dict[str, dict[str, Scores]]
) -> dict[str, Any]:
    """Estimate each metric's mean over the cases, and its mean difference from `method.against`.

    The differences are paired by case, which removes the variance between cases from their intervals.
    """
    pairs = [(means[method.name], means.get(method.against or "", {})) for means in case_means.values()]
    estimates = {}
    differences = {}
    for name in (metric.name for metric in metrics):
        if values := [scores[name] for scores, _ in pairs if name in scores]:
            estimates[name] = estimate_mean(values)
        if values := [
            scores[name] - baseline[name] for scores, baseline in pairs if name in scores and name in baseline
        ]:
            differences[name] = estimate_mean(values)
    against = method.against if differences else None
    return {"label": method.label, "scores": estimates, "against": against, "differences": differences}


def _explain_missing_metric(protocol: Protocol, metric: MetricSpec) -> str:
    network_error = protocol.networks.missing.get(metric.network or "")
    return network_error or f"No sample has {metric.requirement or 'anything to measure'}."


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe to text such as `=1+1`, which a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_PREFIXES) else cell
