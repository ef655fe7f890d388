"""Attach each held object or bag rigidly to one joint."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from splatwear.body.model import PosedBody
from splatwear.body.skeleton import JOINT, SIDES
from splatwear.geometry.graphs import label_connected_components
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.mesh import Mesh

# An object is held if it comes this near to a knuckle. Otherwise it is worn, like a backpack.
_MAX_GRIP_DISTANCE_METERS = 0.09
_MAX_GAP_METERS = 0.02
_CARRYING_JOINTS = [JOINT[name] for name in ("pelvis", "spine2", "spine3")]


def find_object_joints(body: PosedBody, mesh: Mesh, is_object: Bool[Tensor, " v"]) -> Int[Tensor, " v"]:
    """Return the joint that carries each vertex of `mesh` in `is_object`, and -1 for the other vertices."""
    joints = torch.full((len(is_object),), -1)
    points = mesh.vertices[is_object]
    if len(points) == 0:
        return joints
    # Spatial neighbors also connect a bag to a strap that is a separate mesh.
    distances, neighbors = PointIndex(points).query_knn(points, 12)
    edges = torch.stack([neighbors[:, :1].expand_as(neighbors), neighbors], 2)[distances < _MAX_GAP_METERS]
    edges = torch.cat([is_object.nonzero()[:, 0][edges], mesh.compute_edges()[0]])
    components = label_connected_components(is_object, edges)
    knuckles = body.joints[[JOINT[f"{side}_middle1"] for side in SIDES]]
    for component in components[is_object].unique():
        points = mesh.vertices[components == component]
        distance, side = torch.cdist(knuckles, points).amin(1).min(0)
        nearest_joint = _CARRYING_JOINTS[(body.joints[_CARRYING_JOINTS] - points.mean(0)).norm(dim=1).argmin()]
        is_held = distance < _MAX_GRIP_DISTANCE_METERS
        joints[components == component] = JOINT[f"{SIDES[side]}_wrist"] if is_held else nearest_joint
    return joints
