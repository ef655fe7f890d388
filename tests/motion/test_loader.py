"""Loading BVH files, SMPL files and presets, and retargeting them to an avatar."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import roma
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from splatwear import SplatwearError
from splatwear.avatar.animation import Animator
from splatwear.body.limbs import compute_limbs
from splatwear.body.registry import load_body_model
from splatwear.body.rig import Rig
from splatwear.body.skeleton import JOINT
from splatwear.motion.joint_names import match_joint_names
from splatwear.motion.loader import load_motion
from splatwear.motion.motion import Motion
from tests.fixtures.bvh_files import RIG_JOINT_NAMES, Z_UP_FROM_Y_UP, create_bvh

AXIAL_JOINTS = [JOINT[name] for name in ("pelvis", "spine1", "spine2", "spine3", "neck", "head")]
FINGER_JOINTS = slice(25, 55)
LEFT_FINGER_JOINTS = slice(25, 40)
RIGHT_FINGER_JOINTS = slice(40, 55)


@pytest.fixture(scope="module")
def avatar(avatars):
    return avatars(2)


def compute_joint_positions(avatar, motion):
    """Return the positions of `avatar`'s joints in each frame of `motion`, with shape (frames, 55, 3)."""
    return torch.stack(list(map(Rig(avatar.body).compute_joints, motion.poses, motion.translations, strict=True)))


def compute_max_limb_error_degrees(avatar, motion, expected_limbs):
    """Return the largest angle between a limb's bone and the same bone in `expected_limbs`, over all frames."""
    joints = compute_joint_positions(avatar, motion)
    cosines = []
    for limb in compute_limbs(load_body_model()):
        actual_bones = joints[:, list(limb.joints[:3])].diff(dim=1)
        expected_bones = torch.from_numpy(expected_limbs[limb.name]).float().diff(dim=1)
        cosines.append(F.cosine_similarity(actual_bones, expected_bones, dim=2))
    return torch.cat(cosines).min().clamp_max(1).acos().rad2deg()


def compute_floor_distance(animator, motion, frame):
    """Return the distance in meters from the lowest vertex in `frame` to the floor."""
    return animator.vertices(motion.poses[frame], motion.translations[frame])[:, 1].min().abs()


def load_bvh_text(avatar, path, text):
    path.write_bytes(text.encode())
    return load_motion(path, avatar)


def create_smpl_motion(file_from_world, frame_count=24):
    """Return the poses and translations of a body that rotates 180 degrees and travels 1 m along X.

    Its left forearm points forward, and its right index finger is bent.
    """
    poses = np.zeros((frame_count, 55, 3))
    yaws = np.linspace(90, 270, frame_count)[:, None]
    poses[:, 0] = (file_from_world * Rotation.from_euler("y", yaws, degrees=True)).as_rotvec()
    poses[:, JOINT["left_elbow"], 1] = -np.pi / 2
    poses[:, JOINT["right_index1"], 2] = 1.0
    return poses, file_from_world.apply(np.linspace([3, 1, 0], [4, 1, 0], frame_count))


def save_smpl_motion(directory, file_format):
    """Save the motion of `create_smpl_motion` with the keys and axes of `file_format`, and return the path."""
    rotations = {"capture": Rotation.from_euler("xz", [150, 25], degrees=True), "aist": Rotation.identity()}
    poses, translations = create_smpl_motion(rotations.get(file_format, Z_UP_FROM_Y_UP))
    rows = poses.reshape(len(poses), -1)
    amass_fields = {"trans": translations, "gender": np.array("female", object), "betas": np.full(16, 3.0)}
    path = directory / ("motion.pkl" if file_format == "aist" else "motion.npz")
    match file_format:
        case "smpl":
            np.savez(path, poses=rows[:, :72], mocap_framerate=120.0, **amass_fields)
        case "smplh":
            np.savez(path, poses=np.delete(rows, np.s_[66:75], 1), mocap_framerate=120.0, **amass_fields)
        case "smplx":
            np.savez(path, poses=rows, mocap_frame_rate=120.0, **amass_fields)
        case "capture":
            hand_poses = {"left_hand_pose": rows[:, 75:120], "right_hand_pose": rows[:, 120:]}
            np.savez(path, global_orient=rows[:, :3], body_pose=rows[:, 3:66], transl=translations, **hand_poses)
        case "aist":
            fields = {"smpl_poses": rows[:, :72], "smpl_trans": 90 * translations, "smpl_scaling": [90.0]}
            path.write_bytes(pickle.dumps(fields))
    return path


