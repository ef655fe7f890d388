"""Manual correction of part labels: picking a Gaussian, growing a region from it, and relabeling with undo."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import Part
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.geometry.graphs import label_connected_components
from splatwear.geometry.knn import PointIndex
from splatwear.utils.errors import check_range

MAX_RADIUS_METERS = 2.0
# At this tolerance, color is ignored.
MAX_COLOR_TOLERANCE = 100.0
# The scale of each CIELAB channel. Lightness counts less, because shadows and folds change it within one material.
_LAB_WEIGHTS = torch.tensor([0.5, 1.0, 1.0])
_NEIGHBOR_COUNT = 9
_MAX_HOLE_SQUARE_METERS = 5e-4
_CUTOFF_STANDARD_DEVIATIONS = 3.0
# A ray that a Gaussian contributes less to than this misses it.
_MIN_PICK_WEIGHT = 0.05


def pick_gaussian(gaussians: Gaussians, origin: Float[Tensor, "3"], direction: Float[Tensor, "3"]) -> int | None:
    """Return the index of the Gaussian that contributes most to the color of a ray, or None if the ray hits nothing.

    Args:
        gaussians: The Gaussians as they are displayed.
        origin: The start of the ray, in meters.
        direction: The direction of the ray, which need not be normalized.
    """
    direction = F.normalize(direction, dim=0)
    offsets = gaussians.means - origin
    depths = offsets @ direction
    offsets = offsets - depths[:, None] * direction
    is_near = (depths > 0) & (offsets.norm(dim=1) < _CUTOFF_STANDARD_DEVIATIONS * gaussians.scales.amax(1))
    indices = is_near.nonzero()[:, 0]
    if len(indices) == 0:
        return None
    indices = indices[depths[indices].argsort()]
    nearby = gaussians[indices]
    # In these coordinates each Gaussian is isotropic, with unit variance.
    scales = nearby.scales.clamp_min(1e-6)
    whitening = replace(nearby, scales=1 / scales).axes().mT
    whitened_offsets = (whitening @ offsets[indices, :, None])[..., 0]
    distances = torch.linalg.cross(whitened_offsets, F.normalize(whitening @ direction)).norm(dim=1)
    alphas = nearby.opacities * (-distances.square() / 2).exp()
    weights = alphas * F.pad((1 - alphas).cumprod(0)[:-1], (1, 0), value=1)
    return int(indices[weights.argmax()]) if weights.max() >= _MIN_PICK_WEIGHT else None


class _Labels(NamedTuple):
    """An entry of the undo history. It uses one byte per label."""

    gaussian_parts: Int[Tensor, " n"]
    face_parts: Int[Tensor, " f"]


class LabelEditor:
    """Relabels regions of `avatar`, and keeps a history for undo.

    Attributes:
        avatar: The avatar with the current labels. Only `gaussian_parts` and `face_parts` differ from the argument's.
    """

    def __init__(self, avatar: Avatar) -> None:
        self.avatar = avatar
        self._history: list[_Labels] = []
        means = avatar.gaussians.means
        index = PointIndex(means)
        self._nearest_gaussians = index.query_nearest(avatar.mesh.compute_face_centers())[1]
        self._gaussian_counts = avatar.gaussian_faces.bincount(minlength=len(avatar.mesh.faces))
        distances, self._neighbors = index.query_knn(means, _NEIGHBOR_COUNT)
        self._areas = torch.pi * distances[:, -1].square() / _NEIGHBOR_COUNT
        # Optimized colors are noisy. A median removes the outliers, and does not blur the edges that bound a region.
        lab = _LAB_WEIGHTS * convert_rgb_to_lab(avatar.gaussians.colors)
        self._colors = torch.stack([channel[self._neighbors].median(1).values for channel in lab.T], 1)

    @property
    def edit_count(self) -> int:
        """The number of edits that `undo` can revert."""
        return len(self._history)

    def grow_region(
        self, seed: int, radius: float, color_tolerance: float, fill_holes: bool = False
    ) -> Bool[Tensor, " n"]:
        """Return a mask of the Gaussians that resemble the Gaussian `seed` and are connected to it over the mesh.

        Args:
            seed: The index of a Gaussian. The region has its current label.
            radius: The largest straight-line distance from `seed` in the avatar's stored pose, in meters.
            color_tolerance: The largest CIELAB distance from the color at `seed`, with lightness at half weight.
            fill_holes: Include the enclosed patches of under 5 square centimeters, whatever their label and color.
        """
        check_range("radius", radius, 0, MAX_RADIUS_METERS)
        check_range("color_tolerance", color_tolerance, 0, MAX_COLOR_TOLERANCE)
        avatar = self.avatar
        means, faces = avatar.gaussians.means, avatar.mesh.faces
        is_within_radius = (means - means[seed]).norm(dim=1) <= radius
        is_match = is_within_radius & (avatar.gaussian_parts == avatar.gaussian_parts[seed])
        if color_tolerance < MAX_COLOR_TOLERANCE:
            is_match &= (self._colors - self._colors[seed]).norm(dim=1) <= color_tolerance
        matching_faces = faces[self._compute_face_fractions(is_match) > 0]
        edges = torch.cat([matching_faces[:, :2], matching_faces[:, 1:]])
        components = label_connected_components(torch.ones(len(avatar.mesh.vertices), dtype=torch.bool), edges)
        gaussian_components = components[faces[:, 0]][avatar.gaussian_faces]
        region = is_match & (gaussian_components == gaussian_components[seed])
        return region | self._find_holes(region, is_within_radius) if fill_holes else region

    def relabel(self, region: Bool[Tensor, " n"], part: Part) -> int:
        """Assign `part` to the Gaussians in the mask `region`, and to each of their faces that then mostly has it.

        Returns:
            The number of Gaussians whose label changed. If it is zero, the history is unchanged.
        """
        avatar = self.avatar
        is_changed = region & (avatar.gaussian_parts != part)
        if not is_changed.any():
            return 0
        gaussian_parts = avatar.gaussian_parts.masked_fill(is_changed, part)
        is_affected_face = self._compute_face_fractions(is_changed) > 0
        is_changed_face = is_affected_face & (self._compute_face_fractions(gaussian_parts == part) >= 0.5)
        self._history.append(_Labels(avatar.gaussian_parts.byte(), avatar.face_parts.byte()))
        face_parts = avatar.face_parts.masked_fill(is_changed_face, part)
        self.avatar = replace(avatar, gaussian_parts=gaussian_parts, face_parts=face_parts)
        return int(is_changed.sum())

    def undo(self) -> None:
        """Revert the last `relabel`, if there is one."""
        if self._history:
            gaussian_parts, face_parts = self._history.pop()
            self.avatar = replace(self.avatar, gaussian_parts=gaussian_parts.long(), face_parts=face_parts.long())

    def _find_holes(self, region: Bool[Tensor, " n"], is_within_radius: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
        """Return a mask of the small components outside `region` that touch it and are entirely within the radius."""
        candidates = (is_within_radius & ~region).nonzero()[:, 0]
        neighbors = self._neighbors[candidates]
        edges = torch.stack([candidates[:, None].expand_as(neighbors), neighbors], 2).view(-1, 2)
        components = label_connected_components(~region, edges)
        is_hole = torch.zeros_like(region).index_fill(0, components[candidates[region[neighbors].any(1)]], True)
        is_hole &= components.bincount(self._areas, len(region)) < _MAX_HOLE_SQUARE_METERS
        is_hole[components[~is_within_radius]] = False
        return is_hole[components]

    def _compute_face_fractions(self, mask: Bool[Tensor, " n"]) -> Float[Tensor, " f"]:
        """Return the fraction of each face's Gaussians that are in `mask`. A face without any uses the nearest one."""
        counts = self._gaussian_counts
        fractions = self.avatar.gaussian_faces[mask].bincount(minlength=len(counts)) / counts.clamp_min(1)
        return fractions.where(counts > 0, mask[self._nearest_gaussians].float())
