"""The interface between a paper's evaluation protocol and the code that runs, summarizes and reports it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from splatwear.evaluation.metric_models import MetricModels

Scores = dict[str, float]  # By metric name. A metric that does not apply is absent.
Samples = dict[int, Scores]  # By sample index, which is a yaw angle or a frame index.


class Case(NamedTuple):
    """One set of inputs on which every method is scored, such as a pair of subjects.

    Args:
        name: The zero-padded, one-based ordinal. It names the case's directories, so no user text enters a path.
        inputs: The display name of each input, by its role.
        key: A cache key that changes whenever an input does.
    """

    name: str
    inputs: dict[str, str]
    key: str


class Method(NamedTuple):
    """A row of the results table.

    Args:
        name: The identifier in options, paths and result files.
        label: The display name.
        key: A cache key that changes whenever the method's weights or external images do.
        against: Name of the method from which this one's paired differences are computed.
    """

    name: str
    label: str
    key: str = ""
    against: str | None = None


class MetricSpec(NamedTuple):
    """A column of the results table.

    Args:
        name: The identifier in result files.
        label: The display name.
        higher_is_better: The direction of improvement.
        digits: Decimal digits in the report.
        definition: A description of how the metric is computed, for the report.
        network: The `MetricModels` setting that the metric requires, if any.
        requirement: What a sample must have for the metric to apply. It completes "No sample has ...".
    """

    name: str
    label: str
    higher_is_better: bool
    digits: int
    definition: str
    network: str | None = None
    requirement: str | None = None


class PublishedResults(NamedTuple):
    """The results that a paper reports. The field names are keys in results.json.

    Args:
        source: The paper and its table.
        figures: The reported values, by method name and then by metric name.
        reasons: Why they are not comparable with the values that are measured here.
    """

    source: str
    figures: dict[str, dict[str, float]]
    reasons: tuple[str, ...]


class Protocol(ABC):
    """A paper's evaluation. The constructor validates the settings and loads weights; `score_case` does the slow work.

    Attributes:
        title: The paper's name.
        sample_name: What a sample index denotes: `yaw` or `frame`.
        metrics: Every metric that the protocol can compute.
        published_results: The paper's own results.
        questions: The text of each question of the user study, by its identifier.
        references: The label of each image set that belongs to no method (inputs and ground truth), by its name.
        study_references: The names in `references` that the user study shows as inputs.
        study_methods: The methods that the user study compares by default.
        frames_per_second: The rate at which a case's samples are played as an animation.
        cases: The cases to score.
        sample_indices: The indices of the samples that are scored in each case.
        methods: The methods to score.
        networks: The metrics' networks.
        settings: Every setting that changes the scores of a given case and method. It is part of the cache key.
        metadata: How the cases were selected, and the methods' weights. It is reported, but not part of the cache key.
        notes: Caveats that the report lists below the scores.
    """

    title: str
    sample_name: str
    metrics: Sequence[MetricSpec]
    published_results: PublishedResults
    questions: Mapping[str, str]
    references: Mapping[str, str]
    study_references: Sequence[str]
    study_methods: Sequence[str]
    frames_per_second: float

    cases: list[Case]
    sample_indices: Sequence[int]
    methods: list[Method]
    networks: MetricModels
    settings: dict[str, Any]
    metadata: dict[str, Any]
    notes: list[str]

    @abstractmethod
    def score_case(
        self, case: Case, methods: Sequence[Method], out: Path, get_image_directory: Callable[[str], Path], /
    ) -> dict[str, Samples]:
        """Render, save and score one case, and return each method's samples by its name.

        Args:
            case: The case to score.
            methods: The methods that have no stored scores for it.
            out: The evaluation's output directory.
            get_image_directory: Maps a method's or a reference's name to its initially empty directory for this case.
        """