@pytest.mark.parametrize(
    ("rig", "options"),
    [
        *(pytest.param(rig, {}, id=rig) for rig in RIG_JOINT_NAMES),
        pytest.param("blender", {"z_up": True, "order": "XYZ"}, id="z_up"),
        pytest.param("max", {"arms_down": True, "order": "YZX"}, id="arms_down"),
        pytest.param("mixamo", {"bones_along_x": True, "order": "ZYX"}, id="bones_along_x"),
    ],
)
def test_bvh_retargeting_preserves_limb_directions(avatar, tmp_path, rig, options):
    text, expected_limbs = create_bvh(rig, **options)
    motion = load_bvh_text(avatar, tmp_path / "dance.bvh", text)
    assert (len(motion), motion.fps) == (12, 120)
    assert compute_max_limb_error_degrees(avatar, motion, expected_limbs) < 0.5
    joints = compute_joint_positions(avatar, motion)
    assert (joints[-1, 0] - joints[0, 0])[0] == pytest.approx(0.55, abs=0.15)
    # The file's first frame is its rest pose, and it has no finger joints.
    assert motion.poses[0, AXIAL_JOINTS].norm(dim=1).max() < 0.06
    assert motion.poses[:, FINGER_JOINTS].equal(avatar.body.pose[FINGER_JOINTS].expand(12, -1, -1))


def test_bvh_is_invariant_to_case_whitespace_bom_and_line_endings(avatar, tmp_path):
    text, _ = create_bvh("cmu")
    expected = load_bvh_text(avatar, tmp_path / "a.bvh", text)
    for variant in (text.upper(), text.lower(), text.replace("\n{", " {").replace(" ", " \t")):
        actual = load_bvh_text(avatar, tmp_path / "B.BVH", "\ufeff" + variant.replace("\n", "\r\n\r\n"))
        assert actual.poses.equal(expected.poses)


@pytest.mark.parametrize(
    "names",
    [
        ["mixamorig:LeftHandThumb1", "mixamorig:LeftHandIndex2", "mixamorig:RightHandMiddle3"],
        ["lThumb1", "lIndex2", "rMid3"],
        ["thumb.01.L", "f_index.02.L", "f_middle.03.R"],
        ["Bip01 L Finger0", "Bip01 L Finger11", "Bip01 R Finger22"],
    ],
    ids=["mixamo", "daz", "blender", "max"],
)
def test_match_joint_names_recognizes_fingers(names):
    assert match_joint_names(names) == {"left_thumb1": 0, "left_index2": 1, "right_middle3": 2}


@pytest.mark.parametrize(
    ("neck_name", "head_name"), [("spine.004", "spine.006"), ("J_Bip_C_Neck", "J_Bip_C_Head")], ids=["rigify", "vroid"]
)
def test_bvh_recognizes_alternative_neck_and_head_names(avatar, tmp_path, neck_name, head_name):
    text, _ = create_bvh("blender")
    renamed_text = text.replace("JOINT neck", f"JOINT {neck_name}").replace("JOINT head", f"JOINT {head_name}")
    expected = load_bvh_text(avatar, tmp_path / "a.bvh", text)
    assert load_bvh_text(avatar, tmp_path / "a.bvh", renamed_text).poses.equal(expected.poses)


def test_bvh_with_unrecognized_head_name_logs_warning(avatar, tmp_path, caplog):
    load_bvh_text(avatar, tmp_path / "a.bvh", create_bvh("blender")[0].replace("JOINT head", "JOINT Kopf"))
    assert "no joint that is recognized as the head" in caplog.text


