"""Reading the frames of a multi-view capture sequence."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import roma
import torch

from splatwear import SplatwearError
from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.rig import Rig
from splatwear.geometry.camera import Camera
from splatwear.geometry.scan import Scan
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.rendering.meshes import MeshRenderer
from splatwear.vton.capture_sequence import CaptureFrameSource
from splatwear.vton.frame_sources import render_posed_avatar
from splatwear.vton.frames import sample_pose_and_camera
from tests.fixtures.capture_files import save_image
from tests.fixtures.overlap import compute_iou

TIME_STEP_COUNT = 2000
IMAGE_SIZE = 256
# The subject's root transform in the capture's world frame, which is z-up and not centered on the subject.
ROOT_ROTATION_VECTOR = torch.tensor([1.57, 0, 0])
ROOT_TRANSLATION = torch.tensor([1.0, 2, 3])


def write_poses(directory, body_model):
    """Write `smpl_params.npz`, and return its poses."""
    rig = Rig(body_model.create_neutral_parameters())
    pose_indices = [12 + time_step % 7 if time_step else 0 for time_step in range(TIME_STEP_COUNT)]
    poses = torch.stack([sample_pose_and_camera(rig, index, False)[0] for index in pose_indices])
    poses[:, 0] = ROOT_ROTATION_VECTOR
    np.savez(
        directory / "smpl_params.npz",
        betas=np.zeros((1, 10)),
        global_orient=poses[:, 0],
        body_pose=poses[:, 1:22].flatten(1),
        transl=ROOT_TRANSLATION.expand(TIME_STEP_COUNT, 3),
    )
    return poses


def write_calibration(directory):
    """Write `calibration.json` with twelve cameras around the subject, and return the cameras by name."""
    cameras = {}
    for index in range(12):
        camera = Camera.orbit(torch.zeros(3), 3.2, 30 * index, 20 * (index % 3 - 1), IMAGE_SIZE)
        world_to_camera = camera.world_to_camera.clone()
        world_to_camera[:3, :3] = world_to_camera[:3, :3] @ roma.rotvec_to_rotmat(ROOT_ROTATION_VECTOR).T
        world_to_camera[:3, 3] -= world_to_camera[:3, :3] @ ROOT_TRANSLATION
        cameras[f"cam{index:02}"] = replace(camera, world_to_camera=world_to_camera)
    calibration = {
        name: {
            "K": camera.intrinsics.tolist(),
            "R": camera.world_to_camera[:3, :3].tolist(),
            "T": camera.world_to_camera[:3, 3].tolist(),
            "imgSize": [IMAGE_SIZE, IMAGE_SIZE],
        }
        for name, camera in cameras.items()
    }
    (directory / "calibration.json").write_text(json.dumps(calibration))
    return cameras


def write_images(directory, body_model, cameras, pose, time_step):
    """Write each camera's image and mask of the body in `pose`."""
    mesh = body_model(BodyParameters("smplx", torch.zeros(10), pose, ROOT_TRANSLATION)).mesh
    renderer = MeshRenderer(Scan.from_vertex_colors(mesh, 0.5 + 0.4 * (30 * body_model.template.vertices).sin()))
    for name, camera in cameras.items():
        rgb, alpha, *_ = renderer.render(camera)
        save_image(directory / f"images/{name}/{time_step:08}.png", rgb)
        save_image(directory / f"masks/{name}/{time_step:08}.png", alpha)


@pytest.mark.slow
def test_capture_frame_source_reads_frames_lazily_in_rotated_world_frame(anny_as_smplx, tmp_path):
    shutil.copy(anny_as_smplx, anny_as_smplx.with_name("SMPLX_NEUTRAL.npz"))
    body_model = load_body_model("smplx")
    directory = tmp_path / "subject"
    directory.mkdir()
    poses = write_poses(directory, body_model)
    cameras = write_calibration(directory)
    # Only the avatar's time step and that of frame 14 have images, so reading any other raises.
    for time_step in (0, 900):
        write_images(directory, body_model, cameras, poses[time_step], time_step)

    frame_source = CaptureFrameSource(directory, Detail(0.012, 0))
    frame = frame_source.get_frame(14, 16, False, 128)
    assert torch.allclose(frame.pose, poses[900])
    rendered_mask = render_posed_avatar(frame_source.animator, frame)[3] > 0.5
    assert compute_iou(rendered_mask, frame.rgba[3] > 0.5) > 0.7
    assert abs(frame_source.load_avatar().mesh.vertices[:, 1].min()) < 0.05
    with pytest.raises(SplatwearError, match="references missing files"):
        frame_source.get_frame(13, 16, False, 128)
