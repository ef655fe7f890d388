"""Test the Winograd convolution and the oneDNN linear layer against PyTorch's default operators."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from splatwear.ops import winograd
from splatwear.ops.onednn_linear import use_onednn
from tests.fixtures.gradients import compute_output_and_gradients
from tests.fixtures.tensors import create_noise


@pytest.mark.parametrize("shape", [(1, 64, 32, 32), (3, 67, 41, 38), (2, 64, 1, 401), (800, 64, 1, 1)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_winograd_output_and_gradients_match_direct_convolution(shape, memory_format, monkeypatch):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(shape[1], 70, 3, padding=1)).to(memory_format=memory_format)
    features = torch.randn(shape).contiguous(memory_format=memory_format).requires_grad_()
    inputs = features, *network.parameters()
    expected_tensors = compute_output_and_gradients(network(features), *inputs)

    winograd.use_winograd(network)
    monkeypatch.setattr(winograd, "_IS_ENABLED", True)
    monkeypatch.delattr(F, "conv2d")  # A fallback to the direct convolution now fails.
    actual_tensors = compute_output_and_gradients(network(features), *inputs)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
)
def test_use_winograd_skips_unsupported_convolutions(options):
    conv = nn.Conv2d(128, 128, 3, **{"padding": 1} | options)
    network = nn.Sequential(conv)
    winograd.use_winograd(network)
    assert network[0] is conv


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN.")
@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_onednn_linear_matches_default_linear(bias, monkeypatch):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(12, 5, bias))
    tokens = create_noise(2, 7, 12)
    expected = network(tokens)
    use_onednn(network)
    monkeypatch.delattr(F, "linear")  # A fallback to the default operator now fails.
    torch.testing.assert_close(network(tokens), expected)


@pytest.mark.parametrize("replace_layers", [winograd.use_winograd, use_onednn])
def test_layer_replacement_preserves_parameters_mode_and_random_state(replace_layers):
    inner = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.Linear(4, 4, bias=False))
    network = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 4), inner).eval()
    parameters = dict(network.named_parameters())
    random_state = torch.get_rng_state()
    replace_layers(network)
    assert list(network.state_dict()) == list(parameters)
    assert all(network.get_parameter(name) is parameter for name, parameter in parameters.items())
    assert not any(layer.training for layer in network.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
