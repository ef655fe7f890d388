"""Compare completed scans with their ground truth: python -m benchmarks.completion_accuracy [SCAN...] [--synthetic N]

Each subject starts in a pose in which no limbs touch. It is posed so that they do, fused into one shell, imported, and
returned to its first pose. A SCAN must be in a T-pose or an A-pose, and is posed with the rig that its import gives it.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import roma
import torch
from jaxtyping import Float
from torch import Tensor

from benchmarks.import_accuracy import measure_psnr
from splatwear import Avatar
from splatwear.avatar.animation import Animator
from splatwear.avatar.labelled_scan import LabelledScan
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT, PARENTS
from splatwear.geometry.skinning import skin_points_rigidly, transform_points
from splatwear.people.dressing import built_in_person
from splatwear.people.poses import hard_pose
from splatwear.reconstruction.appearance.detail import Detail, get_detail
from splatwear.reconstruction.avatar_builder import build_avatar_from_source
from splatwear.reconstruction.sources import Source, read_source
from tests.fixtures.fused_scans import fuse_scan

_CONTACT_POSES = ("arms_down", "hand_on_hip", "arm_across", "hand_in_pocket", "arms_folded")
_ARM_JOINTS = [JOINT[f"{side}_{joint}"] for side in ("left", "right") for joint in ("shoulder", "elbow")]
_FIRST_SEED = 600


def measure_round_trip(subject: LabelledScan, pose_name: str) -> tuple[dict[str, float], Avatar]:
    """Return the errors of `subject` after the round trip through the contact pose `pose_name`, and its avatar."""
    model = load_body_model(subject.body.model)
    pose = subject.body.pose.clone()
    pose[_ARM_JOINTS] = hard_pose(pose_name, _FIRST_SEED)[_ARM_JOINTS]
    first_transforms = model(subject.body).posed_from_rest
    contact_from_first = model(replace(subject.body, pose=pose)).posed_from_rest @ first_transforms.inverse()
    vertices = skin_points_rigidly(subject.scan.mesh.vertices, subject.weights, contact_from_first)
    shell = fuse_scan(subject.scan.replace_vertices(vertices))

    avatar, world_shell = build_avatar_from_source(Source(shell), detail=get_detail("standard"))
    origins = world_shell.origins
    shell_vertices = shell.mesh.vertices if origins is None else shell.mesh.vertices[origins.indices]
    world_from_shell = roma.Rigid(*roma.rigid_points_registration(shell_vertices, world_shell.mesh.vertices))
    restored = _transform_joints(avatar, contact_from_first.inverse() @ world_from_shell.inverse().to_homogeneous())

    is_synthesized = restored.compute_synthesized_mask()[restored.gaussian_faces]
    points, truth = restored.gaussians.means[is_synthesized], subject.scan.mesh
    distances = (truth.interpolate_positions(truth.find_closest_points(points)) - points).norm(dim=1)
    errors = {
        "completed_cm2": 1e4 * float(restored.mesh.compute_areas()[restored.synthesized_faces].sum()),
        "distance_mm": 1000 * float(distances.mean()),
        "psnr": measure_psnr(restored, subject.scan),
    }
    return errors, restored


def _transform_joints(avatar: Avatar, transforms: Float[Tensor, "joints 4 4"]) -> Avatar:
    """Pose `avatar` so that each joint rotates by its world-space transform, and the pelvis also moves by its own."""
    animator = Animator(avatar)
    rotations = (transforms @ animator.rig.model(avatar.body).posed_from_rest)[:, :3, :3]
    parent_rotations = torch.cat([rotations, torch.eye(3)[None]])[list(PARENTS)]
    pose = roma.rotmat_to_rotvec(parent_rotations.mT @ rotations)
    pelvis = transform_points(avatar.joints, transforms)[JOINT["pelvis"]]
    return animator.posed(pose, pelvis - animator.rig.compute_joints(pose, torch.zeros(3))[JOINT["pelvis"]])


def _load_subjects(paths: list[Path], height: float | None, synthetic_count: int) -> Iterator[tuple[str, LabelledScan]]:
    for path in paths:
        avatar, scan = build_avatar_from_source(read_source(path), height=height, detail=Detail(0.012, 0))
        weights = avatar.mesh.interpolate(avatar.weights, avatar.mesh.find_closest_points(scan.mesh.vertices))
        face_parts = avatar.face_parts[avatar.mesh.find_closest_points(scan.mesh.compute_face_centers()).faces]
        yield path.stem, LabelledScan(scan, face_parts, weights, avatar.body)
    for seed in range(_FIRST_SEED, _FIRST_SEED + synthetic_count):
        yield f"synthetic subject {seed}", built_in_person(seed)


def main() -> None:
    """Print the errors of each subject that the command line selects. The subjects cycle through the contact poses."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.completion_accuracy", description=__doc__)
    parser.add_argument("scans", nargs="*", type=Path, metavar="SCAN", help="scans whose limbs do not touch")
    parser.add_argument("--height", type=float, help="the height in meters to which every SCAN is scaled")
    parser.add_argument("--synthetic", type=int, default=3, metavar="N", help="synthetic subjects (default: 3)")
    options = parser.parse_args()
    for index, (name, subject) in enumerate(_load_subjects(options.scans, options.height, options.synthetic)):
        pose_name = _CONTACT_POSES[index % len(_CONTACT_POSES)]
        errors = measure_round_trip(subject, pose_name)[0]
        print(f"{name}, {pose_name}: {', '.join(f'{key} {value:.1f}' for key, value in errors.items())}", flush=True)


if __name__ == "__main__":
    main()
