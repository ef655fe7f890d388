"""Score try-ons of synthetic subjects, whose ground truth is known."""

from collections.abc import Callable, Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.parts import Part
from splatwear.datamodules.shards.frame_codec import read_frames
from splatwear.datamodules.try_on import TryOnData
from splatwear.lightning_modules.avatar_vton import AvatarVTON, prepare_for_metrics
from splatwear.metrics.region import RegionLpips, RegionPsnr
from splatwear.model_zoo.teachers.known import Known
from splatwear.rendering.splats import render
from splatwear.vton.flow_rectifier import warp_frame
from splatwear.vton.frames import Frame


@torch.no_grad()
def score_frames(
    render_frame: Callable[[Frame], Float[Tensor, "4 h w"]],
    frames: Iterable[Frame],
    metrics: Iterable[RegionPsnr | RegionLpips],
) -> list[float]:
    """Reset each of `metrics`, and return its value for the RGBA images of `render_frame` against `frames`."""
    samples = [prepare_for_metrics(render_frame(frame), frame) for frame in frames]
    scores = []
    for metric in metrics:
        metric.reset()
        for sample in samples:
            metric.update(*sample)
        scores.append(float(metric.compute()))
    return scores


def measure_removed_warp(module: AvatarVTON, data: TryOnData) -> float:
    """Return the fraction of the teacher's injected flow that the learned flows cancel.

    Args:
        module: A trained module with flows.
        data: Its datamodule, with the synthetic teacher. Flow lengths are summed over the garment's visible pixels in
            all training frames.
    """
    assert isinstance(data.teacher, Known) and module.flows is not None
    template, trainable_count = module.inputs.templates["target"]
    is_trainable = torch.arange(len(template.gaussians)) < trainable_count
    labels = ((template.gaussian_parts == Part.UPPER_GARMENT) & is_trainable)[:, None].float()
    animator = Animator(template)
    residual_length, injected_length = 0.0, 0.0
    for frame in read_frames(data.build_splits().train):
        height, width = frame.rgba.shape[1:]
        rendered = render(animator.gaussians(frame.pose, frame.translation), frame.get_camera(), labels=labels)
        is_garment = rendered.labels[0] > 0.5
        box = (0, 0, width, height)
        injected_flow = data.teacher.compute_injected_flow(frame)
        learned_flow = module.flows.compute_dense_flow(frame.number, (height, width), box)
        residual_flow = learned_flow + warp_frame(injected_flow, learned_flow, box)
        residual_length += float(residual_flow.norm(dim=0)[is_garment].sum())
        injected_length += float(injected_flow.norm(dim=0)[is_garment].sum())
    return 1 - residual_length / injected_length
