"""Fuse rendered depth maps into one closed, colored surface, like the one that a scanner would capture."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.geometry.scan import Scan
from splatwear.geometry.sdf_grid import SdfGrid
from splatwear.geometry.views import View, sample_image
from splatwear.reconstruction.multiview.vertex_colors import extract_clean_surface, project_vertex_colors
from splatwear.rendering.splats import Render

# The yaw and pitch of each depth map.
_VIEW_ANGLES_DEGREES = [
    *((yaw + pitch / 3, pitch) for pitch in (-55, -20, 10, 45) for yaw in range(0, 360, 40)),
    (0, -88),
    (0, 88),
]
_VIEW_SIZE_PIXELS = 768


def fuse_depth_maps(
    render_view: Callable[[Camera], Render], points: Float[Tensor, "n 3"], resolution: int = 320
) -> Scan:
    """Carve away the space in front of rendered depth maps, and return the remaining surface with vertex colors.

    Args:
        render_view: Renders the object's color, alpha and depth from a camera.
        points: Points that span the object, in its own frame. They define the cameras and the grid's bounds.
        resolution: Number of grid cells along the longest side of the bounding box of `points`.
    """
    low, high = points.aminmax(dim=0)
    cell_size = float((high - low).max()) / resolution
    views, depth_maps = [], []
    for yaw, pitch in _VIEW_ANGLES_DEGREES:
        camera = fit_camera_to_points(points, yaw, pitch, _VIEW_SIZE_PIXELS)
        image = Render(*(channel.cpu() for channel in render_view(camera)))
        views.append(View(camera, image.rgb, image.alpha))
        depth_maps.append(image.depth.masked_fill(image.alpha < 0.5, 1e3 * resolution * cell_size))

    def compute_tsdf(queries: Float[Tensor, "n 3"], truncation: float) -> Float[Tensor, " n"]:
        distances = []
        for view, depth_map in zip(views, depth_maps, strict=True):
            projected = view.camera.project(queries)
            distances.append(sample_image(depth_map, projected[:, :2], "nearest")[:, 0] - projected[:, 2])
        # One or two views may see into the object through a hole, so carving requires three.
        return torch.stack(distances).clamp(-truncation, truncation).topk(3, 0).values[1:].mean(0)

    margin = 4 * cell_size
    sdf = SdfGrid.from_bounds(
        lambda queries: compute_tsdf(queries, 8 * cell_size), low - margin, high + margin, 2 * cell_size
    )
    sdf = sdf.smooth().upsample()
    sdf = sdf.update_narrow_band(lambda queries: compute_tsdf(queries, 1.5 * cell_size), 7.9 * cell_size)
    sdf = sdf.clamp(1.5 * cell_size).smooth()
    return project_vertex_colors(extract_clean_surface(sdf), views)
