"""Pose-dependent wrinkles and hem swing for synthetic subjects. They are procedural, and the same for every outfit."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.labelled_scan import LabelledScan
from splatwear.avatar.parts import Part, is_part_in
from splatwear.body.regions import compute_region_weights
from splatwear.body.rig import Rig
from splatwear.body.skeleton import JOINT, SIDES
from splatwear.geometry.procedural import compute_ramp, sample_value_noise
from splatwear.geometry.scan import Scan

# The distance within which each joint's rotation wrinkles the cloth.
_WRINKLE_RADII_METERS = {"spine2": 0.3} | {
    f"{side}_{joint}": radius
    for side in SIDES
    for joint, radius in {"shoulder": 0.26, "elbow": 0.16, "hip": 0.22, "knee": 0.2}.items()
}
_WRINKLE_WIDTH_METERS = 0.055
_WRINKLE_DEPTH_METERS = 0.005
_WRINKLE_SHADING_STRENGTH = 0.3
_HEM_SWING_METERS = 0.05


class ClothDeformation:
    """Displaces and shades a scan's garments as a function of the pose, without simulation.

    Args:
        labelled_scan: The subject, with its scan in the canonical pose of `rig`.
        rig: The subject's rig.
    """

    def __init__(self, labelled_scan: LabelledScan, rig: Rig) -> None:
        self._scan = labelled_scan.scan
        self._canonical_pose = rig.canonical.pose
        self._joint_indices = [JOINT[name] for name in _WRINKLE_RADII_METERS]
        points = self._scan.mesh.vertices
        joints = rig.compute_joints(self._canonical_pose, torch.zeros(3))

        is_garment_face = is_part_in(labelled_scan.face_parts, Part.UPPER_GARMENT, Part.LOWER_GARMENT)
        cloth_mask = torch.zeros(len(points))
        cloth_mask[self._scan.mesh.faces[is_garment_face]] = 1

        wrinkle_basis = []
        for joint, radius in zip(self._joint_indices, _WRINKLE_RADII_METERS.values(), strict=True):
            distances = (points - joints[joint]).norm(dim=1)
            # Wrinkles run across a limb, and diagonally across the torso.
            diagonal = points[:, 1] - 0.6 * points[:, 0].abs()
            wave = (torch.pi * (diagonal / _WRINKLE_WIDTH_METERS + 1.2 * sample_value_noise(points * 7, joint))).sin()
            wrinkle_basis.append(wave * compute_ramp(distances, radius, 0.4 * radius) * cloth_mask)
        self._wrinkle_basis = torch.stack(wrinkle_basis, 1)

        # Directions point away from the skeleton, not along the normals, so that overlapping layers move together.
        skeleton_points = labelled_scan.weights @ joints
        self._directions = F.normalize((points - skeleton_points) * torch.tensor([1, 0.3, 1]))

        regions = compute_region_weights(labelled_scan.weights)
        self._hem_weights = cloth_mask * (regions.torso + regions.left_leg + regions.right_leg)
        self._hem_weights *= compute_ramp((points[:, 1] - joints[JOINT["left_hip"], 1]).abs(), 0.35, 0.0)

    def __call__(self, pose: Float[Tensor, "joints 3"]) -> Scan:
        """Return the scan, still in the canonical pose, with the deformation for `pose` (rotation vectors)."""
        pose_offsets = pose - self._canonical_pose
        joint_gains = torch.tensor([3.0] + [1.0] * (len(self._joint_indices) - 1))
        coefficients = (2 * pose_offsets[self._joint_indices].sum(1) * joint_gains).tanh()
        wrinkles = (self._wrinkle_basis @ coefficients).tanh()[:, None]
        lean = pose_offsets[JOINT["spine2"]]
        swing = _HEM_SWING_METERS * self._hem_weights[:, None] * torch.stack([-lean[2], 0 * lean[1], lean[0]]) * 2
        vertices = self._scan.mesh.vertices + _WRINKLE_DEPTH_METERS * wrinkles * self._directions + swing
        colors = self._scan.vertex_colors * (1 + _WRINKLE_SHADING_STRENGTH * (wrinkles - wrinkles.abs() / 2))
        return replace(self._scan.replace_vertices(vertices), vertex_colors=colors.clamp(0, 1))
