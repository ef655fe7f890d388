"""The fused CPU loss kernel, against autograd through the general rasterizer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from splatwear import Camera, render
from splatwear.gaussians.gaussians import Gaussians
from splatwear.rendering import projection
from splatwear.rendering.fused_loss import LossWeights, TiledImage, compute_loss_gradients

WEIGHTS = LossWeights(mean=0.3, color=5.0, alpha=20.0)


def compute_reference_loss(rgb, alpha, target):
    def average_windows(image):
        return F.avg_pool2d(image, 8).repeat_interleave(8, 1).repeat_interleave(8, 2)

    target_rgb, target_alpha = target[:3], target[3:]
    background = average_windows(target_rgb)
    # Both are composited over `background`, and the target's own transparency is subtracted from both.
    x, y = rgb + (target_alpha - alpha) * background - background, target_rgb - background
    mean_error = average_windows(x)
    denominator = average_windows(x * x + y * y) - mean_error**2 + 0.03**2
    similarity = (2 * average_windows(x * y) + 0.03**2) / denominator
    color_loss = 1 - similarity + WEIGHTS.mean * mean_error**2 / denominator.detach() + WEIGHTS.color * (x - y) ** 2
    return color_loss.sum() + WEIGHTS.alpha * (alpha - target_alpha).square().sum()


def test_gradients_match_autograd():
    generator = torch.Generator().manual_seed(0)
    means, quats, scales, opacities, colors = (
        torch.rand(120, *shape, generator=generator) for shape in ((3,), (4,), (3,), (), (3,))
    )
    fields = [tensor.requires_grad_() for tensor in (means - 0.5, quats, 0.01 + 0.03 * scales, 0.9 * opacities, colors)]
    camera = Camera.orbit(torch.zeros(3), 3.0, 20, 10, 96, 1.2).cropped(0, 16, 96, 64)
    rgba = torch.randint(256, (64, 96, 4), generator=generator, dtype=torch.uint8)
    rgba[:32, 32:64] = 0
    image = render(Gaussians(*fields), camera)
    compute_reference_loss(image.rgb, image.alpha, rgba.permute(2, 0, 1) / 255).backward()

    *geometry, opacities, colors = (field.detach().numpy() for field in fields)
    view = camera.world_to_camera.numpy(), camera.intrinsics.numpy(), camera.width, camera.height
    splats, depths = projection.project_gaussians(*geometry, opacities, *view, projection.BLUR_VARIANCE)
    d_splats, d_colors = compute_loss_gradients(splats, depths, colors, TiledImage.from_rgba(rgba.numpy()), WEIGHTS)
    d_geometry = projection.project_gaussians_backward(*geometry, *view, splats, d_splats)
    for actual, field in zip((*d_geometry, d_splats[:, projection.OPACITY], d_colors), fields, strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), field.grad, atol=1e-3 * field.grad.abs().max(), rtol=0)


def test_tiled_image_rejects_partial_tiles():
    with pytest.raises(ValueError, match="multiple of 32 pixels, got 40x32"):
        TiledImage.from_rgba(np.zeros((32, 40, 4), np.uint8))
