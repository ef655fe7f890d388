"""Training AvatarVTON with interruptions, mixed precision and two DDP ranks."""

import pytest
import torch

from splatwear.cli.fit import run_training
from splatwear.utils.errors import SplatwearError
from tests.fixtures.garments import create_shirt_photo
from tests.fixtures.training_callbacks import create_interrupt_argument
from tests.fixtures.training_runs import get_trained_state, load_latest_checkpoint, run_train_script

SIGTERM_EXIT_CODE = 143
TWO_RANK_ARGUMENTS = ("--trainer.devices=2", "--trainer.strategy=ddp")


def train_until_sigterm(arguments, batch):
    with pytest.raises(SystemExit, match=f"^{SIGTERM_EXIT_CODE}$"):
        run_training([*arguments, create_interrupt_argument(batch=batch, signal_name="SIGTERM")])


@pytest.mark.slow
def test_resumed_run_matches_weights_optimizer_state_and_flows_of_uninterrupted_run(tryon_fit_arguments):
    run_training(tryon_fit_arguments)
    expected = load_latest_checkpoint()
    train_until_sigterm(tryon_fit_arguments, batch=2)
    # The changed spacing simulates a version that builds different templates. The checkpoint's must take precedence.
    run_training([*tryon_fit_arguments, "--ckpt_path=last", "--data.source_spacing=0.021"])
    actual = load_latest_checkpoint()
    assert expected["flows"]["state"].any()
    torch.testing.assert_close(get_trained_state(actual), get_trained_state(expected), rtol=0, atol=0)
    torch.testing.assert_close(actual["flows"], expected["flows"], rtol=0, atol=0)


@pytest.mark.slow
def test_gradient_clipping_is_supported_in_mixed_precision(tryon_fit_arguments):
    trainer_arguments = ["--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=1", "--trainer.max_steps=2"]
    run_training([*tryon_fit_arguments, *trainer_arguments])
    checkpoint = load_latest_checkpoint()
    assert checkpoint["global_step"] == 2
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


@pytest.mark.slow
def test_two_ranks_keep_equal_weights_and_checkpoint_flows_of_both(tryon_fit_arguments):
    callback_argument = "--trainer.callbacks+=tests.fixtures.training_callbacks.AssertRanksEqual"
    exit_code, stderr = run_train_script(*tryon_fit_arguments, callback_argument, *TWO_RANK_ARGUMENTS)
    assert exit_code == 0, stderr
    checkpoint = load_latest_checkpoint()
    flows = checkpoint["flows"]
    assert checkpoint["global_step"] == 6
    # Six steps on each of two ranks visit 12 of the 14 frames.
    assert sorted(flows["steps"].tolist()) == 2 * [0] + 12 * [1]
    assert torch.equal(flows["state"].flatten(1).any(1), flows["steps"] > 0)


@pytest.mark.slow
def test_resume_rejects_checkpoint_of_different_garment(tryon_fit_arguments):
    train_until_sigterm(tryon_fit_arguments, batch=1)
    create_shirt_photo().save("shirt.png")
    with pytest.raises(SplatwearError, match="another person or garment"):
        run_training([*tryon_fit_arguments, "--data.garment=shirt.png", "--ckpt_path=last"])


@pytest.mark.slow
def test_warmup_on_two_ranks_trains_per_gaussian_parameters_and_flows_before_networks(tryon_fit_arguments):
    arguments = [
        *tryon_fit_arguments,
        *TWO_RANK_ARGUMENTS,
        "--data.people=null",
        "--data.teacher=splatwear.model_zoo.teachers.known.Known",
        "--data.branches=target",
        "--data.detail.spacing=0.012",
        "--data.detail.steps=0",
        "--model.flows.start=1",
    ]

    def train_and_list_updated_groups(extra_argument, expected_exit_code):
        """Return the names of the optimizer's parameter groups that have received a nonzero gradient."""
        exit_code, stderr = run_train_script(*arguments, extra_argument)
        assert exit_code == expected_exit_code, stderr
        checkpoint = load_latest_checkpoint()
        assert checkpoint["flows"]["state"].any()
        optimizer = checkpoint["optimizer_states"][0]
        groups = zip(("networks", "per_gaussian", "discriminator"), optimizer["param_groups"], strict=True)
        return [
            name
            for name, group in groups
            if any(optimizer["state"][index]["exp_avg"].any() for index in group["params"])
        ]

    interrupt_argument = create_interrupt_argument(batch=3, signal_name="SIGTERM")
    assert train_and_list_updated_groups(interrupt_argument, SIGTERM_EXIT_CODE) == ["per_gaussian"]
    assert train_and_list_updated_groups("--ckpt_path=last", 0) == ["networks", "per_gaussian", "discriminator"]
