"""The Gaussian rasterizer on CUDA."""

import pytest
import torch

from splatwear.rendering.splats import render, render_views
from tests.fixtures.splat_scenes import create_scene, render_reference, render_with_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU and --gpu")


@pytest.mark.parametrize("seed", range(5))
def test_channels_and_gradients_match_dense_reference(seed):
    actual = render_with_gradients(render, seed, device="cuda")
    expected = render_with_gradients(render_reference, seed, dtype=torch.float64)
    assert expected["channels"][3].mean() > 0.2
    for name in expected:
        assert (actual[name] - expected[name]).norm() < 2e-3 * expected[name].norm(), name


def test_render_views_matches_single_views_and_rejects_mixed_sizes():
    gaussians, _, labels = create_scene(0)
    gaussians = gaussians.to("cuda")
    labels = labels.to("cuda")
    cameras = [create_scene(seed)[1] for seed in range(3)]
    expected = [render(gaussians, camera, (0.1, 0.2, 0.3), labels) for camera in cameras]
    actual = render_views(gaussians, cameras, (0.1, 0.2, 0.3), labels)
    torch.testing.assert_close(list(actual), [torch.stack(views) for views in zip(*expected, strict=True)])
    with pytest.raises(ValueError, match="one image size"):
        render_views(gaussians, [cameras[0], cameras[0].resized(8, 8)])
