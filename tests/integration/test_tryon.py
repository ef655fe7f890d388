"""`tryon`, `tryon_folder` and `FittingRoom`, from a garment's photo to a dressed avatar."""

import json
import random
import signal

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from splatwear import Animator, Avatar, FittingRoom, SplatwearError, tryon, tryon_folder
from splatwear.avatar.parts import Part
from splatwear.cli.main import main
from splatwear.editing.portrait import create_portrait_camera
from splatwear.model_zoo.teachers.base import BACKGROUND_GRAY, TryOnInputs
from splatwear.model_zoo.teachers.warp import Warp
from splatwear.people.outfit import random_outfit
from splatwear.reconstruction.subjects import InMemorySubject
from splatwear.rendering.splats import render
from splatwear.training.runner import TrainingRun
from splatwear.vton.frame_sources import AvatarFrameSource, render_posed_avatar
from splatwear.vton.frames import composite_over_background
from tests.fixtures.capture_files import save_image
from tests.fixtures.garments import (
    BLUE,
    RED,
    compute_color_mask,
    create_bottoms_photo,
    create_shirt_photo,
    render_torso,
    save_garment,
)
from tests.fixtures.overlap import compute_iou


def test_tryon_command_applies_garment_preserves_face_and_trains_source_once(
    avatars, tiny_tryon_options, tmp_path, monkeypatch
):
    execute = TrainingRun.execute
    trained_branches = []

    def record_branches(run):
        trained_branches.append(run.datamodule.branches)
        execute(run)

    monkeypatch.setattr(TrainingRun, "execute", record_branches)
    monkeypatch.chdir(tmp_path)
    person = avatars(0)
    person.save("me.avatar")
    # Another test may have stored this person's source branch in the shared cache.
    monkeypatch.setenv("SPLATWEAR_CACHE", str(tmp_path / "cache"))
    (config_path,) = tiny_tryon_options["configs"]
    options = ["--category", "upper", "--config", str(config_path), "--profile", "cpu", "--overwrite"]

    for color in (RED, BLUE):
        # Both photos have the same path, which checks that cached frames are keyed by the photo's content.
        create_shirt_photo(color=color).save("front.png")
        main(["tryon", "me.avatar", "front.png", "--out", "dressed.avatar", *options])
        dressed = Avatar.load("dressed.avatar")
        for yaw in (0, 180):
            assert compute_color_mask(render_torso(dressed, yaw), color)[100:140, 118:138].mean() > 0.9
    assert trained_branches == [("source",), ("target",), ("target",)]
    assert dressed.dynamics is not None
    assert (tmp_path / "dressed.teacher.png").is_file()

    camera = create_portrait_camera(person, 0, 0, 128)
    face_errors = (render(dressed.gaussians, camera).rgb - render(person.gaussians, camera).rgb)[:, :64]
    assert face_errors.square().mean() < 10**-3.5


def test_tryon_folder_reports_status_per_garment_and_resumes(avatars, tiny_tryon_options, tmp_path, monkeypatch):
    # With steps=0, no VGG weights may be resolved or downloaded.
    monkeypatch.delattr("splatwear.metrics.perceptual.resolve_weights")
    photo_directory = tmp_path / "photos"
    photo_directory.mkdir()
    create_shirt_photo().save(photo_directory / "a.jpg")
    (photo_directory / "b.jpg").write_bytes(b"corrupted")
    create_shirt_photo().save(photo_directory / "c.jpg")

    def run_batch():
        return tryon_folder(avatars(0), photo_directory, tmp_path / "out", "upper", steps=0, **tiny_tryon_options)

    statuses = run_batch()
    assert (statuses["a"], statuses["c"]) == ("done", "done")
    assert "b.jpg cannot be read" in statuses["b"]
    assert json.loads((tmp_path / "out/b.status.json").read_text())["status"] == "failed"

    create_shirt_photo(color=BLUE).save(photo_directory / "b.jpg")
    create_shirt_photo(color=BLUE).save(photo_directory / "c.jpg")
    statuses = run_batch()
    assert (statuses["a"], statuses["b"]) == ("skipped", "done")
    assert "--overwrite" in statuses["c"]


