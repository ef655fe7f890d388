"""Nearest-neighbor search and interpolation on point sets."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy.spatial import KDTree
from torch import Tensor


class PointIndex:
    """A k-d tree over fixed `points` of any dimension. Queries run on the CPU and are not differentiable."""

    def __init__(self, points: Float[Tensor, "m d"]) -> None:
        self._tree = KDTree(points.detach().cpu().numpy(), balanced_tree=False, compact_nodes=False)

    def query_knn(
        self, queries: Float[Tensor, "n d"], neighbor_count: int, max_distance: float = torch.inf
    ) -> tuple[Float[Tensor, "n k"], Int[Tensor, "n k"]]:
        """Return the distances and indices of each query's nearest points, nearest first.

        Args:
            queries: Points in the same space as the indexed points. The results are on their device.
            neighbor_count: The number of neighbors per query, which is capped at the number of indexed points.
            max_distance: The search radius. A missing neighbor has an infinite distance and an out-of-range index.
        """
        ranks = range(1, min(neighbor_count, self._tree.n) + 1)
        distances, indices = self._tree.query(
            queries.detach().cpu().numpy(), ranks, distance_upper_bound=max_distance, workers=torch.get_num_threads()
        )
        return torch.from_numpy(distances).to(queries), torch.from_numpy(indices).to(queries.device)

    def query_nearest(self, queries: Float[Tensor, "n d"]) -> tuple[Float[Tensor, " n"], Int[Tensor, " n"]]:
        """Return the distance and index of the nearest point to each of `queries`."""
        distances, indices = self.query_knn(queries, 1)
        return distances[:, 0], indices[:, 0]


def compute_nearest_distance(
    points: Float[Tensor, "m d"], queries: Float[Tensor, "n d"], max_distance: float = torch.inf
) -> Float[Tensor, " n"]:
    """Return the distance from each of `queries` to the nearest of `points`, or infinity beyond `max_distance`.

    A small `max_distance` makes the search much faster.
    """
    if len(points) == 0:
        return torch.full((len(queries),), torch.inf)
    return PointIndex(points).query_knn(queries, 1, max_distance)[0][:, 0]


def average_neighbors(
    values: Float[Tensor, "m c"], indices: Int[Tensor, "n k"], weights: Float[Tensor, "n k"]
) -> Float[Tensor, "n c"]:
    """Return the weighted mean of `values` over each row of `indices`. `weights` need not be normalized."""
    normalized_weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-30)
    return F.embedding_bag(indices, values.contiguous(), per_sample_weights=normalized_weights, mode="sum")


def append_scaled_normals(
    points: Float[Tensor, "n 3"], normals: Float[Tensor, "n 3"], normal_weight: float
) -> Float[Tensor, "n 6"]:
    """Concatenate `points` and unit `normals`, so that a neighbor search separates surfaces of opposite orientation.

    An angle of 60 degrees between two normals counts as a distance of `normal_weight` meters.
    """
    return torch.cat([points, normal_weight * normals], 1)
