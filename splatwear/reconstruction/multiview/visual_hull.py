"""The visual hull of masked views, and a check that the cameras are consistent with the masks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.sdf_grid import SdfGrid
from splatwear.geometry.views import View, sample_image
from splatwear.utils.errors import SplatwearError

_CALIBRATION_HINT = (
    "Check the cameras' axis convention and direction (world-to-camera or camera-to-world), "
    "and that each mask matches its photo's pixels as stored, before any EXIF rotation."
)
_MIN_MASK_OVERLAP_FRACTION = 0.75
_MIN_OBSERVING_VIEWS = 3


class VisualHull:
    """The intersection of the silhouette cones of `views`, as a signed distance function."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views = views
        self._silhouette_sdfs = [_compute_silhouette_sdf(view.alpha[0].cpu()).to(view.alpha)[None] for view in views]

    def __call__(self, points: Float[Tensor, "n 3"], outlier_count: int = 0) -> Float[Tensor, " n"]:
        """Return approximate signed distances to the hull, negative inside, in the units of the calibration.

        A point that is within the image of fewer than three views is outside.

        Args:
            points: Positions in the frame in which the cameras are calibrated.
            outlier_count: The number of views with the largest distances to ignore at each point.
        """
        largest = points.new_full((outlier_count + 1, len(points)), -torch.inf)
        view_counts = points.new_zeros(len(points))
        for view, silhouette_sdf in zip(self.views, self._silhouette_sdfs, strict=True):
            projected = view.camera.project(points)
            pixel_distances = sample_image(silhouette_sdf, projected[:, :2].nan_to_num())[:, 0]
            distances = pixel_distances * projected[:, 2].abs() / view.camera.intrinsics[0, 0]
            is_in_image = view.camera.holds(projected)
            # A mask that touches the image border may continue beyond it, so it does not constrain the points there.
            if view.alpha[:, [0, -1]].max() > 0.5 or view.alpha[..., [0, -1]].max() > 0.5:
                distances = distances.masked_fill(~is_in_image, -torch.inf)
            stacked = torch.cat([largest, distances[None]])
            largest = stacked.topk(outlier_count + 1, 0).values if outlier_count else stacked.amax(0, keepdim=True)
            view_counts += is_in_image
        outside_distances = largest[-1].nan_to_num(neginf=1e6).abs()
        return torch.where(view_counts < _MIN_OBSERVING_VIEWS, outside_distances, largest[-1].nan_to_num(neginf=-1e6))

    def estimate_bounds(self) -> tuple[Float[Tensor, "3"], Float[Tensor, "3"]]:
        """Return the minimum and maximum corners of the person's bounding box.

        Raises:
            SplatwearError: If the cameras are inconsistent with the masks. It names the outlier views if it can.
        """
        low, high = self._estimate_initial_bounds()
        outlier_count = len(self.views) // 6
        for resolution in (48, 96):
            cell_size = float((high - low).max()) / resolution
            sdf = SdfGrid.from_bounds(lambda points: self(points, outlier_count), low, high, cell_size)
            dilated_points = sdf.get_grid_points(sdf.values < 0.6 * sdf.cell_size)
            if len(dilated_points) == 0:
                raise SplatwearError(f"The masks' silhouette cones do not intersect. {_CALIBRATION_HINT}")
            low, high = dilated_points.amin(0) - 2 * sdf.cell_size, dilated_points.amax(0) + 2 * sdf.cell_size
        interior_points = sdf.get_grid_points(sdf.values < 0)
        outlier_names = [
            view.name
            for view, silhouette_sdf in zip(self.views, self._silhouette_sdfs, strict=True)
            if not _is_view_consistent(view, silhouette_sdf, interior_points, dilated_points, sdf.cell_size)
        ]
        if outlier_names:
            raise SplatwearError(
                f"The cameras of {', '.join(outlier_names)} are inconsistent with the other views. {_CALIBRATION_HINT}"
            )
        return low, high

    def _estimate_initial_bounds(self) -> tuple[Float[Tensor, "3"], Float[Tensor, "3"]]:
        """Return a cube around the least-squares intersection of the rays through the masks' centroids."""
        origins = torch.stack([view.camera.position() for view in self.views])
        ray_projections, angular_sizes = [], []
        for view in self.views:
            pixels = (view.alpha[0].cpu() > 0.5).nonzero().flip(1).float()
            ray = view.camera.intrinsics.inverse() @ F.pad(pixels.mean(0), (0, 1), value=1)
            ray = F.normalize(ray @ view.camera.world_to_camera[:3, :3], dim=0)
            ray_projections.append(torch.eye(3) - ray.outer(ray))
            angular_sizes.append((pixels.amax(0) - pixels.amin(0)).max() / view.camera.intrinsics[0, 0])
        projections = torch.stack(ray_projections)
        normal_matrix = projections.mean(0)
        if torch.linalg.eigvalsh(normal_matrix)[0] < 0.1:
            raise SplatwearError("All cameras are nearly parallel. Add views from all around the person.")
        center = torch.linalg.solve(normal_matrix, (projections @ origins[..., None]).mean(0))[:, 0]
        depths = torch.cat([view.camera.project(center[None])[:, 2] for view in self.views])
        if names := [view.name for view, depth in zip(self.views, depths, strict=True) if not depth > 0]:
            raise SplatwearError(f"The cameras of {', '.join(names)} face away from the person. {_CALIBRATION_HINT}")
        half_size = 0.9 * (torch.stack(angular_sizes) * depths).max()
        device = self.views[0].alpha.device
        return (center - half_size).to(device), (center + half_size).to(device)


def _is_view_consistent(
    view: View,
    silhouette_sdf: Float[Tensor, "1 h w"],
    interior_points: Float[Tensor, "n 3"],
    dilated_points: Float[Tensor, "m 3"],
    cell_size: float,
) -> bool:
    """Return whether the consensus hull's `interior_points` project into the mask, and its `dilated_points` fill it."""
    camera = view.camera
    projected = camera.project(interior_points)
    is_in_image = camera.holds(projected)
    if not is_in_image.any():
        return False
    tolerance_pixels = cell_size * float(camera.intrinsics[0, 0] / projected[:, 2].mean())
    precision = (sample_image(silhouette_sdf, projected[is_in_image, :2])[:, 0] < tolerance_pixels).float().mean()
    mask_pixels = (view.alpha[0] > 0.5).nonzero().flip(1)[::17].float().cpu()
    hull_pixels = camera.project(dilated_points)[:, :2].cpu()
    recall = (compute_nearest_distance(hull_pixels, mask_pixels) < tolerance_pixels).float().mean()
    return bool(min(precision, recall) > _MIN_MASK_OVERLAP_FRACTION)


def _compute_silhouette_sdf(alpha: Float[Tensor, "h w"]) -> Float[Tensor, "h w"]:
    """Return the signed distance to the silhouette in pixels, negative inside. Alpha gives it subpixel accuracy."""
    is_inside = (alpha > 0.5).numpy()
    distances = torch.from_numpy(distance_transform_edt(~is_inside) - distance_transform_edt(is_inside)).float()
    return torch.where(distances.abs() < 1.1, 0.5 - alpha, distances - 0.5 * distances.sign())