@pytest.mark.slow
def test_directory_teacher_replaces_trousers_with_skirt_and_rejects_other_inputs(avatars, tiny_tryon_options, tmp_path):
    person = avatars(next(seed for seed in range(50) if random_outfit(seed).bottom == "trousers"))
    skirt = save_garment(tmp_path, create_bottoms_photo(legs=False), "lower")
    teacher_directory = tmp_path / "teacher"
    teacher_directory.mkdir()

    def dress_without_training(avatar, garment):
        return FittingRoom(avatar, teacher_directory, steps=0, **tiny_tryon_options).dress(garment)

    # The first call writes the inputs of the external model.
    with pytest.raises(SplatwearError, match="Run your try-on model"):
        dress_without_training(person, skirt)
    assert [len(list((teacher_directory / name).iterdir())) for name in ("people", "masks", "densepose")] == [15] * 3

    # Renders of the warp teacher's template substitute for the external model's outputs.
    frame_source = AvatarFrameSource(InMemorySubject(person))
    ground_truth = Animator(Warp().build_template(TryOnInputs(frame_source, skirt, 0.012)).avatar)
    for split, frame_count in (("train", 14), ("val", 1)):
        for index in range(frame_count):
            frame = frame_source.get_frame(index, frame_count, split == "val", 256)
            image = composite_over_background(render_posed_avatar(ground_truth, frame), BACKGROUND_GRAY)
            save_image(teacher_directory / f"dressed/{split}-{index:05}.png", image)

    dressed = dress_without_training(person, skirt)
    frame = frame_source.get_frame(0, 14, False, 256)
    actual_mask, expected_mask, original_mask = (
        compute_color_mask(render_posed_avatar(animator, frame)[:3], BLUE)
        for animator in (Animator(dressed), ground_truth, frame_source.animator)
    )
    assert compute_iou(actual_mask, expected_mask) > 0.8
    assert (original_mask * expected_mask).sum() / expected_mask.sum() < 0.8
    assert (dressed.gaussian_parts == Part.LEFT_LEG).sum() > 100

    with pytest.raises(SplatwearError, match="shows another person"):
        dress_without_training(avatars(7), skirt)
    with pytest.raises(SplatwearError, match="was created for another garment"):
        dress_without_training(person, save_garment(tmp_path, create_bottoms_photo(legs=True), "lower"))


def test_tryon_preserves_caller_random_state(avatars, tiny_tryon_options, tmp_path):
    def sample_global_generators():
        return torch.rand(()), random.random(), np.random.rand()

    person = avatars(0)
    photo_path = save_garment(tmp_path, create_shirt_photo()).front
    with isolate_rng():
        expected = sample_global_generators()
    tryon(person, photo_path, **tiny_tryon_options)
    assert sample_global_generators() == expected


@pytest.mark.parametrize("interrupt_count", [1, 2])
def test_sigint_in_tryon_raises_keyboard_interrupt(avatars, tiny_tryon_options, tmp_path, monkeypatch, interrupt_count):
    def send_interrupts(*_):
        for _ in range(interrupt_count):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("splatwear.callbacks.step_progress.StepProgress.on_before_backward", send_interrupts)
    original_handler = signal.getsignal(signal.SIGINT)
    photo_path = save_garment(tmp_path, create_shirt_photo()).front
    # The step count is part of the checkpoint's key, so neither case resumes from the other's checkpoint.
    with pytest.raises(KeyboardInterrupt):
        tryon(avatars(0), photo_path, steps=10 + interrupt_count, **tiny_tryon_options)
    assert signal.getsignal(signal.SIGINT) is original_handler
