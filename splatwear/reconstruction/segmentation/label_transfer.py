"""Move labels between dense surface samples and the coarser subset of them that is segmented."""

import torch
from jaxtyping import Int
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.sampling import subsample_points
from splatwear.reconstruction.segmentation.color_model import to_perceptual_color
from splatwear.reconstruction.surface_samples import SurfaceSamples

_NODE_SPACING_METERS = 0.006
_NEIGHBOR_COUNT = 10
# The differences at which a node's vote for a sample falls to 1/e.
_COLOR_SCALE = 4.0
_NORMAL_SCALE = 0.7


def select_nodes(samples: SurfaceSamples) -> SurfaceSamples:
    """Thin `samples` to `_NODE_SPACING_METERS`, separately for the visible surface and the layers under it."""
    layers = (samples.visible.nonzero()[:, 0], (~samples.visible).nonzero()[:, 0])
    indices = torch.cat([layer[subsample_points(samples.points[layer], _NODE_SPACING_METERS)] for layer in layers])
    nodes = samples.select(indices)
    return nodes._replace(spacings=nodes.spacings.clamp_min(_NODE_SPACING_METERS))


def transfer_labels(nodes: SurfaceSamples, parts: Int[Tensor, " nodes"], samples: SurfaceSamples) -> Int[Tensor, " n"]:
    """Return the `Part` of each of `samples` from the `parts` of `nodes`. Near a boundary, similar colors decide."""
    index = PointIndex(nodes.points)
    is_boundary_node = (parts[index.query_knn(nodes.points, _NEIGHBOR_COUNT)[1]] != parts[:, None]).any(1)
    nearest_nodes = index.query_nearest(samples.points)[1]
    is_boundary = is_boundary_node[nearest_nodes]
    boundary = samples.select(is_boundary)
    distances, neighbors = index.query_knn(boundary.points, _NEIGHBOR_COUNT)
    color_differences = to_perceptual_color(nodes.colors)[neighbors] - to_perceptual_color(boundary.colors)[:, None]
    costs = (
        (distances / nodes.spacings[neighbors]).square()
        + color_differences.norm(dim=2) / _COLOR_SCALE
        + (nodes.normals[neighbors] - boundary.normals[:, None]).square().sum(2) / _NORMAL_SCALE**2
        + (nodes.visible[neighbors] != boundary.visible[:, None])
    )
    votes = torch.zeros(len(neighbors), len(Part)).scatter_add(1, parts[neighbors], (-costs).softmax(1))
    return parts[nearest_nodes].masked_scatter(is_boundary, votes.argmax(1))
