"""Inference-only linear layers on oneDNN. On AMD's AVX-512 CPUs, PyTorch's default, MKL, has under half its speed."""

import torch
from jaxtyping import Float
from torch import Tensor, nn


class _OneDnnLinear(nn.Linear):
    def forward(self, tokens: Float[Tensor, "*batch features"]) -> Float[Tensor, "*batch out"]:
        if not tokens.is_cpu or torch.compiler.is_compiling():
            return super().forward(tokens)
        # This private operator is the one that torch.compile emits. The public route, `Tensor.to_mkldnn`, copies both
        # the input and the output, which cancels the speedup.
        return torch.ops.mkldnn._linear_pointwise(tokens, self.weight, self.bias, "none", [], "")


def use_onednn(network: nn.Module) -> None:
    """Replace each `nn.Linear` inside `network` with a layer that uses oneDNN on a CPU, if PyTorch was built with it.

    The parameters and state-dict names are unchanged. Use it only for inference: the operator has no gradient.
    """
    if not torch.backends.mkldnn.is_available():
        return
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear:
            replacement = _OneDnnLinear(layer.in_features, layer.out_features, device="meta")
            replacement.weight = layer.weight
            replacement.bias = layer.bias
            network.set_submodule(name, replacement.train(layer.training))
