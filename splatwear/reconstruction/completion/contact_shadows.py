"""Remove the shadow that one limb cast on another, which would stay as a dark outline once they separate."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.geometry.knn import PointIndex, average_neighbors, compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import subsample_points
from splatwear.reconstruction.completion.segments import Segment, Segmentation

SHADOW_WIDTH_METERS = 0.04
# The surface between these two distances from a contact shows the color without a shadow.
_MAX_REFERENCE_CONTACT_DISTANCE_METERS = 0.07
_MAX_REFERENCE_DISTANCE_METERS = 0.1
# A shadow is this much narrower on a hand, which would otherwise lose all its shading.
_HAND_SHADOW_SCALE = 0.3
_NODE_SPACING_METERS = 0.004
# A second, wider set of references limits the gain where the nearest ones lie on a bright print.
_WIDE_REFERENCE_SPACING_METERS = 0.025
# Colors are averaged over this many times more distance along a cut than across it. A pattern then averages out,
# while the shadow, which depends on the distance from the cut, does not.
_ANISOTROPY = 5.0
_NEIGHBOR_COUNT = 32
# Within this distance, a scanner also projects one limb's texture onto the other. Such colors differ from those of
# the part by more than the given RGB distance.
_BLEEDING_WIDTH_METERS = 0.012
_OUTLIER_DIFFERENCE = 0.05
_MAX_GAIN = 3.0
_MAX_CHANNEL_GAIN_RATIO = 1.4
_DARK_LEVEL = 0.02
# Distances to other limbs are measured from this far above the surface, so that those in front of it count most.
_PROBE_OFFSET_METERS = 0.025
_ARM_SEGMENTS = (
    (Segment.LEFT_UPPER_ARM, Segment.LEFT_FOREARM),
    (Segment.RIGHT_UPPER_ARM, Segment.RIGHT_FOREARM),
)


def compute_contact_distances(
    mesh: Mesh, segmentation: Segmentation, is_cut: Bool[Tensor, " f"], spread_vertices: Float[Tensor, "v 3"]
) -> Float[Tensor, " v"]:
    """Return each vertex's distance in meters from a cut, or across a gap between an arm and the body if less.

    Args:
        mesh: The uncut surface in the scanned pose.
        segmentation: The segment of each vertex.
        is_cut: A mask of the faces that are removed.
        spread_vertices: The vertices after the limbs have been spread.

    Returns:
        Distances that are capped at twice the width of a shadow.
    """
    max_distance = 2 * SHADOW_WIDTH_METERS
    distances = compute_nearest_distance(spread_vertices[mesh.faces[is_cut].unique()], spread_vertices, max_distance)
    probes = mesh.vertices + _PROBE_OFFSET_METERS * mesh.compute_vertex_normals()
    segments = segmentation.segments
    for upper, lower in _ARM_SEGMENTS:
        is_arm = (segments == upper) | (segments == lower)
        # What is still near the arm once it is spread, such as the shoulder, is shadowed in every pose.
        is_other = ~is_arm
        is_arm &= ~(segmentation.is_near_joint & (segments == upper))
        is_other &= compute_nearest_distance(spread_vertices[is_arm], spread_vertices, max_distance).isinf()
        for casts, receives in ((is_arm, is_other), (is_other, is_arm)):
            gaps = compute_nearest_distance(mesh.vertices[casts], probes[receives], max_distance)
            distances[receives] = distances[receives].minimum(gaps)
    return distances.clamp_max(max_distance)


def remove_contact_shadows(
    points: Float[Tensor, "n 3"],
    colors: Float[Tensor, "n 3"],
    parts: Int[Tensor, " n"],
    contact_distances: Float[Tensor, " n"],
) -> Float[Tensor, "n 3"]:
    """Return `colors`, brightened beside the contacts to the typical color of the same part farther away.

    Args:
        points: Positions on the surface, in a pose in which no limbs touch.
        colors: sRGB in [0, 1].
        parts: The `Part` of each point.
        contact_distances: The result of `compute_contact_distances` at each point.
    """
    result = colors.clone()
    is_touching = contact_distances < _BLEEDING_WIDTH_METERS
    contact_distances = torch.where(parts == Part.HANDS, contact_distances / _HAND_SHADOW_SCALE, contact_distances)
    is_shadowed = contact_distances < SHADOW_WIDTH_METERS
    is_reference = ~is_shadowed & (contact_distances < _MAX_REFERENCE_CONTACT_DISTANCE_METERS)
    for part in parts[is_shadowed].unique():
        shadowed, references = ((mask & (parts == part)).nonzero()[:, 0] for mask in (is_shadowed, is_reference))
        if len(references) == 0:
            continue
        references = references[subsample_points(points[references], 2 * _NODE_SPACING_METERS)]
        nodes = shadowed[subsample_points(points[shadowed], _NODE_SPACING_METERS)]
        features = torch.cat([points[nodes], _ANISOTROPY * contact_distances[nodes, None]], 1)
        local_colors = colors[nodes][PointIndex(features).query_knn(features, _NEIGHBOR_COUNT)[1]]
        distances, neighbors = PointIndex(points[references]).query_knn(points[nodes], _NEIGHBOR_COUNT)
        gains = _estimate_gains(local_colors, colors[references][neighbors])
        gains = gains.minimum(
            _estimate_gains(local_colors, _sample_widely(points[references], colors[references], points[nodes]))
        )
        strengths = (3 - 3 * contact_distances[nodes] / SHADOW_WIDTH_METERS).clamp_max(1)
        strengths *= (2 - 2 * distances[:, 0] / _MAX_REFERENCE_DISTANCE_METERS).clamp(0, 1)
        distances, neighbors = PointIndex(points[nodes]).query_knn(points[shadowed], 4)
        result[shadowed] *= average_neighbors(gains ** strengths[:, None], neighbors, 1 / (distances + 1e-3))
        touching = shadowed[is_touching[shadowed]]
        result[touching] = _replace_outliers(points[touching], result[touching], points[references], colors[references])
    return result.clamp_max(1)


def _sample_widely(
    points: Float[Tensor, "m 3"], colors: Float[Tensor, "m 3"], queries: Float[Tensor, "n 3"]
) -> Float[Tensor, "n k 3"]:
    """Return widely spaced `colors` around each of `queries`. Each is a local mean, so that stripes do not alias."""
    centers = points[subsample_points(points, _WIDE_REFERENCE_SPACING_METERS)]
    means = colors[PointIndex(points).query_knn(centers, 8)[1]].mean(1)
    return means[PointIndex(centers).query_knn(queries, _NEIGHBOR_COUNT)[1]]


def _replace_outliers(
    points: Float[Tensor, "n 3"],
    colors: Float[Tensor, "n 3"],
    reference_points: Float[Tensor, "m 3"],
    reference_colors: Float[Tensor, "m 3"],
) -> Float[Tensor, "n 3"]:
    """Replace the `colors` that resemble none of the nearest references by the median of those."""
    palettes = reference_colors[PointIndex(reference_points).query_knn(points, _NEIGHBOR_COUNT)[1]]
    # The third nearest color decides, because the references may have outliers too.
    differences = (palettes - colors[:, None]).norm(dim=2).sort(1).values[:, :3].amax(1, keepdim=True)
    return colors.lerp(palettes.median(1).values, (differences / _OUTLIER_DIFFERENCE - 1).clamp(0, 1))


def _estimate_gains(shadowed: Float[Tensor, "n k 3"], lit: Float[Tensor, "n k 3"]) -> Float[Tensor, "n 3"]:
    """Return the gain from each set of `shadowed` colors to its `lit` ones. A logo biases a mean; stripes, a median."""
    shadowed, lit = shadowed + _DARK_LEVEL, lit + _DARK_LEVEL
    gains = (lit.mean(1) / shadowed.mean(1)).minimum(lit.median(1).values / shadowed.median(1).values)
    # A shadow darkens every channel. One that is much brighter in a single channel is another color of a pattern.
    return gains.minimum(_MAX_CHANNEL_GAIN_RATIO * gains.amin(1, keepdim=True)).clamp(1, _MAX_GAIN)
