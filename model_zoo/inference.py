"""Run a trained refiner network on images."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.views import resize_image
from splatwear.model_zoo.adapter import Adapter
from splatwear.utils.errors import SplatwearError

_GPU_BATCH_PIXELS = 6 * 512**2  # Difix needs about 1 GB for each 512 px image.
# The color change at which a pixel is taken wholly from the refined image.
_FULL_REPLACEMENT_CHANGE = 0.08


class InferenceRefiner:
    """Calls `network`, which is on `device` and in eval mode, without gradients and under bf16 autocast if `bf16`.

    Attributes:
        inpaints: Whether the network fills artifacts from their surroundings, instead of generating the image.
    """

    inpaints = False

    def __init__(self, network: Callable[[Tensor], Tensor], device: torch.device, bf16: bool = False) -> None:
        self._network = network
        self._device = device
        self._bf16 = bf16
        self._adapter: Adapter | None = None

    def use(self, adapter: Adapter | None) -> None:
        """Select `adapter`, whose `size` is the image size that `refine_at_trained_size` uses."""
        self._adapter = adapter

    def __call__(self, image: Float[Tensor, "*batch 3 h w"]) -> Float[Tensor, "*batch 3 h w"]:
        """Refine any number of RGB images in [0, 1]. A GPU takes them in batches, and the CPU one at a time."""
        images = image.reshape(-1, *image.shape[-3:]).to(self._device)
        batch_size = max(1, _GPU_BATCH_PIXELS // images[0, 0].numel()) if self._device.type == "cuda" else 1
        with torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, self._bf16):
            # The copy outlives the next replay of a CUDA graph.
            batches = [self._network(batch).to(torch.float32, copy=True) for batch in images.split(batch_size)]
        refined = torch.cat(batches).view(image.shape).to(image.device)
        if not refined.isfinite().all():
            raise SplatwearError("The refiner's output is NaN or infinite: its weights are damaged or have overflowed.")
        return refined

    def refine_at_trained_size(self, image: Float[Tensor, "3 h w"]) -> Float[Tensor, "3 h w"]:
        """Refine `image` at the size that the adapter was trained at. Unchanged pixels keep their full resolution."""
        height, width = image.shape[1:]
        scale = 1 if self._adapter is None else max(self._adapter.size) / max(height, width)
        resized = resize_image(image, max(1, round(height * scale)), max(1, round(width * scale)))
        refined = self(resized)
        change = resize_image(refined - resized, height, width)
        replacement = (change.abs().amax(0) / _FULL_REPLACEMENT_CHANGE).clamp_max(1).square()
        return (image + change).lerp(resize_image(refined, height, width), replacement).clamp(0, 1)
