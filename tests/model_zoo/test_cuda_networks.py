"""Test the networks on a GPU for host synchronization and fp16 accuracy. These tests need `pytest --gpu`."""

from contextlib import contextmanager

import pytest
import torch

from splatwear.datamodules.batches import RefinerBatch
from splatwear.lightning_modules.adapters import SeamFix
from splatwear.lightning_modules.losses import FixLoss
from splatwear.model_zoo.idm.pipeline import IdmVton
from splatwear.model_zoo.refiner import Refiner
from splatwear.vton.flow_rectifier import FlowRectifier, FlowRectifierConfig
from tests.fixtures.avatar_vton_models import create_model_and_frame
from tests.fixtures.random_difix import create_random_perceptual
from tests.fixtures.random_idm import write_tiny_idm
from tests.fixtures.refiners import write_tiny_backbone
from tests.fixtures.tensors import create_noise
from tests.reference.idm import ReferenceIdm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --gpu")


@contextmanager
def forbid_synchronization():
    """Make reading a GPU value and a blocking upload raise an error inside the block."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_refiner_step_does_not_synchronize(tmp_path):
    refiner = Refiner(write_tiny_backbone(tmp_path / "tiny.safetensors"))
    module = SeamFix(refiner, create_random_perceptual(), FixLoss(window=16)).cuda()
    optimizer = module.create_optimizer(list(refiner.get_adapter_weights().values()), fused=True)
    cpu_batch = RefinerBatch(*create_noise(2, 1, 3, 32, 32), torch.ones(1, 1, 32, 32))
    batch = RefinerBatch(*(tensor.cuda() for tensor in cpu_batch))

    def run_step():
        with torch.autocast("cuda", torch.bfloat16):
            loss, _ = module.compute_loss(batch)
        loss.backward()
        optimizer.step()
        return loss

    first_loss = run_step()
    with forbid_synchronization():
        second_loss = run_step()
    assert second_loss.isfinite()
    assert second_loss != first_loss


def test_avatar_vton_networks_and_flows_do_not_synchronize(avatars):
    model, frame = create_model_and_frame(avatars(0))
    model.cuda()
    frame = frame.to("cuda")
    flows = FlowRectifier(8, FlowRectifierConfig(cells=8)).cuda()
    with forbid_synchronization():
        with torch.autocast("cuda", torch.bfloat16):
            means = model("target", frame).gaussians.means
        frame.get_camera().cropped(4, 4, 32, 32).resized(64, 64).project(means).sum().backward()
        flows.align_frame(frame.number, frame.rgba, frame.rgba.roll(2, 2), frame.region, (0, 0, 96, 128))
    assert model.get_branch("target").detail.grad.any()
    assert flows.state[3].any()


@pytest.mark.parametrize(
    "settings",
    [{"compile": False}, {"compile": True}, {"compile": False, "low_memory": True}],
    ids=["eager", "compiled", "low-memory"],
)
def test_batched_fp16_idm_vton_matches_reference(tmp_path, settings):
    directory = write_tiny_idm(tmp_path)
    garment = 0.25 + create_noise(3, 64, 48) / 2
    people, denseposes = create_noise(2, 5, 3, 64, 48)
    inputs = people, torch.ones(5, 1, 64, 48), denseposes
    reference = ReferenceIdm(directory, 3)
    expected = torch.stack([reference(*frame, garment, "shirt") for frame in zip(*inputs, strict=True)])
    idm = IdmVton(str(directory), steps=3, **settings)
    idm.wear(garment, "shirt")
    torch.testing.assert_close(idm(*inputs), expected, atol=0.05, rtol=0)
