"""Time a SeamFix training step against AvatarMix's published one, on Difix's architecture with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.roofline import measure_flop_utilization
from benchmarks.timing import compare_with_baseline
from splatwear.datamodules.batches import RefinerBatch
from splatwear.lightning_modules.adapters import SeamFix
from splatwear.lightning_modules.losses import FixLoss
from splatwear.ops.precision import has_bf16
from splatwear.utils.compilation import compile_function, is_compile_supported
from splatwear.utils.device import get_compute_device
from tests.fixtures.random_difix import DIFIX_SETTINGS, create_random_difix, create_random_perceptual, create_refiner
from tests.fixtures.tensors import compute_relative_difference
from tests.reference.published_difix import PublishedDifix, PublishedLoss

type _TrainingStep = Callable[[], list[Tensor]]


def run() -> dict[str, Any]:
    """Time both steps, in bf16 if the device supports it.

    Only the first step's losses are compared. Dropout cannot change them, since a new LoRA's output is zero. bf16
    changes the gradients through VGG16 by nearly 20%, so the tests compare those in fp32, at a small size.

    Returns:
        The measurements of `compare_with_baseline`, the FLOP utilization `share_of_ceiling`, and the workload.
    """
    device = get_compute_device()
    size = 512 if device.type == "cuda" else 256
    bf16 = has_bf16(device)
    baseline, optimized = create_steps(size, DIFIX_SETTINGS, bf16)
    measurements = compare_with_baseline(baseline, optimized, 3, _compute_loss_difference, tolerance=0.01)
    utilization = measure_flop_utilization(optimized, measurements["seconds"], bf16)
    return measurements | {"share_of_ceiling": utilization, "size": size, "bf16": bf16}


def create_steps(size: int, backbone_settings: dict[str, Any], bf16: bool) -> tuple[_TrainingStep, _TrainingStep]:
    """Return the published step and Splatwear's. Each returns its loss and the last skip convolution's gradient.

    Args:
        size: The width and height of the random training pair, in pixels.
        backbone_settings: The arguments of `Backbone`.
        bf16: Whether both steps run under bf16 autocast.
    """
    device = get_compute_device()
    perceptual = create_random_perceptual()
    pretrained = create_random_difix(backbone_settings)
    pretrained.backbone.to(device)
    published = PublishedDifix(pretrained.backbone).to(device)
    published_loss = PublishedLoss(perceptual).to(device)
    refiner = create_refiner(pretrained)
    module = SeamFix(refiner, perceptual, FixLoss()).to(device)
    degraded, target = torch.rand(2, 1, 3, size, size, device=device)
    batch = RefinerBatch(degraded, target, torch.ones_like(target[:, :1]))
    # The fields that have default values are still on the CPU.
    batch = RefinerBatch(*(tensor.to(device) for tensor in batch))

    def compute_baseline_loss() -> Tensor:
        # The published code also computes the gradients of both images.
        input_image, target_image = (image.clone().requires_grad_() for image in (degraded, target))
        return published_loss(published(input_image), target_image, batch.region)

    compute_loss_terms = module.compute_loss
    if is_compile_supported(device):
        compute_loss_terms = compile_function(compute_loss_terms, device, cuda_graphs=True)

    def compute_optimized_loss() -> Tensor:
        refiner.convert_frozen_weights(device)
        return compute_loss_terms(batch)[0]

    adapter_weights = refiner.get_adapter_weights()
    baseline_optimizer = torch.optim.AdamW([weight for weight in published.parameters() if weight.requires_grad], 5e-4)
    fused_optimizer = module.create_optimizer(list(adapter_weights.values()), fused=True)
    baseline_skip_weight = published.vae.decoder.skips[-1].base_layer.weight
    return (
        partial(_take_step, compute_baseline_loss, bf16, baseline_optimizer, baseline_skip_weight),
        partial(_take_step, compute_optimized_loss, bf16, fused_optimizer, adapter_weights["skips.3.weight"]),
    )


def _take_step(
    compute_loss: Callable[[], Tensor], bf16: bool, optimizer: torch.optim.Optimizer, checked_weight: Tensor
) -> list[Tensor]:
    """Take one step of `optimizer`, and return the loss and the gradient of `checked_weight`."""
    torch.compiler.cudagraph_mark_step_begin()
    optimizer.zero_grad()
    with torch.autocast(checked_weight.device.type, torch.bfloat16, enabled=bf16):
        loss = compute_loss()
    loss.backward()
    optimizer.step()
    assert checked_weight.grad is not None
    return [loss.detach().clone(), checked_weight.grad]


def _compute_loss_difference(expected: list[Tensor], actual: list[Tensor]) -> float:
    return compute_relative_difference(expected[:1], actual[:1])
