"""The retargeting energies other than contact. Each is a sum of squares, given by its residuals and their Jacobian."""

from typing import Protocol

import igl
import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array, diags_array, eye_array, kron
from torch import Tensor

from splatwear.editing.surface_layers import BodySurface
from splatwear.geometry.collision import VertexArray
from splatwear.geometry.mesh import Mesh

Residuals = Float[np.ndarray, " residuals"]
_MIN_AREA_RATIO = 0.3  # `AreaCollapseEnergy` is zero above this fraction of a face's rest area.
_AREA_RESIDUAL_SCALE = 0.3


class Energy(Protocol):
    """A least-squares term. Its `points` are all vertex positions in meters: the clothes first, then the body."""

    def linearize(self, points: VertexArray) -> csr_array:
        """Return the Jacobian of the residuals at `points`, with one column for each vertex coordinate."""

    def compute_residuals(self, points: VertexArray) -> Residuals:
        """Return the residuals at `points`. The energy is the sum of their squares."""


class SurfaceEnergy:
    """Penalizes differences in deformation between adjacent triangles: smooth stretching is cheap, creasing is not.

    A hinge is a pair of triangles with a common edge. The rest direction between its two opposite vertices is expressed
    in each triangle's frame, which consists of two edges and their cross product. The residual is the difference
    between the vectors that the two deformed frames give (Huang et al., cited in AvatarMix, Sec. 3.2).

    Args:
        rest: The undeformed clothes, in meters.
        stiffness: Weight of each vertex.
    """

    def __init__(self, rest: Mesh, stiffness: Float[Tensor, " v"]) -> None:
        self.hinges = _find_hinges(rest)
        edge, left, right = self._compute_hinge_edges(rest.vertices.double().numpy())
        direction = (right - left) / np.linalg.norm(right - left, axis=1, keepdims=True)
        frames = [np.stack([edge, side, np.cross(edge, side)], 2) for side in (left, right)]
        self._left_coordinates, self._right_coordinates = (
            np.linalg.solve(frame, direction[..., None]).transpose(1, 0, 2) for frame in frames
        )
        areas = sum(np.linalg.norm(frame[..., 2], axis=1) for frame in frames) / 2
        self.weights = areas * stiffness.numpy()[self.hinges].mean(1)

    def compute_residuals(self, points: VertexArray) -> Residuals:
        """Return three residuals for each hinge at `points`."""
        edge, *sides = self._compute_hinge_edges(points)
        left, right = (
            u * edge + v * side + w * np.cross(edge, side)
            for (u, v, w), side in zip((self._left_coordinates, self._right_coordinates), sides, strict=True)
        )
        return (np.sqrt(self.weights)[:, None] * (left - right)).ravel()

    def linearize(self, points: VertexArray) -> csr_array:
        """Return the Jacobian at `points`."""
        # The cross-product matrix of each edge vector.
        edge, left, right = (np.cross(np.eye(3), vectors[:, None]) for vectors in self._compute_hinge_edges(points))
        a, b = self._left_coordinates[..., None], self._right_coordinates[..., None]
        identity = np.eye(3)
        blocks = [
            (a[0] - b[0]) * identity - a[2] * left + b[2] * right,
            a[1] * identity + a[2] * edge,
            -b[1] * identity - b[2] * edge,
        ]
        weighted_blocks = np.stack([-sum(blocks), *blocks], 2) * np.sqrt(self.weights)[:, None, None, None]
        return _assemble_jacobian(weighted_blocks, self.hinges, points.size)

    def _compute_hinge_edges(self, points: VertexArray) -> Float[np.ndarray, "3 hinges 3"]:
        """Return the vectors from each hinge's first vertex to its other three."""
        return (points[self.hinges[:, 1:]] - points[self.hinges[:, :1]]).transpose(1, 0, 2)


