"""The interface of all body models: a linear shape space, skinned to the common skeleton."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import igl
import roma
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.skeleton import JOINT_NAMES, PARENTS
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.skinning import pose_skeleton, skin_points, transform_points


@dataclass(frozen=True, eq=False)
class BodyParameters:
    """One person's body shape and pose. Both are specific to one body model.

    Args:
        model: The name of the body model, for `load_body_model`.
        shape: The coefficients of the model's shape directions. Those of adults are within about 3 of zero.
        pose: Each joint's rotation vector relative to its parent, in radians, in the world axes of the rest pose.
        translation: The world-space offset that is added after posing, in meters.
    """

    model: str
    shape: Float[Tensor, " shapes"]
    pose: Float[Tensor, "joints 3"]
    translation: Float[Tensor, "3"]


class PosedBody(NamedTuple):
    """A body's mesh and joint positions in world coordinates, and each joint's transform from the shaped rest pose."""

    mesh: Mesh
    joints: Float[Tensor, "joints 3"]
    posed_from_rest: Float[Tensor, "joints 4 4"]


@dataclass(frozen=True, eq=False)
class BodyModel:
    """A differentiable, stateless body model in meters, with Y up and the body facing +Z.

    Args:
        name: The identifier that `BodyParameters.model` refers to.
        source: The model's origin, for attribution.
        license: The model's license, for attribution.
        template: The mesh of the mean shape in the rest pose.
        template_joints: The joint positions of `template`.
        shape_names: The name of each shape coefficient.
        shape_directions: The vertex displacements per unit of each shape coefficient.
        joint_directions: The joint displacements per unit of each shape coefficient.
        weights: The skinning weights of each vertex.
        pose_directions: The corrective vertex displacements per entry of the non-root joints' rotation matrices, if
            the model has any.
    """

    name: str
    source: str
    license: str
    template: Mesh
    template_joints: Float[Tensor, "joints 3"]
    shape_names: tuple[str, ...]
    shape_directions: Float[Tensor, "shapes v 3"]
    joint_directions: Float[Tensor, "shapes joints 3"]
    weights: Float[Tensor, "v joints"]
    pose_directions: Float[Tensor, "entries v 3"] | None = None

    @cached_property
    def exterior_mask(self) -> Bool[Tensor, " v"]:
        """The vertices that a scanner can see, which excludes the inside of the mouth and the backs of the eyes."""
        vertices = self.template.vertices.double().numpy()
        normals = self.template.compute_vertex_normals().double().numpy()
        faces = self.template.faces.numpy()
        tree = igl.AABB()
        tree.init(vertices, faces)
        _, distances, _ = tree.intersect_ray_first(vertices, faces, vertices + 1e-4 * normals, normals)
        return ~(torch.from_numpy(distances) < 0.03)

    def create_neutral_parameters(self) -> BodyParameters:
        """Return the parameters of the mean shape in the rest pose."""
        return BodyParameters(
            self.name, torch.zeros(len(self.shape_names)), torch.zeros(len(JOINT_NAMES), 3), torch.zeros(3)
        )

    def __call__(self, parameters: BodyParameters) -> PosedBody:
        """Shape, pose and translate the template by `parameters`, which must belong to this model."""
        if parameters.model != self.name or len(parameters.shape) != len(self.shape_names):
            raise ValueError(
                f"parameters must have {len(self.shape_names)} shape values of {self.name}, "
                f"got {len(parameters.shape)} shape values of {parameters.model}."
            )
        with torch.autocast("cpu", enabled=False):
            vertices = self.template.vertices + torch.tensordot(parameters.shape, self.shape_directions, 1)
            joints = self.template_joints + torch.tensordot(parameters.shape, self.joint_directions, 1)
            if self.pose_directions is not None:
                pose_features = (roma.rotvec_to_rotmat(parameters.pose[1:]) - torch.eye(3)).flatten()
                vertices = vertices + torch.tensordot(pose_features, self.pose_directions, 1)
        padded_translation = torch.nn.functional.pad(parameters.translation[:, None], (3, 0, 0, 1))
        posed_from_rest = pose_skeleton(joints, PARENTS, parameters.pose) + padded_translation
        mesh = self.template.replace_vertices(skin_points(vertices, self.weights, posed_from_rest))
        return PosedBody(mesh, transform_points(joints, posed_from_rest), posed_from_rest)
