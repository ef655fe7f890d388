"""Mesh self-intersection tests, and the barrier and continuous collision detection of IPC."""

import igl.predicates
import ipctk
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse import csc_matrix
from torch import Tensor

from splatwear.geometry.mesh import Mesh

VertexArray = Float[np.ndarray, "v 3"]  # Vertex positions in meters, as float64.


def find_intersecting_faces(mesh: Mesh) -> Int[Tensor, "pairs 2"]:
    """Return the index pairs of the faces of `mesh` that intersect each other, using exact predicates."""
    if len(mesh.faces) < 2:
        return mesh.faces.new_zeros(0, 2)
    pairs = igl.predicates.find_self_intersections(mesh.vertices.double().numpy(), mesh.faces.contiguous().numpy())[1]
    return torch.from_numpy(pairs).long().view(-1, 2)


class CollisionBarrier:
    """The Incremental Potential Contact (IPC) barrier between the faces of one mesh.

    Args:
        mesh: The rest positions and faces of the deformable surface, followed by those of the obstacles.
        first_obstacle: Index of the first obstacle vertex. Collisions between obstacles are ignored.
        activation_distance: The barrier is zero beyond this distance, in meters.
        stiffness: Scale factor of the barrier energy.
    """

    def __init__(self, mesh: Mesh, first_obstacle: int, activation_distance: float, stiffness: float = 1.0) -> None:
        ipctk.set_num_threads(torch.get_num_threads())
        self._faces = mesh.faces
        self._first_obstacle = first_obstacle
        self._activation_distance = activation_distance
        faces = mesh.faces.int().numpy()
        self._mesh = ipctk.CollisionMesh(mesh.vertices.double().numpy(), ipctk.edges(faces), faces)
        self._mesh.can_collide = ipctk.make_static_obstacle_filter(first_obstacle)
        self._barrier = ipctk.BarrierPotential(activation_distance, stiffness)

    def find_contact_vertices(self, points: VertexArray, max_distance: float) -> Bool[Tensor, " v"]:
        """Return a vertex mask of the primitives that intersect or are within `max_distance` meters at `points`."""
        in_contact = torch.zeros(len(points), dtype=torch.bool)
        pair_vertices = self._faces[find_intersecting_faces(Mesh(torch.from_numpy(points), self._faces))].flatten(1)
        in_contact[pair_vertices[(pair_vertices < self._first_obstacle).any(1)]] = True
        collisions = self._find_collisions(points, max_distance)
        edges, faces = self._mesh.edges, self._mesh.faces
        vertex_ids = (collisions[index].vertex_ids(edges, faces) for index in range(len(collisions)))
        in_contact[[vertex for vertices in vertex_ids for vertex in vertices if vertex >= 0]] = True
        return in_contact

    def compute_energy(self, points: VertexArray) -> float:
        """Return the barrier energy at the vertex positions `points`."""
        return float(self._barrier(self._find_collisions(points, self._activation_distance), self._mesh, points))

    def compute_derivatives(self, points: VertexArray) -> tuple[Float[np.ndarray, " unknowns"], csc_matrix]:
        """Return the flattened gradient at `points`, and the Hessian projected to be positive semi-definite."""
        state = (self._find_collisions(points, self._activation_distance), self._mesh, points)
        return self._barrier.gradient(*state).ravel(), self._barrier.hessian(*state, ipctk.PSDProjectionMethod.CLAMP)

    def compute_max_step(self, start: VertexArray, end: VertexArray) -> float:
        """Return the fraction of the linear motion from `start` to `end` that is collision-free."""
        return float(
            ipctk.compute_collision_free_stepsize(self._mesh, start, end, narrow_phase_ccd=ipctk.AdditiveCCD())
        )

    def _find_collisions(self, points: VertexArray, max_distance: float) -> ipctk.NormalCollisions:
        collisions = ipctk.NormalCollisions()
        collisions.build(self._mesh, points, max_distance)
        return collisions
