"""The AvatarVTON evaluation: what it trains, what it reuses, and which inputs it rejects."""

import pytest
import torch
import yaml

from splatwear import Avatar, FittingRoom, Garment, SplatwearError, tryon
from splatwear.cli.main import main
from splatwear.evaluation.avatar_vton.protocol import AvatarVTONProtocol
from splatwear.evaluation.runner import evaluate
from splatwear.training.runner import TrainingRun
from tests.fixtures.evaluation_results import get_mean_scores
from tests.fixtures.garments import create_shirt_photo

DISABLED_METRIC_MODELS = dict.fromkeys(("dino", "subject_dino", "clip", "musiq", "vgg"), "none")
MODEL_SETTINGS = {"architecture": {"size": 64, "width": 2}, "loss": {"window": 16, "lpips": 0.0}, "flows": {"cells": 8}}
DATA_SETTINGS = {
    "source_frames": 16,
    "frames": 14,
    "held_out": 1,
    "spacing": 0.012,
    "source_spacing": 0.02,
    "detail": {"spacing": 0.012, "steps": 0},
}


@pytest.fixture(scope="module")
def base_options(tmp_path_factory):
    """Options of `evaluate` that train tiny networks for two steps, and score three frames without metric models."""
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(yaml.safe_dump({"model": {"init_args": MODEL_SETTINGS}, "data": {"init_args": DATA_SETTINGS}}))
    return DISABLED_METRIC_MODELS | {"configs": [path], "profile": "cpu", "size": 128, "steps": 2, "frames": 3}


@pytest.fixture
def person_path(avatars, tmp_path):
    """The file `me.avatar` in `tmp_path`."""
    avatars(0).save(tmp_path / "me.avatar")
    return tmp_path / "me.avatar"


@pytest.fixture
def photo_path(tmp_path):
    """The product photo `top.png` in `tmp_path`."""
    create_shirt_photo().save(tmp_path / "top.png")
    return tmp_path / "top.png"


@pytest.mark.slow
def test_tryon_outscores_original_person_and_each_method_trains_once(base_options, tmp_path, monkeypatch):
    execute = TrainingRun.execute
    target_runs = []

    def record_target_run(run):
        execute(run)
        if run.datamodule.branches == ("target",):
            target_runs.append({"has_flows": run.model.flows is not None, "steps": run.trainer.global_step})

    monkeypatch.setattr(TrainingRun, "execute", record_target_run)
    options = base_options | {"cases": 1, "ablations": True, "methods": ["avatar", "teacher", "person", "no_rfr"]}
    results = evaluate("avatarvton", tmp_path, study=True, **options | {"subject_dino": "facebook/dinov2-small"})
    avatar, teacher, person = (get_mean_scores(results, method) for method in ("avatar", "teacher", "person"))
    assert min(avatar["psnr"], teacher["psnr"]) > person["psnr"] + 2
    assert 0.5 < avatar["subject_consistency"] < 1
    assert "warp_rmse_geometry" in avatar.keys() - teacher.keys()
    assert results["metrics"]["subject_consistency"]["checkpoint"]["name"] == "facebook/dinov2-small"
    assert {"clip", "imaging_quality"} < results["not_computed"].keys()

    # A different motion reuses both trained avatars.
    evaluate("avatarvton", tmp_path, overwrite=True, **options | {"motion": "wave"})
    assert target_runs == [{"has_flows": True, "steps": 2}, {"has_flows": False, "steps": 2}]


