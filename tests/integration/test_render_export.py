"""Rendering and exporting a posed avatar, through the command line and the Python API."""

import json
import struct
from dataclasses import replace

import imageio_ffmpeg
import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

from splatwear import export, picture, render
from splatwear.avatar.animation import Animator
from splatwear.avatar.dynamics import Dynamics
from splatwear.body.rig import Rig
from splatwear.cli.main import main
from splatwear.formats.images import decode_png
from splatwear.formats.scans import read_scan
from splatwear.formats.splats import read_splats
from splatwear.gaussians.offsets import OFFSET_CHANNELS
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.motion.loader import load_motion
from splatwear.pipelines.render import posed, resolve_motion
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.bvh_files import create_bvh


@pytest.fixture(scope="module")
def avatar(avatars):
    return avatars(2)


@pytest.fixture
def run_command(avatar, tmp_path, monkeypatch):
    """A function that runs a command line in `tmp_path`, which contains a.avatar and the 60 frames of dance.bvh."""
    monkeypatch.chdir(tmp_path)
    avatar.save("a.avatar")
    (tmp_path / "dance.bvh").write_text(create_bvh("cmu", 60)[0])
    return lambda command_line: main(command_line.split())


@pytest.fixture(scope="module")
def glb_path(avatar, tmp_path_factory):
    """The path of `avatar`, exported as GLB with the preset motion "turn"."""
    path = tmp_path_factory.mktemp("export") / "a.glb"
    export(avatar, path, motion=load_motion("turn", avatar))
    return path


class ReferenceGlbReader:
    """A minimal GLB parser that is independent of Splatwear's reader."""

    def __init__(self, path):
        content = path.read_bytes()
        (json_length,) = struct.unpack_from("<I", content, 12)
        self.document = json.loads(content[20 : 20 + json_length])
        self._binary_chunk = content[28 + json_length :]

    def read_accessor(self, index):
        accessor = self.document["accessors"][index]
        view = self.document["bufferViews"][accessor["bufferView"]]
        content = self._binary_chunk[view["byteOffset"] :][: view["byteLength"]]
        dtype = {5121: "u1", 5126: "f4"}[accessor["componentType"]]
        return np.frombuffer(content, dtype).reshape(accessor["count"], -1)

    def read_attribute(self, name):
        return self.read_accessor(self.document["meshes"][0]["primitives"][0]["attributes"][name])

    def compute_skinned_vertices(self, frame):
        """Evaluate the animation at the keyframe with index `frame`, and skin the mesh."""
        joint_nodes = [dict(node) for node in self.document["nodes"][:55]]
        (animation,) = self.document["animations"]
        for channel in animation["channels"]:
            keyframes = self.read_accessor(animation["samplers"][channel["sampler"]]["output"])
            joint_nodes[channel["target"]["node"]][channel["target"]["path"]] = keyframes[frame].copy()
        # Parents precede their children, so a node's entry contains its parent's transform when it is visited.
        world_from_joint = np.tile(np.eye(4), (55, 1, 1))
        for index, node in enumerate(joint_nodes):
            rotation = Rotation.from_quat(node["rotation"]).as_matrix()
            parent_from_joint = np.vstack([np.column_stack([rotation, node["translation"]]), [0, 0, 0, 1]])
            world_from_joint[[index, *node.get("children", [])]] = world_from_joint[index] @ parent_from_joint
        joint_from_rest = self.read_accessor(self.document["skins"][0]["inverseBindMatrices"]).reshape(55, 4, 4).mT
        transforms = (world_from_joint @ joint_from_rest)[self.read_attribute("JOINTS_0")]
        points = np.pad(self.read_attribute("POSITION"), ((0, 0), (0, 1)), constant_values=1)
        return np.einsum("vk,vkab,vb->va", self.read_attribute("WEIGHTS_0"), transforms, points)[:, :3]


def compute_psnr(actual, expected):
    return float(-10 * (actual - expected).square().mean().log10())


def read_video(path):
    """Return FFmpeg's metadata, and the frames in [0, 1] with shape (frames, 3, height, width)."""
    metadata, *frames = imageio_ffmpeg.read_frames(str(path))
    width, height = metadata["size"]
    pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(-1, height, width, 3)
    return metadata, torch.tensor(pixels).permute(0, 3, 1, 2) / 255


def create_zero_dynamics(avatar, motion):
    """Return dynamics without offsets, whose pose encoder is the first four principal components of `motion`."""
    rig = Rig(avatar.body)
    articulations = torch.stack([rig.compute_articulation(pose).flatten() for pose in motion.poses])
    mean = articulations.mean(0)
    _, singular_values, components = torch.linalg.svd(articulations - mean, full_matrices=False)
    return Dynamics(
        mean=mean,
        encoder=components[:4].T / (singular_values[:4] / len(articulations) ** 0.5),
        hidden=torch.zeros(5, 2),
        heads=torch.zeros(1, 1, 6),
        bases=torch.zeros(1, 1, OFFSET_CHANNELS),
        nodes=torch.zeros(len(avatar.gaussians), 1, dtype=torch.int64),
        shares=torch.ones(len(avatar.gaussians), 1),
    )


