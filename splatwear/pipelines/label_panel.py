"""The viewer's controls for correcting part labels, and the only code through which the viewer writes a file."""

import html
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import viser
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import Part
from splatwear.editing.relabeling import MAX_COLOR_TOLERANCE, MAX_RADIUS_METERS, LabelEditor
from splatwear.reconstruction.fit_preview import PART_COLORS
from splatwear.utils.errors import SplatwearError, check_choice
from splatwear.utils.files import check_output_path

# From a ray's origin and direction in scene units to the index of the displayed Gaussian that it hits.
type Picker = Callable[[Float[Tensor, "3"], Float[Tensor, "3"]], int | None]

_PART_BY_NAME = {part.name.lower().replace("_", " "): part for part in Part}
_NAME_BY_PART = {part: name for name, part in _PART_BY_NAME.items()}
_NO_PART = "off"
_CENTIMETERS_PER_METER = 100
_DEFAULT_RADIUS_CENTIMETERS = 15.0
_DEFAULT_COLOR_TOLERANCE = 15.0


class OutputFile:
    """The one `.avatar` file that a viewer may write. No message from a client contains a path.

    Args:
        path: The destination, which is validated at once.
        overwrite: Replace an existing file. Without it, only the file that the last `save` wrote is replaced.
    """

    def __init__(self, path: Path | str, overwrite: bool = False) -> None:
        path = Path(path)
        check_output_path(path, overwrite, ".avatar")
        # A later change of the working directory or of a symbolic link in `path` must not move the destination.
        self.path = path.parent.resolve() / path.name
        self._overwrite = overwrite
        self._saved_signature: tuple[int, ...] | None = None

    def save(self, avatar: Avatar) -> None:
        """Write `avatar` atomically.

        Raises:
            SplatwearError: Another program has created or changed the file, and `overwrite` is false.
        """
        is_own_file = self.path.exists() and self._read_signature() == self._saved_signature
        avatar.save(self.path, self._overwrite or is_own_file)
        self._saved_signature = self._read_signature()

    def _read_signature(self) -> tuple[int, ...]:
        status = self.path.lstat()
        return status.st_ino, status.st_size, status.st_mtime_ns


class LabelPanel:
    """Relabels the regions of `avatar` that a client clicks, and saves the result to `output_file`.

    Viser's event loop only queues the commands. `run_pending_commands` runs them in order, on the caller's thread.

    Args:
        server: The server that gets the controls.
        avatar: The avatar to edit.
        output_file: The destination of the Save button.
        pick: Finds the Gaussian under a click.
    """

    def __init__(self, server: viser.ViserServer, avatar: Avatar, output_file: OutputFile, pick: Picker) -> None:
        self.editor = LabelEditor(avatar)
        self._output_file = output_file
        self._pick = pick
        self._saved_avatar = avatar
        self._commands: deque[Callable[[], str]] = deque()
        gui = server.gui
        self.part = gui.add_dropdown("Relabel as", [_NO_PART, *_PART_BY_NAME])
        max_radius = _CENTIMETERS_PER_METER * MAX_RADIUS_METERS
        self.radius = gui.add_slider("Radius (cm)", 0.5, max_radius, 0.5, _DEFAULT_RADIUS_CENTIMETERS)
        self.color_tolerance = gui.add_slider("Color tolerance", 0.0, MAX_COLOR_TOLERANCE, 1, _DEFAULT_COLOR_TOLERANCE)
        self.fill_holes = gui.add_checkbox("Fill small holes", True)
        undo_button = gui.add_button("Undo")
        save_button = gui.add_button("Save")
        self.status = gui.add_html(_format_status("Choose a part, and click a region that should have it."))
        gui.add_html(_format_legend())

        # Viser runs coroutines in the order of their messages, and plain functions on a thread pool.
        async def queue_click(event: viser.SceneClickEvent) -> None:
            radius = self.radius.value / _CENTIMETERS_PER_METER
            settings = self.part.value, radius, self.color_tolerance.value, self.fill_holes.value
            self._commands.append(partial(self._relabel, event, *settings))

        async def queue_undo(_: object) -> None:
            self._commands.append(self._undo)

        async def queue_save(_: object) -> None:
            self._commands.append(self._save)

        server.scene.on_click()(queue_click)  # type: ignore[arg-type]
        undo_button.on_click(queue_undo)
        save_button.on_click(queue_save)

    @property
    def has_unsaved_changes(self) -> bool:
        """Whether the labels differ from those that were last saved or, before that, loaded."""
        return not torch.equal(self.editor.avatar.gaussian_parts, self._saved_avatar.gaussian_parts)

    def run_pending_commands(self) -> None:
        """Run the queued clicks and button presses, and show each outcome. An error does not stop the viewer."""
        while self._commands:
            try:
                message = self._commands.popleft()()
            except (SplatwearError, OSError) as error:
                message = str(error)
            self.status.content = _format_status(f"{message} Unsaved changes." if self.has_unsaved_changes else message)

    def _relabel(
        self, click: viser.SceneClickEvent, part_name: str, radius: float, color_tolerance: float, fill_holes: bool
    ) -> str:
        check_choice("part", part_name, [_NO_PART, *_PART_BY_NAME])
        seed = self._pick(torch.tensor(click.ray_origin).float(), torch.tensor(click.ray_direction).float())
        if seed is None:
            return "The click hit no Gaussian."
        old_name = _NAME_BY_PART[Part(int(self.editor.avatar.gaussian_parts[seed]))]
        if part_name == _NO_PART:
            return f"The label here is {old_name}."
        region = self.editor.grow_region(seed, radius, color_tolerance, fill_holes)
        count = self.editor.relabel(region, _PART_BY_NAME[part_name])
        return f"Clicked {old_name}, and relabeled {count:,} Gaussians as {part_name}."

    def _undo(self) -> str:
        if not self.editor.edit_count:
            return "There is no edit to undo."
        self.editor.undo()
        return "Reverted the last edit."

    def _save(self) -> str:
        self._output_file.save(self.editor.avatar)
        self._saved_avatar = self.editor.avatar
        print(message := f"Wrote {self._output_file.path}", flush=True)
        return message


def _format_status(message: str) -> str:
    return _format_paragraph(html.escape(message))


def _format_legend() -> str:
    entries = []
    for name, part in _PART_BY_NAME.items():
        color = bytes((255 * PART_COLORS[part]).round().int().tolist()).hex()
        swatch = f'<span style="background: #{color}; border: 1px solid gray; padding: 0 0.5em"></span>'
        entries.append(f'<span style="white-space: nowrap; margin-right: 0.5em">{swatch} {name}</span>')
    return _format_paragraph(" ".join(entries))


def _format_paragraph(content: str) -> str:
    return f'<p style="margin: 0.5em 0.75em; font-size: 0.8em; overflow-wrap: anywhere">{content}</p>'
