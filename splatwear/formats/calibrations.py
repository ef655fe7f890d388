"""Read the camera calibrations of multi-view captures: COLMAP, transforms.json, AvatarReX, THuman4.0 and ActorsHQ."""

import csv
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import roma
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from splatwear.formats.images import IMAGE_SUFFIXES
from splatwear.geometry.camera import Camera
from splatwear.utils.errors import SplatwearError, wrap_read_errors
from splatwear.utils.files import read_text

_COLMAP_DIRECTORIES = ("sparse/0", "sparse", "colmap/sparse/0", "reconstruction", ".")
_ACTORS_HQ_COLUMNS = ("name", "w", "h", "rx", "ry", "rz", "tx", "ty", "tz", "fx", "fy", "px", "py")
# The transforms.json keys of each model's coefficients, in COLMAP's order. OPENCV is read as COLMAP's FULL_OPENCV,
# whose last three coefficients have no key and are zero.
_DISTORTION_KEYS = {"OPENCV": ("k1", "k2", "p1", "p2", "k3", "", "", ""), "OPENCV_FISHEYE": ("k1", "k2", "k3", "k4")}


class Lens(NamedTuple):
    """The name of a COLMAP camera model and all its parameters: the intrinsics, then the distortion coefficients."""

    model: str
    parameters: tuple[float, ...]


class CalibratedImage(NamedTuple):
    """One camera of a capture and the expected paths of its files.

    Attributes:
        camera: Pinhole camera at the calibrated resolution.
        photo: Path of the color image.
        mask: Path of the foreground mask, or None if the photo's alpha channel is the mask.
        lens: Distortion model, or None for an ideal pinhole camera.
    """

    camera: Camera
    photo: Path
    mask: Path | None
    lens: Lens | None = None


def find_calibration(path: Path) -> Path | None:
    """Return a capture's calibration file, or None. `path` is either that file or the capture's directory."""
    if not path.is_dir():
        return path if path.suffix.lower() in (".json", ".csv") else None
    names = [
        *("calibration_full.json", "calibration.json", "transforms.json", "transforms_train.json"),
        *(f"{scale}/calibration.csv" for scale in (".", "4x", "2x", "1x")),
        *(f"{directory}/cameras.{suffix}" for directory in _COLMAP_DIRECTORIES for suffix in ("bin", "txt")),
    ]
    files = (path / name for name in names if (path / name).is_file())
    # Some scanners write an unrelated file that is also named calibration.json.
    return next((file for file in files if file.name != "calibration.json" or b"imgSize" in file.read_bytes()), None)


def is_capture_sequence(path: Path) -> bool:
    """Return whether the capture at `path` has a multi-frame layout: AvatarReX, THuman4.0 or ActorsHQ."""
    calibration = find_calibration(path)
    return calibration is not None and not calibration.stem.startswith(("cameras", "transforms"))


def has_arbitrary_scale(calibration: Path) -> bool:
    """Return whether the `calibration` file comes from structure from motion, which cannot recover metric scale."""
    if calibration.stem == "cameras":
        points_path = calibration.with_stem("points3D")
        return points_path.is_file() and points_path.stat().st_size > 1000
    return any(key in calibration.read_bytes() for key in (b'"colmap_im_id"', b'"applied_transform"', b'"sharpness"'))


def read_calibrated_images(calibration: Path, frame: int = 0) -> list[CalibratedImage]:
    """Read and validate the cameras of a capture. One error lists all missing photos and masks.

    Args:
        calibration: Calibration file, as returned by `find_calibration`.
        frame: Frame index in a sequence. COLMAP and transforms.json captures ignore it.

    Returns:
        One entry per camera, in the calibration's own world frame and units.
    """
    readers: dict[str, Callable[[Path, int], Iterator[CalibratedImage]]] = {
        ".json": _read_json_calibration,
        ".csv": _read_actors_hq,
    }
    with wrap_read_errors(calibration):
        images = list(readers.get(calibration.suffix.lower(), _read_colmap)(calibration, frame))
    if missing := [str(file) for image in images for file in (image.photo, image.mask) if file and not file.is_file()]:
        raise SplatwearError(f"{calibration} references missing files: {', '.join(missing)}.")
    for camera, photo, *_ in images:
        rotation = camera.world_to_camera[:3, :3]
        if not (torch.allclose(rotation @ rotation.T, torch.eye(3), atol=0.01) and rotation.det() > 0):
            raise SplatwearError(
                f"{calibration}: the rotation of {photo.name} is mirrored or sheared. Calibrate again."
            )
        is_finite = (camera.world_to_camera.sum() + camera.intrinsics.sum()).isfinite()
        if not (is_finite and camera.intrinsics.diagonal().min() > 0):
            raise SplatwearError(
                f"{calibration}: the camera of {photo.name} must have finite values and positive focal lengths. "
                "Calibrate again."
            )
    return images


