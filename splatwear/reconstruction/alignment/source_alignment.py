"""Bring a source into the world frame, check its scale, and remove what remains of its floor."""

from dataclasses import replace
from typing import NamedTuple

import torch

from splatwear.body.model import BodyModel, BodyParameters
from splatwear.formats.thuman import FIT_BODY_MODEL
from splatwear.geometry.similarity import Similarity
from splatwear.reconstruction.alignment.floor_scraps import Footprint
from splatwear.reconstruction.alignment.world_alignment import align_to_world
from splatwear.reconstruction.sources import Source
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.utils.errors import SplatwearError
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

# A smaller area outside the footprint is the flare of a sole.
_MIN_SCRAP_AREA_SQUARE_METERS = 0.001


class AlignedSource(NamedTuple):
    """A `source`, a coarse fit of its `body` and its visible `samples`, all in the world frame."""

    source: Source
    body: BodyParameters
    samples: SurfaceSamples


def align_source(source: Source, model: BodyModel, height: float | None = None) -> AlignedSource:
    """Transform `source` into the world frame, by fitting a body of `model` or by using THuman2.0's fit.

    Args:
        source: One person, in any unit and any orientation.
        model: The body model.
        height: The person's height from floor to crown as posed, in meters, for a source without metric scale.
    """
    if source.fit is not None and model.name != FIT_BODY_MODEL:
        logger.info(f"THuman2.0's body parameters require the {FIT_BODY_MODEL} model. Fitting {model.name} instead.")
    meters_per_unit, known_body = None, None
    if source.fit is not None and height is None:
        meters_per_unit = source.fit.meters_per_unit
        known_body = source.fit.to_body_parameters() if model.name == FIT_BODY_MODEL else None
    if source.is_normalized and height is None and meters_per_unit is None:
        raise SplatwearError(
            "The input was normalized to a box or a sphere of size 1 or 2, so it has no metric scale. "
            "Pass the person's height in meters to splatwear import --height."
        )
    transform, samples, body = align_to_world(source.scan, model, height, meters_per_unit, known_body)
    return remove_floor_scraps(AlignedSource(source.transform(transform), body, samples))


def remove_floor_scraps(aligned: AlignedSource) -> AlignedSource:
    """Remove the flat pieces at y = 0 that no shoe covers, and put what remains back on y = 0.

    A face that also belongs to a sole is shrunk to the footprint instead, so that the sole stays closed.
    """
    source, body, samples = aligned
    mesh = source.scan.mesh
    footprint = Footprint(mesh)
    is_floor = footprint.is_floor(mesh.vertices)
    scrap_area = float(mesh.compute_areas() @ is_floor[mesh.faces].float().mean(1))
    if scrap_area < _MIN_SCRAP_AREA_SQUARE_METERS:
        return aligned
    logger.info(f"Removed {1e4 * scrap_area:.0f} square centimeters of floor around the feet.")
    is_kept = ~(is_floor[mesh.faces].all(1) & footprint.is_floor(mesh.compute_face_centers()))
    scan = source.scan.replace_vertices(footprint.project_points(mesh.vertices).where(is_floor[:, None], mesh.vertices))
    is_kept &= scan.mesh.compute_areas() > 0
    parts, gaussians = source.parts, source.gaussians
    source = replace(
        source,
        scan=scan.select_subset(is_kept),
        parts=None if parts is None else parts[mesh.faces[is_kept].unique()],
        gaussians=None if gaussians is None else gaussians[~footprint.is_floor(gaussians.means)],
    )
    samples = samples.select(is_kept[samples.faces] & ~footprint.is_floor(samples.points))
    offset = torch.tensor([0.0, -float(source.scan.mesh.vertices[:, 1].min()), 0.0])
    return AlignedSource(
        source.transform(Similarity(translation=offset)),
        replace(body, translation=body.translation + offset),
        samples._replace(points=samples.points + offset, faces=(is_kept.cumsum(0) - 1)[samples.faces]),
    )
