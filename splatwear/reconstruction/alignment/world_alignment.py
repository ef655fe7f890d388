"""Transform a scan into the world frame: meters, Y up, facing +Z, feet at y = 0."""

from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.measurements import measure_length
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.skeleton import JOINT
from splatwear.geometry.sampling import subsample_points
from splatwear.geometry.scan import Scan
from splatwear.geometry.similarity import Similarity
from splatwear.reconstruction.alignment.orientation import estimate_upright_rotation
from splatwear.reconstruction.alignment.scale import check_body_size
from splatwear.reconstruction.body_fit.face_search import FaceMatcher
from splatwear.reconstruction.body_fit.pose_search import find_head_and_limb_poses, find_torso_pose, transform_body
from splatwear.reconstruction.surface_samples import SurfaceSamples, sample_surface
from splatwear.rendering.meshes import MeshRenderer
from splatwear.utils.errors import SplatwearError
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

# From a crouching adult to one with raised arms.
MIN_HEIGHT_METERS = 0.8
MAX_HEIGHT_METERS = 2.6
# The visible area of a clothed adult. Unlike height, it distinguishes a crouch from a scan normalized to unit height.
_MIN_VISIBLE_AREA_SQUARE_METERS = 1.1
_MAX_VISIBLE_AREA_SQUARE_METERS = 5.0
# The area of all faces, including hidden ones.
_MIN_TOTAL_AREA_SQUARE_METERS = 0.5
_MAX_TOTAL_AREA_SQUARE_METERS = 40.0
# At most one of these gives a scan a plausible area.
_CANDIDATE_METERS_PER_UNIT = (1.0, 0.1, 0.0254, 0.01, 0.001)
# A scan that is farther than this from the Y axis is centered on it.
_MAX_HORIZONTAL_OFFSET_METERS = 2.0
_SAMPLE_SPACING_METERS = 0.008
# Eyes and lips need denser samples.
_HEAD_SAMPLE_SPACING_METERS = 0.005
_HEAD_RADIUS_METERS = 0.22
# The torso is searched again if `height` changes the scale by more than this fraction.
_MAX_RESCALING = 0.12


class WorldAlignment(NamedTuple):
    """The result of `align_to_world`.

    Args:
        transform: From the scan's frame to the world frame.
        samples: The scan's visible surface samples, in the world frame.
        body: A coarse body fit, in the world frame.
    """

    transform: Similarity
    samples: SurfaceSamples
    body: BodyParameters


def align_to_world(
    scan: Scan,
    model: BodyModel,
    height: float | None = None,
    meters_per_unit: float | None = None,
    body: BodyParameters | None = None,
) -> WorldAlignment:
    """Find the scale, the rotation and the translation that put a scan in the world frame.

    A scan that is already in the world frame gets the identity transform.

    Args:
        scan: One person, in any orientation.
        model: The body model that is fitted to find the orientation.
        height: The person's height from floor to crown as posed, in meters, for a scan without metric scale.
        meters_per_unit: The scan's scale. It overrides `height`. If both are None, the unit is inferred.
        body: A body that is known to fit the scan after scaling to meters, with Y up. It replaces the pose search.
    """
    vertices = scan.mesh.vertices
    scale = meters_per_unit or (
        _infer_meters_per_unit(scan) if height is None else height / float(_compute_extents(vertices).max())
    )
    area = float(scan.mesh.compute_areas().sum()) * scale**2
    if area > _MAX_TOTAL_AREA_SQUARE_METERS or area < _MIN_TOTAL_AREA_SQUARE_METERS:
        raise SplatwearError(
            f"The scan's surface area must be in [{_MIN_TOTAL_AREA_SQUARE_METERS}, {_MAX_TOTAL_AREA_SQUARE_METERS}] "
            f"square meters, got {area:.1f}. Crop it to one person."
        )
    samples = _sample_visible_surface(scan.replace_vertices(vertices * scale), _HEAD_SAMPLE_SPACING_METERS)
    is_body_known = body is not None
    rotation, body = find_torso_pose(model, samples) if body is None else (torch.eye(3), body)
    if meters_per_unit is None and height is not None:
        # The longest extent may have been the arm span, or that of a tilted person.
        ratio = height / float(_compute_extents(scale * vertices @ rotation.T)[1])
        if abs(ratio - 1) > _MAX_RESCALING:
            return _rescale_to_height(align_to_world(scan, model, meters_per_unit=scale * ratio), scan, model, height)
    is_head = (samples.rotate(rotation).points - model(body).joints[JOINT["head"]]).norm(dim=1) < _HEAD_RADIUS_METERS
    is_kept = is_head.index_fill(0, subsample_points(samples.points, _SAMPLE_SPACING_METERS), True)
    spacings = torch.where(is_head, _HEAD_SAMPLE_SPACING_METERS, _SAMPLE_SPACING_METERS)
    samples = samples._replace(spacings=spacings).select(is_kept)
    if not is_body_known:
        upright_samples = samples.rotate(rotation)
        face = FaceMatcher(model, upright_samples, model(body)).find_face()
        body = find_head_and_limb_poses(model, upright_samples, body, face)
        if meters_per_unit is None and height is None and face.is_found:
            check_body_size(float(measure_length(model, body.shape, "stature")[0]), face.transform.scale)

    body = transform_body(model, body, Similarity(rotation.T))
    rotation = estimate_upright_rotation(model(body), samples.points)
    low, high = (scale * vertices @ rotation.T).aminmax(dim=0)
    center = (low + high) / 2 * torch.tensor([1.0, 0.0, 1.0])
    translation = -low * torch.tensor([0.0, 1.0, 0.0]) - center * (center.norm() > _MAX_HORIZONTAL_OFFSET_METERS)
    samples = samples.rotate(rotation)
    alignment = WorldAlignment(
        Similarity(rotation, scale, translation),
        samples._replace(points=samples.points + translation),
        transform_body(model, body, Similarity(rotation, translation=translation)),
    )
    return alignment if meters_per_unit or height is None else _rescale_to_height(alignment, scan, model, height)


