"""The Gaussian rasterizer on the CPU."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.rendering.splats import render, render_views
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.random_geometry import PROPERTY_SEEDS, sample_camera, sample_gaussians, sample_similarity
from tests.fixtures.splat_scenes import create_scene, render_reference, render_with_gradients

THREAD_COUNT_SCRIPT = """
import numba, torch, splatwear
from splatwear.geometry.camera import Camera
from splatwear.rendering.splats import render
gaussians = splatwear.Avatar.load("tests/data/version_1.avatar").gaussians
render(gaussians, Camera.orbit(gaussians.means[0], 2.0, size=16))
print(torch.get_num_threads(), numba.get_num_threads())
"""


@pytest.mark.parametrize("seed", range(5))
def test_channels_and_gradients_match_dense_reference(seed):
    actual = render_with_gradients(render, seed, device="cpu")
    expected = render_with_gradients(render_reference, seed, dtype=torch.float64)
    assert expected["channels"][3].mean() > 0.2
    for name in expected:
        assert (actual[name] - expected[name]).norm() < 2e-3 * expected[name].norm(), name


def test_one_hot_labels_sum_to_alpha():
    gaussians, camera, _ = create_scene(0)
    image = render(gaussians, camera, labels=torch.eye(5)[torch.arange(len(gaussians)) % 5])
    torch.testing.assert_close(image.labels.sum(0, keepdim=True), image.alpha)


def test_gaussian_peaks_at_projected_pixel():
    camera = Camera.orbit(torch.zeros(3), 2.0, size=64, span=1.0)
    means = torch.tensor([[10.5 / 64, 20.5 / 64, 0.0]])
    gaussians = Gaussians(means, torch.ones(1, 4), torch.full((1, 3), 0.01), torch.ones(1), torch.ones(1, 3))
    image = render(gaussians, camera)
    assert divmod(int(image.alpha.argmax()), 64) == (11, 42)
    assert image.depth[0, 11, 42] == pytest.approx(2.0)


@pytest.mark.parametrize("gaussian_count", [0, 60])
def test_empty_view_renders_background_with_zero_gradients(gaussian_count):
    gaussians, camera, _ = create_scene(0, gaussian_count)
    means = (gaussians.means + 100).requires_grad_()
    image = render(replace(gaussians, means=means), camera, (0.0, 1.0, 0.0))
    image.rgb.sum().backward()
    assert image.rgb.mean((1, 2)).tolist() == [0, 1, 0]
    assert not means.grad.any()


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_render_is_invariant_to_similarity_of_gaussians_and_camera(seed):
    torch.manual_seed(seed)
    gaussians = sample_gaussians()
    camera = sample_camera()
    similarity = sample_similarity()
    expected = render(gaussians, camera)
    actual = render(gaussians.moved(similarity), similarity.transform_camera(camera))
    assert expected.alpha.mean() > 0.02
    # Rounding can move a contribution across the alpha threshold of 1/255.
    assert (actual.rgb - expected.rgb).abs().max() < 5e-3


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_render_is_permutation_invariant_and_linear_in_color_and_background(seed):
    torch.manual_seed(seed)
    gaussians = sample_gaussians()
    camera = sample_camera()
    background = torch.rand(3)
    image = render(gaussians, camera)
    assert 0 <= image.alpha.min() <= image.alpha.max() <= 1
    permuted = replace(gaussians, colors=gaussians.colors / 2)[torch.randperm(len(gaussians))]
    expected = image.rgb / 2 + (1 - image.alpha) * background[:, None, None]
    torch.testing.assert_close(render(permuted, camera, tuple(background.tolist())).rgb, expected)


def test_autocast_does_not_change_render():
    gaussians, camera, _ = create_scene(1)
    with torch.autocast("cpu", torch.bfloat16):
        actual = render(gaussians, camera)
    assert all(map(torch.equal, actual, render(gaussians, camera), strict=True))


def test_render_respects_omp_num_threads():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    command = [sys.executable, "-c", THREAD_COUNT_SCRIPT]
    stdout = subprocess.check_output(command, env=environment, cwd=REPOSITORY_ROOT, text=True)
    assert stdout.split() == ["1", "1"]


def test_render_views_matches_single_views_and_rejects_mixed_sizes():
    gaussians, _, labels = create_scene(0)
    cameras = [create_scene(seed)[1] for seed in range(3)]
    expected = [render(gaussians, camera, (0.1, 0.2, 0.3), labels) for camera in cameras]
    actual = render_views(gaussians, cameras, (0.1, 0.2, 0.3), labels)
    torch.testing.assert_close(list(actual), [torch.stack(views) for views in zip(*expected, strict=True)])
    with pytest.raises(ValueError, match="one image size"):
        render_views(gaussians, [cameras[0], cameras[0].resized(8, 8)])
