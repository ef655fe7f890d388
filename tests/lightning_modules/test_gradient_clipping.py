"""Test that `gradient_clip_val` limits the gradient that the optimizer receives."""

import pytest
import torch

from splatwear.cli.fit import run_training
from tests.fixtures.seamfix_runs import prepare_seamfix_run
from tests.fixtures.training_runs import load_latest_checkpoint

MAX_GRADIENT_NORM = 1e-3


@pytest.fixture
def seamfix_fit_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return prepare_seamfix_run()


def compute_first_gradient(arguments, gradient_clip_val):
    """Train for one step, and return the flattened gradient that Adam received.

    After one step, Adam's first moment is (1 - beta1) times that gradient.
    """
    options = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--trainer.num_sanity_val_steps=0"]
    run_training([*arguments, *options, f"--trainer.gradient_clip_val={gradient_clip_val}"])
    (optimizer,) = load_latest_checkpoint()["optimizer_states"]
    gradients = [
        optimizer["state"][index]["exp_avg"].flatten() / (1 - group["betas"][0])
        for group in optimizer["param_groups"]
        for index in group["params"]
        if index in optimizer["state"]
    ]
    return torch.cat(gradients).double()


# In mixed precision, clipping also requires the unfused optimizer.
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("model", ["seamfix", pytest.param("tryon", marks=pytest.mark.slow)])
def test_gradient_clip_val_rescales_gradient_to_max_norm(request, model, precision):
    arguments = [*request.getfixturevalue(f"{model}_fit_arguments"), f"--trainer.precision={precision}"]
    unclipped = compute_first_gradient(arguments, "null")
    assert unclipped.norm() > 5 * MAX_GRADIENT_NORM
    clipped = compute_first_gradient(arguments, MAX_GRADIENT_NORM)
    expected = unclipped * MAX_GRADIENT_NORM / unclipped.norm()
    assert (clipped - expected).norm() < 1e-3 * MAX_GRADIENT_NORM