def test_existing_avatar_is_validated_and_scored_against_worn_garment_without_training(
    avatars, base_options, person_path, photo_path, tmp_path, monkeypatch
):
    monkeypatch.delattr(TrainingRun, "execute")
    avatar_path = tmp_path / "run/tryon.avatar"
    avatars(0).save(avatar_path)
    (tmp_path / "cases.csv").write_text(f"person,garment,avatar,worn\n{person_path.name},{photo_path.name},run,Yes\n")
    options = base_options | {"tryons": tmp_path / "cases.csv", "methods": ["avatar"]}
    assert get_mean_scores(evaluate("avatarvton", tmp_path / "out", **options), "avatar")["psnr"] > 50

    avatars(1).save(avatar_path, overwrite=True)
    with pytest.raises(SplatwearError, match=r"tryon\.avatar has another body than .*me\.avatar"):
        evaluate("avatarvton", tmp_path / "other_body", **options)
    avatar_path.unlink()
    with pytest.raises(SplatwearError, match="is not an avatar"):
        evaluate("avatarvton", tmp_path / "missing_avatar", **options)


def test_ablation_method_requires_ablations_option(tmp_path):
    with pytest.raises(SystemExit, match=r"Without --ablations, method must be one of .* got 'no_nld'"):
        main(["evaluate", "avatarvton", "--out", str(tmp_path), "--methods", "no_nld"])


@pytest.mark.slow
def test_evaluate_trains_same_avatar_as_tryon_and_retrains_for_changed_settings(
    base_options, person_path, photo_path, tmp_path
):
    config_path = tmp_path / "overrides.yaml"
    configs = [*base_options["configs"], config_path]
    options = base_options | {"person": person_path, "garment": photo_path, "methods": ["avatar"], "configs": configs}

    def run_evaluation(**trainer_settings):
        """Return the modification time of each trained avatar, by path."""
        config_path.write_text(yaml.safe_dump({"trainer": {"max_steps": 2, **trainer_settings}, "data": {"size": 128}}))
        evaluate("avatarvton", tmp_path / "out", overwrite=True, **options)
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "out/runs/001").glob("*.avatar")}

    modification_times = run_evaluation()
    (actual,) = map(Avatar.load, modification_times)
    expected = tryon(person_path, photo_path, steps=2, profile="cpu", configs=configs)
    torch.testing.assert_close(actual.gaussians.colors, expected.gaussians.colors, atol=2e-3, rtol=0)
    torch.testing.assert_close(actual.gaussians.means, expected.gaussians.means, atol=1e-4, rtol=0)
    assert run_evaluation() == modification_times
    assert len(run_evaluation(gradient_clip_val=0.5)) == 2


def test_training_key_and_method_key_depend_on_teacher_images(base_options, person_path, photo_path, tmp_path):
    (tmp_path / "dressed").mkdir()
    teacher = {"class_path": "splatwear.model_zoo.teachers.folder.Folder", "init_args": {"folder": str(tmp_path)}}
    (tmp_path / "teacher.yaml").write_text(yaml.safe_dump({"data": {"init_args": {"teacher": teacher}}}))
    configs = [*base_options["configs"], tmp_path / "teacher.yaml"]

    def compute_keys():
        protocol = AvatarVTONProtocol(person_path, photo_path, **base_options | {"configs": configs})
        fitting_room = FittingRoom(person_path, profile="cpu", configs=configs)
        return {fitting_room.compute_training_key(Garment(photo_path, "upper")), protocol.methods[0].key}

    original_keys = compute_keys()
    assert compute_keys() == original_keys
    create_shirt_photo().save(tmp_path / "dressed/train-00000.png")
    assert compute_keys().isdisjoint(original_keys)


def test_size_rejected_by_datamodule_is_reported_in_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^splatwear: size must be a multiple of 128, got 192\.$"):
        main(["evaluate", "avatarvton", "--out", str(tmp_path), "--profile", "cpu", "--size", "192"])


def test_invalid_category_in_csv_is_reported_with_line_number(tmp_path):
    (tmp_path / "cases.csv").write_text("person,garment,category\ncases.csv,cases.csv,hat\n")
    with pytest.raises(SplatwearError, match=r"line 2, category must be .* got 'hat'"):
        evaluate("avatarvton", tmp_path / "out", tryons=tmp_path / "cases.csv")
