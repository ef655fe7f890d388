"""Test that a run saves on signals and at intervals, and resumes exactly."""

import signal

import pytest

from splatwear.cli.fit import run_training
from tests.fixtures.regression_runs import (
    CONFIG_ARGUMENT,
    RUNS_DIRECTORY,
    assert_latest_state_equals,
    compute_uninterrupted_state,
    fit_regression,
    write_regression_task,
)
from tests.fixtures.training_callbacks import create_interrupt_argument
from tests.fixtures.training_runs import load_latest_checkpoint


@pytest.fixture(autouse=True)
def regression_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_regression_task()


@pytest.mark.parametrize(
    ("signal_name", "batch", "expected_position", "options"),
    [
        ("SIGTERM", 7, 7, ["--data.num_workers=2"]),
        ("SIGINT", 8, 8, []),
        ("SIGTERM", 6, 6, []),
        ("SIGINT", 7, 9, ["--trainer.accumulate_grad_batches=3", "--trainer.precision=bf16-mixed"]),
    ],
    ids=["with-workers", "between-epochs", "before-validation", "during-accumulation"],
)
def test_resume_after_signal_matches_uninterrupted_run(signal_name, batch, expected_position, options):
    signal_number = signal.Signals[signal_name]
    original_handler = signal.getsignal(signal_number)
    with pytest.raises(SystemExit, match=f"^{128 + signal_number}$"):
        fit_regression(*options, create_interrupt_argument(batch=batch, signal_name=signal_name))
    assert signal.getsignal(signal_number) == original_handler
    assert load_latest_checkpoint()["NumberData"]["visits"] == expected_position
    fit_regression(*options, "--ckpt_path=last")
    assert_latest_state_equals(compute_uninterrupted_state(*options))


@pytest.mark.parametrize(("checkpoint_seconds", "expected_step"), [(0, 19), (1000, 18)])
def test_resume_after_repeated_crashes_matches_uninterrupted_run(checkpoint_seconds, expected_step, caplog):
    options = ("--ckpt_path=last", f"--checkpoint_seconds={checkpoint_seconds}")
    for batch in (1, 3, 7, 8, 14, 20):
        with pytest.raises(RuntimeError, match="crash"):
            fit_regression(*options, create_interrupt_argument(batch=batch))
    assert load_latest_checkpoint()["global_step"] == expected_step
    fit_regression(*options)
    assert "val/mean" in (RUNS_DIRECTORY / "version_6/metrics.json").read_text()
    assert_latest_state_equals(compute_uninterrupted_state())
    with pytest.raises(SystemExit, match=r"^0$"):
        fit_regression(*options)
    assert "version_6/checkpoints/last.ckpt has finished its 20 steps" in caplog.text


def test_finished_run_resumes_with_higher_max_steps_and_saves_config_without_ckpt_path():
    fit_regression("--trainer.max_steps=9")
    fit_regression("--ckpt_path=last")
    assert_latest_state_equals(compute_uninterrupted_state())
    assert "ckpt_path: null" in (RUNS_DIRECTORY / "version_1/config.yaml").read_text()


def test_signal_in_last_step_exits_after_results_are_written():
    with pytest.raises(SystemExit, match=r"^130$"):
        fit_regression(create_interrupt_argument(batch=20, signal_name="SIGINT"))
    assert load_latest_checkpoint()["global_step"] == 20
    assert (RUNS_DIRECTORY / "version_0/metrics.json").is_file()


@pytest.mark.parametrize("command", ["fit", "validate"])
def test_sigterm_outside_training_loop_exits_without_checkpoint(command):
    options = [
        "--trainer.num_sanity_val_steps=1",
        "--trainer.callbacks+=tests.fixtures.training_callbacks.InterruptValidation",
    ]
    with pytest.raises(SystemExit, match=r"^143$"):
        run_training([command, CONFIG_ARGUMENT, *options])
    assert not list(RUNS_DIRECTORY.rglob("*.ckpt"))