class FitEnergy:
    """Attracts the cloth to the body by its signed distance.

    The body is approximated by its tangent plane under each sample, which `linearize` updates.

    Args:
        rest: The undeformed clothes, in meters.
        stiffness: Weight of each vertex.
        body: The target body.
        subdivisions: How many times each face is split into four to generate the samples.
        target_points: Vertex positions whose distances from the body are preserved. With `None`, only positive
            distances are penalized, so cloth is pulled in until it touches.
    """

    def __init__(
        self,
        rest: Mesh,
        stiffness: Float[Tensor, " v"],
        body: BodySurface,
        subdivisions: int,
        target_points: VertexArray | None,
    ) -> None:
        self._body = body
        self._sampling_matrix = eye_array(len(rest.vertices), format="csr")
        faces = rest.faces.numpy()
        for _ in range(subdivisions):
            upsampling, faces = igl.upsample_matrix(faces, self._sampling_matrix.shape[0])
            self._sampling_matrix = upsampling @ self._sampling_matrix
        subdivided = Mesh(torch.from_numpy(self._sampling_matrix @ rest.vertices.numpy()), torch.from_numpy(faces))
        # A sample's weight is the area of its adjacent subdivided faces, so a face's samples sum to 3 times its area.
        areas = compute_vertex_areas(subdivided)
        self._sqrt_weights = np.sqrt(3 * areas.numpy() * (self._sampling_matrix @ stiffness.numpy()))
        self._target_heights = None
        if target_points is not None:
            self._update_tangent_planes(target_points)
            self._target_heights = self._compute_heights(target_points)

    def compute_residuals(self, points: VertexArray) -> Residuals:
        """Return one residual for each sample at `points`, relative to the current tangent planes."""
        heights = self._compute_heights(points)
        errors = heights.clip(0) if self._target_heights is None else heights - self._target_heights
        return self._sqrt_weights * errors

    def linearize(self, points: VertexArray) -> csr_array:
        """Update the tangent planes, and return the Jacobian at `points`."""
        self._update_tangent_planes(points)
        sqrt_weights = self._sqrt_weights * (self._compute_heights(points) > 0 if self._target_heights is None else 1)
        blocks = (sqrt_weights[:, None] * self._plane_normals)[:, None, None]
        sample_jacobian = _assemble_jacobian(blocks, np.arange(len(sqrt_weights))[:, None], blocks.size)
        jacobian = sample_jacobian @ kron(self._sampling_matrix, eye_array(3))
        jacobian.resize(len(sqrt_weights), points.size)
        return jacobian

    def _update_tangent_planes(self, points: VertexArray) -> None:
        projection = self._body.project_points(torch.from_numpy(self._compute_samples(points)).float())
        self._plane_points = projection.points.double().numpy()
        self._plane_normals = projection.normals.double().numpy()

    def _compute_samples(self, points: VertexArray) -> Float[np.ndarray, "samples 3"]:
        return self._sampling_matrix @ points[: self._sampling_matrix.shape[1]]

    def _compute_heights(self, points: VertexArray) -> Float[np.ndarray, " samples"]:
        return ((self._compute_samples(points) - self._plane_points) * self._plane_normals).sum(1)


class DrapeDirectionEnergy:
    """Preserves the direction in which loose cloth hangs, so that a skirt follows the hips and not the nearest leg.

    Args:
        rest: The undeformed clothes, in meters, with Y up.
        stiffness: Weight of each vertex. A face uses the minimum over its vertices.
    """

    def __init__(self, rest: Mesh, stiffness: Float[Tensor, " v"]) -> None:
        normals = rest.compute_face_normals()
        tangent_up = torch.tensor([0.0, 1.0, 0.0]) - normals[:, 1:2] * normals
        area_gradients = _compute_area_gradients(rest.get_triangles(), normals)
        # The derivative of each barycentric coordinate along `tangent_up`.
        derivatives = (area_gradients * tangent_up[:, None]).sum(2) / rest.compute_areas()[:, None]
        directions = torch.nn.functional.normalize(tangent_up)
        orthogonal_projectors = torch.eye(3) - directions[:, :, None] * directions[:, None]
        sqrt_weights = (rest.compute_areas() * stiffness[rest.faces].amin(1)).sqrt()
        blocks = sqrt_weights[:, None, None, None] * orthogonal_projectors[:, :, None] * derivatives[:, None, :, None]
        self._blocks = blocks.double().numpy()
        self._faces = rest.faces.numpy()

    def compute_residuals(self, points: VertexArray) -> Residuals:
        """Return three residuals for each face at `points`."""
        return np.einsum("frcx,fcx->fr", self._blocks, points[self._faces]).ravel()

    def linearize(self, points: VertexArray) -> csr_array:
        """Return the Jacobian, which depends only on the size of `points`."""
        return _assemble_jacobian(self._blocks, self._faces, points.size)


