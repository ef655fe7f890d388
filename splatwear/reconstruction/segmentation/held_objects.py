"""Find objects and bags that a hand holds. Lengths are in meters."""

import torch
from jaxtyping import Bool
from torch import Tensor

from splatwear.body.regions import compute_region_weights
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.reconstruction.segmentation.color_model import compute_color_score
from splatwear.reconstruction.segmentation.scan_context import ScanContext
from splatwear.reconstruction.segmentation.surface_graph import HARD_CONSTRAINT_SCORE

_MIN_OBJECT_SQUARE_METERS = 0.004
_MAX_GRIP_GAP_METERS = 0.03
_OTHER_MATERIAL_COLOR_DISTANCE = 4.0
# The mean affinity along the boundary with a garment, above which a component is a part of that garment.
_MAX_BOUNDARY_AFFINITY = 0.25
# A solid has a side that faces the body, whereas a garment faces away from it everywhere.
_MIN_INWARD_FRACTION = 0.15


def segment_held_objects(context: ScanContext, is_candidate: Bool[Tensor, " n"]) -> Bool[Tensor, " n"]:
    """Return a mask of the solids among `is_candidate` that touch a hand and continue no garment."""
    regions, graph, samples = context.regions, context.graph, context.samples
    hand_vertices = context.body.mesh.vertices[compute_region_weights(context.model.weights).hands > 0.9]
    hand_distances = compute_nearest_distance(hand_vertices, samples.points, 0.12)
    body_distances = context.projection.distances
    is_garment = is_candidate & (body_distances < 0.025) & (hand_distances > 0.06)
    garment_distances = context.compute_color_distance(is_garment & (regions.feet < 0.1) & hand_distances.isinf())
    novelty_scores = compute_color_score(torch.tensor(_OTHER_MATERIAL_COLOR_DISTANCE), garment_distances)
    clearances = body_distances - 0.05 + 0.035 * regions.hands
    scores = (clearances / 0.02).clamp(-2, 2) + 0.6 * novelty_scores
    scores[regions.feet * (body_distances < 0.05) > 0.5] = -HARD_CONSTRAINT_SCORE
    is_object = graph.solve_cut(scores, is_candidate)

    components = graph.label_components(is_object)
    areas = graph.measure_components(components)
    is_held = graph.measure_components(components, hand_distances < _MAX_GRIP_GAP_METERS) > 0
    is_inward = (samples.normals * context.projection.normals).sum(1) < 0
    is_solid = graph.measure_components(components, is_inward & samples.visible) > _MIN_INWARD_FRACTION * areas
    is_in_hand = graph.measure_components(components, (novelty_scores > 0) & (regions.hands > 0.5)) > 0.5 * areas
    starts, ends = graph.edges.T
    is_boundary = is_object[starts] & is_candidate[ends] & ~is_object[ends]
    excess_affinities = components[starts].bincount(is_boundary * (graph.affinities - _MAX_BOUNDARY_AFFINITY))
    is_separate = excess_affinities[components] <= 0
    return is_object & (areas > _MIN_OBJECT_SQUARE_METERS) & is_held & is_separate & (is_solid | is_in_hand)
