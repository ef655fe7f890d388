"""The AvatarMix evaluation: its scores, reports, resumption, external methods and user study."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import pytest
from PIL import Image

from splatwear import SplatwearError
from splatwear.cli.main import main
from splatwear.datamodules.double_swap import DoubleSwapData
from splatwear.evaluation import frames
from splatwear.evaluation.avatarmix.cases import sample_swaps
from splatwear.evaluation.avatarmix.protocol import AvatarMixProtocol
from splatwear.evaluation.avatarmix.synthetic_swaps import SyntheticSwap
from splatwear.evaluation.report.user_study import tally_votes
from splatwear.evaluation.runner import evaluate
from splatwear.people.dressing import random_person
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.utils.cache import hash_file
from tests.fixtures.evaluation_results import get_mean_scores
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.refiners import write_red_fill_adapter

MINIMAL_DETAIL = Detail(0.02, 0)
BASE_OPTIONS = {"views": 1, "size": 96, "dino": "none", "vgg": "none"}
# File names that an HTML page and a spreadsheet would interpret if they were not escaped.
HTML_NAME = "<b>x<b>"
FORMULA_NAME = "=1+1"


class EvaluationRun(NamedTuple):
    """A finished call of `evaluate`."""

    output_directory: Path
    results: dict
    options: dict


@pytest.fixture(scope="module")
def synthetic_run(tmp_path_factory):
    """One synthetic pair scored with every method, using a SeamFix adapter that fills its region with red."""
    directory = tmp_path_factory.mktemp("synthetic")
    seamfix, backbone = write_red_fill_adapter(directory, "seamfix", (32, 32))
    options = BASE_OPTIONS | {"seamfix": seamfix, "backbone": backbone, "pairs": 1, "detail": MINIMAL_DETAIL}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("splatwear.model_zoo.avatar_refiner._VIEW_COUNT", 4)
        results = evaluate("avatarmix", directory / "out", study=True, **options)
    return EvaluationRun(directory / "out", results, options)


@pytest.fixture(scope="module")
def csv_run(synthetic_run, tmp_path_factory):
    """Three pairs from a CSV file, named `HTML_NAME` and `FORMULA_NAME`. Only the unmixed model is scored."""
    directory = tmp_path_factory.mktemp("csv")
    first = f"{HTML_NAME}.avatar"
    second = f"{FORMULA_NAME}.avatar"
    shutil.copy(synthetic_run.output_directory / "inputs/001/user.avatar", directory / first)
    shutil.copy(synthetic_run.output_directory / "inputs/001/model.avatar", directory / second)
    (directory / "swaps.csv").write_text(f"user,model\n{first},{second}\n{second},{first}\n{first},{first}\n")
    options = BASE_OPTIONS | {"swaps": str(directory / "swaps.csv"), "methods": ["model"]}
    return EvaluationRun(directory / "out", evaluate("avatarmix", directory / "out", **options), options)


@pytest.fixture
def render_spy(monkeypatch):
    """A mock that wraps the evaluation's `render` function and counts its calls."""
    spy = Mock(wraps=frames.render)
    monkeypatch.setattr(frames, "render", spy)
    return spy


def read_result_rows(output_directory):
    return list(csv.DictReader((output_directory / "results.csv").read_text().splitlines()))


def test_each_ablation_degrades_metrics_of_removed_step(synthetic_run):
    output_directory, results, _ = synthetic_run
    scores = {method: get_mean_scores(results, method) for method in results["methods"]}
    full = scores["refined"]
    assert scores["no_gsreshape"]["surface_mm"] > 3 * full["surface_mm"]
    assert scores["no_gsreshape"]["girth_percent"] > 3 * full["girth_percent"]
    assert scores["no_skin_tone"]["skin_delta_e"] > 3 * full["skin_delta_e"]
    assert scores["no_skin_tone"]["surface_mm"] == pytest.approx(full["surface_mm"], abs=0.1)
    assert scores["unrefined"]["psnr"] > scores["model"]["psnr"] + 5
    # The red fill degrades both the refined images and the avatar that is fitted to them.
    assert scores["no_seamfix"]["psnr"] > full["psnr"]
    assert scores["unrefined"]["psnr"] > scores["avatar"]["psnr"]
    assert len({hash_file(output_directory / "images" / method / "001/000.png") for method in scores}) == 8


def test_results_file_records_weight_hashes_and_skipped_metrics(synthetic_run):
    output_directory, results, options = synthetic_run
    saved = json.loads((output_directory / "results.json").read_text())
    assert saved["methods"] == results["methods"]
    assert saved["settings"]["weights"]["seamfix"]["sha256"] == hash_file(options["seamfix"])
    assert set(saved["not_computed"]) == {"target_dino", "head_dino", "lpips", "warp_rmse_raft"}
    assert saved["not_computed"].keys().isdisjoint(get_mean_scores(saved, "avatar"))


def test_report_embeds_all_resources(synthetic_run):
    report = (synthetic_run.output_directory / "report.html").read_text()
    assert 'src="data:' in report
    assert not re.search(r'(src|href)="(?!data:)', report)


