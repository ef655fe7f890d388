"""Evenly spaced, colored, oriented samples of a scan, which are independent of its triangulation."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.geometry.camera import fit_camera_to_points
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.sampling import sample_mesh_surface, subsample_points
from splatwear.rendering.meshes import MeshRenderer

_CANDIDATES_PER_SAMPLE = 4
# The yaw and pitch of the views that test visibility.
_VIEW_ANGLES_DEGREES = [
    *((yaw + pitch / 2, pitch) for pitch in (-45, 0, 45) for yaw in range(0, 360, 60)),
    (0, -85),
    (0, 85),
]
_VIEW_SIZE_PIXELS = 512
# Surfaces closer together than this count as one layer.
_MIN_LAYER_GAP_METERS = 0.001


class SurfaceSamples(NamedTuple):
    """Points on a scan's surface.

    Args:
        points: Positions, in meters.
        normals: Unit normals. Those of visible samples point outward.
        colors: RGB in [0, 1].
        faces: The index of the scan face that each sample lies on.
        spacings: The approximate distance from each sample to its neighbors, in meters.
        visible: Whether each sample can be seen from outside, unlike teeth or the cloth under a jacket.
    """

    points: Float[Tensor, "n 3"]
    normals: Float[Tensor, "n 3"]
    colors: Float[Tensor, "n 3"]
    faces: Int[Tensor, " n"]
    spacings: Float[Tensor, " n"]
    visible: Bool[Tensor, " n"]

    def select(self, index: Tensor) -> Self:
        """Return the samples that `index`, a mask or a tensor of indices, selects."""
        return type(self)(*(tensor[index] for tensor in self))

    def rotate(self, rotation: Float[Tensor, "3 3"]) -> Self:
        """Return the samples with `rotation` about the origin applied to their points and normals."""
        return self._replace(points=self.points @ rotation.T, normals=self.normals @ rotation.T)


def sample_surface(renderer: MeshRenderer, spacings: float | Float[Tensor, " f"]) -> SurfaceSamples:
    """Sample a scan evenly, except where its alpha masks make it transparent.

    Args:
        renderer: Renders the scan, which must be in meters.
        spacings: Distance between samples in meters: one value, or one per face with only a few distinct values.
    """
    mesh = renderer.mesh
    face_spacings = torch.as_tensor(spacings).expand(len(mesh.faces))
    candidates = sample_mesh_surface(mesh, _CANDIDATES_PER_SAMPLE / face_spacings**2)
    colors, is_opaque = renderer.sample_colors(candidates)
    points = mesh.interpolate_positions(candidates)
    candidate_spacings = face_spacings[candidates.faces]
    groups = []
    for spacing in face_spacings.unique():
        group = (is_opaque & (candidate_spacings == spacing)).nonzero()[:, 0]
        groups.append(group[subsample_points(points[group], float(spacing))])
    indices = torch.cat(groups)
    points, faces = points[indices], candidates.faces[indices]
    normals, visible = orient_normals(renderer, points, mesh.compute_face_normals()[faces])
    return SurfaceSamples(points, normals, colors[indices], faces, candidate_spacings[indices], visible)


def orient_normals(
    renderer: MeshRenderer, points: Float[Tensor, "n 3"], normals: Float[Tensor, "n 3"]
) -> tuple[Float[Tensor, "n 3"], Bool[Tensor, " n"]]:
    """Return `normals` flipped toward the cameras that see them, and which `points` any camera sees.

    Face winding is inconsistent in many files, so it cannot orient the normals.
    """
    cosine_sums = torch.zeros(len(points))
    is_visible = torch.zeros(len(points), dtype=torch.bool)
    for yaw, pitch in _VIEW_ANGLES_DEGREES:
        camera = fit_camera_to_points(renderer.mesh.vertices, yaw, pitch, _VIEW_SIZE_PIXELS)
        hits = renderer.trace_rays(camera)
        position_map = torch.full((*hits.covered.shape, 3), torch.inf)
        position_map[hits.covered] = renderer.mesh.interpolate_positions(hits.points)
        columns, rows = camera.project(points)[:, :2].long().clamp(0, _VIEW_SIZE_PIXELS - 1).T
        # A pixel is wider than the gap between cloth layers, so compare along the normal and not along the ray.
        offsets = position_map[rows, columns] - points
        is_seen = ((offsets * normals).sum(1).abs() < _MIN_LAYER_GAP_METERS) & (offsets.norm(dim=1) < 0.01)
        cosine_sums += is_seen * (-normals @ camera.world_to_camera[2, :3])
        is_visible |= is_seen
    return torch.where(cosine_sums[:, None] < 0, -normals, normals), is_visible


def is_covered(samples: SurfaceSamples, occluders: SurfaceSamples) -> Bool[Tensor, " n"]:
    """Return which `samples` lie directly under the nearest of `occluders`, along its normal."""
    if len(occluders.points) == 0:
        return torch.zeros_like(samples.visible)
    nearest = PointIndex(occluders.points).query_nearest(samples.points)[1]
    offsets = occluders.points[nearest] - samples.points
    depths = (offsets * occluders.normals[nearest]).sum(1)
    tangential_distances = (offsets - depths[:, None] * occluders.normals[nearest]).norm(dim=1)
    return (depths > _MIN_LAYER_GAP_METERS / 2) & (tangential_distances < occluders.spacings[nearest])