def _read_json_calibration(path: Path, frame: int) -> Iterator[CalibratedImage]:
    content = json.loads(path.read_bytes())
    return _read_transforms(path, content) if "frames" in content else _read_avatar_rex(path, content, frame)


def _read_transforms(path: Path, content: dict[str, Any]) -> Iterator[CalibratedImage]:
    """Read the transforms.json of NeRF, instant-ngp or nerfstudio: camera-to-world matrices with OpenGL axes."""
    for entry in content["frames"]:
        fields = content | entry
        file_path = PureWindowsPath(fields["file_path"])
        photo = _find_image(path.parent / file_path.as_posix())
        if "w" not in fields and photo.is_file():
            with Image.open(photo) as image:
                fields["w"], fields["h"] = image.size
        width, height = int(fields.get("w", 1)), int(fields.get("h", 1))
        fx = fields.get("fl_x") or width / 2 / math.tan(fields["camera_angle_x"] / 2)
        fy = height / 2 / math.tan(fields["camera_angle_y"] / 2) if "camera_angle_y" in fields else fx
        pinhole = (fx, fields.get("fl_y", fy), fields.get("cx", width / 2), fields.get("cy", height / 2))
        world_from_camera = torch.tensor(fields["transform_matrix"]).double()[:3] * torch.tensor([1, -1, -1, 1])
        # Blender includes the camera object's scale in the matrix.
        rotation = (world_from_camera[:, :3] / world_from_camera[:, :3].det().abs() ** (1 / 3)).T
        lens = _parse_lens(fields, pinhole)
        mask = path.parent / PureWindowsPath(fields["mask_path"]).as_posix() if "mask_path" in fields else None
        yield CalibratedImage(
            _create_camera(rotation, -rotation @ world_from_camera[:, 3], pinhole, width, height),
            photo,
            mask or _find_mask(path.parent, Path(*file_path.parts[1:-1], photo.name)),
            lens,
        )


def _parse_lens(fields: dict[str, Any], pinhole: tuple[float, ...]) -> Lens | None:
    """Return the distortion model of one transforms.json frame, or None if it has no distortion."""
    model = fields.get("camera_model", "OPENCV_FISHEYE" if fields.get("is_fisheye") else "OPENCV")
    if model not in (*_DISTORTION_KEYS, "PINHOLE", "SIMPLE_PINHOLE"):
        raise ValueError(f"unsupported camera model {model}")
    if model == "OPENCV" and fields.get("k4"):
        raise ValueError("k4 is supported only with a fisheye camera model")
    coefficients = [fields.get(key, 0.0) for key in _DISTORTION_KEYS.get(model, ())]
    if not any(coefficients) and model != "OPENCV_FISHEYE":
        return None
    return Lens("FULL_OPENCV" if model == "OPENCV" else model, (*pinhole, *coefficients))


def _read_colmap(path: Path, _frame: int) -> Iterator[CalibratedImage]:
    import pycolmap

    root = next((parent for parent in path.absolute().parents[:4] if (parent / "images").is_dir()), None)
    if root is None:
        raise SplatwearError(f"{path} has no directory named images next to it or above it. Put the photos there.")
    with wrap_read_errors(f"The COLMAP model in {path.parent}, whose images.txt must have two lines for each image,"):
        model = pycolmap.Reconstruction(path.parent)
    for image in sorted((model.images[image_id] for image_id in model.reg_image_ids()), key=lambda image: image.name):
        camera = image.camera
        camera_from_world = torch.tensor(image.cam_from_world().matrix())
        relative_path = PureWindowsPath(image.name).as_posix()
        pinhole = (camera.focal_length_x, camera.focal_length_y, camera.principal_point_x, camera.principal_point_y)
        yield CalibratedImage(
            _create_camera(camera_from_world[:, :3], camera_from_world[:, 3], pinhole, camera.width, camera.height),
            root / "images" / relative_path,
            _find_mask(root, Path(relative_path)),
            None if "PINHOLE" in camera.model.name else Lens(camera.model.name, tuple(camera.params)),
        )


