"""Build an avatar from a scan: fit a body, label the parts, and optimize surface Gaussians (AvatarMix, Sec. 3.1)."""

from dataclasses import replace
from typing import NamedTuple

from splatwear.avatar.avatar import Attribution, Avatar
from splatwear.avatar.labelled_scan import LabelledScan
from splatwear.body.model import BodyModel, BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.smplx_body import is_smplx_installed
from splatwear.formats.thuman import FIT_BODY_MODEL
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.remeshing import decimate_mesh, orient_faces, subdivide_mesh, weld_vertices
from splatwear.geometry.scan import Scan
from splatwear.reconstruction.alignment.source_alignment import align_source
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.appearance.scan_gaussians import fit_scan_gaussians, sample_adaptively
from splatwear.reconstruction.body_fit.constraints import BodyConstraints
from splatwear.reconstruction.body_fit.refinement import refine_body
from splatwear.reconstruction.body_fit.shape_prior import check_sex_is_supported
from splatwear.reconstruction.completion.complete import MAX_EDGE_LENGTH_METERS, complete_scan
from splatwear.reconstruction.completion.cracks import close_cracks
from splatwear.reconstruction.segmentation.labeller import PartLabeller
from splatwear.reconstruction.sources import Source
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.rendering.meshes import MeshRenderer

_MAX_DECIMATED_FACES = 120_000


class ImportResult(NamedTuple):
    """An avatar and the scan that it was built from, both in the world frame."""

    avatar: Avatar
    scan: Scan


def build_avatar_from_source(
    source: Source,
    body_model: str | None = None,
    height: float | None = None,
    detail: Detail | None = None,
    parser: str | None = None,
    constraints: BodyConstraints | None = None,
) -> ImportResult:
    """Align a source to the world frame, fit a body, label the parts, and optimize and bind Gaussians.

    Args:
        source: One person, in any unit and any orientation.
        body_model: The body model's name. None selects `get_default_body_model`.
        height: The person's height from floor to crown as posed, in meters, for a source without metric scale.
        detail: Gaussian density and optimization steps. None selects the defaults.
        parser: The model that labels the parts, as in `PartLabeller`.
        constraints: The person's sex and tape measurements, if known.
    """
    constraints = constraints or BodyConstraints()
    model = load_body_model(body_model or get_default_body_model(source.fit is not None, constraints.sex))
    check_sex_is_supported(model, constraints.sex)
    source, body, fit_samples = align_source(source, model, height)
    return build_avatar_around_body(source, model, body, fit_samples, detail or Detail(), parser, constraints)


def build_avatar_around_body(
    source: Source,
    model: BodyModel,
    body: BodyParameters,
    fit_samples: SurfaceSamples | None,
    detail: Detail,
    parser: str | None = None,
    constraints: BodyConstraints | None = None,
) -> ImportResult:
    """Build an avatar from a source and a body that are already in the world frame.

    Args:
        source: One person.
        model: The body model of `body`.
        body: At least a coarse fit to the source.
        fit_samples: Visible surface samples against which `body` is refined and validated. None keeps `body` as is.
        detail: Gaussian density and optimization steps.
        parser: The model that labels the parts, as in `PartLabeller`.
        constraints: The person's sex and tape measurements, which bind the refinement of `body`.
    """
    source = replace(source, scan=source.scan.replace_vertices(close_cracks(source.scan.mesh).vertices))
    renderer = MeshRenderer(source.scan)
    label_samples = PartLabeller(source, renderer, model, parser, detail.spacing)
    posed_body = model(body)
    report: dict[str, float] = {}
    if fit_samples is not None:
        fit_parts = label_samples(posed_body, fit_samples)
        body, report = refine_body(model, body, fit_samples, fit_parts, constraints or BodyConstraints())
        posed_body = model(body)
    samples = sample_adaptively(renderer, posed_body, detail)
    sample_parts = label_samples(posed_body, samples)
    sample_index = PointIndex(samples.points)

    mesh = decimate_mesh(weld_vertices(source.scan.mesh), _MAX_DECIMATED_FACES)
    mesh = orient_faces(mesh, samples.normals[sample_index.query_nearest(mesh.compute_face_centers())[1]])
    mesh = subdivide_mesh(mesh, MAX_EDGE_LENGTH_METERS)[0]
    face_parts = sample_parts[sample_index.query_nearest(mesh.compute_face_centers())[1]]

    if source.gaussians is None:
        gaussians, gaussian_parts = fit_scan_gaussians(
            renderer, samples, sample_parts, posed_body, detail, source.views
        )
    else:
        gaussians = source.gaussians
        gaussian_parts = sample_parts[sample_index.query_nearest(gaussians.means)[1]]
    avatar = complete_scan(model, body, mesh, face_parts, gaussians, gaussian_parts)
    credits = (_get_attribution(model), *label_samples.credits)
    return ImportResult(replace(avatar, report=report, credits=credits), source.scan)


def get_default_body_model(has_thuman_fit: bool, sex: str | None = None) -> str:
    """Return "anny", or THuman2.0's male model if `has_thuman_fit`, it is installed, and `sex` is not "female"."""
    return FIT_BODY_MODEL if has_thuman_fit and sex != "female" and is_smplx_installed("male") else "anny"


def build_avatar_from_labelled_scan(labelled_scan: LabelledScan, detail: Detail | None = None) -> Avatar:
    """Build an avatar from the ground-truth body, parts and weights of `labelled_scan`, with Gaussians at `detail`."""
    scan = labelled_scan.scan
    model = load_body_model(labelled_scan.body.model)
    detail = detail or Detail()
    renderer = MeshRenderer(scan)
    posed_body = model(labelled_scan.body)
    samples = sample_adaptively(renderer, posed_body, detail)
    sample_parts = labelled_scan.face_parts[samples.faces]

    mesh = weld_vertices(scan.mesh)
    original_vertices = PointIndex(scan.mesh.vertices).query_nearest(mesh.vertices)[1]
    original_faces = PointIndex(scan.mesh.compute_face_centers()).query_nearest(mesh.compute_face_centers())[1]
    weights = labelled_scan.weights[original_vertices]
    face_parts = labelled_scan.face_parts[original_faces]

    gaussians, gaussian_parts = fit_scan_gaussians(renderer, samples, sample_parts, posed_body, detail)
    gaussian_faces = mesh.find_closest_points(gaussians.means).faces
    body, credits = labelled_scan.body, (_get_attribution(model),)
    return Avatar(
        mesh, face_parts, weights, gaussians, gaussian_faces, gaussian_parts, body, posed_body.joints, credits
    )


def _get_attribution(model: BodyModel) -> Attribution:
    return Attribution(model.name, model.source, model.license)
