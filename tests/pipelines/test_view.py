"""The interactive viewer: its server, its playback, its output file and its page in a browser."""

import shutil
import socket
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from playwright.sync_api import sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from splatwear import Avatar, SplatwearError
from splatwear.avatar.parts import Part
from splatwear.cli.main import main
from splatwear.formats.images import decode_png
from splatwear.pipelines.label_panel import OutputFile
from splatwear.pipelines.view import Viewer
from splatwear.reconstruction.fit_preview import PART_COLORS

BROWSER_PATH = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
BROWSER_FLAGS = [
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
TIMEOUT_SECONDS = 120
# The part of the page to the left of the control panel, in pixels.
SCENE_REGION = {"x": 0, "y": 0, "width": 470, "height": 360}
RED = (1.0, 0.0, 0.0)
GREEN = (0.0, 1.0, 0.0)
LOWER_GARMENT_LABEL_COLOR = (0.42, 0.3, 0.84)
MESH_COLOR = (0.4, 0.42, 0.52)
MANNEQUIN_COLOR = (0.6, 0.6, 0.6)


def create_uniform_avatar(avatar, color):
    """Return `avatar` in one `color` and with a tenth of its Gaussians, because the browser renders in software."""
    is_kept = torch.rand(len(avatar.gaussians), generator=torch.Generator().manual_seed(0)) < 0.1
    avatar = avatar.select_subset(torch.ones(len(avatar.mesh.faces), dtype=torch.bool), is_kept)
    colors = torch.tensor(color).expand(len(avatar.gaussians), 3)
    return replace(avatar, gaussians=replace(avatar.gaussians, colors=colors, scales=4 * avatar.gaussians.scales))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as temporary_socket:
        return temporary_socket.getsockname()[1]


@pytest.fixture
def viewer(avatars):
    colors = {"<b>red</b>": RED, "green": GREEN}
    uniform_avatars = {name: create_uniform_avatar(avatars(2), color) for name, color in colors.items()}
    viewer = Viewer(uniform_avatars, {}, find_free_port())
    yield viewer
    viewer.server.stop()


@pytest.fixture
def editing_viewer(avatars, tmp_path):
    """A viewer that saves to `fixed.avatar` in `tmp_path`."""
    output_file = OutputFile(tmp_path / "fixed.avatar")
    viewer = Viewer({"red": create_uniform_avatar(avatars(2), RED)}, {}, find_free_port(), output_file)
    yield viewer
    viewer.server.stop()


@pytest.fixture(scope="module")
def browser():
    if BROWSER_PATH is None:
        pytest.skip("requires Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH, args=BROWSER_FLAGS)


class ViewerPage:
    """A browser tab that shows `viewer`. Its waiting methods also run the viewer's updates."""

    def __init__(self, browser, viewer):
        self.viewer = viewer
        self.page = browser.new_page(viewport={"width": 800, "height": 360})
        self.page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        self.page.goto(f"{viewer.url}/?fixedDpr=1")

    def close(self):
        self.page.close()

    def wait_until(self, predicate):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self.viewer.update()
            if predicate():
                return
        pytest.fail(f"The predicate was not satisfied within {TIMEOUT_SECONDS} seconds.")

    def wait_for_text(self, text):
        self.wait_until(self.page.get_by_text(text).count)

    def wait_for_mask(self, color, predicate=lambda mask: mask.sum() > 4000):
        """Poll until the mask of the pixels with `color` satisfies `predicate`, and return that mask."""
        masks = []

        def check_screenshot():
            image = decode_png(self.page.screenshot(clip=SCENE_REGION))
            masks.append((image - torch.as_tensor(color)[:, None, None]).abs().amax(0) < 0.1)
            return predicate(masks[-1])

        self.wait_until(check_screenshot)
        return masks[-1]

    def select_option(self, control_name, option_name):
        self.page.get_by_role("combobox", name=control_name).click()
        self.page.get_by_role("option", name=option_name, exact=True).click()

    def press_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()


def test_viewer_binds_to_loopback_and_rejects_foreign_origin(viewer):
    assert viewer.server.get_host() == "127.0.0.1"
    with pytest.raises(InvalidStatus, match="403"):
        connect(viewer.url.replace("http", "ws"), origin="https://elsewhere.example", proxy=None)


def test_playback_advances_in_real_time_from_slider_position(viewer, monkeypatch):
    viewer.motion.value = "turn"
    viewer.update()
    now = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr("splatwear.pipelines.view.time", SimpleNamespace(monotonic=lambda: now))
        viewer.update()
        viewer.frame.value = 100
        viewer.playing.value = True
        now += 1.01
        viewer.update()
    # The motion has 120 frames at 30 fps.
    assert viewer.frame.value == (100 + 30) % 120


def test_dense_avatar_plays_with_fewer_gaussians_and_pauses_with_all(viewer, monkeypatch):
    monkeypatch.setattr("splatwear.pipelines.view._MAX_PLAYBACK_GAUSSIANS", 0)
    monkeypatch.setattr("splatwear.pipelines.playback_proxy._CELL_SIZE_METERS", 0.05)
    counts = [len(viewer._splat_node.centers)]
    viewer.motion.value = "turn"
    for is_playing in (True, False):
        viewer.playing.value = is_playing
        viewer.update()
        counts.append(len(viewer._splat_node.centers))
    assert counts[0] == counts[2] > 2 * counts[1]


def test_browser_renders_avatar_and_responds_to_controls(browser, viewer):
    with closing(ViewerPage(browser, viewer)) as tab:
        initial_mask = tab.wait_for_mask(RED)
        assert initial_mask.any(1).sum() > 2 * initial_mask.any(0).sum()
        assert tab.page.get_by_role("combobox", name="Avatar").input_value() == "<b>red</b>"
        assert tab.page.get_by_role("button", name="Save", exact=True).count() == 0
        tab.select_option("Avatar", "green")
        tab.wait_for_mask(GREEN)
        tab.select_option("Motion", "wave")
        viewer.update()
        viewer.frame.value = 45
        # The raised arm covers new pixels in the top third of the image.
        tab.wait_for_mask(GREEN, lambda mask: (mask & ~initial_mask)[:120].sum() > 300)
        tab.select_option("Show", "labels")
        tab.wait_for_mask(LOWER_GARMENT_LABEL_COLOR, lambda mask: mask.sum() > 1000)
        tab.select_option("Show", "mesh")
        tab.wait_for_mask(LOWER_GARMENT_LABEL_COLOR, lambda mask: not mask.any())
        tab.wait_for_mask(MESH_COLOR, lambda mask: mask.sum() > 1000)
        tab.select_option("Show", "body")
        tab.wait_for_mask(MANNEQUIN_COLOR, lambda mask: mask.sum() > 3000)


@pytest.mark.slow
def test_browser_click_relabels_region_that_can_be_saved_and_undone(browser, editing_viewer, tmp_path):
    original = editing_viewer.label_panel.editor.avatar
    output_path = tmp_path / "fixed.avatar"
    editing_viewer.layer.value = "labels"
    with closing(ViewerPage(browser, editing_viewer)) as tab:
        top_mask = tab.wait_for_mask(PART_COLORS[Part.UPPER_GARMENT], lambda mask: mask.sum() > 1000)
        row, column = top_mask.nonzero().median(0).values.tolist()
        tab.select_option("Relabel as", "hair")
        tab.page.mouse.click(column, row)
        tab.wait_for_text("Gaussians as hair. Unsaved changes.")
        tab.wait_for_mask(PART_COLORS[Part.HAIR], lambda mask: mask[row, column])

        tab.press_button("Save")
        tab.wait_for_text(f"Wrote {output_path}")
        saved = Avatar.load(output_path)
        for name in ("gaussian_parts", "face_parts"):
            old_parts, new_parts = getattr(original, name), getattr(saved, name)
            assert new_parts[new_parts != old_parts].unique().tolist() == [Part.HAIR]
        changed_means = saved.gaussians.means[saved.gaussian_parts != original.gaussian_parts]
        # The default radius is 0.15 m.
        assert 0.2 < torch.pdist(changed_means).max() <= 0.3

        tab.press_button("Undo")
        tab.wait_for_text("Reverted the last edit. Unsaved changes.")
        assert torch.equal(editing_viewer.label_panel.editor.avatar.gaussian_parts, original.gaussian_parts)
        output_path.write_bytes(b"another program's file")
        tab.press_button("Save")
        tab.wait_for_text("already exists")
    assert [path.read_bytes() for path in tmp_path.glob("*.avatar")] == [b"another program's file"]


def test_output_file_replaces_only_its_own_save_unless_overwrite_is_set(avatars, tmp_path):
    path = tmp_path / "fixed.avatar"
    output_file, other_output_file = OutputFile(path), OutputFile(path)
    output_file.save(avatars(2))
    output_file.save(replace(avatars(2), report={"version": 2}))
    with pytest.raises(SplatwearError, match="already exists"):
        other_output_file.save(avatars(2))
    assert Avatar.load(path).report == {"version": 2}
    OutputFile(path, overwrite=True).save(replace(avatars(2), report={"version": 3}))
    assert Avatar.load(path).report == {"version": 3}


def test_output_file_destination_is_fixed_at_startup(avatars, tmp_path, monkeypatch):
    first, second, link = tmp_path / "first", tmp_path / "second", tmp_path / "link"
    first.mkdir()
    second.mkdir()
    (second / "other.avatar").write_bytes(b"unchanged")
    link.symlink_to(first)
    monkeypatch.chdir(tmp_path)
    output_file = OutputFile("link/fixed.avatar", overwrite=True)
    monkeypatch.chdir(second)
    link.unlink()
    link.symlink_to(second)
    (first / "fixed.avatar").symlink_to(second / "other.avatar")
    output_file.save(avatars(2))
    assert [path.read_bytes() for path in second.iterdir()] == [b"unchanged"]
    assert torch.equal(Avatar.load(first / "fixed.avatar").gaussian_parts, avatars(2).gaussian_parts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "a.avatar"], "a.avatar already exists"),
        (["--out", "fixed.ply"], "must end in .avatar"),
        (["--overwrite"], "--overwrite requires --out"),
        (["b.avatar", "--out", "fixed.avatar"], "one avatar, got 2"),
    ],
)
def test_view_command_rejects_invalid_output_before_serving(avatars, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("viser.ViserServer")
    for name in ("a.avatar", "b.avatar"):
        avatars(2).save(name)
    with pytest.raises(SystemExit, match=message):
        main(["view", "a.avatar", *arguments])
