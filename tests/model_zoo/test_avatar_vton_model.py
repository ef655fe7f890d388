"""AvatarVTON's model: its branches, baking its deformer, and loading released weights."""

import pytest
import torch

from splatwear import Animator, Avatar
from splatwear.garments.template import GarmentTemplate
from splatwear.model_zoo.avatar_vton.branch import Branch, activate_deformer_output
from splatwear.model_zoo.avatar_vton.model import Architecture, AvatarVTONModel
from splatwear.reconstruction.subjects import InMemorySubject
from splatwear.vton.frame_sources import AvatarFrameSource
from splatwear.vton.frames import render_rgba
from splatwear.vton.templates import resample_gaussians
from tests.fixtures.articulations import sample_articulations
from tests.fixtures.paths import REPOSITORY_ROOT

OPACITY_CHANNEL = 10


@pytest.fixture(scope="module")
def frame_source(avatars):
    return AvatarFrameSource(InMemorySubject(avatars(0)))


def test_branch_maps_extreme_outputs_to_valid_gaussians_with_opacity_gradient(frame_source):
    torch.manual_seed(0)
    template = GarmentTemplate.from_avatar(resample_gaussians(frame_source.person, 0.03)[0])
    branch = Branch(template, None, 64, detail=True)
    branch.detail.data.normal_(0, 3)
    gaussians = branch.compute_canonical_gaussians(activate_deformer_output(50 * torch.randn(14, 64, 128), "rgb"))
    assert gaussians.scales.min() > 0
    assert 0 <= gaussians.opacities.min() < gaussians.opacities.max() <= 1
    # An opacity that is clamped to zero must still receive a gradient, or it could never increase again.
    (gradient,) = torch.autograd.grad(gaussians.opacities.sum(), branch.detail)
    assert gradient[OPACITY_CHANNEL][gaussians.opacities == 0].min() > 0


def test_baked_avatar_matches_deformer_after_save_and_load(frame_source, tmp_path):
    torch.manual_seed(0)
    static_avatar = resample_gaussians(frame_source.person, 0.012)[0]
    template = GarmentTemplate.from_avatar(static_avatar)
    articulations = sample_articulations(frame_source.animator.rig, range(12, 140))
    model = AvatarVTONModel(Architecture(64, 2), {"target": template}, articulations).eval()
    correctives = model.deformer.correctives.detail
    correctives.data = 0.3 * torch.randn(*correctives.shape[:4], 1, 1).expand_as(correctives)
    model.bake_avatar(template, None, frame_source.load_avatar().body).save(tmp_path / "baked.avatar")
    baked = Avatar.load(tmp_path / "baked.avatar")

    frame = frame_source.get_frame(3, 8, True, 256)
    with torch.no_grad():
        expected = render_rgba(model("target", frame, unseen=True).gaussians, frame)

    def measure_error(avatar):
        actual = render_rgba(Animator(avatar).gaussians(frame.pose, frame.translation), frame)
        return (actual - expected).square().mean()

    assert measure_error(baked) < 0.1 * measure_error(static_avatar)
    in_stored_pose = Animator(baked).gaussians(baked.body.pose, baked.body.translation)
    assert (in_stored_pose.means - baked.gaussians.means).abs().max() < 1e-4
    assert baked.concatenate(baked).dynamics is None


def test_version_1_source_weights_reproduce_recorded_deformer_output(frame_source):
    rig = frame_source.animator.rig
    poses = [frame_source.get_pose(index, 32) for index in range(32)]
    articulations = torch.stack([rig.compute_articulation(pose).flatten() for pose in poses])
    template = GarmentTemplate.from_avatar(frame_source.person)
    model = AvatarVTONModel(Architecture(64, 2), {"target": template}, articulations)
    model.load_source(REPOSITORY_ROOT / "tests/data/version_1_try_on.safetensors", "built-in person 0", keep_shape=True)
    maps = torch.linspace(-1, 1, 6 * 32 * 32).view(1, 6, 32, 32)
    output = model.deformer(articulations[20].view(-1, 3, 4), maps, maps[0, :2, None])
    assert output.abs().mean().item() == pytest.approx(0.1392, rel=1e-3)
