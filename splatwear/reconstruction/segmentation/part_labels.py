"""Segment a scan into skin, hair, garments and held objects.

The fitted body locates regions that are almost certainly skin, hair or cloth. Those regions provide each class's
example colors and features, and graph cuts extend the classes to the discontinuities in appearance and depth.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.avatar.parts import CLOTHES, SKIN, Part, is_part_in
from splatwear.body.model import BodyModel, PosedBody
from splatwear.geometry.knn import PointIndex
from splatwear.reconstruction.segmentation.garments import label_garments
from splatwear.reconstruction.segmentation.hair import segment_hair
from splatwear.reconstruction.segmentation.held_objects import segment_held_objects
from splatwear.reconstruction.segmentation.parser_classes import Category
from splatwear.reconstruction.segmentation.scan_context import ScanContext
from splatwear.reconstruction.segmentation.skin import label_skin_parts, segment_skin
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.utils.errors import SplatwearError

_MAX_ISLAND_SQUARE_METERS = 0.012
_MAX_SHADOW_SQUARE_METERS = 0.0005
_MIN_VOTE_SUM = 0.1
# Indexed by `Category`. The face stands for all skin.
_CATEGORY_PARTS = torch.tensor([Part.FACE, Part.HAIR, Part.UPPER_GARMENT, Part.LOWER_GARMENT, Part.SHOES, Part.OBJECT])


def label_parts(
    model: BodyModel, body: PosedBody, samples: SurfaceSamples, features: Float[Tensor, "n channels"] | None = None
) -> Int[Tensor, " n"]:
    """Return the `Part` of each sample.

    Args:
        model: The body model of `body`.
        body: The fitted body, in the world frame.
        samples: The scan's surface, in the world frame, at a spacing of 5 to 15 mm.
        features: A unit feature vector per sample. Without them, only colors and geometry are used.
    """
    context = ScanContext(model, body, samples, features)
    is_skin = segment_skin(context)
    is_hair = segment_hair(context, ~is_skin)
    is_object = segment_held_objects(context, ~is_skin & ~is_hair)
    parts = label_garments(context, ~is_skin & ~is_hair & ~is_object)
    parts = parts.masked_fill(is_hair, Part.HAIR).masked_fill(is_object, Part.OBJECT).masked_fill(is_skin, Part.FACE)
    parts = _absorb_islands(context, parts)
    is_skin = is_part_in(parts, *SKIN)
    return torch.where(is_skin, label_skin_parts(context, is_skin), parts)


def _absorb_islands(context: ScanContext, parts: Int[Tensor, " n"]) -> Int[Tensor, " n"]:
    """Give patches that are too small for a garment, such as a watch or a logo, the nearest other label."""
    graph, points = context.graph, context.samples.points
    is_island = torch.zeros(len(parts), dtype=torch.bool)
    for part in CLOTHES:
        areas = graph.measure_components(graph.label_components(parts == part))
        is_island |= (parts == part) & (areas < _MAX_ISLAND_SQUARE_METERS)
    # Shadows in an ear or a nostril have the color of hair.
    is_hair = parts == Part.HAIR
    is_island |= is_hair & (graph.measure_components(graph.label_components(is_hair)) < _MAX_SHADOW_SQUARE_METERS)
    nearest = PointIndex(points[~is_island]).query_nearest(points[is_island])[1]
    new_parts = parts.masked_scatter(is_island, parts[~is_island][nearest])
    # The straps of a sandal are separate patches too.
    is_strap = (parts == Part.SHOES) & is_part_in(new_parts, *SKIN) & (context.regions.feet > 0.3)
    return new_parts.masked_fill(is_strap, Part.SHOES)


def label_parts_by_votes(
    model: BodyModel, body: PosedBody, samples: SurfaceSamples, votes: Float[Tensor, "n categories"]
) -> Int[Tensor, " n"]:
    """Return the `Part` of each sample from a parser's `votes` per `Category`. The rest is as in `label_parts`."""
    context = ScanContext(model, body, samples)
    # Samples that no view shows, or for which the parser has no class, take the votes of the nearest that have some.
    has_votes = votes.sum(1) > _MIN_VOTE_SUM
    if not has_votes.any():
        raise SplatwearError("The parser finds no person in renders of the scan. Omit --parser or pass another one.")
    votes = votes[has_votes][PointIndex(samples.points[has_votes]).query_nearest(samples.points)[1]]
    # One cut per category, on the samples that are still unlabeled, smooths the votes.
    categories = torch.full((len(votes),), len(Category) - 1)
    for category in list(Category)[:-1]:
        margins = votes[:, category] - votes[:, category + 1 :].amax(1)
        categories[context.graph.solve_cut(margins, categories > category)] = category
    is_skin = categories == Category.SKIN
    return torch.where(is_skin, label_skin_parts(context, is_skin), _CATEGORY_PARTS[categories])