def test_video_has_duration_of_motion_and_keeps_subject_in_frame(run_command):
    run_command("render a.avatar --motion dance.bvh --out a.mp4 --size 95 --fps 10 --background #2060c0")
    metadata, frames = read_video("a.mp4")
    assert (metadata["duration"], metadata["fps"], frames.shape) == (0.5, 10, (5, 3, 96, 96))
    assert metadata["pix_fmt"].startswith("yuv420p")
    background = torch.tensor([0x20, 0x60, 0xC0])[:, None, None] / 255
    foreground_masks = (frames - background).abs().amax(1) > 0.06
    assert foreground_masks.sum((1, 2)).min() > 300
    assert not foreground_masks[:, [0, -1]].any()
    assert not foreground_masks[..., [0, -1]].any()
    assert (foreground_masks[0] != foreground_masks[-1]).sum() > 300


def test_video_without_motion_orbits_avatar(run_command, avatar):
    run_command("render a.avatar --out a.MP4 --size 96 --fps 1")
    _, frames = read_video("a.MP4")
    assert len(frames) == 6
    assert compute_psnr(frames[3], picture(avatar, 180, size=96)) > 30
    assert compute_psnr(frames[3], picture(avatar, 0, size=96)) < 30


def test_render_writes_image_of_selected_frame(run_command, avatar, tmp_path):
    run_command("render a.avatar --motion wave --frame 45 --size 96 --out a.png")
    expected = picture(posed(avatar, "wave", 45), size=96)
    assert compute_psnr(decode_png((tmp_path / "a.png").read_bytes()), expected) > 45


@pytest.mark.parametrize("file_name", ["a.ply", "a.spz"])
def test_export_writes_splats_of_selected_frame(run_command, avatar, tmp_path, file_name):
    run_command(f"export a.avatar --motion wave --frame 45 --out {file_name}")
    posed_avatar = posed(avatar, "wave", 45)
    camera = fit_camera_to_points(posed_avatar.mesh.vertices, 30)
    expected = render(posed_avatar.gaussians, camera).rgb
    assert compute_psnr(render(read_splats(tmp_path / file_name), camera).rgb, expected) > 45


def test_exported_glb_matches_avatar_bounds_and_appearance(avatar, glb_path):
    expected_bounds = torch.stack(avatar.mesh.vertices.aminmax(dim=0))
    np.testing.assert_allclose(trimesh.load(glb_path).bounds, expected_bounds, atol=1e-5)
    camera = fit_camera_to_points(avatar.mesh.vertices, 150, 0, 768)
    assert compute_psnr(MeshRenderer(read_scan(glb_path)).render(camera).rgb, render(avatar.gaussians, camera).rgb) > 28


def test_exported_glb_animation_is_continuous_and_matches_animator(avatar, glb_path):
    frame = 70
    reader = ReferenceGlbReader(glb_path)
    (animation,) = reader.document["animations"]
    for channel in animation["channels"]:
        sampler = animation["samplers"][channel["sampler"]]
        assert reader.read_accessor(sampler["input"])[frame] == pytest.approx(frame / 30)
        assert np.abs(np.diff(reader.read_accessor(sampler["output"]), axis=0)).max() < 0.2
    motion = load_motion("turn", avatar)
    _, source_indices = trimesh.PointCloud(avatar.mesh.vertices).kdtree.query(reader.read_attribute("POSITION"))
    expected = Animator(avatar).vertices(motion.poses[frame], motion.translations[frame])[source_indices]
    errors = np.linalg.norm(reader.compute_skinned_vertices(frame) - expected.numpy(), axis=1)
    assert np.quantile(errors, 0.99) < 0.005


def test_resolve_motion_warns_about_poses_outside_training_distribution(avatar, caplog):
    dynamic_avatar = replace(avatar, dynamics=create_zero_dynamics(avatar, load_motion("walk", avatar)))
    resolve_motion(dynamic_avatar, "walk")
    assert "far from" not in caplog.text
    resolve_motion(dynamic_avatar, "wave")
    assert "far from the poses" in caplog.text


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("render a.avatar --out existing.mp4", "already exists"),
        ("export a.avatar --out a.obj", "must end in .ply or .spz or .glb"),
        ("render a.avatar --out a.mp4 --motion run", r"Pass a preset \(walk, turn, wave\)"),
        ("render a.avatar --out a.mp4 --motion walk --frame 0", "--frame applies only to images"),
        ("render a.avatar --out a.mp4 --fps 0", r"fps must be in \[1, 240\], got 0"),
        ("render a.avatar --out a.mp4 --motion dance.bvh --motion-fps 0.1 --fps 240", "the limit is 50,000"),
        ("render a.avatar --out a.png --orbit", "--orbit applies only to videos"),
        ("export a.avatar --out a.glb --frame 3", "--frame requires a motion"),
        ("export a.avatar --out a.spz --motion dance.bvh --frame 60", r"frame must be in \[0, 59\], got 60"),
        ("view a.avatar --port 70000", r"port must be in \[1, 65535\], got 70000"),
    ],
    ids=[
        "existing_output",
        "unsupported_suffix",
        "unknown_preset",
        "frame_for_video",
        "zero_fps",
        "too_many_frames",
        "orbit_for_image",
        "frame_without_motion",
        "frame_out_of_range",
        "port_out_of_range",
    ],
)
def test_invalid_arguments_exit_with_one_line_and_write_no_file(run_command, tmp_path, command_line, message):
    (tmp_path / "existing.mp4").write_bytes(b"existing")
    with pytest.raises(SystemExit, match=f"^splatwear: .*{message}.*$"):
        run_command(command_line)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.avatar", "dance.bvh", "existing.mp4"]
    assert (tmp_path / "existing.mp4").read_bytes() == b"existing"
