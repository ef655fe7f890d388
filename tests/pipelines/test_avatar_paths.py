"""Public functions that take an avatar also take the path of an avatar file."""

import torch

import splatwear


def test_public_functions_accept_avatar_paths(avatars, tmp_path):
    avatar = avatars(0)
    path = tmp_path / "me.avatar"
    avatar.save(path)
    assert splatwear.describe(path) == splatwear.describe(avatar)
    assert torch.equal(splatwear.picture(str(path), size=32), splatwear.picture(avatar, size=32))
    assert torch.equal(splatwear.load_motion("walk", path).poses, splatwear.load_motion("walk", avatar).poses)
    assert torch.equal(splatwear.posed(path, "walk", 3).joints, splatwear.posed(avatar, "walk", 3).joints)
    assert torch.equal(splatwear.Animator(path).avatar.joints, avatar.joints)

    splatwear.export(path, tmp_path / "me.ply")
    assert (tmp_path / "me.ply").stat().st_size > len(avatar.gaussians)
    splatwear.film(path, tmp_path / "me.mp4", size=16, fps=1)
    assert (tmp_path / "me.mp4").is_file()
