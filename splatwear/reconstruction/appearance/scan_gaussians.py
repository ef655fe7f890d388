"""Sample a scan's surface, and fit a Gaussian to each sample."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import HEAD, Part, is_part_in
from splatwear.body.model import PosedBody
from splatwear.body.regions import to_eye_frame
from splatwear.body.skeleton import JOINT
from splatwear.gaussians.gaussians import Gaussians, create_surface_gaussians
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.views import View
from splatwear.reconstruction.appearance.close_fit import fit_to_close_views
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.appearance.gaussian_fit import optimize_gaussians, render_scan_view
from splatwear.reconstruction.appearance.texture_cells import subdivide_samples
from splatwear.reconstruction.surface_samples import SurfaceSamples, is_covered, sample_surface
from splatwear.rendering.meshes import MeshRenderer

_PORTRAIT_RADIUS_METERS = 0.21
_LONG_HAIR_MARGIN_METERS = 0.09
# The surface area per subdivided Gaussian, in pixels of the training views, if the whole budget is used.
_PIXELS_PER_GAUSSIAN = 9
_MIN_PIXEL_SIZE_METERS = 0.0004
# The weights of color errors when the budget is distributed. Other samples have a weight of 1.
_HIDDEN_IMPORTANCE = 0.2
_FACE_IMPORTANCE = 4
_PHOTO_STEP_FACTOR = 2


def _compute_portrait_center(body: PosedBody) -> Float[Tensor, "3"]:
    return body.joints[JOINT["head"]].lerp(body.joints[JOINT["neck"]], 0.25)


def sample_adaptively(renderer: MeshRenderer, body: PosedBody, detail: Detail) -> SurfaceSamples:
    """Sample the scan's surface, more densely on the head and collar and most densely on the face."""
    centers = renderer.mesh.compute_face_centers()
    is_in_portrait = (centers - _compute_portrait_center(body)).norm(dim=1) < _PORTRAIT_RADIUS_METERS
    is_facial = (to_eye_frame(body, centers) - torch.tensor([0.0, -0.03, 0.04])).norm(dim=1) < 0.075
    return sample_surface(renderer, detail.spacing / torch.where(is_facial, 3.5, 1.0 + is_in_portrait))


def fit_scan_gaussians(
    renderer: MeshRenderer,
    samples: SurfaceSamples,
    parts: Int[Tensor, " samples"],
    body: PosedBody,
    detail: Detail,
    photos: Sequence[View] = (),
) -> tuple[Gaussians, Int[Tensor, " n"]]:
    """Return Gaussians on the scan, optimized against `photos` or else renders of the scan, and their parts.

    Args:
        renderer: Renders the scan, in the world frame.
        samples: The result of `sample_adaptively`.
        parts: The `Part` of each sample, which its Gaussians inherit.
        body: The body that is fitted to the scan.
        detail: The density and the number of optimization steps.
        photos: Views of the person. With these, the samples are not subdivided, because the scan has no texture.
    """
    is_kept = _select_gaussian_samples(samples, parts, detail.spacing)
    if detail.max_gaussians is not None and not photos:
        return _fit_subdivided_gaussians(renderer, samples, parts, is_kept, body, detail.max_gaussians, detail.steps)
    # The presets' step counts are for close views, each of which costs more than a photo.
    steps = detail.steps * (1 if detail.max_gaussians is None else _PHOTO_STEP_FACTOR)
    samples, parts = samples.select(is_kept), parts[is_kept]
    gaussians = create_surface_gaussians(samples.points, samples.normals, samples.spacings, samples.colors)
    if detail.steps:
        # Flat disks leave gaps once the optimizer rotates them. So do disks below the training views' pixel size, when
        # they are rendered from closer.
        widths = gaussians.scales[:, :1].hypot(torch.tensor(0.15 * detail.spacing))
        gaussians = replace(gaussians, scales=widths * torch.tensor([1, 1, 0.35]))
    photo_order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0)).tolist()

    def get_target_view(step: int) -> View:
        if photos:
            return photos[photo_order[step % len(photo_order)]]
        return render_scan_view(renderer, _compute_portrait_center(body), detail.spacing, step)

    is_trainable = ~_compute_frozen_mask(samples, parts, body)
    return optimize_gaussians(gaussians, get_target_view, steps, is_trainable), parts


def _fit_subdivided_gaussians(
    renderer: MeshRenderer,
    samples: SurfaceSamples,
    parts: Int[Tensor, " samples"],
    is_kept: Bool[Tensor, " samples"],
    body: PosedBody,
    max_count: int,
    steps: int,
) -> tuple[Gaussians, Int[Tensor, " n"]]:
    """Return up to `max_count` Gaussians around the samples in `is_kept`, fitted to close views, and their parts."""
    area = float(renderer.mesh.compute_areas().sum())
    pixel_size = max(math.sqrt(area / (_PIXELS_PER_GAUSSIAN * max_count)), _MIN_PIXEL_SIZE_METERS)
    importances = is_kept * torch.where(samples.visible, 1, _HIDDEN_IMPORTANCE)
    importances *= torch.where(parts == Part.FACE, _FACE_IMPORTANCE, 1)
    gaussians, sample_indices = subdivide_samples(renderer, samples, importances, max_count, pixel_size)
    is_protected = _compute_frozen_mask(samples, parts, body)[sample_indices]
    return fit_to_close_views(gaussians, renderer, pixel_size, steps, is_protected), parts[sample_indices]


def _select_gaussian_samples(samples: SurfaceSamples, parts: Int[Tensor, " n"], spacing: float) -> Bool[Tensor, " n"]:
    """Return a mask of the samples that get a Gaussian.

    Layers under skin or cloth are excluded, because they would flicker through it. Layers under hair are included,
    because a head swap may expose them.
    """
    is_hidden = ~samples.visible
    occluders = samples.select(samples.visible & (parts != Part.HAIR))
    is_kept = samples.visible.index_put((is_hidden,), ~is_covered(samples.select(is_hidden), occluders))
    # No edit exposes the interior of a head.
    is_inside_head = is_hidden & is_part_in(parts, *HEAD)
    distances = compute_nearest_distance(samples.points[samples.visible], samples.points[is_inside_head], spacing)
    is_kept[is_inside_head] &= distances.isfinite()
    return is_kept


def _compute_frozen_mask(samples: SurfaceSamples, parts: Int[Tensor, " n"], body: PosedBody) -> Bool[Tensor, " n"]:
    """Return a mask of the skin and cloth below the head that is hidden or near long hair.

    Optimization would give it the hair's colors, which would show as blotches after a head swap.
    """
    long_hair_points = samples.points[(parts == Part.HAIR) & (to_eye_frame(body, samples.points)[:, 1] < -0.1)]
    is_near_hair = compute_nearest_distance(long_hair_points, samples.points, _LONG_HAIR_MARGIN_METERS).isfinite()
    return (~samples.visible | is_near_hair) & ~is_part_in(parts, *HEAD)
