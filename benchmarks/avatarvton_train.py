"""Time a training step of one AvatarVTON branch against Animatable Gaussians' three StyleUNets, on random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.roofline import measure_flop_utilization
from benchmarks.timing import compare_with_baseline, time_jobs
from splatwear.garments.template import GarmentTemplate
from splatwear.gaussians.gaussians import Gaussians
from splatwear.model_zoo.avatar_vton.branch import Branch, activate_deformer_output
from splatwear.model_zoo.avatar_vton.model import Architecture, AvatarVTONModel, AvatarVTONOutput
from splatwear.model_zoo.avatar_vton.style_unet import StyleUNet
from splatwear.ops.precision import has_bf16
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.subjects import SyntheticSubject
from splatwear.rendering.cuda import get_render_device
from splatwear.utils.compilation import compile_function, is_compile_supported
from splatwear.vton.frame_sources import AvatarFrameSource
from splatwear.vton.frames import Frame, render_rgba
from splatwear.vton.templates import MAP_EXTENT_METERS, resample_gaussians
from tests.fixtures.tensors import compute_relative_difference
from tests.reference.style_unet import run_reference_style_unet

_POSE_COUNT = 64
_REPEAT_COUNT = 3


def run() -> dict[str, Any]:
    """Compare the steps at the paper's size on a GPU, and at half its size and width on a CPU."""
    size, width = (1024, 128) if get_render_device().type == "cuda" else (512, 64)
    return compare_steps(size, width)


def compare_steps(size: int, width: int) -> dict[str, Any]:
    """Time both implementations, which use the same skinning, rendering and L1 loss.

    The baseline runs in fp32. Splatwear runs in bf16 if the device supports it, and is compiled on a GPU.

    Args:
        size: The side of the StyleUNets' maps and the height of the frame, in pixels.
        width: The StyleUNets' width, as in `Architecture`.

    Returns:
        The measurements of `compare_with_baseline` for training the branch and the deformer; `frozen_ratio`, the
        speedup for a person's later garments, whose deformer is frozen; and the FLOP utilization `share_of_ceiling`.
    """
    device = get_render_device()
    frame_source = AvatarFrameSource(SyntheticSubject(0, Detail(spacing=0.008, steps=0)))
    frame = frame_source.get_frame(0, frame_count=1, held_out=True, size=size).to(device)
    avatar, _ = resample_gaussians(frame_source.person, MAP_EXTENT_METERS / size, on_pixels=True)
    templates = {"target": GarmentTemplate.from_avatar(avatar)}
    poses = [frame_source.get_pose(index, _POSE_COUNT) for index in range(_POSE_COUNT)]
    articulations = torch.stack([frame_source.animator.rig.compute_articulation(pose).flatten() for pose in poses])

    model = AvatarVTONModel(Architecture(size, width), templates, articulations)
    frozen_model = AvatarVTONModel(Architecture(size, width), templates, articulations)
    assert frozen_model.deformer is not None
    frozen_model.deformer.requires_grad_(False)
    # One network predicts the positions, one the scales, rotations and opacities, and one the colors.
    baseline_networks = nn.ModuleList(
        [
            StyleUNet(3, 3, size, width),
            StyleUNet(3, 8, size, width),
            StyleUNet(3, 3, size, width, view_conditioned=True),
        ]
    )
    # A branch without parameters, which applies the baseline's maps to the template and skins the result.
    minimal_architecture = Architecture(size, 2, branch_networks=False, detail=False)
    baseline_branch = AvatarVTONModel(minimal_architecture, templates, articulations).get_branch("target")
    for module in (model, frozen_model, baseline_networks, baseline_branch):
        module.to(device)

    bf16 = has_bf16(device)
    predict_baseline = partial(_predict_baseline_gaussians, baseline_networks, baseline_branch, frame)
    baseline_step = _create_step(baseline_networks, predict_baseline, frame, fused=False)
    optimized_step = _create_optimized_step(model, frame, bf16)
    frozen_step = _create_optimized_step(frozen_model, frame, bf16)
    # Every network's output is zero at initialization, so the first losses must agree.
    measurements = compare_with_baseline(
        baseline_step, optimized_step, _REPEAT_COUNT, compute_relative_difference, 1e-3
    )
    return measurements | {
        "frozen_ratio": measurements["baseline_seconds"] / time_jobs([frozen_step], _REPEAT_COUNT)[0].seconds,
        "share_of_ceiling": measure_flop_utilization(optimized_step, measurements["seconds"], bf16),
        "bf16": bf16,
    }


def _predict_baseline_gaussians(networks: nn.ModuleList, branch: Branch, frame: Frame) -> Gaussians:
    posed_from_canonical = branch.rig.compute_posed_from_canonical(frame.pose, frame.translation)
    articulation = branch.rig.compute_articulation(frame.pose)
    maps, cosines = branch.compute_deformer_inputs(articulation, posed_from_canonical, frame.get_camera().position())
    output = torch.cat([run_reference_style_unet(network, maps[:, :3] + maps[:, 3:], cosines) for network in networks])  # type: ignore[arg-type]
    canonical = branch.compute_canonical_gaussians(activate_deformer_output(output, "rgb"))
    return branch.pose_gaussians(canonical, posed_from_canonical)


def _create_optimized_step(model: AvatarVTONModel, frame: Frame, bf16: bool) -> Callable[[], list[Tensor]]:
    device = get_render_device()
    run_model: Callable[..., AvatarVTONOutput] = model
    if is_compile_supported(device):
        run_model = compile_function(model, device, cuda_graphs=True)

    def predict_gaussians() -> Gaussians:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            return run_model("target", frame).gaussians

    return _create_step(model, predict_gaussians, frame, fused=True)


def _create_step(
    module: nn.Module, predict_gaussians: Callable[[], Gaussians], frame: Frame, fused: bool
) -> Callable[[], list[Tensor]]:
    """Return a function that takes one Adam step on `module`, and returns a list that contains the loss."""
    optimizer = torch.optim.Adam([weight for weight in module.parameters() if weight.requires_grad], 5e-4, fused=fused)

    def take_step() -> list[Tensor]:
        optimizer.zero_grad()
        loss = F.l1_loss(render_rgba(predict_gaussians(), frame), frame.rgba)
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return take_step
