"""Check at small sizes that the benchmarks' baselines compute the same results as Splatwear."""

from functools import partial

import pytest
import torch

from benchmarks import refiner_infer, refiner_train
from benchmarks.render import render_rgb, render_with_gradients
from benchmarks.timing import compare_with_baseline
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from tests.fixtures.refiners import TINY_UNET_CONFIG, TINY_VAE_CONFIG
from tests.fixtures.tensors import compute_relative_difference, create_noise
from tests.reference import splatting

pytest_plugins = ["tests.fixtures.environment"]

TINY_BACKBONE_SETTINGS = {"vae": TINY_VAE_CONFIG, "unet": TINY_UNET_CONFIG, "prompt_tokens": 2}


@pytest.mark.parametrize("actual", [2.0, float("nan")])
def test_comparison_rejects_result_that_differs_from_baseline(actual):
    with pytest.raises(AssertionError, match=r"difference from the baseline must be at most 0\.1"):
        compare_with_baseline(
            lambda: [torch.ones(1)], lambda: [torch.tensor([actual])], 1, compute_relative_difference, 0.1
        )


def test_renderer_matches_reference_when_many_splats_are_occluded():
    means, quats, scales, opacities, colors = create_noise(3000, 14).split([3, 4, 3, 1, 3], 1)
    gaussians = Gaussians(means - 0.5, quats - 0.5, 0.01 + scales / 20, 0.5 + opacities[:, 0] / 2, colors)
    size = 101
    camera = Camera.orbit(torch.zeros(3), 3.0, 20.0, size=size)
    image_gradient = create_noise(3, size, size)

    def render_reference(*fields):
        return splatting.render(*fields, camera.world_to_camera, camera.intrinsics, size, size).permute(2, 0, 1)

    expected = render_with_gradients(render_reference, gaussians, image_gradient)
    actual = render_with_gradients(partial(render_rgb, camera), gaussians, image_gradient)
    is_occluded = (expected[-1] == 0).all(1)  # The last tensor is the gradient of the colors.
    assert is_occluded.float().mean() > 0.3
    assert compute_relative_difference(expected, actual) < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_training_step_matches_published_loss_and_gradient():
    baseline_step, optimized_step = refiner_train.create_steps(32, TINY_BACKBONE_SETTINGS, bf16=False)
    assert compute_relative_difference(baseline_step(), optimized_step()) < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_inference_loop_matches_published_images():
    baseline_loop, optimized_loop = refiner_infer.create_loops(2, 32, TINY_BACKBONE_SETTINGS, bf16=False)
    assert compute_relative_difference(baseline_loop(), optimized_loop()) < 1e-5
