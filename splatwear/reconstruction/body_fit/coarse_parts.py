"""Separate skin from hair and cloth by color, before the limbs are fitted and the part labels exist."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.model import BodyModel, PosedBody
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT
from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.sampling import subsample_points
from splatwear.reconstruction.body_fit.face_search import FaceMatch
from splatwear.reconstruction.surface_samples import SurfaceSamples

# Color distances are in Lab with halved lightness, because shadows change lightness far more than hue.
_LAB_WEIGHTS = (0.5, 1.0, 1.0)
_SKIN_BRIGHTNESS_FACTORS = (0.6, 0.72, 0.85, 1.0, 1.12)
# A color within the first distance of the face's is always skin, and one beyond the second never is.
_SAME_COLOR_DISTANCE = 2.5
_MAX_SKIN_COLOR_DISTANCE = 11.0
# The fraction of a region that must have a color for it to count as that region's. Hands on the torso cover less.
_MIN_REGION_FRACTION = 0.12
_MAX_EXAMPLE_COUNT = 300
_HEAD_RADIUS_METERS = 0.2
_NEIGHBOR_COUNT = 9


def estimate_coarse_parts(
    model: BodyModel, body: PosedBody, samples: SurfaceSamples, face: FaceMatch
) -> Int[Tensor, " n"]:
    """Label `samples` as skin (`Part.TORSO_SKIN`), `Part.HAIR`, cloth (`Part.UPPER_GARMENT`) or `Part.SHOES`.

    Skin is whatever is closer in color to the cheeks than to the clothes and the hair, unless that is most of the scan,
    which means that color cannot separate them.

    Args:
        model: The body model of `body`.
        body: A fit whose torso and legs are about right.
        samples: The scan's visible surface.
        face: The scan's face.
    """
    colors = _convert_colors(samples.colors)
    palette_indices = subsample_points(colors, 1.5)
    palette = colors[palette_indices]
    sample_entries = PointIndex(palette).query_nearest(colors)[1]

    skin_colors = _convert_colors(face.skin_colors)
    deviations = (skin_colors - skin_colors.median(0).values).norm(dim=1)
    typical_rgb = face.skin_colors[deviations <= deviations.quantile(0.8)]
    shaded_rgb = torch.cat([(typical_rgb * factor).clamp_max(1) for factor in _SKIN_BRIGHTNESS_FACTORS])
    skin_distances = PointIndex(_convert_colors(shaded_rgb)).query_knn(palette, 3)[0][:, -1]
    unshaded_distances = PointIndex(_convert_colors(typical_rgb)).query_knn(palette, 3)[0][:, -1]

    vertex_indices = subsample_points(body.mesh.vertices, 0.03)
    nearest = vertex_indices[PointIndex(body.mesh.vertices[vertex_indices]).query_nearest(samples.points)[1]]
    regions = compute_region_weights(model.weights)
    eye_midpoint = model.template_joints[[JOINT["left_eye"], JOINT["right_eye"]]].mean(0)
    x, y, z = (face.transform.invert()(samples.points) - eye_midpoint).unbind(1)
    is_head = torch.stack([x, y + 0.02, z + 0.05]).norm(dim=0) < _HEAD_RADIUS_METERS
    is_torso = (regions.torso[nearest] > 0.7) & ~is_head
    is_hips = (samples.points - body.joints[JOINT["pelvis"]]).norm(dim=1) < 0.22
    other_distances = torch.full((len(palette),), _MAX_SKIN_COLOR_DISTANCE)
    for is_example in (is_torso, is_hips, is_head & (z < -0.1) & (y > -0.03)):
        other_distances = other_distances.minimum(_compute_region_distances(palette, colors[is_example]))
    is_skin = ((skin_distances < other_distances) | (unshaded_distances < _SAME_COLOR_DISTANCE))[sample_entries]
    neighbors = PointIndex(samples.points).query_knn(samples.points, _NEIGHBOR_COUNT)[1]
    is_skin = is_skin[neighbors].float().mean(1) > 0.5
    is_foot = regions.feet[nearest] > 0.5
    is_skin &= ~is_foot & (is_skin.float().mean() < 0.6)
    is_face: Bool[Tensor, " n"] = (x.abs() < 0.045) & (y > -0.085) & (y < 0.02) & (z > -0.015) & (z < 0.06)
    other_parts = torch.where(is_head & (y > -0.12), Part.HAIR, torch.where(is_foot, Part.SHOES, Part.UPPER_GARMENT))
    return other_parts.masked_fill(is_skin | is_face, Part.TORSO_SKIN)


def _convert_colors(rgb: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    return convert_rgb_to_lab(rgb) * torch.tensor(_LAB_WEIGHTS)


def _compute_region_distances(palette: Float[Tensor, "n 3"], examples: Float[Tensor, "m 3"]) -> Float[Tensor, " n"]:
    """Return the radius around each color of `palette` that contains `_MIN_REGION_FRACTION` of `examples`."""
    if len(examples) == 0:
        return torch.full((len(palette),), torch.inf)
    examples = examples[:: len(examples) // _MAX_EXAMPLE_COUNT + 1]
    rank = int(_MIN_REGION_FRACTION * len(examples)) + 1
    return torch.cdist(palette, examples).kthvalue(rank, 1).values
