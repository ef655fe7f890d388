"""A subset of a body model's vertices, with the analytic Jacobian that body fitting requires."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.body.model import BodyModel, BodyParameters, PosedBody
from splatwear.body.skeleton import JOINT_NAMES, PARENTS, get_subtree
from splatwear.geometry.mesh import Mesh

# Entry (i, j) is 1 if joint i is in the subtree of joint j, and 0 otherwise.
_SUBTREE_MATRIX = torch.stack(
    [torch.zeros(len(PARENTS)).index_fill(0, torch.tensor(get_subtree(name)), 1) for name in JOINT_NAMES], 1
)


class SparsePose(NamedTuple):
    """A posed `SparseBody`, in world coordinates.

    Args:
        parameters: The body parameters.
        body: The posed body, whose mesh has only the selected vertices and no faces.
        vertices: The positions of the selected vertices, in meters.
        normals: The template's vertex normals, transformed by `rotations` and normalized.
        rotations: The blend of the joint rotations at each vertex, which is not exactly orthonormal.
    """

    parameters: BodyParameters
    body: PosedBody
    vertices: Float[Tensor, "n 3"]
    normals: Float[Tensor, "n 3"]
    rotations: Float[Tensor, "n 3 3"]


class SparseBody:
    """The body model `model`, restricted to the vertices in `vertex_indices`."""

    def __init__(self, model: BodyModel, vertex_indices: Int[Tensor, " n"]) -> None:
        self.vertex_indices = vertex_indices
        self.model = replace(
            model,
            template=Mesh(model.template.vertices[vertex_indices], model.template.faces[:0]),
            shape_directions=model.shape_directions[:, vertex_indices],
            weights=model.weights[vertex_indices],
            pose_directions=None if model.pose_directions is None else model.pose_directions[:, vertex_indices],
        )
        self._rest_normals = model.template.compute_vertex_normals()[vertex_indices]
        self._subtree_weights = self.model.weights @ _SUBTREE_MATRIX
        self._shape_directions = self.model.shape_directions.permute(1, 2, 0).contiguous()

    def __call__(self, parameters: BodyParameters) -> SparsePose:
        """Shape and pose the selected vertices by `parameters`."""
        body = self.model(parameters)
        rotations = (self.model.weights @ body.posed_from_rest[:, :3, :3].flatten(1)).view(-1, 3, 3)
        normals = F.normalize((rotations * self._rest_normals[:, None]).sum(2))
        return SparsePose(parameters, body, body.mesh.vertices, normals, rotations)

    def compute_jacobian(self, posed: SparsePose, joint_count: int) -> Float[Tensor, "n 3 parameters"]:
        """Return the derivatives of the vertex positions at `posed`.

        The columns are the translation, the shape coefficients, and the rotation vectors of the first `joint_count`
        joints. The pose columns are approximate where a vertex is skinned to several joints, and ignore correctives.
        """
        vertex_count = len(posed.vertices)
        rotations = posed.body.posed_from_rest[:, :3, :3]
        parent_rotations = torch.cat([torch.eye(3)[None], rotations[list(PARENTS[1:])]])

        # A shape change moves each joint's center of rotation, which translates the joint's whole subtree.
        joint_directions = self.model.joint_directions.permute(1, 2, 0)
        joint_translations = _SUBTREE_MATRIX @ ((parent_rotations - rotations) @ joint_directions).flatten(1)
        vertex_translations = (self.model.weights @ joint_translations).view(vertex_count, 3, -1)
        shape_jacobian = posed.rotations @ self._shape_directions + vertex_translations

        # Each pose parameter rotates a joint's subtree about a world axis: axis x (vertex - joint).
        axes = (parent_rotations @ compute_left_jacobian(posed.parameters.pose))[:joint_count].mT
        axis_matrices = _build_skew_matrices(axes.flatten(0, 1))
        joint_terms = (axis_matrices @ posed.body.joints[:joint_count].repeat_interleave(3, 0)[..., None])[..., 0].T
        vertex_terms = (posed.vertices @ axis_matrices.permute(2, 1, 0).flatten(1)).view(vertex_count, 3, -1)
        pose_jacobian = vertex_terms - joint_terms
        pose_jacobian *= self._subtree_weights[:, None, :joint_count].repeat_interleave(3, 2)
        return torch.cat([torch.eye(3).expand(vertex_count, 3, 3), shape_jacobian, pose_jacobian], 2)


def _build_skew_matrices(vectors: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3 3"]:
    """Return the skew-symmetric matrix of the cross product with each of `vectors`."""
    return torch.linalg.cross(torch.eye(3)[None], vectors[:, None])


def compute_left_jacobian(rotation_vectors: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3 3"]:
    """Return the left Jacobian of SO(3), which maps a change of a rotation vector to the rotation that it adds."""
    angles = rotation_vectors.norm(dim=1).clamp_min(0.03)[:, None, None]
    skew = _build_skew_matrices(rotation_vectors)
    return torch.eye(3) + (1 - angles.cos()) / angles**2 * skew + (angles - angles.sin()) / angles**3 * skew @ skew
