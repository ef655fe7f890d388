"""IP-Adapter's Perceiver resampler. Its attribute names are the keys of IDM-VTON's checkpoint."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

_TOKEN_COUNT = 16
_LAYER_COUNT = 4
_HEAD_WIDTH = 64


class Resampler(nn.Module):
    """Compress CLIP's patch features of the garment into 16 tokens for cross-attention.

    Args:
        width: Channels of the patch features and of the hidden layers. It must be a multiple of 64.
        out_features: Channels of an output token.
    """

    def __init__(self, width: int, out_features: int) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.zeros(1, _TOKEN_COUNT, width))
        self.proj_in = nn.Linear(width, width)
        self.layers = nn.ModuleList(
            nn.ModuleList([_PerceiverAttention(width), _build_feed_forward(width)]) for _ in range(_LAYER_COUNT)
        )
        self.proj_out = nn.Linear(width, out_features)
        self.norm_out = nn.LayerNorm(out_features)

    def forward(self, patches: Float[Tensor, "batch patches width"]) -> Float[Tensor, "batch tokens features"]:
        """Return the tokens for `patches`, the hidden states of CLIP's image encoder."""
        patches = self.proj_in(patches)
        latents = self.latents.expand(len(patches), -1, -1)
        for attention, feed_forward in (layer.children() for layer in self.layers):
            latents = latents + attention(patches, latents)
            latents = latents + feed_forward(latents)
        return self.norm_out(self.proj_out(latents))


class _PerceiverAttention(nn.Module):
    """Attention from the latent tokens to both the patches and themselves."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_kv = nn.Linear(width, 2 * width, bias=False)
        self.to_out = nn.Linear(width, width, bias=False)

    def forward(
        self, patches: Float[Tensor, "batch patches width"], latents: Float[Tensor, "batch tokens width"]
    ) -> Float[Tensor, "batch tokens width"]:
        latents = self.norm2(latents)
        context = torch.cat([self.norm1(patches), latents], 1)
        projected = self.to_q(latents), *self.to_kv(context).chunk(2, dim=2)
        queries, keys, values = (tokens.unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2) for tokens in projected)
        return self.to_out(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))


def _build_feed_forward(width: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width, bias=False), nn.GELU(), nn.Linear(4 * width, width, bias=False)
    )
