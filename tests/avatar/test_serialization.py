"""Saving and loading avatar files."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from splatwear import Avatar, SplatwearError, describe
from splatwear.body.registry import load_body_model
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.random_geometry import PROPERTY_SEEDS, sample_gaussians
from tests.fixtures.working_directory import non_ascii_working_directory  # noqa: F401

VERSION_1_PATH = REPOSITORY_ROOT / "tests/data/version_1.avatar"


def list_tensors(avatar):
    return [
        avatar.mesh.vertices,
        avatar.mesh.faces,
        avatar.face_parts,
        avatar.weights,
        *avatar.gaussians.tensors().values(),
        avatar.gaussian_faces,
        avatar.gaussian_parts,
        avatar.body.shape,
        avatar.body.pose,
        avatar.body.translation,
        avatar.joints,
    ]


def save_modified_avatar(path, modify):
    """Save the version 1 avatar to `path` after `modify(tensors, header)` has changed it in place."""
    tensors = safetensors.torch.load(VERSION_1_PATH.read_bytes())
    with safetensors.safe_open(VERSION_1_PATH, "pt") as file:
        header = json.loads(file.metadata()["splatwear.avatar"])
    modify(tensors, header)
    safetensors.torch.save_file(tensors, path, {"splatwear.avatar": json.dumps(header)})
    return path


def test_avatar_round_trip_is_exact(avatars, tmp_path):
    original = avatars(0)
    original = original.deformed(original.mesh.vertices * 1.1, original.body, original.joints)
    original.save(tmp_path / "é 1.avatar")
    loaded = Avatar.load(tmp_path / "é 1.avatar")
    assert all(map(torch.equal, list_tensors(loaded), list_tensors(original), strict=True))
    assert [(credit.name, credit.licence) for credit in loaded.credits] == [("anny", "Apache-2.0")]


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_avatar_round_trip_preserves_random_gaussians(tmp_path, seed):
    torch.manual_seed(seed)
    avatar = Avatar.load(VERSION_1_PATH)
    expected = sample_gaussians(len(avatar.gaussians))
    replace(avatar, gaussians=expected).save(tmp_path / "a.avatar")
    actual = Avatar.load(tmp_path / "a.avatar").gaussians
    torch.testing.assert_close(actual.tensors(), expected.tensors(), atol=0, rtol=0)


@pytest.mark.usefixtures("non_ascii_working_directory")
def test_save_stores_body_parameters_without_model_arrays(avatars):
    avatars(0).save("a.avatar")
    tensors = safetensors.torch.load_file("a.avatar")
    body_tensors = {name: tensor for name, tensor in tensors.items() if name.startswith("body.")}
    assert body_tensors.keys() == {"body.shape", "body.pose", "body.translation", "body.joints"}
    assert sum(tensor.numel() for tensor in body_tensors.values()) < 1000


def test_version_1_file_loads_and_body_parameters_reproduce_joints():
    avatar = Avatar.load(VERSION_1_PATH)
    assert describe(avatar)["gaussians"] == 100
    torch.testing.assert_close(load_body_model("anny")(avatar.body).joints, avatar.joints, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda tensors, header: header.update(version=3), "format version 3.*Upgrade Splatwear"),
        (lambda tensors, header: tensors.pop("mesh.faces"), "mesh.faces"),
        (lambda tensors, header: tensors["gaussians.faces"].fill_(10**6), "gaussian_faces must be in"),
        (lambda tensors, header: tensors["gaussians.means"].fill_(torch.nan), "means tensor contains NaN"),
    ],
    ids=["newer_version", "missing_tensor", "index_out_of_range", "nan"],
)
def test_load_rejects_corrupted_or_newer_file(tmp_path, modify, message):
    path = save_modified_avatar(tmp_path / "a.avatar", modify)
    with pytest.raises(SplatwearError, match=message):
        Avatar.load(path)


@pytest.mark.parametrize("length", [0, 7, 100, -1])
def test_load_rejects_truncated_file(tmp_path, length):
    (tmp_path / "a.avatar").write_bytes(VERSION_1_PATH.read_bytes()[:length])
    with pytest.raises(SplatwearError, match=r"a\.avatar is damaged"):
        Avatar.load(tmp_path / "a.avatar")


def test_failed_save_preserves_existing_file_and_leaves_no_temporary_file(tmp_path):
    avatar = Avatar.load(VERSION_1_PATH)
    path = tmp_path / "a.avatar"
    path.write_bytes(b"existing")
    with pytest.raises(SplatwearError, match="--overwrite"):
        avatar.save(path)
    with pytest.raises(SplatwearError, match="joints tensor contains NaN"):
        replace(avatar, joints=avatar.joints * torch.nan).save(path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"existing"]


def test_synthesized_faces_survive_editing_and_require_version_2(tmp_path):
    original = Avatar.load(VERSION_1_PATH)
    marked = replace(original, synthesized_faces=torch.tensor([1, 3]))
    joined = original.concatenate(marked)
    face_mask = torch.arange(len(joined.mesh.faces)) > len(original.mesh.faces)
    subset = joined.select_subset(face_mask, face_mask[joined.gaussian_faces])
    for avatar, expected_version, expected_faces in ((original, 1, []), (subset, 2, [0, 2])):
        avatar.save(tmp_path / "a.avatar", overwrite=True)
        with safetensors.safe_open(tmp_path / "a.avatar", "pt") as file:
            assert json.loads(file.metadata()["splatwear.avatar"])["version"] == expected_version
        assert Avatar.load(tmp_path / "a.avatar").synthesized_faces.tolist() == expected_faces