def _rescale_to_height(alignment: WorldAlignment, scan: Scan, model: BodyModel, height: float) -> WorldAlignment:
    """Scale `alignment` about the origin, so that the top of the aligned `scan` is at `height` meters."""
    transform, samples, body = alignment
    ratio = height / float(transform(scan.mesh.vertices)[:, 1].max())
    # The smallest change of shape that scales the body.
    directions = model.shape_directions[:, ::10].flatten(1)
    rest_points = model.template.vertices[::10].flatten() + body.shape @ directions
    regularized = directions @ directions.T + 1e-4 * torch.eye(len(directions))
    scaled = replace(body, shape=body.shape + torch.linalg.solve(regularized, (ratio - 1) * directions @ rest_points))
    offset = ratio * model(body).joints[0] - model(scaled).joints[0]
    return WorldAlignment(
        transform.compose_with(Similarity(scale=ratio)),
        samples._replace(points=ratio * samples.points, spacings=ratio * samples.spacings),
        replace(scaled, translation=scaled.translation + offset),
    )


def _compute_extents(points: Float[Tensor, "n 3"]) -> Float[Tensor, "3"]:
    return points.amax(0) - points.amin(0)


def _sample_visible_surface(scan: Scan, spacing: float) -> SurfaceSamples:
    samples = sample_surface(MeshRenderer(scan), spacing)
    if samples.visible.sum() < 500:
        raise SplatwearError("Almost none of the scan is visible. Check that its texture is not transparent.")
    return samples.select(samples.visible)


def _infer_meters_per_unit(scan: Scan) -> float:
    """Return the unit of length in which `scan` has the size and the visible area of an adult."""
    longest_extent = float(_compute_extents(scan.mesh.vertices).max())
    normalized_scan = scan.replace_vertices(scan.mesh.vertices * 1.7 / longest_extent)
    sample_count = len(_sample_visible_surface(normalized_scan, 0.02).points)
    # There is one sample per occupied voxel, and a surface intersects about 1.3 voxels per squared voxel size.
    area = sample_count * (0.02 * longest_extent / 1.7) ** 2 / 1.3
    for meters_per_unit in _CANDIDATE_METERS_PER_UNIT:
        if (
            MIN_HEIGHT_METERS <= longest_extent * meters_per_unit <= MAX_HEIGHT_METERS
            and _MIN_VISIBLE_AREA_SQUARE_METERS <= area * meters_per_unit**2 <= _MAX_VISIBLE_AREA_SQUARE_METERS
        ):
            if meters_per_unit != 1:
                logger.info(f"Inferred a scale of {meters_per_unit} m per unit. To override it, import with --height.")
            return meters_per_unit
    raise SplatwearError(
        f"The scan's longest extent is {longest_extent:.3g} units, and it does not match an adult in meters, "
        "decimeters, centimeters, millimeters or inches. Pass the height in meters to splatwear import --height."
    )
