"""Score a body fit, and reject scans that do not show one complete person."""

import torch

from splatwear.body.model import BodyModel, PosedBody
from splatwear.body.regions import compute_region_weights, to_eye_frame
from splatwear.body.skeleton import JOINT
from splatwear.geometry.knn import PointIndex
from splatwear.reconstruction.body_fit.face_search import FaceMatcher, get_face_template
from splatwear.reconstruction.body_fit.solver import BodyFitter
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.utils.errors import SplatwearError

# A `fit_confidence` below this causes a warning.
LOW_CONFIDENCE_THRESHOLD = 0.8

# The rejection thresholds are loose enough to accept a robe or a hood.
_MAX_MEAN_GAP_METERS = 0.12
_MAX_FEET_GAP_METERS = 0.08
_MAX_FACE_GAP_METERS = 0.01
# The mean of a flat surface's normals has length 1. A nose and cheeks keep it below 0.9.
_MAX_FACE_MEAN_NORMAL_LENGTH = 0.93
_MIN_CONTAINED_FRACTION = 0.35

# The distances within which a sample counts as near the body. The one for the legs allows for a skirt.
_INLIER_GAP_METERS = 0.04
_LEG_INLIER_GAP_METERS = 0.2
# The distance outside the scan within which a body vertex still counts as inside.
_MAX_PROTRUSION_METERS = 0.012
# The confidence rises from 0 to its full value over this range of `FaceMatcher.score_faces`.
_FACE_SCORE_RANGE = (0.1, 0.42)


def validate_body_fit(
    model: BodyModel, body: PosedBody, samples: SurfaceSamples, fitter: BodyFitter
) -> dict[str, float]:
    """Check that a fitted body matches a scan, and return the fit's metrics.

    Args:
        model: The body model of `body`.
        body: The fitted body.
        samples: The scan's visible surface, in the same frame as `body`.
        fitter: The fitter for `samples`, which provides signed distances to the scan.

    Returns:
        `fit_confidence`, in [0, 1]: the fraction of the samples that are near the body, times the fraction of the
        body's worst region that is inside the scan, times how well the scan shows a face where the body's is.
        `fit_gap_mm`: the mean distance from a sample to the nearest body vertex, in millimeters.

    Raises:
        SplatwearError: If the body is far from the scan or protrudes from it, or the scan has no feet or no face.
    """
    vertices = body.mesh.vertices
    regions = compute_region_weights(model.weights)
    x, y, z = to_eye_frame(body, vertices).unbind(1)
    is_facial = model.exterior_mask & (regions.head > 0.9) & (x.abs() < 0.05) & (y.abs() < 0.09) & (z > -0.01)
    vertex_gaps, nearest_samples = PointIndex(samples.points).query_nearest(vertices)
    sample_gaps, nearest_vertices = PointIndex(vertices).query_nearest(samples.points)
    mean_gap = sample_gaps @ samples.spacings.square() / samples.spacings.square().sum()
    is_face_flat = samples.normals[nearest_samples[is_facial]].mean(0).norm() > _MAX_FACE_MEAN_NORMAL_LENGTH
    is_inside = (fitter.compute_protrusions(vertices)[0] < _MAX_PROTRUSION_METERS).float()
    contained_fraction = min(float(is_inside @ weights / weights.sum()) for weights in regions)

    failures = {
        f"the best fit is {100 * mean_gap:.1f} cm from it on average": not mean_gap < _MAX_MEAN_GAP_METERS,
        "no feet were found": vertex_gaps[regions.feet > 0.9].mean() > _MAX_FEET_GAP_METERS,
        "no face was found": is_face_flat or vertex_gaps[is_facial].median() > _MAX_FACE_GAP_METERS,
        "a region of the best fit is mostly outside it": contained_fraction < _MIN_CONTAINED_FRACTION,
    }
    for reason, has_failed in failures.items():
        if has_failed:
            raise SplatwearError(f"No body fits the scan: {reason}. It must show one complete adult and no furniture.")

    is_near_leg = (regions.left_leg + regions.right_leg)[nearest_vertices] > 0.5
    is_inlier = sample_gaps < torch.where(is_near_leg, _LEG_INLIER_GAP_METERS, _INLIER_GAP_METERS)
    areas = samples.spacings.square()
    face_vertices = get_face_template(model).vertex_indices
    head_rotation = body.posed_from_rest[JOINT["head"], :3, :3]
    score = float(FaceMatcher(model, samples, body).score_faces(vertices[face_vertices][None], head_rotation[None]))
    confidence = float(is_inlier.float() @ areas / areas.sum()) * contained_fraction
    confidence *= min(max((score - _FACE_SCORE_RANGE[0]) / (_FACE_SCORE_RANGE[1] - _FACE_SCORE_RANGE[0]), 0), 1)
    return {"fit_confidence": round(confidence, 3), "fit_gap_mm": round(1000 * float(mean_gap), 1)}
