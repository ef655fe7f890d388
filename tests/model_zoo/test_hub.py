"""Test pushing weights to a mock Hugging Face Hub and loading them from it."""

import huggingface_hub
import pytest
import yaml

from splatwear import SplatwearError, push_weights
from splatwear.cli.main import main
from splatwear.model_zoo.loading import load_adapter, load_backbone
from splatwear.model_zoo.refiner import Refiner
from splatwear.model_zoo.registry import load_registry
from tests.fixtures.mock_hub import run_mock_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock Hub that receives all requests of `huggingface_hub`, whose cache is empty."""
    with run_mock_hub() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        # Users set a very large value to disable this timeout.
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", "mock token")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


def get_model_card(hub, repository):
    """Return README.md from the latest commit of `repository`."""
    return list(hub.repositories[repository]["commits"].values())[-1]["README.md"].decode()


def test_pushed_adapter_is_private_and_loads_by_name_by_revision_and_offline(hub, monkeypatch):
    first_revision = push_weights("seamfix-compact", "owner/adapter")
    assert hub.repositories["owner/adapter"]["private"]
    assert "not the paper's weights" in get_model_card(hub, "owner/adapter")
    with pytest.raises(SplatwearError, match=r"already contains.*--overwrite"):
        push_weights("fullbodyfix-compact", "owner/adapter")
    push_weights("fullbodyfix-compact", "owner/adapter", overwrite=True)
    assert load_adapter("owner/adapter")[0].digest == load_registry()["fullbodyfix-compact"].sha256
    assert load_adapter(f"owner/adapter@{first_revision}")[0].digest == load_registry()["seamfix-compact"].sha256

    hub.repositories.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_adapter("owner/adapter")[0].variant == "fullbodyfix"
    with pytest.raises(SplatwearError, match="Could not download owner/other"):
        load_adapter("owner/other")


def test_zoo_push_uploads_public_backbone(hub):
    main(["zoo", "push", "compact", "owner/backbone", "--public"])
    assert not hub.repositories["owner/backbone"]["private"]
    assert load_backbone("owner/backbone").provenance == load_backbone("compact").provenance


def test_push_weights_rejects_public_repository_without_public_flag(hub):
    push_weights("seamfix-compact", "owner/public", public=True)
    with pytest.raises(SplatwearError, match="is public"):
        push_weights("fullbodyfix-compact", "owner/public")
    assert len(hub.repositories["owner/public"]["commits"]) == 2


def test_model_card_lists_scores_escapes_markup_and_omits_local_path(hub, tmp_path):
    scores = {"psnr": 31.25, "lpips": 0.05}
    adapter = Refiner("compact").extract_adapter("seamfix", (8, 8), "<b>source</b>\n---", scores)
    adapter.save(tmp_path / "run/adapter.safetensors")
    push_weights(tmp_path / "run", "owner/adapter")
    card = get_model_card(hub, "owner/adapter")
    assert yaml.safe_load(card.split("---\n")[1]) == {"license": "other", "library_name": "splatwear"}
    assert "| Refined | 31.2 | 0.050 |" in card
    assert "<b>" not in card
    assert str(tmp_path) not in card
