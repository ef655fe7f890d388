"""The files that `tryon` writes beside an avatar. The teacher and the training are mocked."""

from unittest.mock import Mock

import pytest
import torch

from splatwear import FittingRoom, SplatwearError, tryon, tryon_folder
from splatwear.formats.images import decode_png, encode_png
from tests.fixtures.garments import BLUE, create_shirt_photo

PREVIEW_IMAGE = torch.ones(3, 4, 4)


@pytest.fixture
def render_preview(monkeypatch):
    mock = Mock(return_value=encode_png(PREVIEW_IMAGE))
    monkeypatch.setattr("splatwear.pipelines.teacher_preview.render_teacher_preview", mock)
    return mock


@pytest.fixture
def dress(avatars, render_preview, monkeypatch):
    mock = Mock(side_effect=lambda garment, save: save(avatars(0)))
    monkeypatch.setattr(FittingRoom, "dress", mock)
    monkeypatch.setattr(FittingRoom, "create_datamodule", Mock())
    return mock


@pytest.fixture(params=["single", "batch"])
def run_tryon(request, avatars, tiny_tryon_options, dress, tmp_path, monkeypatch):
    """A function that tries on `photos/a.png` to write `a.avatar` in the working directory, and returns the status."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    create_shirt_photo().save("photos/a.png")

    def run(overwrite=False):
        if request.param == "batch":
            return tryon_folder(avatars(0), "photos", ".", "upper", overwrite, **tiny_tryon_options)["a"]
        try:
            tryon(avatars(0), "photos/a.png", out="a.avatar", overwrite=overwrite, **tiny_tryon_options)
        except SplatwearError as error:
            return str(error)
        return "done"

    return run


def test_existing_preview_requires_overwrite_before_any_work(run_tryon, render_preview, dress, tmp_path):
    path = tmp_path / "a.teacher.png"
    path.write_bytes(content := encode_png(torch.zeros(3, 2, 2)))
    assert "a.teacher.png already exists" in run_tryon()
    assert path.read_bytes() == content
    assert render_preview.call_count == dress.call_count == 0
    assert run_tryon(overwrite=True) == "done"
    assert torch.equal(decode_png(path.read_bytes()), PREVIEW_IMAGE)


def test_interrupted_run_resumes_only_with_same_inputs(run_tryon, render_preview, dress, tmp_path):
    finish_training, dress.side_effect = dress.side_effect, KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        run_tryon()
    dress.side_effect = finish_training
    create_shirt_photo(color=BLUE).save("photos/a.png")
    assert "a.teacher.png already exists" in run_tryon()
    create_shirt_photo().save("photos/a.png")
    assert run_tryon() == "done"
    assert (tmp_path / "a.avatar").is_file()
    assert render_preview.call_count == 1


@pytest.mark.parametrize("run_tryon", ["batch"], indirect=True)
@pytest.mark.parametrize("content", ["notes", "[]", '{"status": "ordered"}'])
def test_unrelated_status_file_requires_overwrite(run_tryon, tmp_path, content):
    path = tmp_path / "a.status.json"
    path.write_text(content)
    assert "a.status.json already exists" in run_tryon()
    assert path.read_text() == content
    assert run_tryon(overwrite=True) == "done"
