"""IDM-VTON's prompt encoders: SDXL's two text encoders, and a CLIP image encoder for the garment."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, normalize, resize
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

_NEGATIVE_PROMPT = "monochrome, lowres, bad anatomy, worst quality, low quality"


class Prompts(NamedTuple):
    """The embeddings of one garment. In those with two rows, the first is unconditional and the second conditional.

    Args:
        try_on_text: Text tokens for the try-on UNet.
        pooled_text: The second text encoder's pooled output for the same texts.
        image_patches: CLIP's features of the garment image, before the resampler.
        garment_text: Text tokens for the garment UNet.
    """

    try_on_text: Float[Tensor, "2 tokens features"]
    pooled_text: Float[Tensor, "2 pooled"]
    image_patches: Float[Tensor, "2 patches width"]
    garment_text: Float[Tensor, "1 tokens features"]


class Encoders(nn.Module):
    """Embed a garment's image and caption.

    Args:
        tokenizers: One `CLIPTokenizer` for each text encoder.
        text_encoders: SDXL's `CLIPTextModel` and `CLIPTextModelWithProjection`, in that order.
        image_encoder: A `CLIPVisionModelWithProjection`.
    """

    def __init__(self, tokenizers: list[Any], text_encoders: list[Any], image_encoder: Any) -> None:
        super().__init__()
        self.tokenizers = tokenizers
        self.text_encoders = nn.ModuleList(text_encoders)
        self.image_encoder = image_encoder

    def forward(self, garment: Float[Tensor, "3 h w"], caption: str) -> Prompts:
        """Embed `garment`, RGB in [0, 1], and `caption`, a noun phrase such as "short sleeve t-shirt"."""
        texts = [_NEGATIVE_PROMPT, f"model is wearing a {caption}", f"a photo of {caption}"]
        outputs = []
        for tokenizer, encoder in zip(self.tokenizers, self.text_encoders, strict=True):
            token_ids = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
            outputs.append(encoder(token_ids.to(self.image_encoder.device), output_hidden_states=True))
        text_tokens = torch.cat([output.hidden_states[-2] for output in outputs], 2)
        return Prompts(text_tokens[:2], outputs[1].text_embeds[:2], self._encode_image(garment), text_tokens[2:])

    def _encode_image(self, garment: Float[Tensor, "3 h w"]) -> Float[Tensor, "2 patches width"]:
        """Return the penultimate layer's features for an all-zero input and for the garment."""
        encoder = self.image_encoder
        size = encoder.config.image_size
        square = center_crop(resize(garment, [size], InterpolationMode.BICUBIC).clamp(0, 1), [size])
        pixels = normalize(square, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD).to(encoder.device, encoder.dtype)
        return encoder(torch.stack([0 * pixels, pixels]), output_hidden_states=True).hidden_states[-2]
