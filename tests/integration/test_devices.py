"""`mix` and `tryon` on a fake GPU, which detects the device mismatches that CUDA rejects."""

import pytest
import torch

from splatwear import FittingRoom, mix, picture
from tests.fixtures.fake_gpu import use_fake_gpu
from tests.fixtures.garments import RED, compute_color_mask, create_shirt_photo, save_garment


@pytest.mark.parametrize(
    "invalid_operation",
    [
        pytest.param(lambda gpu_tensor: gpu_tensor + torch.ones(3), id="add_cpu_tensor"),
        pytest.param(lambda gpu_tensor: torch.stack([gpu_tensor.exp()[0], torch.ones(())]), id="stack_cpu_scalar"),
        pytest.param(lambda gpu_tensor: torch.ones(3)[gpu_tensor.long()], id="index_cpu_tensor"),
        pytest.param(lambda gpu_tensor: torch.nn.Linear(3, 1)(gpu_tensor), id="cpu_module"),
        pytest.param(lambda gpu_tensor: torch.nn.Linear(3, 1).to(gpu_tensor.device)(gpu_tensor.cpu()), id="cpu_input"),
        pytest.param(lambda gpu_tensor: (2 * gpu_tensor).numpy(), id="convert_to_numpy"),
    ],
)
def test_fake_gpu_reports_call_site_of_invalid_operation(invalid_operation):
    with pytest.raises(AssertionError, match=r"test_devices\.py:\d+"), use_fake_gpu():
        invalid_operation(torch.ones(3, device="cuda"))


def test_mix_on_fake_gpu_matches_cpu(avatars, monkeypatch):
    monkeypatch.setattr("splatwear.model_zoo.avatar_refiner._VIEW_COUNT", 2)

    def render_mix():
        return picture(mix(avatars(0), avatars(1), refine="full", reshape="offsets"), 20, size=128)

    expected = render_mix()
    with use_fake_gpu():
        torch.testing.assert_close(render_mix(), expected, atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("trains_on_gpu", [True, False], ids=["gpu_trainer", "cpu_trainer"])
def test_tryon_trains_and_animates_on_fake_gpu(avatars, tiny_tryon_options, tmp_path, monkeypatch, trains_on_gpu):
    person = avatars(0)
    garment = save_garment(tmp_path, create_shirt_photo(color=RED))
    # With an empty cache, the frames, the templates and the source branch are all computed on the fake GPU.
    monkeypatch.setenv("SPLATWEAR_CACHE", str(tmp_path / "cache"))
    with use_fake_gpu(trains_on_gpu):
        dressed = FittingRoom(person, **tiny_tryon_options).dress(garment)
        image = picture(dressed, size=128, motion="walk", frame=10)
    assert compute_color_mask(image, RED).sum() > 200
