"""The SMPL-X body model, compared with the `smplx` package."""

import numpy as np
import pytest
import smplx
import smplx.joint_names
import torch

from splatwear import SplatwearError
from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT_NAMES, PARENTS
from splatwear.body.smplx_body import decode_hand_poses, load_smplx

POSE_SIZES = {
    "global_orient": 3,
    "body_pose": 63,
    "jaw_pose": 3,
    "leye_pose": 3,
    "reye_pose": 3,
    "left_hand_pose": 45,
    "right_hand_pose": 45,
}


@pytest.fixture
def random_smplx_path(tmp_path, monkeypatch):
    """The path of a file of random arrays with the licensed model's names and shapes. SPLATWEAR_SMPLX points to it."""
    rng = np.random.default_rng(0)
    vertex_count = 10475
    np.savez(
        tmp_path / "SMPLX_NEUTRAL.npz",
        v_template=rng.normal(size=(vertex_count, 3)),
        f=rng.integers(vertex_count, size=(20908, 3)).astype(np.uint32),
        shapedirs=0.01 * rng.standard_normal((vertex_count, 3, 400), np.float32),
        posedirs=0.01 * rng.standard_normal((vertex_count, 3, 486), np.float32),
        J_regressor=rng.dirichlet(np.full(vertex_count, 0.001), 55),
        kintree_table=np.array([PARENTS, range(55)]).astype(np.uint32),
        weights=rng.dirichlet(np.full(55, 0.05), vertex_count),
        **{f"hands_components{side}": np.eye(45) for side in "lr"},
        **{f"hands_mean{side}": rng.normal(size=45) for side in "lr"},
        lmk_faces_idx=np.arange(51),
        lmk_bary_coords=np.full((51, 3), 1 / 3),
    )
    monkeypatch.setenv("SPLATWEAR_SMPLX", str(tmp_path))
    return tmp_path / "SMPLX_NEUTRAL.npz"


def test_posed_body_matches_smplx_package(random_smplx_path):
    torch.manual_seed(0)
    parameters = BodyParameters("smplx", torch.randn(10), 0.3 * torch.randn(55, 3), torch.randn(3))
    poses = dict(zip(POSE_SIZES, parameters.pose.view(1, -1).split(list(POSE_SIZES.values()), 1), strict=True))
    reference_model = smplx.SMPLX(str(random_smplx_path), use_pca=False, flat_hand_mean=True)
    expected = reference_model(betas=parameters.shape[None], transl=parameters.translation[None], **poses)
    actual = load_smplx("smplx", "neutral")(parameters)
    torch.testing.assert_close(actual.mesh.vertices, expected.vertices[0].detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.joints, expected.joints[0, :55].detach(), atol=1e-4, rtol=0)


def test_joint_names_match_smplx_package():
    assert tuple(name.removesuffix("_smplhf") for name in smplx.joint_names.JOINT_NAMES[:55]) == JOINT_NAMES


@pytest.mark.parametrize("component_count", [6, 12])
def test_decode_hand_poses_matches_smplx_package(anny_as_smplx, component_count):
    left, right = torch.randn(2, 1, component_count, generator=torch.Generator().manual_seed(0))
    reference_model = smplx.SMPLX(str(anny_as_smplx), num_pca_comps=component_count)
    expected = reference_model(left_hand_pose=left, right_hand_pose=right, return_full_pose=True).full_pose[0, -90:]
    assert torch.allclose(decode_hand_poses("male", left[0], right[0]), expected, atol=1e-5)


def test_missing_model_error_names_environment_variable_and_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWEAR_SMPLX", str(tmp_path))
    with pytest.raises(SplatwearError, match=r"SPLATWEAR_SMPLX to the directory that contains SMPLX_MALE\.npz"):
        load_body_model("smplx-male")