def test_bvh_initial_t_pose_frame_is_replaced_by_second_frame(avatar, tmp_path):
    # Keep frame 0, which is the T-pose, and the last 10 of 40 frames.
    lines = create_bvh("daz", 40)[0].replace("Frames: 40", "Frames: 11").splitlines()
    motion = load_bvh_text(avatar, tmp_path / "a.bvh", "\n".join(lines[:-39] + lines[-10:]))
    assert len(motion) == 11
    assert motion.poses[0].equal(motion.poses[1])


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        pytest.param("Frames: 12", "Frames: 13", "declares 13 frames but contains 12", id="truncated"),
        pytest.param("Frames: 12", "Frames: 50001", "the limit is 50,000", id="too_many_frames"),
        pytest.param("Frames: 12", "Frames: 0", "no frames", id="no_frames"),
        pytest.param("0.008333", "0", "Frame Time must be positive, got 0", id="zero_frame_time"),
        pytest.param("0.008333", "1e-320", "cannot be read", id="subnormal_frame_time"),
        pytest.param("\n60.0000 ", "\nnan ", "NaN or infinite values in frame 11", id="nan"),
        pytest.param("\n60.0000 ", "\n", r"frame 11 must have \d+ numeric values", id="missing_value"),
        pytest.param("LeftForeArm", "Unknown", "left elbow", id="missing_joint"),
        pytest.param("MOTION", "", "expected a complete HIERARCHY", id="missing_section"),
    ],
)
def test_invalid_bvh_error_names_file_and_cause(avatar, tmp_path, original, replacement, message):
    with pytest.raises(SplatwearError, match=rf"a\.bvh.*{message}"):
        load_bvh_text(avatar, tmp_path / "a.bvh", create_bvh("cmu")[0].replace(original, replacement))


@pytest.mark.parametrize(
    ("file_format", "fps"), [("smpl", 120), ("smplh", 120), ("smplx", 120), ("capture", 30), ("aist", 60)]
)
def test_smpl_motion_is_upright_on_floor_at_native_frame_rate(avatar, tmp_path, file_format, fps):
    motion = load_motion(save_smpl_motion(tmp_path, file_format), avatar)
    assert (len(motion), motion.fps) == (24, fps)
    joints = compute_joint_positions(avatar, motion)
    root_rotations = roma.rotvec_to_rotmat(motion.poses[:, 0])
    assert root_rotations[:, 1, 1].min() > 0.999
    forearm_directions = F.normalize(joints[:, JOINT["left_wrist"]] - joints[:, JOINT["left_elbow"]])
    assert (forearm_directions * root_rotations[..., 2]).sum(1).min() > 0.99
    assert (joints[-1, 0] - joints[0, 0]).norm() == pytest.approx(1, abs=0.2)
    assert compute_floor_distance(Animator(avatar), motion, 9) < 0.01
    # A hand keeps the avatar's pose unless the file animates it.
    has_fingers = file_format not in ("smpl", "aist")
    assert motion.poses[0, LEFT_FINGER_JOINTS].equal(avatar.body.pose[LEFT_FINGER_JOINTS])
    assert motion.poses[0, RIGHT_FINGER_JOINTS].equal(avatar.body.pose[RIGHT_FINGER_JOINTS]) != has_fingers


@pytest.mark.usefixtures("anny_as_smplx")
def test_smplx_avatar_uses_smplx_poses_unchanged_and_retargets_bvh(avatar, tmp_path):
    avatar = replace(avatar, body=load_body_model("smplx-male").create_neutral_parameters())
    expected_poses = torch.from_numpy(create_smpl_motion(Rotation.identity())[0]).float()
    actual_poses = load_motion(save_smpl_motion(tmp_path, "smplx"), avatar).poses
    assert roma.rotvec_geodesic_distance(actual_poses, expected_poses).max() < 1e-3
    text, expected_limbs = create_bvh("mixamo")
    motion = load_bvh_text(avatar, tmp_path / "a.bvh", text)
    assert compute_max_limb_error_degrees(avatar, motion, expected_limbs) < 0.5


def test_y_up_amass_motion_is_rotated_upright_unless_up_is_passed(avatar, tmp_path, caplog):
    np.savez(tmp_path / "a.npz", poses=np.zeros((1, 156)), trans=np.zeros((1, 3)), mocap_framerate=60)
    assert load_motion(tmp_path / "a.npz", avatar).poses[0, 0].norm() < 1e-5
    assert "--up=z" in caplog.text
    supine_motion = load_motion(tmp_path / "a.npz", avatar, up="z", fps=10)
    assert (float(supine_motion.poses[0, 0, 0]), supine_motion.fps) == pytest.approx((-np.pi / 2, 10))
    assert compute_joint_positions(avatar, supine_motion)[..., 1].min() > 0


def test_up_axis_warning_is_logged_only_for_ambiguous_motion(avatar, tmp_path, caplog):
    # A Y-up motion that bends forward in one frame, in which it is upright along AMASS's default axis, Z.
    poses = np.zeros((60, 55, 3))
    poses[30, :4, 0] = 1.3, -1.3, -1.3, 0.4
    np.savez(tmp_path / "a.npz", poses=poses, fps=30)
    load_motion(tmp_path / "a.npz", avatar)
    assert "--up=y" in caplog.text
    caplog.clear()
    load_motion(save_smpl_motion(tmp_path, "smplx"), avatar)
    assert "--up" not in caplog.text


