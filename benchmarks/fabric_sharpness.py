"""Compare close-ups of Gaussians with their scan: python -m benchmarks.fabric_sharpness [SCAN[=HEIGHT]...]

A generated shirt with 4 mm stripes is always measured. HEIGHT, in meters, is for a scan without metric scale.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import NamedTuple, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.labelled_scan import LabelledScan
from splatwear.avatar.parts import Part
from splatwear.body.skeleton import JOINT
from splatwear.formats.images import encode_png
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import Camera
from splatwear.geometry.scan import Scan
from splatwear.metrics.paired import Ssim
from splatwear.people.dressing import dress, random_outfit, random_person, random_pose
from splatwear.people.patch import create_opaque_material
from splatwear.reconstruction.appearance.detail import Quality, get_detail
from splatwear.reconstruction.avatar_builder import build_avatar_from_labelled_scan, build_avatar_from_source
from splatwear.reconstruction.sources import read_source
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.splats import render
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_file_exists, check_writable, write_bytes

STRIPE_PERIOD_METERS = 0.004
_PIXEL_SIZE_METERS = 0.0006
_IMAGE_SIZE_PIXELS = 512
_CAMERA_DISTANCE_METERS = 1.5
# The yaw and pitch of the close-ups: front, back and two oblique views.
_VIEW_ANGLES_DEGREES = ((0, 0), (180, 0), (35, 12), (220, -12))


class Sharpness(NamedTuple):
    """The mean `ssim` of the close-ups, and an `image` with the scan's close-ups above those of the Gaussians."""

    ssim: float
    image: Float[Tensor, "3 h w"]


def create_striped_person() -> LabelledScan:
    """Return a built-in person whose shirt has vertical stripes, 2 mm of white and 2 mm of blue in turn."""
    outfit = replace(random_outfit(0), neckline="crew", sleeves="long", bottom="trousers")
    person = dress(random_person(0), outfit, random_pose(0))
    period = torch.tensor([[0.95, 0.95, 0.95], [0.25, 0.3, 0.6]]).repeat_interleave(8, 0)
    scan, is_shirt = person.scan, person.face_parts == Part.UPPER_GARMENT
    # A planar projection makes the period exact on the chest and the back.
    shirt_vertices = scan.mesh.faces[is_shirt].unique()
    uvs = scan.uvs.index_put((shirt_vertices,), scan.mesh.vertices[shirt_vertices, :2] / STRIPE_PERIOD_METERS)
    face_materials = scan.face_materials.masked_fill(is_shirt, len(scan.materials))
    materials = (*scan.materials, create_opaque_material(period[None]))
    return person._replace(scan=replace(scan, uvs=uvs, face_materials=face_materials, materials=materials))


def create_trunk_cameras(joints: Float[Tensor, "joints 3"]) -> list[Camera]:
    """Return the cameras of the close-ups, which are centered between the pelvis and the neck in `joints`."""
    center = joints[JOINT["pelvis"]].lerp(joints[JOINT["neck"]], 0.55)
    # The pixel size applies at the trunk's surface, about 12 cm in front of its center.
    span = _IMAGE_SIZE_PIXELS * _PIXEL_SIZE_METERS * _CAMERA_DISTANCE_METERS / (_CAMERA_DISTANCE_METERS - 0.12)
    return [
        Camera.orbit(center, _CAMERA_DISTANCE_METERS, *angles, _IMAGE_SIZE_PIXELS, span)
        for angles in _VIEW_ANGLES_DEGREES
    ]


def measure_sharpness(gaussians: Gaussians, scan: Scan, joints: Float[Tensor, "joints 3"]) -> Sharpness:
    """Compare close-ups of `gaussians` and `scan`, on the trunk of the body with `joints`."""
    renderer, cameras = MeshRenderer(scan), create_trunk_cameras(joints)
    expected = torch.stack([renderer.render(camera).rgb for camera in cameras])
    actual = torch.stack([render(gaussians, camera).rgb for camera in cameras])
    image = torch.cat([torch.cat(images.unbind(), 2) for images in (expected, actual)], 1)
    return Sharpness(float(Ssim().compute_scores(actual, expected).mean()), image)


def _parse_scan_argument(argument: str) -> tuple[Path, float | None]:
    """Split `SCAN[=HEIGHT]` into a path and a height in meters."""
    if Path(argument).exists() or "=" not in argument:
        return Path(argument), None
    path, height = argument.rsplit("=", 1)
    try:
        return Path(path), float(height)
    except ValueError:
        raise argparse.ArgumentTypeError(f"HEIGHT must be a number of meters, got {height!r}") from None


def run_measurements(scans: list[tuple[Path, float | None]], quality: Quality) -> Float[Tensor, "3 h w"]:
    """Print the SSIM of the striped shirt and of `scans`, which are paths with heights, and return all close-ups."""
    detail = get_detail(quality)

    def report_sharpness(name: str, avatar: Avatar, scan: Scan) -> Sharpness:
        sharpness = measure_sharpness(avatar.gaussians, scan, avatar.joints)
        print(f"{name}: SSIM {sharpness.ssim:.3f}, {len(avatar.gaussians):,} Gaussians", flush=True)
        return sharpness

    person = create_striped_person()
    results = [report_sharpness("striped shirt", build_avatar_from_labelled_scan(person, detail), person.scan)]
    for path, height in scans:
        imported = build_avatar_from_source(read_source(path), height=height, detail=detail)
        results.append(report_sharpness(path.stem, imported.avatar, imported.scan))
    if scans:
        print(f"mean of the scans: SSIM {mean(result.ssim for result in results[1:]):.3f}")
    return torch.cat([result.image for result in results], 1)


def main() -> None:
    """Measure the striped shirt and the scans on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fabric_sharpness", description=__doc__)
    parser.add_argument("scans", nargs="*", type=_parse_scan_argument, metavar="SCAN[=HEIGHT]")
    parser.add_argument("--quality", choices=get_args(Quality), default="standard")
    parser.add_argument("--image", type=Path, metavar="FILE", help="also write the close-ups to this PNG file")
    parser.add_argument("--overwrite", action="store_true", help="replace the --image file if it exists")
    options = parser.parse_args()
    try:
        for path, _ in options.scans:
            check_file_exists(path)
        if options.image:
            check_writable(options.image, options.overwrite)
        image = run_measurements(options.scans, options.quality)
        if options.image:
            write_bytes(options.image, encode_png(image), options.overwrite)
    except SplatwearError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
