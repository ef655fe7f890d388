"""A frame source for AvatarReX, THuman4.0 and ActorsHQ sequences, which reads images on demand."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.rig import Rig
from splatwear.formats.calibrated_images import read_view
from splatwear.formats.calibrations import CalibratedImage, find_calibration, read_calibrated_images
from splatwear.formats.smpl_motions import read_smpl_motion
from splatwear.geometry.similarity import Similarity
from splatwear.geometry.views import resize_image
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.avatar_builder import build_avatar_around_body
from splatwear.reconstruction.sources import read_source
from splatwear.utils.cache import compute_cache_key, get_or_build_cached, hash_file
from splatwear.utils.errors import SplatwearError, wrap_read_errors
from splatwear.utils.source_hash import hash_source_code
from splatwear.vton.frame_sources import FrameSource
from splatwear.vton.frames import RING_FRAME_COUNT, Frame, crop_camera_to_points

_BODY_PARAMETERS_FILENAME = "smpl_params.npz"
_BODY_MODEL_NAME = "smplx"
_HELD_OUT_FRACTION = 0.1  # Of the sequence, at its end.
_INVERSE_GOLDEN_RATIO = 0.6180339887


def find_body_parameters(path: Path) -> Path | None:
    """Return the `smpl_params.npz` beside or one directory above the calibration of the capture at `path`, if any."""
    calibration_path = find_calibration(path)
    if not calibration_path:
        return None
    candidates = (directory / _BODY_PARAMETERS_FILENAME for directory in calibration_path.parents[:2])
    return next((candidate for candidate in candidates if candidate.is_file()), None)


class CaptureFrameSource(FrameSource):
    """Frames from a multi-view video with SMPL-X parameters for each time step. The last tenth is held out.

    Args:
        path: A capture for which `find_body_parameters` finds a file.
        detail: Settings for reconstructing the person's avatar.
    """

    def __init__(self, path: Path, detail: Detail) -> None:
        calibration_path, parameters_path = find_calibration(path), find_body_parameters(path)
        assert calibration_path is not None and parameters_path is not None
        self.name = path.absolute().name
        self.calibration_path = calibration_path
        self.detail = detail
        self.poses, translations = read_smpl_motion(parameters_path)[:2]
        self.translations = torch.zeros(len(self.poses), 3) if translations is None else translations
        with wrap_read_errors(parameters_path), np.load(parameters_path) as file:
            self.shape = torch.from_numpy(np.atleast_2d(file["betas"])[0]).float()
        expected_count = len(load_body_model(_BODY_MODEL_NAME).shape_names)
        if len(self.shape) != expected_count:
            raise SplatwearError(
                f"{parameters_path} has {len(self.shape)} betas, expected {expected_count}. "
                "Use the dataset's own SMPL-X parameters."
            )
        self.training_length = max(1, len(self.poses) - max(1, round(_HELD_OUT_FRACTION * len(self.poses))))
        self.rig = Rig(self._get_body(0))
        # The reference time step has the pose nearest to the canonical one, in which limbs do not touch the torso.
        pose_errors = (self.poses[: self.training_length] - self.rig.canonical.pose)[:, 1:22].square().sum((1, 2))
        self.reference_time_step = int(pose_errors.argmin())

        images = self._list_images(self.reference_time_step)
        reference_paths = [file for image in images for file in (image.photo, image.mask) if file]
        reference_hashes = [hash_file(file) for file in reference_paths]
        self.origin = compute_cache_key(hash_file(calibration_path), hash_file(parameters_path), reference_hashes)
        # Hashing every image of a sequence would take many minutes, so changes are detected by size and mtime.
        stat_hash = hashlib.sha256()
        for directory in sorted({file.parent for file in reference_paths}):
            for entry in sorted(directory.iterdir()):
                stat = entry.stat()
                stat_hash.update(f"{stat.st_size} {stat.st_mtime_ns} ".encode())
        self.key = compute_cache_key(hash_source_code(type(self)), self.origin, repr(detail), stat_hash.hexdigest())

    def load_avatar(self) -> Avatar:
        """Reconstruct the person from the reference time step, or load that avatar from the cache."""
        path = get_or_build_cached(f"avatars/{self.key}.avatar", lambda path: self._reconstruct_avatar().save(path))
        return Avatar.load(path)

    def get_pose(self, index: int, frame_count: int) -> Float[Tensor, "joints 3"]:
        """Return the captured pose of training frame `index` of `frame_count`."""
        return self.poses[self._get_time_step(index, frame_count, False)]

    def get_frame(self, index: int, frame_count: int, held_out: bool, size: int) -> Frame:
        """Read one camera's image and crop it to the person. See `FrameSource.get_frame` for the arguments."""
        time_step = self._get_time_step(index, frame_count, held_out)
        images = self._list_images(time_step)
        # Striding over one flat list of time steps and cameras would, for some strides, select only a few cameras.
        in_ring = index < RING_FRAME_COUNT and not held_out
        camera_fraction = index / RING_FRAME_COUNT if in_ring else index * _INVERSE_GOLDEN_RATIO % 1
        view = read_view(images[int(camera_fraction * len(images))], 2 * size)
        pose, translation = self.poses[time_step], self.translations[time_step]
        vertices = self.animator.vertices(pose, translation).cpu()
        camera, (left, top, width, height) = crop_camera_to_points(view.camera, vertices, size)
        padding = (-left, left + width - view.camera.width, -top, top + height - view.camera.height)
        rgba = resize_image(F.pad(torch.cat([view.rgb, view.alpha]), padding), size, camera.width)
        return Frame.from_camera(rgba.clamp(0, 1), pose, translation, camera, index)

    def _get_time_step(self, index: int, frame_count: int, held_out: bool) -> int:
        if held_out:
            held_out_length = len(self.poses) - self.training_length
            return min(self.training_length + index * held_out_length // frame_count, len(self.poses) - 1)
        if index < RING_FRAME_COUNT:
            return self.reference_time_step
        return (index - RING_FRAME_COUNT) * self.training_length // (frame_count - RING_FRAME_COUNT)

    def _list_images(self, time_step: int) -> list[CalibratedImage]:
        if not (images := read_calibrated_images(self.calibration_path, time_step)):
            raise SplatwearError(
                f"Every camera of {self.calibration_path} dropped frame {time_step}. "
                "Correct the capture's list of dropped frames."
            )
        return images

    def _get_body(self, time_step: int) -> BodyParameters:
        return BodyParameters(_BODY_MODEL_NAME, self.shape, self.poses[time_step], self.translations[time_step])

    @cached_property
    def _world_alignment(self) -> tuple[Similarity, BodyParameters]:
        """The transform from capture to world coordinates, and the reference time step's body in world coordinates."""
        body_model = load_body_model(_BODY_MODEL_NAME)
        body = self._get_body(self.reference_time_step)
        rotation = roma.rotvec_to_rotmat(body.pose[0]).T
        upright = replace(body, pose=F.pad(body.pose[1:], (0, 0, 1, 0)), translation=torch.zeros(3))
        floor_offset = torch.tensor([0, -float(body_model(upright).mesh.vertices[:, 1].min()), 0])
        upright = replace(upright, translation=floor_offset)
        translation = body_model(upright).joints[0] - rotation @ body_model(body).joints[0]
        return Similarity(rotation, translation=translation), upright

    def _reconstruct_avatar(self) -> Avatar:
        world_from_capture, body = self._world_alignment
        source = read_source(self.calibration_path, self.reference_time_step).transform(world_from_capture)
        return build_avatar_around_body(source, load_body_model(_BODY_MODEL_NAME), body, None, self.detail).avatar
