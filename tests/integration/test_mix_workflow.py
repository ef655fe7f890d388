"""The `mix` command, alone and in sequence with `import`, `info`, `render` and `export`."""

import json

import pytest
import torch

from splatwear import Avatar, picture
from splatwear.cli.main import main
from splatwear.formats.images import decode_png
from splatwear.people.dressing import built_in_person
from tests.fixtures.scans import save_ply


@pytest.mark.slow
def test_scan_is_imported_mixed_rendered_and_exported(avatars, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    scan = built_in_person(2).scan
    save_ply(scan, tmp_path / "my scan.ply")
    avatars(1).save("model.avatar")
    # Another test module may have imported the same scan into the shared cache.
    monkeypatch.setenv("SPLATWEAR_CACHE", str(tmp_path / "cache"))

    caplog.clear()
    main(["import", "my scan.ply", "--out", "user.avatar"])
    assert "Building an avatar" in caplog.text

    caplog.clear()
    capsys.readouterr()
    main(["mix", "my scan.ply", "model.avatar", "--out", "mixed.avatar"])
    stdout = capsys.readouterr().out
    assert "Building an avatar" not in caplog.text
    assert "garment_stretch is" in caplog.text
    for metric_label in ("Neck gap", "Garment stretch", "New intersections", "Skin delta e"):
        assert metric_label in stdout

    main(["info", "mixed.avatar", "--json"])
    info = json.loads(capsys.readouterr().out)
    assert info["height_m"] == pytest.approx(float(scan.mesh.vertices[:, 1].max()), abs=0.03)
    assert info["report"]["new_intersections"] == 0
    assert info["joints"]["left_wrist"][0] > 0 > info["joints"]["right_wrist"][0]

    main(["render", "mixed.avatar", "--out", "back.png", "--yaw", "180", "--size", "200", "--background", "white"])
    expected = picture(Avatar.load("mixed.avatar"), 180, size=200, background=(1, 1, 1))
    actual = decode_png((tmp_path / "back.png").read_bytes())
    assert (actual - expected).abs().max() < 1 / 255

    main(["export", "mixed.avatar", "--out", "mixed.ply"])
    assert f"element vertex {info['gaussians']}\n".encode() in (tmp_path / "mixed.ply").read_bytes()[:100]


def test_mix_command_saves_user_shape_in_model_pose_and_prints_report(avatars, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = avatars(1)
    avatars(0).save("user.avatar")
    model.save("model.avatar")
    main(["mix", "user.avatar", "model.avatar", "--out", "mixed.avatar", "--reshape", "offsets", "--refine", "none"])
    stdout = capsys.readouterr().out
    assert "Wrote mixed.avatar" in stdout
    assert "Neck gap" in stdout
    mixed = Avatar.load("mixed.avatar")
    torch.testing.assert_close(mixed.body.shape, avatars(0).body.shape)
    torch.testing.assert_close(mixed.body.pose, model.body.pose)
