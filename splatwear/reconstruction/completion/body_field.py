"""The shape under the clothes that guides a completion: the fitted body, with hands that agree with the scan's."""

from itertools import compress, product
from typing import NamedTuple

import igl
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.body.model import BodyModel, PosedBody
from splatwear.body.skeleton import FINGERS, JOINT, SIDES, get_subtree
from splatwear.geometry.knn import compute_nearest_distance
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.sampling import sample_mesh_evenly

# A hand is rebuilt from the body model if the scan shows less than this fraction of its area.
_MIN_VISIBLE_HAND_FRACTION = 0.25
# An arm that ends farther than this from the fitted wrist has no hand.
_MAX_WRIST_GAP_METERS = 0.12
_HAND_RADIUS_METERS = 0.2
_FINGER_RADIUS_METERS = 0.008
_FINGER_SAMPLE_SPACING_METERS = 0.003
_RETRACTED_FINGER_SCALE = 0.15
_BARE_BAND_METERS = 0.012


class Hands(NamedTuple):
    """How each hand is completed.

    Args:
        is_rebuilt: For the left and the right hand, whether too little of it was seen to keep any.
        face_masks: For each, a mask of the scan's faces beyond the wrist.
    """

    is_rebuilt: Bool[Tensor, "2"]
    face_masks: Bool[Tensor, "2 f"]


def find_hands(model: BodyModel, body: PosedBody, scan: Mesh, is_kept: Bool[Tensor, " f"]) -> Hands:
    """Locate the hands of `body` among the faces of `scan` in `is_kept`, in a pose in which no limbs touch."""
    centers, areas = scan.compute_face_centers(), scan.compute_areas()
    is_rebuilt, face_masks = [], []
    for side in SIDES:
        wrist, knuckle = body.joints[[JOINT[f"{side}_wrist"], JOINT[f"{side}_middle1"]]]
        is_hand = ((centers - wrist) @ (knuckle - wrist) > 0) & ((centers - knuckle).norm(dim=1) < _HAND_RADIUS_METERS)
        hand_area = body.mesh.compute_areas()[_select_hand_vertices(model, side)[body.mesh.faces].all(1)].sum()
        has_forearm = ((centers[is_kept] - wrist).norm(dim=1) < _MAX_WRIST_GAP_METERS).any()
        is_rebuilt.append(has_forearm & (areas[is_hand & is_kept].sum() < _MIN_VISIBLE_HAND_FRACTION * hand_area))
        face_masks.append(is_hand)
    return Hands(torch.stack(is_rebuilt), torch.stack(face_masks))


def _select_hand_vertices(model: BodyModel, side: str) -> Bool[Tensor, " v"]:
    return model.weights[:, get_subtree(f"{side}_wrist")].sum(1) > 0.5


class BodyField:
    """The signed distance to a body whose hands are chosen per side.

    A hand that was hidden, as in a pocket, is the body model's. Otherwise, a fit that is off by one finger's width
    would add fingers, so the model's are retracted, and the visible skin is thickened inward instead.

    Args:
        model: The body model of `body`.
        body: The fitted body, in a pose in which no limbs touch.
        is_rebuilt: Whether the left and the right hand were hidden.
        scan: The cut scan in the same pose.
        is_hand_skin: A mask of its faces that show the skin of a hand.

    Attributes:
        hidden_points: Points on the hands that are rebuilt.
    """

    def __init__(
        self,
        model: BodyModel,
        body: PosedBody,
        is_rebuilt: Bool[Tensor, "2"],
        scan: Mesh,
        is_hand_skin: Bool[Tensor, " f"],
    ) -> None:
        vertices = body.mesh.vertices
        hand_masks = torch.stack([_select_hand_vertices(model, side) for side in SIDES])
        self._is_hand = hand_masks.any(0)
        for side, finger in product(compress(SIDES, ~is_rebuilt), FINGERS):
            root = f"{side}_{finger}1"
            retraction = (1 - _RETRACTED_FINGER_SCALE) * model.weights[:, get_subtree(root)].sum(1, keepdim=True)
            vertices = vertices.lerp(body.joints[JOINT[root]], retraction)
        self._mesh = body.mesh.replace_vertices(vertices)
        self.hidden_points = vertices[hand_masks[is_rebuilt].any(0)]
        samples = sample_mesh_evenly(scan, _FINGER_SAMPLE_SPACING_METERS, is_hand_skin)
        normals = scan.interpolate(scan.compute_vertex_normals(), samples)
        self._finger_centers = scan.interpolate_positions(samples) - _FINGER_RADIUS_METERS * normals

    def __call__(self, points: Float[Tensor, "n 3"]) -> tuple[Float[Tensor, " n"], Bool[Tensor, " n"]]:
        """Return each point's distance in meters, negative inside, and whether it is near skin that wears nothing."""
        arrays = points.double().numpy(), self._mesh.vertices.double().numpy(), self._mesh.faces.numpy()
        distances, faces, _, _ = map(
            torch.from_numpy, igl.signed_distance(*arrays, igl.SIGNED_DISTANCE_TYPE_PSEUDONORMAL)
        )
        finger_distances = (
            compute_nearest_distance(self._finger_centers, points, _HAND_RADIUS_METERS) - _FINGER_RADIUS_METERS
        )
        is_bare = self._is_hand[self._mesh.faces[faces]].all(1) | (finger_distances < distances)
        distances = distances.float().minimum(finger_distances)
        return distances, is_bare & (distances.abs() < _BARE_BAND_METERS)