@pytest.mark.parametrize("translation_key", ["trans", "transl"])
@pytest.mark.parametrize(
    "column_counts", [{"poses": 165}, {"global_orient": 3, "body_pose": 63}], ids=["amass", "capture"]
)
def test_root_translation_is_read_from_either_key(avatar, tmp_path, column_counts, translation_key):
    arrays = {key: np.zeros((2, count)) for key, count in column_counts.items()}
    np.savez(tmp_path / "a.npz", **arrays, **{translation_key: [[0, 0, 0], [1, 0, 0]]})
    assert load_motion(tmp_path / "a.npz", avatar).translations[:, 0].diff() == pytest.approx(1, abs=0.2)


def test_floor_alignment_preserves_jump_height(avatar, tmp_path):
    stored_heights = np.array([0, 0, 0, 0.4, 0, 0])[:, None]
    np.savez(tmp_path / "a.npz", poses=np.zeros((6, 72)), trans=stored_heights * [0, 1, 0] + 5, fps=30)
    heights = load_motion(tmp_path / "a.npz", avatar, up="y").translations[:, 1]
    assert heights[3] - heights[0] == pytest.approx(0.37, abs=0.07)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        pytest.param({"poses": np.zeros((5, 144))}, "144 values of poses", id="wrong_pose_size"),
        pytest.param({"poses": np.zeros((0, 156))}, "no frames", id="no_frames"),
        pytest.param({"poses": np.zeros((5, 156)), "trans": np.zeros((4, 3))}, "5 poses but 4 rows", id="row_mismatch"),
        pytest.param({"poses": np.where(np.arange(5)[:, None] == 3, np.nan, np.zeros(156))}, "in frame 3", id="nan"),
        pytest.param({"poses": np.zeros((5, 156)), "mocap_framerate": 0}, r"must be in \[0.1, 2000\]", id="zero_fps"),
        pytest.param({"poses": np.zeros((5, 156), object)}, "cannot be read", id="object_array"),
        pytest.param(
            {"smpl_poses": np.zeros((5, 72)), "smpl_trans": np.ones((5, 3)), "smpl_scaling": 0},
            "NaN or infinite",
            id="zero_scale",
        ),
        pytest.param({"betas": np.zeros(16)}, "contains no motion", id="no_poses"),
    ],
)
def test_invalid_npz_error_names_file_and_cause(avatar, tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(SplatwearError, match=rf"a\.npz.*{message}"):
        load_motion(tmp_path / "a.npz", avatar)


@pytest.mark.parametrize("preset", ["walk", "turn", "wave"])
def test_preset_loops_and_stays_on_floor(avatar, preset):
    motion = load_motion(preset, avatar)
    animator = Animator(avatar)
    joints = compute_joint_positions(avatar, motion)
    assert (joints.roll(1, 0) - joints).norm(dim=2).max() < 0.16
    for frame in range(0, len(motion), 9):
        assert compute_floor_distance(animator, motion, frame) < 0.01
    step_length = (joints[:, JOINT["left_ankle"], 2] - joints[:, JOINT["right_ankle"], 2]).max()
    assert (step_length > 0.4) == (preset == "walk")
    assert (joints[:, JOINT["right_middle3"], 1] > joints[:, JOINT["head"], 1]).any() == (preset == "wave")
    assert abs(motion.heading()) < 10


def test_preset_rejects_up_axis(avatar):
    with pytest.raises(SplatwearError, match="Omit --up"):
        load_motion("walk", avatar, up="z")


def test_resampling_preserves_duration_and_interpolates_along_shortest_arc():
    poses = torch.zeros(2, 55, 3)
    poses[:, 0, 1] = torch.tensor([170.0, -170.0]).deg2rad()
    resampled = Motion(poses, torch.eye(3)[:2], 10).resampled(40)
    assert len(resampled) == 8
    yaws = resampled.poses[:5, 0, 1].rad2deg() % 360
    torch.testing.assert_close(yaws, torch.linspace(170, 190, 5), atol=0.01, rtol=0)
    assert resampled.translations[2].tolist() == [0.5, 0.5, 0]
