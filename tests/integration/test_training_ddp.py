"""Test training on two DDP ranks: agreement with one rank, signals and failures."""

from pathlib import Path

import pytest
import torch

from splatwear.cli.fit import run_training
from splatwear.datamodules.shards.pair_codec import write_pair_shard
from tests.fixtures.hole_data import create_hole_pair
from tests.fixtures.refiners import write_tiny_backbone
from tests.fixtures.regression_runs import (
    CONFIG_ARGUMENT,
    RUNS_DIRECTORY,
    compute_uninterrupted_state,
    corrupt_training_shard,
    write_regression_task,
)
from tests.fixtures.seamfix_runs import read_validation_scores
from tests.fixtures.training_callbacks import create_interrupt_argument
from tests.fixtures.training_runs import get_trained_state, load_latest_checkpoint, run_train_script

TWO_RANK_OPTIONS = ("--trainer.devices=2", "--trainer.strategy=ddp")
REGRESSION_ARGUMENTS = ("fit", CONFIG_ARGUMENT, *TWO_RANK_OPTIONS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_seamfix_on_two_ranks_matches_one_rank_with_double_batch_size(tmp_path):
    Path("shards").mkdir()
    for name, seeds in {"train-0": range(5), "train-1": range(5, 7), "val-0": range(7, 10)}.items():
        write_pair_shard(Path(f"shards/{name}.tar"), [(create_hole_pair(seed, 24), {}) for seed in seeds])
    arguments = (
        "fit",
        "--config=seamfix.yaml",
        "--profile=cpu",
        "--data.shards=shards",
        "--model.loss.window=16",
        f"--model.refiner.backbone={write_tiny_backbone(tmp_path / 'tiny.safetensors')}",
        "--trainer.max_steps=4",
        "--trainer.accumulate_grad_batches=2",
        '--trainer.callbacks=["splatwear.callbacks.last_validation.ValidateAtLastStep"]',
        "--trainer.callbacks+=splatwear.callbacks.export.ExportResults",
    )
    run_training([*arguments, "--data.batch_size=2"])
    expected_state = get_trained_state(load_latest_checkpoint())
    expected_scores = read_validation_scores(Path("runs/seamfix/version_0"))

    exit_code, stderr = run_train_script(*arguments, *TWO_RANK_OPTIONS)
    assert exit_code == 0, stderr
    torch.testing.assert_close(get_trained_state(load_latest_checkpoint()), expected_state, rtol=1e-3, atol=1e-5)
    assert read_validation_scores(Path("runs/seamfix/version_1")) == pytest.approx(expected_scores, rel=1e-4)


@pytest.mark.slow
def test_two_ranks_with_workers_resume_after_sigterm_and_match_one_rank():
    write_regression_task()
    arguments = (*REGRESSION_ARGUMENTS, "--model.noise_std=0", "--data.num_workers=2")
    interrupt = create_interrupt_argument(batch=7, signal_name="SIGTERM", process_group=True, rank=1)
    exit_code, stderr = run_train_script(*arguments, interrupt)
    assert exit_code == 143, stderr
    assert "Traceback" not in stderr, stderr
    assert load_latest_checkpoint()["global_step"] == 7

    exit_code, stderr = run_train_script(*arguments, "--ckpt_path=last")
    assert exit_code == 0, stderr
    expected_state = compute_uninterrupted_state("--model.noise_std=0", "--data.batch_size=2")
    torch.testing.assert_close(get_trained_state(load_latest_checkpoint()), expected_state)
    # Each of the five held-out samples counts once, although the ranks read three and two.
    assert read_validation_scores(RUNS_DIRECTORY / "version_1")["val/mean"] == 3


@pytest.mark.slow
def test_corrupted_shard_on_one_rank_stops_all_ranks_without_traceback():
    write_regression_task()
    corrupt_training_shard()
    exit_code, stderr = run_train_script(*REGRESSION_ARGUMENTS)
    assert exit_code != 0
    assert "splatwear: The shard shards/train-1.tar cannot be read" in stderr
    assert "Traceback" not in stderr, stderr


@pytest.mark.slow
def test_signal_on_one_rank_in_last_step_stops_both_ranks_and_gloo_threads():
    write_regression_task()
    exit_code, stderr = run_train_script(
        *REGRESSION_ARGUMENTS,
        create_interrupt_argument(batch=20, signal_name="SIGTERM", rank=1),
        "--trainer.callbacks+=tests.fixtures.training_callbacks.PrintThreadsAtExit",
    )
    assert exit_code == 143, stderr
    assert "Saved after step 20" in stderr
    assert stderr.count("Threads:") == 2, stderr
    assert "pt_gloo" not in stderr


def test_run_train_script_timeout_reports_stderr_and_stack_of_orphaned_process():
    script = (
        "import os, sys, time\ndef child(): time.sleep(60)\nprint('started', file=sys.stderr)\nos.fork() or child()"
    )
    with pytest.raises(AssertionError, match=r"(?s)timed out after 3 s.*process: 0.*\nstarted\n.*line 2 in child"):
        run_train_script(launcher=("-c", script), timeout=3)
