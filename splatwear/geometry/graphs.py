"""Minimum cuts, connected components, diffusion and inpainting on undirected graphs."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array, csr_array, diags_array, eye_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, maximum_flow
from scipy.sparse.linalg import splu
from torch import Tensor

_CAPACITY_SCALE = 50  # SciPy's `maximum_flow` requires integer capacities.


def solve_graph_cut(
    node_scores: Float[Tensor, " n"], edges: Int[Tensor, "e 2"], edge_weights: Float[Tensor, " e"]
) -> Bool[Tensor, " n"]:
    """Return a mask of the node set that maximizes its total score minus the weight of the edges that it cuts.

    Args:
        node_scores: The gain from selecting each node, which may be negative. Rounded to multiples of 0.02.
        edges: Pairs of node indices.
        edge_weights: The nonnegative cost of cutting each edge, rounded in the same way.
    """
    source, sink = len(node_scores), len(node_scores) + 1
    nodes = torch.arange(source)
    is_positive = node_scores > 0
    starts = torch.cat([edges[:, 0], edges[:, 1], torch.where(is_positive, source, nodes)])
    ends = torch.cat([edges[:, 1], edges[:, 0], torch.where(is_positive, nodes, sink)])
    capacities = (torch.cat([edge_weights, edge_weights, node_scores.abs()]) * _CAPACITY_SCALE).round().int()
    graph = coo_array((capacities.numpy(), (starts.int().numpy(), ends.int().numpy())), shape=(sink + 1,) * 2).tocsr()
    unsaturated = (graph - maximum_flow(graph, source, sink).flow) > 0
    is_reachable = np.zeros(sink + 1, bool)
    is_reachable[breadth_first_order(unsaturated, source, return_predecessors=False)] = True
    return torch.from_numpy(is_reachable[:source])


def label_connected_components(node_mask: Bool[Tensor, " n"], edges: Int[Tensor, "e 2"]) -> Int[Tensor, " n"]:
    """Return each node's component index, using the `edges` within `node_mask`. Other nodes are isolated."""
    inner_edges = edges[node_mask[edges].all(1)].numpy()
    graph = coo_array((np.ones(len(inner_edges), bool), inner_edges.T), shape=(len(node_mask),) * 2)
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def diffuse_values(
    values: Float[Tensor, "n c"], edges: Int[Tensor, "e 2"], iteration_count: int
) -> Float[Tensor, "n c"]:
    """Average each node's `values` with those of its neighbors along `edges`, `iteration_count` times."""
    adjacency = build_adjacency_matrix(edges, len(values)) + eye_array(len(values), dtype=np.float32)
    averaging_matrix = (adjacency / adjacency.sum(1)[:, None]).tocsr()
    result = values.numpy()
    for _ in range(iteration_count):
        result = averaging_matrix @ result
    return torch.from_numpy(result)


def inpaint_values(
    values: Float[Tensor, "n c"],
    confidence: Float[Tensor, " n"],
    edges: Int[Tensor, "e 2"],
    edge_weights: Float[Tensor, " e"] | None = None,
) -> Float[Tensor, "n c"]:
    """Return the node values that minimize the squared differences along `edges` plus the squared error to `values`.

    Args:
        values: The target value of each node.
        confidence: The weight of each node's error, relative to the weight of one edge. Each connected component needs
            at least one positive weight.
        edges: Pairs of node indices.
        edge_weights: The nonnegative weight of each edge. The default is 1.
    """
    adjacency = build_adjacency_matrix(edges, len(values), edge_weights).astype(np.float64)
    weights = confidence.double().numpy()
    system = (diags_array(adjacency.sum(1) + weights) - adjacency).tocsc()
    factorization = splu(system, "MMD_AT_PLUS_A", options={"SymmetricMode": True})
    return torch.from_numpy(factorization.solve(weights[:, None] * values.numpy())).float().contiguous()


def build_adjacency_matrix(
    edges: Int[Tensor, "e 2"], node_count: int, edge_weights: Float[Tensor, " e"] | None = None
) -> csr_array:
    """Return the symmetric matrix of the `edge_weights` (by default 1) of `edges` between `node_count` nodes."""
    directed_edges = torch.cat([edges, edges.flip(1)]).numpy()
    entries = (torch.ones(len(edges)) if edge_weights is None else edge_weights.float()).repeat(2).numpy()
    return coo_array((entries, directed_edges.T), shape=(node_count, node_count)).tocsr()