def test_report_and_csv_escape_subject_names(csv_run):
    report = (csv_run.output_directory / "report.html").read_text()
    assert HTML_NAME not in report
    assert "&lt;b&gt;x&lt;b&gt;" in report
    model_names = [row["model"] for row in read_result_rows(csv_run.output_directory)]
    assert model_names == [f"'{FORMULA_NAME}.avatar", f"{HTML_NAME}.avatar", f"{HTML_NAME}.avatar"]


def test_csv_rows_average_to_reported_mean(csv_run):
    mean = sum(float(row["warp_rmse_tvl1"]) for row in read_result_rows(csv_run.output_directory)) / 3
    assert mean == pytest.approx(get_mean_scores(csv_run.results, "model")["warp_rmse_tvl1"])


def test_evaluate_resumes_without_rendering_twice_and_discards_stale_scores(csv_run, render_spy, tmp_path, monkeypatch):
    _, expected, options = csv_run
    score_case = AvatarMixProtocol.score_case
    scored_cases = []

    def interrupt_second_call(self, case, *args):
        scored_cases.append(case.name)
        if len(scored_cases) == 2:
            raise KeyboardInterrupt
        return score_case(self, case, *args)

    monkeypatch.setattr(AvatarMixProtocol, "score_case", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        evaluate("avatarmix", tmp_path, **options)
    assert evaluate("avatarmix", tmp_path, **options)["methods"] == expected["methods"]
    assert scored_cases == ["001", "002", "002", "003"]
    # Each pair needs three renders: the user in one view, and the model in that view and the adjacent one.
    assert render_spy.call_count == 9

    with pytest.raises(SplatwearError, match="already exists"):
        evaluate("avatarmix", tmp_path, **options)
    evaluate("avatarmix", tmp_path, overwrite=True, **options | {"size": 64, "pairs": 1})
    assert scored_cases[4:] == ["001"]


@pytest.mark.slow
def test_two_rank_scores_match_single_process(csv_run, tmp_path):
    script = REPOSITORY_ROOT / "tests/fixtures/distributed_evaluation.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", script, tmp_path, json.dumps(csv_run.options)]
    subprocess.run(command, check=True, timeout=600)
    results = json.loads((tmp_path / "results.json").read_text())
    assert get_mean_scores(results, "model") == pytest.approx(get_mean_scores(csv_run.results, "model"), rel=1e-4)
    assert [float((tmp_path / f"psnr{rank}").read_text()) for rank in (0, 1)] == pytest.approx([42, 42], abs=1e-3)


def test_external_images_score_like_identical_renders_and_are_validated(synthetic_run, tmp_path):
    source_directory = synthetic_run.output_directory / "images/unrefined/001"
    case_directory = shutil.copytree(source_directory, tmp_path / FORMULA_NAME / "1")
    (case_directory / "010.png").rename(case_directory / "10.PNG")
    options = BASE_OPTIONS | {"pairs": 1, "detail": MINIMAL_DETAIL, "methods": [], "images": [case_directory.parent]}
    results = evaluate("avatarmix", tmp_path / "out", **options)
    actual = get_mean_scores(results, "other_1")
    expected = get_mean_scores(synthetic_run.results, "unrefined")
    assert set(actual) == {"warp_rmse_tvl1", "psnr", "ssim", "skin_delta_e"}
    assert actual == pytest.approx({name: expected[name] for name in actual}, rel=1e-4)
    assert results["methods"]["other_1"]["label"] == FORMULA_NAME

    Image.new("RGB", (96, 96), "white").save(case_directory / "000.png")
    with pytest.raises(SplatwearError, match="has a background"):
        evaluate("avatarmix", tmp_path / "out", overwrite=True, **options)
    (case_directory / "10.PNG").unlink()
    with pytest.raises(SplatwearError, match=r"is missing 001/010\.png"):
        evaluate("avatarmix", tmp_path / "out", overwrite=True, **options)


def test_study_page_hides_method_names_and_tally_deduplicates_participants(synthetic_run, tmp_path, capsys):
    output_directory = synthetic_run.output_directory
    key = json.loads((output_directory / "study-key.json").read_text())
    page = (output_directory / "study.html").read_text()
    page_without_images = re.sub(r'src="[^"]*"', "", page)
    for name, label in key["methods"].items():
        assert name not in page_without_images
        assert label not in page_without_images

    def write_response(file_name, participant, preferred_method, study=key["study"]):
        choice = str(key["order"]["001"].index(preferred_method))
        answers = dict.fromkeys(re.findall(r'required name="([^"]+)"', page), choice)
        (tmp_path / file_name).write_text(json.dumps({"study": study, "participant": participant, "answers": answers}))

    write_response("a.json", 1, "avatar")
    write_response("a (1).json", 1, "avatar")
    write_response("b.json", 2, "unrefined")
    main(["evaluate", "tally", str(output_directory), str(tmp_path)])
    assert "Final 3D avatar: 50.0%" in capsys.readouterr().out

    write_response("c.json", 3, "avatar", study="another")
    with pytest.raises(SplatwearError, match=r"c\.json belongs to another study"):
        tally_votes(output_directory, [tmp_path], overwrite=True)


