"""A frozen backbone with a trainable adapter (AvatarMix, Sec. 3.3)."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import torch
from jaxtyping import Float
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from splatwear.model_zoo.adapter import Adapter, Variant, find_lora_layers
from splatwear.model_zoo.layers import ConvLora
from splatwear.model_zoo.loading import load_adapter, load_backbone
from splatwear.model_zoo.registry import DIFIX
from splatwear.ops.precision import convert_weight, get_autocast_weights
from splatwear.utils.errors import SplatwearError


class Refiner(nn.Module):
    """Refine RGB renders in [0, 1], of any size. A new adapter leaves the backbone's output unchanged.

    Args:
        backbone: `nvidia/difix` or `compact`; or a file, a directory, a run or a Hub repository with such a model.
        adapter: An adapter to start from, named in the same ways.
        unet_rank: The rank of the LoRA on the UNet's attention.
        decoder_rank: The rank of the LoRA on the VAE's decoder.
        dropout: The dropout probability on the LoRAs' inputs, in training.
    """

    def __init__(
        self,
        backbone: str = DIFIX,
        adapter: str | None = None,
        unet_rank: int = 8,
        decoder_rank: int = 4,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if min(unet_rank, decoder_rank) < 1:
            raise SplatwearError(f"unet_rank and decoder_rank must be at least 1, got {unet_rank} and {decoder_rank}.")
        pretrained = load_backbone(backbone, "--model.refiner.backbone")
        start = None if adapter is None else load_adapter(adapter, lambda _: pretrained, "--model.refiner.adapter")[0]
        self.backbone, self.provenance = pretrained.backbone.requires_grad_(False), pretrained.provenance
        self.ranks = {"unet_rank": unet_rank, "decoder_rank": decoder_rank}
        scales = find_lora_layers(self.backbone)
        for prefix, rank in (("unet.", unet_rank), ("vae.decoder.", decoder_rank)):
            layers = [name for name in scales if name.startswith(prefix)]
            targets = [name.removeprefix(prefix) for name in layers]
            config = LoraConfig(
                r=rank, lora_alpha=rank * scales[layers[0]], lora_dropout=dropout, target_modules=targets
            )
            # peft documents this method, but has not made it public.
            config._register_custom_module({nn.Conv2d: ConvLora})
            inject_adapter_in_model(config, self.backbone.get_submodule(prefix[:-1]))
        # The adapter trains the skip convolutions in full, so the backbone's originals are kept as a copy.
        self.original_skips = deepcopy(self.backbone.skips)
        self.backbone.skips.requires_grad_(True)
        self._adapter_names = [name for name, weight in self.backbone.named_parameters() if weight.requires_grad]
        self._converted_weights: dict[str, Tensor] = {}
        self._converted_for: tuple[torch.device, torch.dtype] | None = None
        if start is not None:
            for name, rank in self.ranks.items():
                if (stored_rank := getattr(start, name)) != rank:
                    raise SplatwearError(f"{adapter} has {name} {stored_rank}, not {rank}. Set the refiner's to match.")
            self.backbone.load_state_dict(start.tensors, strict=False)

    def forward(self, degraded: Float[Tensor, "*batch 3 h w"]) -> Float[Tensor, "*batch 3 h w"]:
        """Return the refined `degraded`. Under autocast, the frozen weights are taken from converted copies."""
        if not torch.is_autocast_enabled(degraded.device.type):
            return self.backbone(degraded)
        if not torch.compiler.is_compiling():
            self.convert_frozen_weights(degraded.device)
        return torch.func.functional_call(self.backbone, self._converted_weights, degraded, tie_weights=False)

    # A trainer may validate first, and tensors made in inference mode cannot be trained through.
    @torch.inference_mode(False)
    def convert_frozen_weights(self, device: torch.device) -> None:
        """Under autocast, cache copies of the frozen weights in its dtype. Call it before a compiled `forward`.

        The originals are kept, so that the refiner can still be saved and run in full precision.
        """
        dtype = torch.get_autocast_dtype(device.type)
        if torch.is_autocast_enabled(device.type) and self._converted_for != (device, dtype):
            self._converted_for = device, dtype
            # As parameters, CUDA graphs read them in place and do not copy them at each replay.
            self._converted_weights = {
                name: nn.Parameter(convert_weight(weight, dtype), requires_grad=False)
                for name, weight in get_autocast_weights(self.backbone).items()
                if name not in self._adapter_names
            }

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Within the block, the refiner is its backbone alone: no LoRAs, and the original skip convolutions."""
        layers = [layer for layer in self.backbone.modules() if isinstance(layer, LoraLayer)]
        trained_skips, self.backbone.skips = self.backbone.skips, self.original_skips
        for layer in layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            self.backbone.skips = trained_skips
            for layer in layers:
                layer.enable_adapters(True)

    def get_adapter_weights(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters, by their names in the backbone."""
        return {name: self.backbone.get_parameter(name) for name in self._adapter_names}

    def extract_adapter(
        self, variant: Variant, size: tuple[int, int], source: str, scores: dict[str, float]
    ) -> Adapter:
        """Return a copy of the current adapter, under the backbone's license. The arguments are `Adapter`'s."""
        tensors = {name: weight.detach().cpu().clone() for name, weight in self.get_adapter_weights().items()}
        backbone, license = self.provenance._asdict(), self.provenance.licence
        return Adapter(
            tensors,
            variant,
            size,
            backbone,
            self.ranks["unet_rank"],
            self.ranks["decoder_rank"],
            source,
            license,
            scores,
        )

    def export(
        self, directory: Path, variant: Variant, size: tuple[int, int], source: str, scores: dict[str, float]
    ) -> Path:
        """Write the adapter into `directory` and return the file's path. The other arguments are `Adapter`'s."""
        path = directory / "adapter.safetensors"
        self.extract_adapter(variant, size, source, scores).save(path, overwrite=True)
        return path
