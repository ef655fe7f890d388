"""Continue a garment's pattern across a hole, by quilting tiles of the same garment (Efros and Freeman, 2001)."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.geometry.knn import PointIndex, average_neighbors
from splatwear.geometry.sampling import subsample_points

_TILE_SPACING_METERS = 0.03
# Tiles are compared on a square grid of probes, which is wider than a tile and so overlaps its neighbors.
_PROBE_HALF_WIDTH_METERS = 0.027
_PROBES_PER_SIDE = 15
_MAX_PROBE_DISTANCE_METERS = 0.01
_CANDIDATE_SPACING_METERS = 0.008
_MAX_CANDIDATES = 600
_BLEND_WIDTH_METERS = 0.002
# These add to a tile's mean squared color difference: per fraction of its probes that miss the usable surface, and per
# meter between its source and its target.
_MISSING_PROBE_COST = 0.05
_DISTANCE_COST = 0.001
# A candidate's difference from the median candidate is also a cost, which keeps logos and buttons from spreading. It
# counts once more for each such distance between the tile and the edge of the hole.
_ATYPICAL_DEPTH_METERS = 0.005

_TONE_SPACING_METERS = 0.008
_TONE_NEIGHBOR_COUNT = 24
_TONE_RANGE_METERS = 0.08
_MAX_TONE_GAIN = 1.4


class OrientedPoints(NamedTuple):
    """Surface `points` in meters, with unit `normals`, and unit `axes` along which the pattern's columns run."""

    points: Float[Tensor, "n 3"]
    normals: Float[Tensor, "n 3"]
    axes: Float[Tensor, "n 3"]

    def select(self, index: Tensor) -> Self:
        """Return the points that `index`, a mask or a tensor of indices, selects."""
        return type(self)(*(tensor[index] for tensor in self))

    def compute_frames(self) -> Float[Tensor, "n 3 3"]:
        """Return rotations whose rows are a tangent across the axis, a tangent along it, and the normal."""
        across = F.normalize(torch.linalg.cross(self.axes, self.normals))
        return torch.stack([across, torch.linalg.cross(self.normals, across), self.normals], 1)


def synthesize_colors(
    source: OrientedPoints, colors: Float[Tensor, "n 3"], is_usable: Bool[Tensor, " n"], target: OrientedPoints
) -> Float[Tensor, "m 3"]:
    """Return colors for `target` that continue the pattern of `source`.

    Tiles are filled from the edge of a hole inward. Each copies the region of `source` that best matches what already
    surrounds it.

    Args:
        source: The visible surface of one part, which must not be empty.
        colors: Its colors.
        is_usable: A mask of the points of `source` that may be copied. The others are only matched.
        target: The hidden surface of the same part.
    """
    source_index = PointIndex(source.points)
    usable = is_usable.nonzero()[:, 0] if is_usable.any() else torch.arange(len(colors))
    usable_index, usable_colors = PointIndex(source.points[usable]), colors[usable]
    # Gaussians are denser on a print than on plain cloth, but the candidates must be uniform.
    uniform = usable[subsample_points(source.points[usable], _CANDIDATE_SPACING_METERS)]
    shuffled = torch.randperm(len(uniform), generator=torch.Generator().manual_seed(0))
    candidates = source.select(uniform[shuffled[:_MAX_CANDIDATES]])
    candidate_frames = candidates.compute_frames()
    distances, indices = _probe_surface(usable_index, candidates.points, candidate_frames)
    candidate_colors = usable_colors[indices]
    statistics = torch.cat([candidate_colors.mean(1), candidate_colors.std(1)], 1)
    base_costs = _MISSING_PROBE_COST * (distances > _MAX_PROBE_DISTANCE_METERS).float().mean(1)
    atypical_costs = (statistics - statistics.median(0).values).square().sum(1) / 3

    tiles = target.select(subsample_points(target.points, _TILE_SPACING_METERS))
    depths, order = source_index.query_nearest(tiles.points)[0].sort()
    tiles = tiles.select(order)
    tile_frames = tiles.compute_frames()
    distances, probes = _probe_surface(PointIndex(torch.cat([source.points, target.points])), tiles.points, tile_frames)
    is_on_surface = distances < _MAX_PROBE_DISTANCE_METERS
    tile_distances, point_tiles = PointIndex(tiles.points).query_knn(target.points, 2)

    def copy_colors(points: Float[Tensor, "k 3"], tile: Tensor | int, choice: Tensor) -> Float[Tensor, "k 3"]:
        offsets = (tile_frames[tile] @ (points - tiles.points[tile])[..., None])[..., :2, :]
        positions = candidates.points[choice] + (offsets * candidate_frames[choice][..., :2, :]).sum(-2)
        distances, neighbors = usable_index.query_knn(positions, 3)
        return average_neighbors(usable_colors, neighbors, 1 / (distances.square() - distances[:, :1].square() + 1e-6))

    known_colors = torch.cat([colors, torch.zeros_like(target.points)])
    is_known = torch.arange(len(known_colors)) < len(colors)
    choices = torch.zeros(len(tiles.points), dtype=torch.int64)
    channels, squares = candidate_colors.mT.contiguous(), candidate_colors.square().sum(2)
    for tile, tile_probes in enumerate(probes):
        weights = F.normalize((is_known[tile_probes] & is_on_surface[tile]).float(), p=1, dim=0)
        errors = _compare_tiles(channels, squares, known_colors[tile_probes], weights)
        errors += _DISTANCE_COST * (candidates.points - tiles.points[tile]).norm(dim=1)
        errors += atypical_costs * (1 + depths[tile] / _ATYPICAL_DEPTH_METERS)
        choices[tile] = (errors + base_costs).argmin()
        members = (point_tiles[:, 0] == tile).nonzero()[:, 0]
        known_colors[len(colors) + members] = copy_colors(target.points[members], tile, choices[tile])
        is_known[len(colors) + members] = True

    second_colors = copy_colors(target.points, point_tiles[:, -1], choices[point_tiles[:, -1]])
    second_weights = ((tile_distances[:, :1] - tile_distances[:, -1:]) / _BLEND_WIDTH_METERS).sigmoid()
    return known_colors[len(colors) :].lerp(second_colors, second_weights)