def test_sampled_swaps_are_deterministic_and_exclude_training_subjects(tmp_path):
    for index in range(16):
        (tmp_path / f"{index}.avatar").write_text(str(index))
    split_path = tmp_path / "split.txt"
    split_path.write_text("1\n5\n9\n")
    for split in (None, split_path):
        training_names = {identity[0].name for identity in DoubleSwapData(tmp_path, split).identities[0]}
        swaps = sample_swaps(tmp_path, split, False, 6, 0, MINIMAL_DETAIL)
        name_pairs = {(swap.user.name, swap.model.name) for swap in swaps}
        assert len(name_pairs) == 6
        for user_name, model_name in name_pairs:
            assert user_name != model_name
            assert training_names.isdisjoint({user_name, model_name})

    first, same_seed, other_seed = (
        sample_swaps(tmp_path, None, True, None, seed, MINIMAL_DETAIL) for seed in (0, 0, 1)
    )
    assert first == same_seed
    assert first != other_seed


def test_synthetic_swaps_exclude_synthetic_training_subjects():
    # A skin color is sampled from a continuous distribution, so it identifies a subject.
    training_skin_colors = {
        random_person(identity[0].seed).skin for split in DoubleSwapData().identities for identity in split
    }
    swaps = map(SyntheticSwap.from_index, range(15))
    assert training_skin_colors.isdisjoint(person.skin for swap in swaps for person in (swap.user, swap.model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--views", "7"], "views must be one of .* got '7'"),
        (["--methods", "best"], "methods must be one of .* got 'best'"),
        (["--everyone"], "Pass --people too"),
    ],
)
def test_evaluate_rejects_invalid_option_before_writing(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", "avatarmix", "--out", str(tmp_path / "out"), *arguments])
    assert not (tmp_path / "out").exists()


def test_evaluate_rejects_images_directory_it_did_not_create(tmp_path):
    (tmp_path / "images").mkdir()
    with pytest.raises(SplatwearError, match="is not an evaluation's"):
        evaluate("avatarmix", tmp_path, overwrite=True)


def test_full_orbit_wraps_to_first_view_and_renders_each_view_once(csv_run, render_spy, tmp_path):
    evaluate("avatarmix", tmp_path, **csv_run.options | {"views": 36, "size": 64, "pairs": 1})
    assert [int(row["yaw"]) for row in read_result_rows(tmp_path) if row["warp_rmse_tvl1"]] == list(range(0, 360, 10))
    assert render_spy.call_count == 2 * 36


def test_reused_scores_restore_replaced_or_missing_reference_images(csv_run, tmp_path, monkeypatch):
    output_directory = shutil.copytree(csv_run.output_directory, tmp_path / "out")
    external_directory = shutil.copytree(csv_run.output_directory / "images/model", tmp_path / "external")
    options = csv_run.options | {"pairs": 1, "overwrite": True}
    user_image = "images/user/001/000.png"
    expected_hash = hash_file(csv_run.output_directory / user_image)

    # Scoring only an external method on the reversed pair replaces the reference images.
    avatar_directory = csv_run.output_directory.parent
    reversed_csv = tmp_path / "reversed.csv"
    reversed_csv.write_text(
        f"user,model\n{avatar_directory / FORMULA_NAME}.avatar,{avatar_directory / HTML_NAME}.avatar"
    )
    reversed_options = options | {"swaps": reversed_csv, "methods": [], "images": [external_directory]}
    evaluate("avatarmix", output_directory, **reversed_options)
    evaluate("avatarmix", output_directory, **options)
    assert hash_file(output_directory / user_image) == expected_hash

    # A run that fails has already deleted the reference images.
    Image.new("RGB", (96, 96), "white").save(external_directory / "001/000.png")
    with pytest.raises(SplatwearError, match="has a background"):
        evaluate("avatarmix", output_directory, **options | {"images": [external_directory]})
    evaluate("avatarmix", output_directory, **options)
    assert hash_file(output_directory / user_image) == expected_hash

    # An up-to-date run does not call `score_case`, and does not read macOS's AppleDouble files as images.
    monkeypatch.setattr(AvatarMixProtocol, "score_case", None)
    (output_directory / "images/model/001/._000.png").touch()
    evaluate("avatarmix", output_directory, **options)


def test_external_directories_with_equal_names_are_labeled_by_path(csv_run, tmp_path):
    source_directory = csv_run.output_directory / "images/model"
    directories = [shutil.copytree(source_directory, tmp_path / name) for name in ("a/out", "b/out", "c")]
    methods = AvatarMixProtocol(**csv_run.options | {"methods": [], "images": directories}).methods
    assert [method.label for method in methods] == [str(directories[0]), str(directories[1]), "c"]