def _read_avatar_rex(path: Path, content: dict[str, Any], frame: int) -> Iterator[CalibratedImage]:
    """Read an AvatarReX or THuman4.0 calibration. They have the same fields but different directory layouts.

    Both list dropped frames in missing_img_files.txt. Cameras that dropped `frame` are skipped.
    """
    root = path.parent
    missing_list = path.with_name("missing_img_files.txt")
    lines = read_text(missing_list).splitlines() if missing_list.is_file() else []
    missing_files = [PureWindowsPath(line.strip()) for line in lines]
    skipped_cameras = {file.parent.name for file in missing_files if file.stem.isdecimal() and int(file.stem) == frame}
    for name, fields in content.items():
        if name in skipped_cameras:
            continue
        if (root / "images" / name).is_dir():
            directories = (root / "images" / name, root / "masks" / name)
        else:
            directories = (root / name, root / name / "mask/pha")
        photo, mask = (_find_image(directory / f"{frame:08}", directory / f"{frame:04}") for directory in directories)
        intrinsics, rotation, translation = (torch.tensor(fields[key]).double().flatten() for key in "KRT")
        pinhole = tuple(intrinsics[[0, 4, 2, 5]].tolist())
        camera = _create_camera(rotation.view(3, 3), translation, pinhole, *map(int, fields["imgSize"]))
        yield CalibratedImage(camera, photo, mask)


def _read_actors_hq(path: Path, frame: int) -> Iterator[CalibratedImage]:
    """Read an ActorsHQ calibration: camera-to-world poses, and intrinsics as fractions of the image size."""
    for row in csv.DictReader(read_text(path).splitlines(), restval=""):
        fields = {key.strip().lower(): value.strip() for key, value in row.items() if key}
        if not any(fields.values()):
            continue
        if not fields.keys() >= set(_ACTORS_HQ_COLUMNS):
            raise ValueError(f"expected these comma-separated columns: {', '.join(_ACTORS_HQ_COLUMNS)}")
        name = fields["name"]
        width, height = round(float(fields["w"])), round(float(fields["h"]))
        axis_angle = torch.tensor([float(fields[key]) for key in ("rx", "ry", "rz")]).double()
        position = torch.tensor([float(fields[key]) for key in ("tx", "ty", "tz")]).double()
        rotation = roma.rotvec_to_rotmat(axis_angle).T
        pixel_scales = {"fx": width, "fy": height, "px": width, "py": height}
        pinhole = tuple(float(fields[key]) * scale for key, scale in pixel_scales.items())
        photo = _find_image(path.parent / "rgbs" / name / f"{name}_rgb{frame:06}")
        mask = _find_image(path.parent / "masks" / name / f"{name}_mask{frame:06}")
        yield CalibratedImage(_create_camera(rotation, -rotation @ position, pinhole, width, height), photo, mask)


def _create_camera(
    rotation: Float[Tensor, "3 3"], translation: Float[Tensor, "3"], pinhole: tuple[float, ...], width: int, height: int
) -> Camera:
    """Create a camera from a world-to-camera pose and `pinhole`, which is (fx, fy, cx, cy) in pixels."""
    fx, fy, cx, cy = pinhole
    world_to_camera = torch.eye(4)
    world_to_camera[:3, :3] = rotation
    world_to_camera[:3, 3] = translation
    return Camera(world_to_camera, torch.tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]).float(), width, height)


def _find_image(*stems: Path) -> Path:
    """Return the first file named as one of `stems`, with or without an image suffix.

    If there is none, the first stem is returned, so that the caller can report it as missing.
    """
    suffixes = ("", *IMAGE_SUFFIXES, *(suffix.upper() for suffix in IMAGE_SUFFIXES))
    candidates = (Path(f"{stem}{suffix}") for stem in stems for suffix in suffixes)
    return next((path for path in candidates if path.is_file()), stems[0])


def _find_mask(root: Path, photo: Path) -> Path | None:
    """Return the mask path for the relative path `photo`, or None if `root` has no mask directory.

    Masks are matched by name. COLMAP's convention keeps the photo's suffix, as in `a.jpg.png`.
    """
    directory = next((root / name for name in ("masks", "mask") if (root / name).is_dir()), None)
    return directory and _find_image(directory / photo.with_suffix(""), directory / photo)
