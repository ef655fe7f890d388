"""Moving an avatar's Gaussians with its mesh, its skeleton and its baked dynamics."""

from dataclasses import replace

import pytest
import torch

from splatwear import Animator, Avatar
from splatwear.body.rig import Rig
from splatwear.geometry.mesh import Mesh
from tests.fixtures.paths import REPOSITORY_ROOT


def test_gaussian_on_degenerate_face_follows_mesh_translation(avatars):
    avatar = avatars(4)
    faces = avatar.mesh.faces.clone()
    face_index = avatar.gaussian_faces[0]
    faces[face_index] = faces[face_index, 0].item()
    avatar = replace(avatar, mesh=Mesh(avatar.mesh.vertices, faces))
    translated = avatar.deformed(avatar.mesh.vertices + 0.1, avatar.body, avatar.joints)
    torch.testing.assert_close(translated.gaussians.means[0], avatar.gaussians.means[0] + 0.1)


def test_round_trip_through_canonical_pose_restores_avatar(avatars):
    avatar = avatars(1)
    canonical = Animator(avatar).canonical()
    assert torch.equal(Rig(canonical.body).canonical.pose, canonical.body.pose)
    restored = Animator(canonical).posed(avatar.body.pose, avatar.body.translation)
    assert (restored.gaussians.means - avatar.gaussians.means).norm(dim=1).quantile(0.999) < 1e-4
    assert torch.allclose(restored.joints, avatar.joints, atol=1e-5)


def test_version_1_tryon_avatar_animates_to_recorded_values():
    avatar = Avatar.load(REPOSITORY_ROOT / "tests/data/version_1_try_on.avatar")
    posed = Animator(avatar).gaussians(avatar.body.pose + 0.1, avatar.body.translation)
    assert posed.means[0].tolist() == pytest.approx([-0.2703, 1.5823, 0.454], abs=2e-4)
    assert posed.colors[0].tolist() == pytest.approx([0.3276, 0.2049, 0.0689], abs=2e-4)
