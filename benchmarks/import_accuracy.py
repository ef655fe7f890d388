"""Compare imports with their ground truth: python -m benchmarks.import_accuracy [NAME...] [--people DIRECTORY]

DIRECTORY contains scans `STEM.glb`, each with a `STEM.joints.json` that maps Mixamo's joint names to positions.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor

from splatwear import Avatar, render
from splatwear.avatar.parts import Part
from splatwear.body.measurements import measure_girths
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT, SIDES
from splatwear.formats.scans import read_scan
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera, fit_camera_to_points
from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.geometry.views import View
from splatwear.people.dressing import dress, random_outfit, random_person, random_pose
from splatwear.people.poses import HARD_POSES, hard_pose
from splatwear.reconstruction.alignment.mesh_cleanup import clean_scan
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.avatar_builder import build_avatar_from_source
from splatwear.reconstruction.multiview.depth_fusion import fuse_depth_maps
from splatwear.reconstruction.multiview.stereo import reconstruct_surface
from splatwear.reconstruction.sources import Source
from splatwear.reconstruction.surface_samples import sample_surface
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.splats import render_supersampled

_MIXAMO_NAMES = {"elbow": "ForeArm", "wrist": "Hand", "knee": "Leg", "ankle": "Foot"}
# The indices of the scored joints, by Mixamo's names, such as `LeftForeArm`.
_JOINT_INDICES = {
    side.title() + mixamo_name: JOINT[f"{side}_{name}"] for side in SIDES for name, mixamo_name in _MIXAMO_NAMES.items()
}
# The measurements of joints, labels and girths skip the optimization of the Gaussians.
_JOINT_DETAIL = Detail(spacing=0.012, steps=0)
_LABEL_DETAIL = Detail(spacing=0.006, steps=0)
_FIRST_SEED = 500
_LABELED_SUBJECT_COUNT = 16
_LARGE_SUBJECT_COUNT = 6
# Added to the shape coefficients once or 1.6 times, which gives waists of about 0.95 to 1.35 m.
_LARGE_SHAPE_OFFSETS = {
    "weight": 3.0,
    "muscle": -1.0,
    "stomach-pregnant": 1.5,
    "waist-circ": 1.0,
    **dict.fromkeys(("torso-scale-horiz", "torso-scale-depth", "hip-scale-horiz", "upperarm-circ", "thigh-circ"), 0.7),
}


def measure_joints(scan_paths: list[Path]) -> None:
    """Print the joint errors for `scan_paths` as saved, and transformed to centimeters, Z up and facing backward."""
    transforms = {"as saved": torch.eye(3), "transformed": 100 * torch.tensor([[-1.0, 0, 0], [0, 0, 1], [0, 1, 0]])}
    for name, transform in transforms.items():
        errors_by_scan = []
        for path in scan_paths:
            scan = read_scan(path)
            positions = json.loads(path.with_suffix(".joints.json").read_bytes())
            expected_joints = torch.tensor([positions[joint_name] for joint_name in _JOINT_INDICES])
            avatar = _import_scan(scan.replace_vertices(scan.mesh.vertices @ transform.T), _JOINT_DETAIL)
            errors_by_scan.append(_compute_joint_errors_cm(avatar, expected_joints))
        errors = torch.cat(errors_by_scan)
        print(f"joints, {name}: mean {errors.mean():.1f} cm, maximum {errors.max():.1f} cm")


def measure_hard_poses() -> None:
    """Print the joint errors for synthetic subjects in difficult poses, each fused into a single surface.

    One subject carries a box, and one wears a long skirt.
    """
    mean_errors = {}
    for seed, name in enumerate((*HARD_POSES, "long_skirt"), _FIRST_SEED):
        outfit, pose_name = random_outfit(seed), name
        if name == "long_skirt":
            outfit, pose_name = replace(outfit, bottom="skirt", length=1.0), "arms_down"
        ground_truth = dress(random_person(seed), outfit, hard_pose(pose_name, seed))
        joints = load_body_model()(ground_truth.body).joints
        scan = ground_truth.scan
        if name == "holding":
            scan = Scan.concatenate([scan, _create_box(joints[JOINT["right_middle2"]])])
        avatar = _import_scan(fuse_depth_maps(MeshRenderer(scan).render, scan.mesh.vertices), _JOINT_DETAIL)
        errors = _compute_joint_errors_cm(avatar, joints[list(_JOINT_INDICES.values())])
        mean_errors[name] = round(float(errors.mean()), 1)
    print(f"hard poses: mean {sum(mean_errors.values()) / len(mean_errors):.1f} cm; {mean_errors}")


def measure_labels_and_girths() -> None:
    """Print the label mIoU, overall and by skin tone, and the girth errors for subjects in the loosest clothes."""
    body_model = load_body_model()
    confusions, lightnesses, percent_errors = [], [], []
    for seed in range(_FIRST_SEED, _FIRST_SEED + _LABELED_SUBJECT_COUNT):
        ground_truth = dress(random_person(seed), replace(random_outfit(seed), looseness=1.0), random_pose(seed))
        avatar = _import_scan(ground_truth.scan, _LABEL_DETAIL)
        confusions.append(_compute_confusion(avatar, ground_truth.scan, ground_truth.face_parts))
        face_colors = avatar.gaussians.colors[avatar.gaussian_parts == Part.FACE]
        lightnesses.append(convert_rgb_to_lab(face_colors)[:, 0].median())
        actual_girths = torch.tensor(list(measure_girths(body_model, avatar.body).values()))
        expected_girths = torch.tensor(list(measure_girths(body_model, ground_truth.body).values()))
        percent_errors.append(100 * (actual_girths / expected_girths - 1).abs())
    sorted_confusions = torch.stack(confusions)[torch.stack(lightnesses).argsort()]
    mean_iou = _compute_mean_iou(sorted_confusions.sum(0))
    quartile_ious = [f"{_compute_mean_iou(quartile.sum(0)):.3f}" for quartile in sorted_confusions.chunk(4)]
    print(f"labels: mIoU {mean_iou:.3f}; by quartile of skin tone, darkest first: {quartile_ious}")
    girth_names = measure_girths(body_model, body_model.create_neutral_parameters())
    for name, errors in zip(girth_names, torch.stack(percent_errors).T, strict=True):
        print(f"{name}: mean {errors.mean():.1f}%, maximum {errors.max():.1f}%")


def measure_large_bodies() -> None:
    """Print the signed girth errors for large synthetic subjects, and how many are fitted with their own sex."""
    body_model = load_body_model()
    offsets = torch.tensor([_LARGE_SHAPE_OFFSETS.get(name, 0.0) for name in body_model.shape_names])
    sex_index = body_model.shape_names.index("femininity")
    percent_errors, correct_sex_count = [], 0
    for index in range(_LARGE_SUBJECT_COUNT):
        seed = _FIRST_SEED + _LABELED_SUBJECT_COUNT + index
        person = random_person(seed)
        shape = torch.tensor(person.shape) + (1.0, 1.6)[index % 2] * offsets
        ground_truth = dress(replace(person, shape=tuple(shape.tolist())), random_outfit(seed), random_pose(seed))
        body = _import_scan(ground_truth.scan, _JOINT_DETAIL).body
        actual, expected = (measure_girths(body_model, each) for each in (body, ground_truth.body))
        percent_errors.append([100 * (actual[name] / expected[name] - 1) for name in expected])
        correct_sex_count += int(body.shape[sex_index] * shape[sex_index] > 0)
    for name, errors in zip(expected, torch.tensor(percent_errors).T, strict=True):
        print(f"large bodies, {name}: bias {errors.mean():+.1f}%, maximum {errors.abs().max():.1f}%")
    print(f"large bodies: {correct_sex_count} of {_LARGE_SUBJECT_COUNT} with the right sex")


def measure_scans(scan_paths: list[Path]) -> None:
    """Print the duration and the PSNR of a default import, for every fourth of `scan_paths`."""
    for path in scan_paths[::4]:
        start = time.perf_counter()
        scan = read_scan(path)
        avatar = _import_scan(scan, Detail())
        seconds = time.perf_counter() - start
        print(f"scan {path.stem}: {seconds:.0f} s, {_summarize_psnr(avatar, scan)}")


def measure_captures(scan_paths: list[Path]) -> None:
    """Print the duration, Chamfer distance and PSNR of an import from 16 renders, for every eighth of `scan_paths`."""
    for path in scan_paths[2::8]:
        scan = read_scan(path)
        renderer = MeshRenderer(scan)
        angles = [(22.5 * index, (0, 20, 0, -20)[index % 4]) for index in range(16)]
        cameras = [fit_camera_to_points(scan.mesh.vertices, yaw, pitch, size=1024) for yaw, pitch in angles]
        views = [View(camera, *renderer.render(camera)[:2]) for camera in cameras]

        start = time.perf_counter()
        surface = clean_scan(reconstruct_surface(views))
        avatar, world_surface = build_avatar_from_source(Source(surface, views=views))
        seconds = time.perf_counter() - start

        samples = sample_surface(renderer, 0.01)
        scan_to_surface = _compute_mean_distance(samples.points[samples.visible], surface.mesh)
        surface_to_scan = _compute_mean_distance(surface.mesh.vertices, scan.mesh)
        chamfer_mm = 1000 * (scan_to_surface + surface_to_scan) / 2
        # Apply the translation by which the import moved the surface into the world frame.
        world_scan = scan.replace_vertices(
            scan.mesh.vertices + world_surface.mesh.vertices[0] - surface.mesh.vertices[0]
        )
        print(f"capture {path.stem}: {seconds:.0f} s, {chamfer_mm:.1f} mm, {_summarize_psnr(avatar, world_scan)}")


def _import_scan(scan: Scan, detail: Detail) -> Avatar:
    return build_avatar_from_source(Source(clean_scan(scan)), detail=detail).avatar


def _create_box(center: Float[Tensor, "3"]) -> Scan:
    """Return a blue box of 8 x 26 x 20 cm, with a triangle for every three of its corners."""
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3) * torch.tensor([0.04, 0.13, 0.1])
    mesh = Mesh(corners + center, torch.combinations(torch.arange(8), 3))
    return Scan.from_vertex_colors(mesh, torch.tensor([0.2, 0.3, 0.7]).repeat(8, 1))


def _compute_joint_errors_cm(avatar: Avatar, expected_joints: Float[Tensor, "8 3"]) -> Float[Tensor, "8"]:
    return 100 * (avatar.joints[list(_JOINT_INDICES.values())] - expected_joints).norm(dim=1)


def _compute_confusion(avatar: Avatar, scan: Scan, face_parts: Int[Tensor, " f"]) -> Float[Tensor, "parts parts"]:
    """Count the foreground pixels of four views, by their part in `scan` (rows) and in `avatar` (columns)."""
    renderer = MeshRenderer(scan)
    counts = torch.zeros(len(Part) ** 2)
    for yaw in range(0, 360, 90):
        camera = fit_camera_to_points(avatar.mesh.vertices, yaw)
        expected = renderer.render(camera, labels=torch.eye(len(Part))[face_parts])
        actual = render(avatar.gaussians, camera, labels=avatar.labels())
        cell_indices = expected.labels.argmax(0) * len(Part) + actual.labels.argmax(0)
        counts += cell_indices[expected.alpha[0] > 0.5].bincount(minlength=len(counts))
    return counts.view(len(Part), -1)


def _compute_mean_iou(confusion: Float[Tensor, "parts parts"]) -> float:
    return float((confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean())


def _compute_mean_distance(points: Float[Tensor, "n 3"], mesh: Mesh) -> Float[Tensor, ""]:
    return (mesh.interpolate_positions(mesh.find_closest_points(points)) - points).norm(dim=1).mean()


def measure_psnr(
    avatar: Avatar,
    scan: Scan,
    size: int = 512,
    render_image: Callable[[Gaussians, Camera], Tensor] = render_supersampled,
) -> float:
    """Return the mean PSNR of `avatar` against `scan` over six unseen views of `size` pixels, in the bounding box."""
    renderer = MeshRenderer(scan)
    mean_squared_errors = []
    for yaw in range(11, 360, 60):
        camera = fit_camera_to_points(scan.mesh.vertices, yaw, pitch=7, size=size)
        expected = renderer.render(camera)
        (top, left), (bottom, right) = (expected.alpha[0] > 0).nonzero().aminmax(dim=0)
        error = render_image(avatar.gaussians, camera) - expected.rgb
        mean_squared_errors.append(error[:, top : bottom + 1, left : right + 1].square().mean())
    return float(-10 * torch.stack(mean_squared_errors).log10().mean())


def _summarize_psnr(avatar: Avatar, scan: Scan) -> str:
    direct_512 = measure_psnr(avatar, scan, 512, lambda gaussians, camera: render(gaussians, camera).rgb)
    supersampled_1024, supersampled_512 = (measure_psnr(avatar, scan, size) for size in (1024, 512))
    return (
        f"{supersampled_1024:.1f} dB at 1024 px, {supersampled_512:.1f} dB at 512 px, "
        f"{direct_512:.1f} dB at 512 px without supersampling"
    )


def main() -> None:
    """Run the measurements that the command line selects."""
    all_names = ("joints", "hard_poses", "labels_and_girths", "large_bodies", "scans", "captures")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=all_names, help="the measurements to run (default: all)")
    people_help = "scans with joint positions; without it, only the measurements on synthetic subjects run"
    parser.add_argument("--people", type=Path, metavar="DIRECTORY", help=people_help)
    options = parser.parse_args()
    scan_paths = sorted(options.people.glob("*.glb")) if options.people else []
    measurements: dict[str, Callable[[], None]] = {
        "joints": partial(measure_joints, scan_paths),
        "hard_poses": measure_hard_poses,
        "labels_and_girths": measure_labels_and_girths,
        "large_bodies": measure_large_bodies,
        "scans": partial(measure_scans, scan_paths),
        "captures": partial(measure_captures, scan_paths),
    }
    for name in options.names or (all_names if options.people else ("hard_poses", "labels_and_girths", "large_bodies")):
        measurements[name]()


if __name__ == "__main__":
    main()
