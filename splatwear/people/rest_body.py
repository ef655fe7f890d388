"""A synthetic subject's unclothed body in the rest pose, to which garments and hair are fitted."""

from dataclasses import replace
from functools import cache, cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT_NAMES, get_subtree
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.procedural import interpolate_knots
from splatwear.people.patch import Patch

# From lowest to highest.
_HEIGHT_LANDMARK_JOINTS = ("left_ankle", "left_knee", "left_hip", "spine2", "spine3", "neck", "head")


def sum_joint_weights(weights: Float[Tensor, "n joints"], *roots: str) -> Float[Tensor, " n"]:
    """Sum skinning `weights` over the joints named in `roots` and their descendants."""
    return weights[:, get_subtree(*roots)].sum(1)


def compute_arm_weights(weights: Float[Tensor, "n joints"]) -> Float[Tensor, " n"]:
    """Sum skinning `weights` over both arms and hands."""
    return sum_joint_weights(weights, "left_shoulder", "right_shoulder")


@cache
def get_template_joints() -> dict[str, Float[Tensor, "3"]]:
    """Return the joint positions of the mean body shape by name, in template coordinates."""
    return dict(zip(JOINT_NAMES, load_body_model().template_joints, strict=True))


class RestBody:
    """The skin and the named joint positions of one body shape in the rest pose, in meters.

    Args:
        shape: Anny's shape coefficients.
    """

    def __init__(self, shape: Float[Tensor, " shapes"]) -> None:
        model = load_body_model()
        body = model(replace(model.create_neutral_parameters(), shape=shape))
        self.skin = Patch.from_body(body.mesh, model.template.vertices, model.weights)
        self.joints = dict(zip(JOINT_NAMES, body.joints, strict=True))

    def map_template_height(self, template_height: float) -> float:
        """Map `template_height` to the corresponding height on this body, clamped between the ankle and head joints."""
        template_joints = get_template_joints()
        knots = {float(template_joints[name][1]): float(self.joints[name][1]) for name in _HEIGHT_LANDMARK_JOINTS}
        return float(interpolate_knots(torch.tensor(template_height), knots))

    def select_region(self, vertex_mask: Bool[Tensor, " v"]) -> Mesh:
        """Return the skin faces whose three vertices are all in `vertex_mask`."""
        return self.skin.mesh.select_faces(vertex_mask[self.skin.faces].all(1))[0]

    @cached_property
    def torso_and_legs(self) -> Mesh:
        """The skin without the arms, head and feet."""
        is_between_ankles_and_neck = self.skin.template_points[:, 1].abs() < 0.7
        return self.select_region((compute_arm_weights(self.skin.weights) < 0.4) & is_between_ankles_and_neck)
