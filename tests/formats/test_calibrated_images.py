"""Reading the cameras, images and masks of multi-view captures."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from splatwear import Camera, SplatwearError, import_avatar
from splatwear.formats.calibrated_images import read_view
from splatwear.formats.calibrations import CalibratedImage, find_calibration, read_calibrated_images
from splatwear.geometry.views import View
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.capture_files import save_actors_hq, save_avatar_rex, save_colmap, save_image, save_transforms
from tests.fixtures.scan_views import MARKER_POSITION, render_scan_views
from tests.fixtures.scans import create_sphere_scan
from tests.fixtures.text_variants import TEXT_VARIANTS
from tests.fixtures.working_directory import non_ascii_working_directory  # noqa: F401

LAYOUT_WRITERS = {
    "transforms": save_transforms,
    "colmap_text": save_colmap,
    "colmap_binary": partial(save_colmap, binary=True),
    "avatar_rex": save_avatar_rex,
    "thuman4": partial(save_avatar_rex, thuman4=True),
    "actors_hq": save_actors_hq,
}
# The only frame of the sequences that the writers save.
FRAME_INDEX = 3


@pytest.fixture(scope="module")
def marker_views():
    return render_scan_views(create_sphere_scan(0.08, MARKER_POSITION), 11)


def compute_reprojection_error(view):
    """Return the distance in pixels from the projection of `MARKER_POSITION` to the centroid of `view.alpha`."""
    rows, columns = torch.meshgrid(*(torch.arange(size) + 0.5 for size in view.alpha.shape[1:]), indexing="ij")
    centroid = torch.stack([(coordinates * view.alpha).sum() for coordinates in (columns, rows)]) / view.alpha.sum()
    return (view.camera.project(MARKER_POSITION)[0, :2] - centroid).norm()


@pytest.mark.parametrize("max_size", [1024, 12])
@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
def test_marker_reprojects_onto_mask_in_every_layout(tmp_path, marker_views, layout, max_size):
    LAYOUT_WRITERS[layout](tmp_path, marker_views)
    images = read_calibrated_images(find_calibration(tmp_path), FRAME_INDEX)
    assert len(images) == 11
    assert max(compute_reprojection_error(read_view(image, max_size)) for image in images) < 0.1


@pytest.mark.usefixtures("non_ascii_working_directory")
@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("save_layout", [save_actors_hq, save_avatar_rex, save_transforms])
def test_calibration_is_invariant_to_text_formatting(save_layout, variant):
    cameras = [Camera.orbit(torch.zeros(3), 2, yaw, size=8) for yaw in (0, 50, 100)]
    save_layout(Path(), [View(camera, torch.ones(3, 8, 8), torch.ones(1, 8, 8)) for camera in cameras])
    (path,) = (file for file in Path().rglob("*") if file.suffix in (".csv", ".json"))
    text = path.read_text().replace("{", "{\n").replace("name, w, h", "Name, W, H")
    path.write_bytes(TEXT_VARIANTS[variant](text).encode())
    for image, expected in zip(read_calibrated_images(path, FRAME_INDEX), cameras, strict=True):
        torch.testing.assert_close(image.camera.world_to_camera, expected.world_to_camera)
        torch.testing.assert_close(image.camera.intrinsics, expected.intrinsics)


def test_missing_files_are_reported_together_unless_listed_as_missing(tmp_path, marker_views):
    save_avatar_rex(tmp_path, marker_views)
    for name in ("2/00000003.png", "10/mask/pha/00000003.png"):
        (tmp_path / name).unlink()
    with pytest.raises(SplatwearError, match=r"references missing files.*2.00000003.*10.mask"):
        read_calibrated_images(find_calibration(tmp_path), FRAME_INDEX)
    (tmp_path / "missing_img_files.txt").write_text("2\\00000003.jpg\n./10/00000003.jpg\n1/00000004.jpg\n")
    assert len(read_calibrated_images(find_calibration(tmp_path), FRAME_INDEX)) == 9


def test_read_calibrated_images_rejects_mirrored_camera(tmp_path, marker_views):
    save_transforms(tmp_path, marker_views)
    path = tmp_path / "transforms.json"
    calibration = json.loads(path.read_text())
    for row in calibration["frames"][4]["transform_matrix"]:
        row[0] *= -1
    path.write_text(json.dumps(calibration))
    with pytest.raises(SplatwearError, match=r"r_4\.png is mirrored"):
        read_calibrated_images(path)


def test_structure_from_motion_capture_requires_height(tmp_path, marker_views):
    save_transforms(tmp_path, marker_views, applied_transform=np.eye(4)[:3].tolist())
    with pytest.raises(SplatwearError, match=r"no metric scale.*--height"):
        import_avatar(tmp_path)


def test_read_view_removes_lens_distortion(tmp_path, marker_views):
    camera = marker_views[0].camera
    k1 = 4.0
    # For a small marker, radial distortion is approximately a shift of the principal point.
    point = camera.to_camera(MARKER_POSITION)[0]
    normalized = point[:2] / point[2]
    shift = camera.intrinsics.diagonal()[:2] * normalized * k1 * normalized.square().sum()
    shifted_camera = replace(camera, intrinsics=camera.intrinsics.clone())
    shifted_camera.intrinsics[:2, 2] += shift
    distorted = MeshRenderer(create_sphere_scan(0.03, MARKER_POSITION)).render(shifted_camera)
    save_transforms(tmp_path, [View(camera, distorted.rgb, distorted.alpha)], k1=k1)
    (image,) = read_calibrated_images(find_calibration(tmp_path))
    assert shift.norm() > 2
    assert compute_reprojection_error(read_view(image, 1024)) < 0.1


@pytest.mark.parametrize(("orientation", "mask_rotation_count"), [(3, 0), (6, 0), (6, 3), (8, 1)])
def test_exif_orientation_keeps_image_mask_and_camera_aligned(tmp_path, marker_views, orientation, mask_rotation_count):
    original = marker_views[0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = (255 * original.rgb).byte().permute(1, 2, 0).numpy()
    Image.fromarray(pixels).save(tmp_path / "image.jpg", exif=exif, quality=95)
    save_image(tmp_path / "mask.png", original.alpha.rot90(mask_rotation_count, (1, 2)))
    view = read_view(CalibratedImage(original.camera, tmp_path / "image.jpg", tmp_path / "mask.png"), 1024)
    assert compute_reprojection_error(view) < 0.1
    assert view.rgb.sum() > 0.85 * original.rgb.sum()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (torch.zeros_like, "is empty"),
        (torch.ones_like, "covers everything"),
        (torch.rand_like, "looks like a photo"),
        (lambda alpha: 1 - alpha, "looks inverted"),
    ],
    ids=["zeros", "ones", "noise", "inverted"],
)
def test_read_view_rejects_implausible_mask(tmp_path, corrupt, message):
    (view,) = render_scan_views(create_sphere_scan(0.4), 1, 64)
    save_image(tmp_path / "image.png", view.rgb)
    save_image(tmp_path / "mask.png", corrupt(view.alpha))
    with pytest.raises(SplatwearError, match=rf"mask\.png {message}"):
        read_view(CalibratedImage(view.camera, tmp_path / "image.png", tmp_path / "mask.png"), 1024)


def test_read_view_premultiplies_alpha_once_and_discards_transparent_colors(tmp_path):
    # A white square with a half-transparent left edge, on a transparent green background.
    rgba = torch.tensor([0.0, 1, 0, 0])[:, None, None].repeat(1, 64, 64)
    rgba[:, 16:48, 16:48] = 1
    rgba[3, 16:48, 16:20] = 0.5
    save_image(tmp_path / "image.png", rgba)
    view = read_view(CalibratedImage(Camera.orbit(torch.zeros(3), 3.0, size=64), tmp_path / "image.png", None), 1024)
    torch.testing.assert_close(view.rgb, view.alpha.expand(3, -1, -1))
    assert view.alpha.sum() == pytest.approx(32 * 30, abs=1)
