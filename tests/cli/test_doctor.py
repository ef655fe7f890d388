"""The `splatwear doctor` command."""

from splatwear.cli.main import main


def test_doctor_reports_installed_components_and_setup_steps(anny_as_smplx, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    main(["doctor"])
    report = capsys.readouterr().out
    assert f"SMPL-X: {anny_as_smplx}" in report
    assert "Renderer: " in report
    assert "seamfix-compact: shipped" in report
    assert "zoo pull timm/vgg16.tv_in1k" in report
    assert "set SPLATWEAR_SMPLX" not in report
    monkeypatch.delenv("SPLATWEAR_SMPLX")
    main(["doctor"])
    assert "set SPLATWEAR_SMPLX" in capsys.readouterr().out
