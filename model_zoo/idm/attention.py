"""The try-on UNet's attention processors, which cache the keys and values that depend only on the garment.

A batch contains its frames twice, for classifier-free guidance: the first half is unconditional, and the second half
conditional. The processors store their keys and values so that all transformer blocks take the same arguments and can
share one compiled graph.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from jaxtyping import Float
from torch import Tensor, nn


class KeysValues(NamedTuple):
    """Tokens after one layer's key and value projections."""

    keys: Float[Tensor, "batch tokens width"]
    values: Float[Tensor, "batch tokens width"]


class GarmentAttention:
    """Self-attention that also attends to the garment's tokens. Those are not queries: IDM-VTON drops their outputs."""

    def __init__(self) -> None:
        self._garment: KeysValues | None = None
        self._zero_token_logit: Float[Tensor, "1 1"] | None = None

    def set_garment(self, layer: Attention, tokens: Float[Tensor, "1 tokens width"] | None) -> None:
        """Cache `layer`'s projections of `tokens`, the garment UNet's features for one step. None releases them."""
        self._garment = None if tokens is None else _project_tokens(layer, tokens)
        # In the unconditional half the garment's N tokens are zeros, which only add N to the softmax's denominator.
        # One zero token with a logit of ln N is equivalent.
        self._zero_token_logit = None if tokens is None else tokens.new_full((1, 1), math.log(tokens.shape[1]))

    def __call__(
        self, layer: Attention, hidden_states: Float[Tensor, "batch tokens width"], **_: None
    ) -> Float[Tensor, "batch tokens width"]:
        """Compute `layer`'s output for the person's `hidden_states`. `set_garment` must be called first."""
        assert self._garment is not None and self._zero_token_logit is not None
        frame_count = len(hidden_states) // 2
        queries = layer.to_q(hidden_states)
        person = _project_tokens(layer, hidden_states)
        with_zero_token = KeysValues(*(F.pad(tensor[:frame_count], (0, 0, 0, 1)) for tensor in person))
        with_garment = KeysValues(
            torch.cat([person.keys[frame_count:], self._garment.keys.expand(frame_count, -1, -1)], 1),
            torch.cat([person.values[frame_count:], self._garment.values.expand(frame_count, -1, -1)], 1),
        )
        bias = F.pad(self._zero_token_logit, (hidden_states.shape[1], 0))
        unconditional = _compute_attention(layer, queries[:frame_count], with_zero_token, bias)
        conditional = _compute_attention(layer, queries[frame_count:], with_garment)
        return layer.to_out[0](torch.cat([unconditional, conditional]))


class PromptAttention(nn.Module):
    """Cross-attention to the text and, with a separate softmax, to the garment's image tokens (IP-Adapter).

    Args:
        layer: The cross-attention layer that the processor is for, which determines the projections' sizes.
    """

    def __init__(self, layer: Attention) -> None:
        super().__init__()
        self.to_k_ip = nn.Linear(layer.cross_attention_dim, layer.inner_dim, bias=False)
        self.to_v_ip = nn.Linear(layer.cross_attention_dim, layer.inner_dim, bias=False)
        self._prompts: tuple[KeysValues, ...] = ()

    def set_prompts(
        self, layer: Attention, text: Float[Tensor, "2 tokens features"], image: Float[Tensor, "2 patches features"]
    ) -> None:
        """Cache the keys and values of the `text` and `image` tokens for `layer`. Row 0 of each is unconditional."""
        self._prompts = _project_tokens(layer, text), KeysValues(self.to_k_ip(image), self.to_v_ip(image))

    # Not `forward`, because diffusers passes only the arguments that appear in the signature of `__call__`.
    def __call__(
        self, layer: Attention, hidden_states: Float[Tensor, "batch tokens width"], **_: Tensor | None
    ) -> Float[Tensor, "batch tokens width"]:
        """Compute `layer`'s output for the person's `hidden_states`. `set_prompts` must be called first."""
        text, image = self._prompts
        # All the frames in one half of the batch attend to the same prompt, so their queries form one sequence.
        queries = layer.to_q(hidden_states).view(2, -1, hidden_states.shape[2])
        output = _compute_attention(layer, queries, text) + _compute_attention(layer, queries, image)
        return layer.to_out[0](output.view_as(hidden_states))


def _project_tokens(layer: Attention, tokens: Float[Tensor, "batch tokens features"]) -> KeysValues:
    return KeysValues(layer.to_k(tokens), layer.to_v(tokens))


def _compute_attention(
    layer: Attention,
    queries: Float[Tensor, "batch tokens width"],
    context: KeysValues,
    bias: Float[Tensor, "1 keys"] | None = None,
) -> Float[Tensor, "batch tokens width"]:
    """Compute multi-head attention, before the output projection. `bias` is added to each key's logit."""
    queries, keys, values = (tokens.unflatten(2, (layer.heads, -1)).transpose(1, 2) for tokens in (queries, *context))
    return F.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2)
