"""Skinning weights for a clothed surface: copied from the body where the two match closely, and inpainted elsewhere."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.avatar.parts import Part, is_part_in
from splatwear.body.model import BodyModel, PosedBody
from splatwear.body.regions import compute_region_weights
from splatwear.body.skeleton import JOINT, get_subtree
from splatwear.body.transfer import BodyProjection, project_to_body
from splatwear.geometry.graphs import inpaint_values
from splatwear.geometry.knn import PointIndex, append_scaled_normals, average_neighbors
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import subsample_points
from splatwear.reconstruction.completion.segments import Segment, Segmentation, compute_body_segments

_NODE_SPACING_METERS = 0.012
_NORMAL_SCALE_METERS = 0.02
_MIN_WEIGHT = 0.005

# A node matches the body within this distance and normal agreement, and keeps its weights with this confidence.
_MAX_MATCH_GAP_METERS = 0.03
_MIN_MATCH_COSINE = 0.8
_MATCH_CONFIDENCE = 3.0
# Cloth within this distance of the legs gets this confidence, which blends their weights over about 10 cm.
_MAX_DRAPE_GAP_METERS = 0.15
_DRAPE_CONFIDENCE = 0.03


def compute_skinning_weights(
    model: BodyModel, body: PosedBody, mesh: Mesh, parts: Int[Tensor, " v"], segmentation: Segmentation
) -> Float[Tensor, "v joints"]:
    """Compute weights by robust skin weights transfer (AvatarMix, Sec. 3.2), without mixing segments that only touch.

    The weights are inpainted on a k-NN graph and not on the mesh's own edges, so that buttons and layers move with the
    cloth under them.

    Args:
        model: The body model of `body`.
        body: The fitted body, in the frame of `mesh`.
        mesh: The outward-facing surface.
        parts: The `Part` of each vertex.
        segmentation: The segment of each vertex.

    Returns:
        Weights that sum to 1 for each vertex.
    """
    segments = segmentation.segments
    normals = mesh.compute_vertex_normals()
    groups = [(segments == segment).nonzero()[:, 0] for segment in segments.unique()]
    nodes = torch.cat([group[subsample_points(mesh.vertices[group], _NODE_SPACING_METERS)] for group in groups])
    projection = _project_by_segment(model, body, mesh.vertices[nodes], normals[nodes], segments[nodes])

    features = append_scaled_normals(mesh.vertices, normals, _NORMAL_SCALE_METERS)
    distances, neighbors = PointIndex(features[nodes]).query_knn(features, 8)
    # The last neighbor is the nearest node of the vertex's own segment, so every vertex has a continuous one.
    features = torch.cat([features, segments[:, None]], 1)
    distances[:, -1], neighbors[:, -1] = PointIndex(features[nodes]).query_nearest(features)
    is_continuous = segmentation.is_continuous(torch.arange(len(segments))[:, None], nodes[neighbors])
    edges = torch.stack([torch.arange(len(nodes))[:, None].expand_as(neighbors[nodes]), neighbors[nodes]], 2)
    is_edge = (is_continuous & (distances < 4 * _NODE_SPACING_METERS))[nodes]
    confidences = _compute_confidences(projection, normals[nodes], parts[nodes], segments[nodes])
    targets = torch.where(parts[nodes, None] == Part.HAIR, _detach_from_arms(projection.weights), projection.weights)
    node_weights = inpaint_values(targets, confidences, edges[:, 1:][is_edge[:, 1:]])

    weights = average_neighbors(node_weights, neighbors, is_continuous / (distances + 0.003).square())
    is_object = segmentation.object_joints >= 0
    weights[is_object] = torch.eye(weights.shape[1])[segmentation.object_joints[is_object]]
    return prune_weights(weights)


def prune_weights(weights: Float[Tensor, "n joints"]) -> Float[Tensor, "n joints"]:
    """Return `weights` without their negligible entries, and with rows that sum to 1."""
    return F.normalize(weights * (weights > _MIN_WEIGHT), p=1)


def _project_by_segment(
    model: BodyModel,
    body: PosedBody,
    points: Float[Tensor, "n 3"],
    normals: Float[Tensor, "n 3"],
    segments: Int[Tensor, " n"],
) -> BodyProjection:
    """Project each of `points` to its own segment of `body`. `segments` must be sorted."""
    body_segments = compute_body_segments(model)
    projections = []
    for segment in segments.unique():
        is_candidate = body_segments == segment
        if segment == Segment.SKIRT:
            is_candidate = (body_segments >= Segment.LEFT_THIGH) | (body_segments == Segment.TRUNK)
        mask = segments == segment
        projections.append(project_to_body(model, body, points[mask], normals[mask], is_candidate))
    return BodyProjection(*map(torch.cat, zip(*projections, strict=True)))


def _detach_from_arms(weights: Float[Tensor, "n joints"]) -> Float[Tensor, "n joints"]:
    """Move the weights of the collarbones and arms to the chest, so that a raised arm does not pull long hair along."""
    joints = torch.arange(weights.shape[1])
    joints[get_subtree("left_collar", "right_collar")] = JOINT["spine3"]
    return torch.zeros_like(weights).index_add(1, joints, weights)


def _compute_confidences(
    projection: BodyProjection, normals: Float[Tensor, "n 3"], parts: Int[Tensor, " n"], segments: Int[Tensor, " n"]
) -> Float[Tensor, " n"]:
    """Return how strongly inpainting keeps each node at its projected weights."""
    cosines = (projection.normals * normals).sum(1)
    is_matched = (projection.distances < _MAX_MATCH_GAP_METERS) & (cosines > _MIN_MATCH_COSINE)
    # A skirt follows the legs at every height. Constrained only where it touches them, it would sag in between.
    regions = compute_region_weights(projection.weights)
    is_over_legs = regions.left_leg + regions.right_leg + regions.feet > 0.9
    is_garment = is_part_in(parts, Part.UPPER_GARMENT, Part.LOWER_GARMENT)
    is_draped = is_over_legs & is_garment & (projection.distances < _MAX_DRAPE_GAP_METERS)
    return _MATCH_CONFIDENCE * is_matched + _DRAPE_CONFIDENCE * is_draped + 1e-4
