"""`splatwear fit` with the packaged SeamFix and FullbodyFix configs, on a directory of avatars."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from splatwear.cli.main import main
from splatwear.formats.images import decode_png
from splatwear.model_zoo.loading import load_adapter


@pytest.fixture
def people_directory(avatars, tmp_path, monkeypatch):
    """The relative path of a directory with four avatars. `tmp_path` becomes the working directory."""
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        avatars(seed).save(f"people/{seed}.avatar")
    return "people"


@pytest.mark.slow
def test_seamfix_config_writes_metrics_samples_and_adapter(people_directory, tmp_path, capsys):
    options = f"--data.people {people_directory} --data.size 64 --data.views 4 --trainer.max_steps 4"
    main(["fit", "--config", "seamfix.yaml", "--profile", "cpu", *options.split()])
    stdout = capsys.readouterr().out
    assert "version_0/samples" in stdout
    assert "version_0/adapter.safetensors" in stdout

    run_directory = tmp_path / "runs/seamfix/version_0"
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert len({metrics[f"val/{prefix}psnr"] for prefix in ("", "input_", "backbone_")}) == 3
    assert set(EventAccumulator(str(run_directory)).Reload().Tags()["images"]) == {"composition", "reshape"}

    # The grid has tiles of 64 pixels with 2 pixels of padding.
    sample_grid = decode_png((run_directory / "samples/composition_000004.png").read_bytes())
    user, model, composed, refined = sample_grid[:, 2:66, 2:266].split(66, 2)
    min_input_difference = min((composed - image).abs().mean() for image in (user, model))
    assert 0 < (refined - composed).abs().mean() < min_input_difference


@pytest.mark.slow
def test_fullbodyfix_config_exports_rank_16_adapter_loadable_from_run_directory(people_directory):
    options = f"--data.people {people_directory} --data.size 64 --data.width 40 --data.views 2 --trainer.max_steps 2"
    main(["fit", "--config", "fullbodyfix.yaml", "--profile", "cpu", *options.split()])
    adapter = load_adapter("runs/fullbodyfix")[0]
    assert (adapter.variant, adapter.unet_rank, adapter.size) == ("fullbodyfix", 16, (40, 64))
    assert adapter.scores["input_psnr"] < 35
