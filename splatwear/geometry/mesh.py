"""Triangle meshes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import igl
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor


class SurfacePoints(NamedTuple):
    """Points on a mesh, each given by a face index and barycentric coordinates in that face."""

    faces: Int[Tensor, " n"]
    barycentric: Float[Tensor, "n 3"]


@dataclass(frozen=True, eq=False)
class Mesh:
    """A triangle mesh with `vertices` in meters and `faces` that wind counterclockwise when seen from outside."""

    vertices: Float[Tensor, "v 3"]
    faces: Int[Tensor, "f 3"]

    @classmethod
    def concatenate(cls, meshes: Sequence["Mesh"]) -> Self:
        """Combine `meshes` into one, preserving the order of their vertices and faces."""
        faces = []
        vertex_offset = 0
        for mesh in meshes:
            faces.append(mesh.faces + vertex_offset)
            vertex_offset += len(mesh.vertices)
        return cls(torch.cat([mesh.vertices for mesh in meshes]), torch.cat(faces))

    def replace_vertices(self, vertices: Float[Tensor, "v 3"]) -> Self:
        """Return a mesh with the same faces and new `vertices`."""
        return replace(self, vertices=vertices)

    def get_triangles(self) -> Float[Tensor, "f 3 3"]:
        """Return the vertex positions, indexed by face, corner and axis."""
        return self.vertices[self.faces]

    def compute_face_centers(self) -> Float[Tensor, "f 3"]:
        """Return each face's centroid."""
        return self.get_triangles().mean(1)

    def compute_area_vectors(self) -> Float[Tensor, "f 3"]:
        """Return each face's outward normal, scaled by its area in square meters."""
        a, b, c = self.get_triangles().unbind(1)
        return torch.linalg.cross(b - a, c - a) / 2

    def compute_areas(self) -> Float[Tensor, " f"]:
        """Return each face's area in square meters."""
        return self.compute_area_vectors().norm(dim=1)

    def compute_face_normals(self) -> Float[Tensor, "f 3"]:
        """Return each face's outward unit normal, or zero for a degenerate face."""
        return F.normalize(self.compute_area_vectors(), dim=1, eps=1e-20)

    def compute_vertex_normals(self) -> Float[Tensor, "v 3"]:
        """Return each vertex's area-weighted unit normal, or zero for an unreferenced vertex."""
        corner_vectors = self.compute_area_vectors().repeat_interleave(3, dim=0)
        sums = torch.zeros_like(self.vertices).index_add(0, self.faces.flatten(), corner_vectors)
        return F.normalize(sums, eps=1e-20)

    def compute_edges(self) -> tuple[Int[Tensor, "e 2"], Int[Tensor, "f 3"]]:
        """Return the unique edges as vertex pairs, and the index of the edge from each face corner to the next."""
        vertex_count = len(self.vertices)
        next_corners = self.faces.roll(-1, dims=1)
        keys = torch.minimum(self.faces, next_corners) * vertex_count + torch.maximum(self.faces, next_corners)
        unique_keys, face_edges = keys.unique(return_inverse=True)
        return torch.stack([unique_keys // vertex_count, unique_keys % vertex_count], 1), face_edges

    def select_faces(self, face_mask: Bool[Tensor, " f"]) -> tuple[Self, Int[Tensor, " kept"]]:
        """Return the submesh of the faces in `face_mask`, and the original index of each of its vertices."""
        vertex_indices, faces = self.faces[face_mask].unique(return_inverse=True)
        return replace(self, vertices=self.vertices[vertex_indices], faces=faces), vertex_indices

    def interpolate(self, values: Float[Tensor, "v c"], points: SurfacePoints) -> Float[Tensor, "n c"]:
        """Interpolate per-vertex `values` barycentrically at `points`."""
        return F.embedding_bag(self.faces[points.faces], values, per_sample_weights=points.barycentric, mode="sum")

    def interpolate_positions(self, points: SurfacePoints) -> Float[Tensor, "n 3"]:
        """Return the 3D positions of `points`."""
        return self.interpolate(self.vertices, points)

    def find_closest_points(self, queries: Float[Tensor, "n 3"]) -> SurfacePoints:
        """Return the closest surface point to each of `queries`. The mesh and `queries` must be on the CPU."""
        vertices, faces = self.vertices.detach().double().numpy(), self.faces.numpy()
        _, face_indices, positions = igl.point_mesh_squared_distance(queries.detach().double().numpy(), vertices, faces)
        corners = [vertices[faces[face_indices, corner]] for corner in range(3)]
        barycentric = torch.from_numpy(igl.barycentric_coordinates(positions, *corners)).float()
        # Barycentric coordinates are undefined in a degenerate face, so its centroid is used.
        barycentric = barycentric.nan_to_num(1 / 3, 1 / 3, 1 / 3).clamp(1e-9, 1)
        return SurfacePoints(torch.from_numpy(face_indices).long(), barycentric / barycentric.sum(1, keepdim=True))


def triangulate_polygons(polygons: Int[Tensor, "p sides"]) -> Int[Tensor, "f 3"]:
    """Split each of `polygons`, given by vertex indices, into a triangle fan around its first corner."""
    triangles = [(0, corner, corner + 1) for corner in range(1, polygons.shape[1] - 1)]
    return polygons[:, torch.tensor(triangles, dtype=torch.int64)].reshape(-1, 3)
