"""Time posing a baked try-on against running the full-size deformer for the same Gaussians, on random weights."""

from typing import Any

import torch

from benchmarks.roofline import measure_peak_bandwidth
from benchmarks.timing import compare_with_baseline
from splatwear.avatar.animation import Animator
from splatwear.garments.template import GarmentTemplate
from splatwear.gaussians.gaussians import Gaussians
from splatwear.model_zoo.avatar_vton.model import Architecture, AvatarVTONModel
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.subjects import SyntheticSubject
from splatwear.rendering.cuda import get_render_device
from splatwear.vton.frame_sources import AvatarFrameSource
from tests.fixtures.tensors import compute_relative_difference

_POSE_COUNT = 64
_FULL_SIZE_ARCHITECTURE = Architecture(1024, 128, branch_networks=False, detail=False)
# The avatar is baked from this narrow deformer, which gives bases of the same size as the full-size one.
_NARROW_ARCHITECTURE = Architecture(256, 2, branch_networks=False, detail=False)


@torch.no_grad()
def run() -> dict[str, Any]:
    """Time the computation of one pose's Gaussians, without rendering them.

    Returns:
        The measurements of `compare_with_baseline`, the memory bandwidth utilization `share_of_ceiling`, and the number
        of `gaussians`.
    """
    device = get_render_device()
    frame_source = AvatarFrameSource(SyntheticSubject(0, Detail(steps=0)))
    person = frame_source.person
    frame = frame_source.get_frame(0, frame_count=1, held_out=True, size=128).to(device)
    poses = [frame_source.get_pose(index, _POSE_COUNT) for index in range(_POSE_COUNT)]
    articulations = torch.stack([frame_source.animator.rig.compute_articulation(pose).flatten() for pose in poses])
    template = GarmentTemplate.from_avatar(person)
    full_size_model = AvatarVTONModel(_FULL_SIZE_ARCHITECTURE, {"target": template}, articulations).eval()
    narrow_model = AvatarVTONModel(_NARROW_ARCHITECTURE, {"target": template}, articulations).eval()
    baked = narrow_model.bake_avatar(template, None, person.body)
    assert baked.dynamics is not None
    animator = Animator(baked, device)
    full_size_model.to(device)
    measurements = compare_with_baseline(
        lambda: full_size_model("target", frame, unseen=True).gaussians,
        lambda: animator.gaussians(frame.pose, frame.translation),
        repeat_count=3,
        compute_difference=_compute_gaussian_difference,
        tolerance=1e-3,
    )
    # At a minimum, every Gaussian is read once and written once, and every other input is read once.
    gaussian_bytes = sum(tensor.nbytes for tensor in person.gaussians.tensors().values())
    other_bytes = sum(tensor.nbytes for tensor in (*baked.dynamics, baked.weights, baked.mesh.vertices))
    utilization = (2 * gaussian_bytes + other_bytes) / measure_peak_bandwidth() / measurements["seconds"]
    return measurements | {"share_of_ceiling": utilization, "gaussians": len(person.gaussians)}


def _compute_gaussian_difference(expected: Gaussians, actual: Gaussians) -> float:
    return compute_relative_difference([expected.means, expected.colors], [actual.means, actual.colors])
