"""Ground truth for the rasterizers: evaluate every Gaussian at every pixel, in PyTorch."""

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera

_NEAR_PLANE_METERS = 0.01
_LOW_PASS_VARIANCE = 0.3  # In square pixels.
_MIN_ALPHA = 1 / 255
_MAX_ALPHA = 0.999
_MIN_TRANSMITTANCE = 1e-4


def render_dense(
    gaussians: Gaussians, camera: Camera, features: Float[Tensor, "n channels"]
) -> tuple[Float[Tensor, "channels h w"], Float[Tensor, "1 h w"]]:
    """Return the blended per-Gaussian `features` and the alpha, by gsplat's conventions and in the inputs' dtype."""
    world_to_camera = camera.world_to_camera.to(features)
    intrinsics = camera.intrinsics.to(features)
    camera_points = gaussians.means @ world_to_camera[:3, :3].T + world_to_camera[:3, 3]
    order = camera_points[:, 2].argsort()
    order = order[camera_points[order, 2] > _NEAR_PLANE_METERS]
    gaussians, features, camera_points = gaussians[order], features[order], camera_points[order]

    focal_lengths = intrinsics.diagonal()[:2]
    principal_point = intrinsics[:2, 2]
    image_size = camera_points.new_tensor([camera.width, camera.height])
    normalized_points = camera_points[:, :2] / camera_points[:, 2:]
    # The projection is linearized at most 15% of the image size outside the image.
    clamped_points = normalized_points.clamp(
        (-0.15 * image_size - principal_point) / focal_lengths, (1.15 * image_size - principal_point) / focal_lengths
    )
    identity = torch.eye(2).to(camera_points).expand(len(camera_points), 2, 2)
    pixels_per_meter = focal_lengths / camera_points[:, 2:]
    jacobians = torch.cat([identity, -clamped_points[..., None]], 2) * pixels_per_meter[..., None]
    projected_axes = jacobians @ world_to_camera[:3, :3] @ gaussians.axes()
    conics = torch.linalg.inv(projected_axes @ projected_axes.mT + _LOW_PASS_VARIANCE * identity)

    rows, columns = torch.meshgrid(torch.arange(camera.height), torch.arange(camera.width), indexing="ij")
    pixel_centers = torch.stack([columns, rows], 2).to(camera_points)[:, :, None] + 0.5
    offsets = pixel_centers - (normalized_points * focal_lengths + principal_point)
    falloff = (-0.5 * torch.einsum("hwni,nij,hwnj->hwn", offsets, conics, offsets)).exp()
    alphas = (gaussians.opacities * falloff).clamp_max(_MAX_ALPHA)
    alphas = alphas * (alphas >= _MIN_ALPHA)
    transmittance_after = (1 - alphas).cumprod(2)
    weights = alphas * transmittance_after / (1 - alphas) * (transmittance_after > _MIN_TRANSMITTANCE)
    return (weights @ features).permute(2, 0, 1), weights.sum(2)[None]
