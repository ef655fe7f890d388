"""Test that each network compiles as one graph whose outputs and gradients match eager execution."""

import pytest
import torch

from splatwear.datamodules.batches import RefinerBatch
from splatwear.lightning_modules.adapters import SeamFix
from splatwear.lightning_modules.losses import FixLoss
from splatwear.model_zoo.avatar_vton.discriminator import Discriminator
from splatwear.model_zoo.idm import pipeline
from splatwear.model_zoo.loading import load_backbone
from splatwear.model_zoo.refiner import Refiner
from tests.fixtures.avatar_vton_models import create_model_and_frame
from tests.fixtures.random_difix import create_random_perceptual
from tests.fixtures.random_idm import write_tiny_idm
from tests.fixtures.refiners import write_tiny_backbone
from tests.fixtures.tensors import compute_relative_difference, create_noise


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def compile_fullgraph(request):
    """Inductor's C++ build takes minutes, so by default the traced forward and backward graphs run uncompiled."""
    backend = "inductor" if request.config.getoption("inductor") else "aot_eager"
    return lambda function: torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def perturb_weights(module):
    """Add noise to the trainable weights, because a zero-initialized layer would mask errors in earlier layers."""
    with torch.no_grad():
        for weight in module.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    return module


def compute_outputs_and_gradient(outputs, module):
    """Return `outputs`, followed by the flattened gradient of their randomly weighted sum for `module`'s weights."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    loss = sum((output * create_noise(*output.shape) if output.ndim else output).sum() for output in outputs)
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return [*(output.detach() for output in outputs), torch.cat([gradient.flatten() for gradient in gradients])]


@pytest.mark.slow
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 0.1)])
def test_compiled_refiner_loss_matches_eager(compile_fullgraph, tmp_path, bf16, tolerance):
    refiner = Refiner(str(write_tiny_backbone(tmp_path / "tiny.safetensors")), dropout=0.0)
    module = perturb_weights(SeamFix(refiner, create_random_perceptual(), FixLoss(window=16)))
    batch = RefinerBatch(
        create_noise(1, 3, 32, 24), create_noise(1, 3, 32, 24, seed=1), create_noise(1, 1, 32, 24, seed=2).round()
    )

    def run_backward(compute_loss):
        with torch.autocast("cpu", torch.bfloat16, bf16):
            refiner.convert_frozen_weights(torch.device("cpu"))
            loss, _ = compute_loss(batch)
        return compute_outputs_and_gradient([loss], module)

    expected = run_backward(module.compute_loss)
    actual = run_backward(compile_fullgraph(module.compute_loss))
    assert compute_relative_difference(expected, actual) < tolerance


@pytest.mark.slow
def test_compiled_refiner_applies_dropout(compile_fullgraph, tmp_path):
    refiner = perturb_weights(Refiner(str(write_tiny_backbone(tmp_path / "tiny.safetensors")), dropout=0.5))
    compiled = compile_fullgraph(refiner)
    image = create_noise(1, 3, 16, 16)
    assert not torch.equal(compiled(image), compiled(image))


@pytest.mark.slow
@torch.no_grad()
def test_compiled_packaged_backbone_matches_eager(compile_fullgraph):
    backbone = load_backbone("compact").backbone.eval()
    images = create_noise(2, 3, 40, 32)
    torch.testing.assert_close(compile_fullgraph(backbone)(images), backbone(images), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_compiled_avatar_vton_networks_match_eager(compile_fullgraph, avatars):
    model, frame = create_model_and_frame(avatars(0))
    perturb_weights(model).eval()

    def run_backward(network):
        gaussians, *regularizers = network("target", frame)
        return compute_outputs_and_gradient([*gaussians.tensors().values(), *regularizers], model)

    expected = run_backward(model)
    actual = run_backward(compile_fullgraph(model))
    assert compute_relative_difference(expected, actual) < 1e-3


def test_compiled_discriminator_matches_eager(compile_fullgraph):
    real, fake = create_noise(2, 3, 32, 32)

    def run_backward(is_compiled):
        torch.manual_seed(0)  # Spectral normalization updates its state at each call, so each run needs a new instance.
        discriminator = Discriminator(4)
        network = compile_fullgraph(discriminator) if is_compiled else discriminator
        return compute_outputs_and_gradient(network(real, fake), discriminator)

    assert compute_relative_difference(run_backward(is_compiled=False), run_backward(is_compiled=True)) < 1e-3


@pytest.mark.slow
def test_compiled_idm_vton_unet_matches_eager(compile_fullgraph, tmp_path, monkeypatch):
    def compile_unet(unet):
        unet.forward = compile_fullgraph(unet.forward)

    monkeypatch.setattr(pipeline, "compile_transformer_blocks", compile_unet)
    weights_directory = str(write_tiny_idm(tmp_path))
    people, denseposes = create_noise(2, 1, 3, 64, 48)

    def run_pipeline(is_compiled):
        idm = pipeline.IdmVton(weights_directory, steps=2, compile=is_compiled)
        idm.wear(create_noise(3, 64, 48, seed=1), "red shirt")
        return idm(people, torch.ones(1, 1, 64, 48), denseposes)

    expected = run_pipeline(is_compiled=False)
    torch.testing.assert_close(run_pipeline(is_compiled=True), expected, atol=1e-4, rtol=0)