def _compare_tiles(
    candidates: Float[Tensor, "c 3 probes"],
    squares: Float[Tensor, "c probes"],
    expected: Float[Tensor, "probes 3"],
    weights: Float[Tensor, " probes"],
) -> Float[Tensor, " c"]:
    """Return each candidate's squared difference from `expected` in mean, in contrast and in pattern.

    The plain squared difference would favor blank candidates wherever a fine pattern has no exact match.

    Args:
        candidates: The colors of each candidate tile.
        squares: Their squared norms.
        expected: The colors around the target tile.
        weights: The weight of each probe. They sum to 1, or to 0 if no color is known.
    """
    means, expected_mean = candidates @ weights, weights @ expected
    details = expected - expected_mean
    contrasts = (squares @ weights - means.square().sum(1)).clamp_min(1e-8).sqrt()
    expected_contrast = (weights @ details.square()).sum().clamp_min(1e-8).sqrt()
    correlations = candidates.flatten(1) @ (details.T * weights).flatten() / (contrasts * expected_contrast)
    mean_errors = (means - expected_mean).square().sum(1)
    return (mean_errors + (contrasts - expected_contrast).square() + expected_contrast**2 * (1 - correlations)) / 3


def match_border_tone(
    source_points: Float[Tensor, "n 3"],
    source_colors: Float[Tensor, "n 3"],
    points: Float[Tensor, "m 3"],
    colors: Float[Tensor, "m 3"],
) -> Float[Tensor, "m 3"]:
    """Return the `colors` of a patch at `points`, scaled smoothly to meet the source without a step in tone."""
    nodes = points[subsample_points(points, _TONE_SPACING_METERS)]
    source_distances, source_neighbors = PointIndex(source_points).query_knn(nodes, _TONE_NEIGHBOR_COUNT)
    is_border = source_distances[:, 0] < _TONE_SPACING_METERS
    if not is_border.any():
        return colors
    border = nodes[is_border]
    border_colors = colors[PointIndex(points).query_knn(border, _TONE_NEIGHBOR_COUNT)[1]].mean(1)
    gains = source_colors[source_neighbors[is_border]].median(1).values / border_colors.clamp_min(0.01)
    distances, neighbors = PointIndex(border).query_knn(points, _TONE_NEIGHBOR_COUNT)
    gains = gains.clamp(1 / _MAX_TONE_GAIN, _MAX_TONE_GAIN)
    gains = average_neighbors(gains, neighbors, 1 / (distances + _TONE_SPACING_METERS).square())
    return (colors * gains ** (-distances[:, :1] / _TONE_RANGE_METERS).exp()).clamp_max(1)


def _probe_surface(
    index: PointIndex, centers: Float[Tensor, "t 3"], frames: Float[Tensor, "t 3 3"]
) -> tuple[Float[Tensor, "t probes"], Tensor]:
    """Return the distance and index of the point nearest to each probe, in the tangent plane at each of `centers`."""
    steps = torch.linspace(-_PROBE_HALF_WIDTH_METERS, _PROBE_HALF_WIDTH_METERS, _PROBES_PER_SIDE)
    probes = centers[:, None] + torch.cartesian_prod(steps, steps) @ frames[:, :2]
    distances, indices = index.query_nearest(probes.flatten(0, 1))
    return distances.view(len(centers), -1), indices.view(len(centers), -1)