class AreaCollapseEnergy:
    """Penalizes faces that lose most of their area, projected along their normal in `rest`, and forbids flips."""

    def __init__(self, rest: Mesh) -> None:
        self._faces = rest.faces
        self._normals_over_areas = (rest.compute_face_normals() / rest.compute_areas()[:, None]).double()

    def compute_residuals(self, points: VertexArray) -> Residuals:
        """Return one residual for each face at `points`. It is infinite for a flipped face."""
        area_ratios = self._compute_area_ratios(points)
        return np.where(area_ratios > 0, _AREA_RESIDUAL_SCALE * (_MIN_AREA_RATIO - area_ratios).clip(0), np.inf)

    def linearize(self, points: VertexArray) -> csr_array:
        """Return the Jacobian at `points`."""
        gradients = _compute_area_gradients(torch.from_numpy(points)[self._faces], self._normals_over_areas).numpy()
        is_active = self._compute_area_ratios(points) < _MIN_AREA_RATIO
        blocks = -_AREA_RESIDUAL_SCALE * is_active[:, None, None, None] * gradients[:, None]
        return _assemble_jacobian(blocks, self._faces.numpy(), points.size)

    def _compute_area_ratios(self, points: VertexArray) -> Float[np.ndarray, " f"]:
        area_vectors = Mesh(torch.from_numpy(points), self._faces).compute_area_vectors()
        return (area_vectors * self._normals_over_areas).sum(1).numpy()


class SpringEnergy:
    """Attracts each vertex to its position in `target_points`, with a separate `stiffness` for each coordinate."""

    def __init__(self, target_points: VertexArray, stiffness: Float[np.ndarray, "v 3"]) -> None:
        self._target_points = target_points
        self._sqrt_weights = np.sqrt(stiffness).ravel()

    def compute_residuals(self, points: VertexArray) -> Residuals:
        """Return one residual for each coordinate of `points`."""
        return self._sqrt_weights * (points - self._target_points).ravel()

    def linearize(self, points: VertexArray) -> csr_array:
        """Return the Jacobian, which does not depend on `points`."""
        return diags_array(self._sqrt_weights, format="csr")


def compute_vertex_areas(mesh: Mesh) -> Float[Tensor, " v"]:
    """Return one third of the total area of the faces adjacent to each vertex of `mesh`, in square meters."""
    return mesh.faces.flatten().bincount(mesh.compute_areas().repeat_interleave(3) / 3, len(mesh.vertices))


def _compute_area_gradients(
    triangles: Float[Tensor, "f 3 3"], directions: Float[Tensor, "f 3"]
) -> Float[Tensor, "f 3 3"]:
    """Return the gradient of each triangle's area, projected along `directions`, with respect to each vertex."""
    return torch.linalg.cross(directions[:, None], triangles.roll(1, 1) - triangles.roll(-1, 1)) / 2


def _assemble_jacobian(
    blocks: Float[np.ndarray, "n rows corners 3"], vertex_indices: Int[np.ndarray, "n corners"], column_count: int
) -> csr_array:
    """Assemble a sparse Jacobian from the derivatives of each element's residuals with respect to its vertices."""
    columns = np.broadcast_to(3 * vertex_indices[:, None, :, None] + np.arange(3), blocks.shape)
    row_starts = np.arange(0, blocks.size + 1, 3 * vertex_indices.shape[1])
    return csr_array((blocks.ravel(), columns.ravel(), row_starts), shape=(len(row_starts) - 1, column_count))


def _find_hinges(mesh: Mesh) -> Int[np.ndarray, "hinges 4"]:
    """Return the two endpoints and the two opposite vertices of each edge between two faces."""
    edges, face_edges = mesh.compute_edges()
    edge_indices, order = face_edges.flatten().sort()
    shared = (edge_indices[:-1] == edge_indices[1:]).nonzero()[:, 0]
    opposite = mesh.faces.roll(-2, 1).flatten()[order]
    hinges = torch.cat([edges[edge_indices[shared]], opposite[shared, None], opposite[shared + 1, None]], 1)
    return hinges[hinges[:, 2] != hinges[:, 3]].numpy()
