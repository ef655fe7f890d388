"""Distinguish a skirt or coat that spans the legs from trouser legs that touch each other."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.body.model import PosedBody
from splatwear.body.skeleton import JOINT, SIDES

_SECTION_COUNT = 32  # From the hips to the ankles.
# Below the crotch, trouser legs can be flat across by chance, so several sections must span them.
_FIRST_SECTION_BELOW_CROTCH = 8
# In a spanning section, the cloth between the legs protrudes at least this fraction as far as the cloth over them.
_MIN_PROTRUSION_RATIO = 0.75
_MIN_SPANNING_SECTIONS = 3


def find_skirt(
    body: PosedBody, points: Float[Tensor, "n 3"], is_leg_cloth: Bool[Tensor, " n"], between_legs: Int[Tensor, " m"]
) -> Bool[Tensor, " n"]:
    """Return a mask of the cloth that spans both legs, which for trousers ends at the crotch.

    Where trouser legs touch, the surface between them is a deep groove. A skirt has none, in front or behind.

    Args:
        body: The fitted body.
        points: Points on the scan, in the frame of `body`.
        is_leg_cloth: A mask of the garment points that are nearest to a leg.
        between_legs: The indices of those of them at which the left leg's cloth meets the right leg's.
    """
    left, right = (body.joints[[JOINT[f"{side}_{joint}"] for joint in ("hip", "knee", "ankle")]] for side in SIDES)
    left, right = (
        F.interpolate(leg.T[None], _SECTION_COUNT, mode="linear", align_corners=True)[0].T for leg in (left, right)
    )
    centers = (left + right) / 2
    forward = F.normalize(torch.linalg.cross(torch.gradient(centers, dim=0)[0], right - left))
    sections = torch.cdist(points, centers).argmin(1)
    protrusions = ((points - centers[sections]) * forward[sections]).sum(1)
    # One bin for the front of each section, and one for its back.
    bins = 2 * sections + (protrusions > 0)

    def compute_max_protrusions(index: Tensor) -> Float[Tensor, " bins"]:
        return torch.zeros(2 * _SECTION_COUNT).scatter_reduce(0, bins[index], protrusions[index].abs(), "amax")

    is_spanning = compute_max_protrusions(between_legs) > _MIN_PROTRUSION_RATIO * compute_max_protrusions(is_leg_cloth)
    is_spanning = is_spanning.view(-1, 2)
    # An open coat spans the legs only behind.
    skirt_sections = is_spanning.any(1).nonzero()[:, 0]
    if (skirt_sections >= _FIRST_SECTION_BELOW_CROTCH).sum() >= _MIN_SPANNING_SECTIONS:
        return is_leg_cloth & (sections <= skirt_sections.max() + 1)
    seat_sections = is_spanning[:_FIRST_SECTION_BELOW_CROTCH].all(1).nonzero()[:, 0]
    return is_leg_cloth & (sections <= max(seat_sections.tolist(), default=0))
