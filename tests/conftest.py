"""Pytest fixtures that several test modules use."""

import numpy as np
import pytest
import torch
import yaml

from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import PARENTS
from splatwear.geometry.knn import PointIndex
from splatwear.metrics.perceptual import Perceptual
from splatwear.reconstruction.subjects import SyntheticSubject
from tests.fixtures.avatars import COARSE_DETAIL
from tests.fixtures.tryon import TINY_FIT_CONFIG, TINY_TRYON_CONFIG

pytest_plugins = ["tests.fixtures.environment"]

_VERTICES_PER_JOINT = 200


@pytest.fixture(scope="session")
def avatars(isolated_cache):
    """A function that loads the avatar of the synthetic subject with a given seed, at `COARSE_DETAIL`."""
    return lambda seed: SyntheticSubject(seed, COARSE_DETAIL).load_avatar()


@pytest.fixture(scope="module")
def perceptual():
    """The pretrained VGG16 behind LPIPS and the Gram term."""
    return Perceptual()


@pytest.fixture(scope="module")
def tiny_tryon_options(tmp_path_factory):
    """The `configs` and `profile` arguments that make `tryon` or `FittingRoom` train tiny networks for four steps."""
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(yaml.safe_dump(TINY_TRYON_CONFIG))
    return {"configs": [path], "profile": "cpu"}


@pytest.fixture
def tryon_fit_arguments(avatars, tmp_path, monkeypatch):
    """Command-line arguments that train a tiny AvatarVTON for six steps. `tmp_path` becomes the working directory."""
    monkeypatch.chdir(tmp_path)
    avatars(0).save("me.avatar")
    (tmp_path / "tiny.yaml").write_text(TINY_FIT_CONFIG)
    return ["fit", "--config=avatarvton.yaml", "--profile=cpu", "--config=tiny.yaml", "--data.people=me.avatar"]


@pytest.fixture
def anny_as_smplx(tmp_path, monkeypatch):
    """The path of an SMPL-X model file with Anny's mesh, shapes and skinning weights. SPLATWEAR_SMPLX points to it."""
    anny = load_body_model()
    vertices = anny.template.vertices
    rng = np.random.default_rng(0)
    np.savez(
        tmp_path / "SMPLX_MALE.npz",
        v_template=vertices,
        f=anny.template.faces,
        shapedirs=np.pad(anny.shape_directions[:10].permute(1, 2, 0), ((0, 0), (0, 0), (0, 390))),
        posedirs=np.zeros((len(vertices), 3, 486), np.float32),
        J_regressor=_fit_joint_regressor(vertices, anny.template_joints),
        kintree_table=np.array([PARENTS, range(55)]).astype(np.uint32),
        weights=anny.weights,
        **{f"hands_components{side}": 0.1 * rng.normal(size=(45, 45)) for side in "lr"},
        **{f"hands_mean{side}": 0.1 * rng.normal(size=45) for side in "lr"},
        lmk_faces_idx=np.arange(51),
        lmk_bary_coords=np.full((51, 3), 1 / 3),
    )
    monkeypatch.setenv("SPLATWEAR_SMPLX", str(tmp_path))
    yield tmp_path / "SMPLX_MALE.npz"
    load_body_model.cache_clear()


def _fit_joint_regressor(vertices, joints):
    """Return a (joints, vertices) matrix that gives each joint as an affine combination of its nearest vertices."""
    regressor = torch.zeros(len(joints), len(vertices))
    _, neighbor_indices = PointIndex(vertices).query_knn(joints, _VERTICES_PER_JOINT)
    for row, joint, neighbors in zip(regressor, joints, neighbor_indices, strict=True):
        homogeneous_vertices = torch.cat([vertices[neighbors], torch.ones(_VERTICES_PER_JOINT, 1)], 1)
        row[neighbors] = homogeneous_vertices.T.pinverse() @ torch.cat([joint, torch.ones(1)])
    return regressor
