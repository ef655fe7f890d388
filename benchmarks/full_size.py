"""Check the refiner at the paper's size: python -m benchmarks.full_size [vae] [steps]

`vae` compares the skip-connected VAE with diffusers' on real weights. `steps` runs one training step and one inference
on Difix's architecture with random weights, at each of the paper's image sizes.
"""

import argparse
import gc
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor

from benchmarks.timing import GPU_WARM_UP_RUNS, read_clocks, track_memory
from splatwear.datamodules.batches import RefinerBatch
from splatwear.lightning_modules.losses import FixLoss
from splatwear.model_zoo.adapter import PAPER_SIZES, Variant
from splatwear.model_zoo.backbone import Backbone
from splatwear.model_zoo.merged import MergedRefiner
from splatwear.model_zoo.refiner import Refiner
from splatwear.utils.device import get_compute_device
from tests.fixtures.random_difix import (
    BF16_RELATIVE_TOLERANCE,
    DIFIX_SETTINGS,
    create_random_difix,
    create_random_perceptual,
    create_refiner,
)
from tests.fixtures.tensors import compute_relative_difference

_PAPER_UNET_RANKS = {"seamfix": 8, "fullbodyfix": 16}
# Ten times the configs' learning rate, so that the adapter has a measurable effect after one step.
_LEARNING_RATE = 5e-3


@torch.no_grad()
def compare_vae() -> None:
    """Print the largest difference between `Backbone` without its UNet and diffusers' VAE, with the same weights.

    With zero skip convolutions they must agree, and with random ones they must not.
    """
    reference = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse", use_safetensors=True)
    unused_unet = {"block_out_channels": [32], "down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    backbone = Backbone(DIFIX_SETTINGS["vae"], unused_unet, prompt_tokens=1)
    backbone.vae.load_state_dict(reference.state_dict())
    image = F.interpolate(torch.rand(1, 3, 8, 8), (128, 128), mode="bilinear")
    expected = (reference(image * 2 - 1).sample / 2 + 0.5).clamp(0, 1)
    with mock.patch.object(backbone, backbone._denoise_latent.__name__, lambda latent: latent):
        for skip_weights in ("random", "zero"):
            difference = (backbone(image) - expected).abs().max()
            print(f"sd-vae-ft-mse with {skip_weights} skips: maximum difference from diffusers' VAE {difference:.1e}")
            for weight in backbone.skips.parameters():
                weight.zero_()


def measure_refiners() -> dict[str, dict[str, float]]:
    """Print and return the measurements of one training step and one inference, by refiner variant.

    Memory is the peak of the GPU if there is one, and otherwise of the process. It includes the weights.

    Raises:
        AssertionError: If merging an adapter into the backbone changes the output.
    """
    results: dict[str, dict[str, float]] = {}
    for variant, (width, height) in PAPER_SIZES.items():
        # On a GPU, fp32 convolutions otherwise use TF32, which has a 10-bit mantissa.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results[variant] = _measure_refiner(variant, width, height)
        summary = ", ".join(f"{name} {value:.3g}" for name, value in results[variant].items())
        print(f"{variant} at {width}x{height}: {summary}", flush=True)
    return results


def _measure_refiner(variant: Variant, width: int, height: int) -> dict[str, float]:
    degraded, target = torch.rand(2, 1, 3, height, width, device=get_compute_device())
    batch = RefinerBatch(degraded, target, torch.ones_like(target[:, :1]))
    refiner, measurements = _train_one_step(batch, _PAPER_UNET_RANKS[variant])
    adapter = refiner.eval().extract_adapter(variant, (width, height), "", {})
    # The whole image is compared in bf16. A crop is also compared in fp32, where rounding cannot mask an error.
    crop = degraded[..., :128, :128]
    with torch.no_grad():
        unmerged_fp32 = refiner(crop)
        with torch.autocast(degraded.device.type, torch.bfloat16):
            unmerged_bf16 = refiner(degraded)
    del refiner
    gc.collect()

    pretrained = create_random_difix()
    merged = MergedRefiner(pretrained, bf16=False)
    merged.use(adapter)
    fp32_difference = compute_relative_difference([unmerged_fp32], [merged(crop)])
    merged.use(None)
    adapter_effect = compute_relative_difference([unmerged_fp32], [merged(crop)])
    measurements |= {"fp32_difference": fp32_difference, "adapter_effect": adapter_effect}

    merged = MergedRefiner(pretrained, bf16=True)
    merged.use(adapter)
    merged_bf16, inference_measurements = _measure_job(lambda: merged(degraded), "inference")
    bf16_difference = compute_relative_difference([unmerged_bf16], [merged_bf16])
    measurements |= inference_measurements | {"bf16_difference": bf16_difference}
    if not (fp32_difference < 0.01 * adapter_effect and bf16_difference < BF16_RELATIVE_TOLERANCE):
        raise AssertionError(f"The outputs of the merged and unmerged adapters differ: {measurements}")
    return measurements


def _train_one_step(batch: RefinerBatch, unet_rank: int) -> tuple[Refiner, dict[str, float]]:
    """Return a new refiner after one bf16 step on `batch`, and the measurements of its forward and backward passes."""
    device = batch.target.device
    refiner = create_refiner(create_random_difix(), unet_rank).to(device)
    perceptual = create_random_perceptual().to(device)

    def compute_gradients() -> Tensor:
        refiner.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = FixLoss()(refiner(batch.degraded), batch, perceptual)[0]
        loss.backward()
        return loss.detach()

    loss, measurements = _measure_job(compute_gradients, "step")
    torch.optim.AdamW(refiner.get_adapter_weights().values(), _LEARNING_RATE).step()
    return refiner, measurements | {"loss": loss.item()}


def _measure_job(job: Callable[[], Tensor], name: str) -> tuple[Tensor, dict[str, float]]:
    """Return the result of `job`, and its `NAME_seconds` and `NAME_gb`. On a GPU, the last of several runs is timed."""
    with track_memory() as memory_samples:
        for _ in range(GPU_WARM_UP_RUNS if torch.cuda.is_available() else 1):
            start = read_clocks().wall_seconds
            result = job()
            seconds = read_clocks().wall_seconds - start
    return result, {f"{name}_seconds": seconds, f"{name}_gb": max(memory_samples) / 1e9}


def main() -> None:
    """Run the checks that the command line selects."""
    checks: dict[str, Callable[[], object]] = {"vae": compare_vae, "steps": measure_refiners}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=checks, help="the checks to run (default: all)")
    torch.manual_seed(0)
    for name in parser.parse_args().names or checks:
        checks[name]()


if __name__ == "__main__":
    main()
