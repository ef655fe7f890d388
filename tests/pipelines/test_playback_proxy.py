"""The viewer's lower level of detail."""

from dataclasses import replace

import torch

from splatwear.geometry.camera import fit_camera_to_points
from splatwear.pipelines.playback_proxy import create_playback_proxy
from splatwear.rendering.splats import render


def test_proxy_of_dense_avatar_has_fewer_gaussians_and_similar_image(avatars):
    avatar = avatars(2)
    # At a quarter of the size, the Gaussians are at most 2 mm apart.
    gaussians = replace(avatar.gaussians, means=avatar.gaussians.means / 4, scales=avatar.gaussians.scales / 4)
    proxy = create_playback_proxy(replace(avatar, gaussians=gaussians))
    assert len(proxy.avatar.gaussians) < len(gaussians) / 3
    assert torch.equal(proxy.avatar.gaussians.means, gaussians.means[proxy.gaussian_indices])
    camera = fit_camera_to_points(gaussians.means, 0, 0, 256)
    expected, actual = render(gaussians, camera), render(proxy.avatar.gaussians, camera)
    is_covered = expected.alpha[0] > 0.9
    assert (actual.alpha[0][is_covered] > 0.8).float().mean() > 0.98
    assert (actual.rgb - expected.rgb)[:, is_covered].abs().mean() < 0.05
