"""A forced-choice user study, as in both papers: a blinded page for the participants, and the tally of their votes."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splatwear.evaluation.confidence_intervals import estimate_proportion
from splatwear.evaluation.protocol import Method, Protocol
from splatwear.evaluation.report.html import ReportImages, render_page
from splatwear.evaluation.result_store import STUDY_FILE, STUDY_KEY_FILE
from splatwear.utils.cache import compute_cache_key
from splatwear.utils.errors import SplatwearError, check_choice
from splatwear.utils.files import check_file_exists, check_writable, read_text, write_bytes

Votes = dict[str, list[str]]  # By question: the name of the method that one participant chose in each case.

_TALLY_FILE = "study-results.json"
_MAX_CASES = 20
_RESULT_HEIGHT_PIXELS = 400
_INPUT_HEIGHT_PIXELS = 280


def select_study_methods(protocol: Protocol, study: bool | Sequence[str]) -> list[Method]:
    """Return the methods of `protocol` that `study` names: its default ones for True, and none for False."""
    if not study:
        return []
    methods = {method.name: method for method in protocol.methods}
    names = [name for name in protocol.study_methods if name in methods] if study is True else dict.fromkeys(study)
    for name in names:
        check_choice("study", name, methods)
    if len(names) < 2:
        raise SplatwearError(f"A study compares at least two methods. Pass two of {', '.join(methods)} to --study.")
    return [methods[name] for name in names]


def create_study_files(protocol: Protocol, methods: Sequence[Method], out: Path) -> dict[str, bytes]:
    """Return the contents of the study page and of its key, by file name.

    The page names no method, and shuffles the cases and results again for each participant. The key records which
    method each result belongs to.

    Args:
        protocol: The protocol that was run. Its first 20 cases are used.
        methods: The methods to compare.
        out: The evaluation's output directory, which contains the scored images.
    """
    cases = protocol.cases[:_MAX_CASES]
    indices = protocol.sample_indices
    study_id = compute_cache_key([case.key for case in cases], methods, protocol.settings)
    rng = random.Random(study_id)
    order_by_case = {}
    page_cases = []
    for case in cases:
        order_by_case[case.name] = order = rng.sample([method.name for method in methods], len(methods))
        images = ReportImages(out, case.name, [*protocol.study_references, *order])
        animations = [
            images.encode_animation(name, indices, _RESULT_HEIGHT_PIXELS, protocol.frames_per_second) for name in order
        ]
        inputs = {
            protocol.references[name]: images.encode_image(name, indices[0], _INPUT_HEIGHT_PIXELS)
            for name in protocol.study_references
        }
        page_cases.append({"name": case.name, "inputs": inputs, "animations": animations})
    key = {
        "study": study_id,
        "methods": {method.name: method.label for method in methods},
        "questions": dict(protocol.questions),
        "order": order_by_case,
    }
    return {
        STUDY_FILE: render_page("study.html", study_id=study_id, cases=page_cases, questions=protocol.questions),
        STUDY_KEY_FILE: json.dumps(key, indent=1).encode(),
    }


def tally_votes(directory: Path | str, answers: Sequence[Path | str], overwrite: bool = False) -> dict[str, Any]:
    """Count the participants' votes, write study-results.json, and return its contents.

    Args:
        directory: The output directory of the evaluation that wrote the study.
        answers: The files that the participants saved, or directories of them. Copies of one file count once.
        overwrite: Replace an existing study-results.json.

    Returns:
        The key's `study`, `methods` and `questions`; the counts `participants` and `cases`; and `shares`, an `Estimate`
        of the fraction of votes by question and then by method.
    """
    key_path = Path(directory) / STUDY_KEY_FILE
    tally_path = Path(directory) / _TALLY_FILE
    check_file_exists(key_path)
    check_writable(tally_path, overwrite)
    key = json.loads(read_text(key_path))
    response_by_participant: dict[str, tuple[Path, Votes]] = {}
    for path in (file for source in answers for file in _list_response_files(Path(source))):
        participant, votes = _read_votes(path, key)
        first_path, first_votes = response_by_participant.setdefault(participant, (path, votes))
        if first_votes != votes:
            raise SplatwearError(f"{first_path} and {path} are from the same participant, but differ. Remove one.")
    if not response_by_participant:
        raise SplatwearError("There are no responses to count. Pass the JSON files that the participants saved.")
    all_votes = [votes for _, votes in response_by_participant.values()]
    vote_fractions = {
        question: {
            method: estimate_proportion([votes[question].count(method) / len(votes[question]) for votes in all_votes])
            for method in key["methods"]
        }
        for question in key["questions"]
    }
    tally = {name: key[name] for name in ("study", "methods", "questions")}
    tally |= {"participants": len(all_votes), "cases": len(key["order"]), "shares": vote_fractions}
    write_bytes(tally_path, json.dumps(tally, indent=1).encode(), overwrite)
    return tally


def _list_response_files(path: Path) -> list[Path]:
    if path.is_dir():
        return [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".json"]
    check_file_exists(path)
    return [path]


def _read_votes(path: Path, key: dict[str, Any]) -> tuple[str, Votes]:
    """Return the participant's ID and votes from the response file `path`, unblinded with the study's `key`."""
    try:
        response = json.loads(read_text(path))
        if response["study"] != key["study"]:
            raise SplatwearError(f"{path} belongs to another study. Tally it with that study's directory.")
        participant = str(response["participant"])
        votes: Votes = {question: [] for question in key["questions"]}
        for case_name, order in key["order"].items():
            # Looking up the text rejects a negative index, which a list would accept.
            method_by_index = {str(index): method for index, method in enumerate(order)}
            for question in votes:
                votes[question].append(method_by_index[str(response["answers"][f"{case_name}/{question}"])])
    except (ValueError, KeyError, TypeError) as error:
        raise SplatwearError(f"{path} is not a complete response as the study page saves it. Omit it.") from error
    return participant, votes
