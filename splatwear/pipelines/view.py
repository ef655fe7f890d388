"""An interactive viewer in the browser, built on Viser: `splatwear view`."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import viser
import websockets.asyncio.server
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar, AvatarLike, resolve_avatar
from splatwear.body.mannequin import MANNEQUIN_GRAY, create_mannequin
from splatwear.editing.relabeling import pick_gaussian
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.geometry.mesh import Mesh
from splatwear.motion.motion import Motion
from splatwear.motion.presets import PRESETS
from splatwear.pipelines.label_panel import LabelPanel, OutputFile
from splatwear.pipelines.playback_proxy import create_playback_proxy
from splatwear.pipelines.render import MotionLike, compute_motion_extent, resolve_motion
from splatwear.reconstruction.fit_preview import PART_COLORS
from splatwear.utils.errors import SplatwearError, check_range
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

_HOST = "127.0.0.1"
# Browsers let any website open a WebSocket to localhost, and without an origin check Viser would send it the avatar.
_ALLOWED_ORIGINS = [re.compile(r"http://(127\.0\.0\.1|localhost)(:\d+)?")]
# Viser stores covariances as float16, in which a square millimeter underflows, so the scene is in centimeters.
_SCENE_UNITS_PER_METER = 100.0
_NO_MOTION = "none"
_GIVEN_MOTION = "given"
# The weight of the part's color in each layer that shows Gaussians.
_LABEL_WEIGHT_BY_LAYER = {"Gaussians": 0.0, "overlay": 0.5, "labels": 1.0}
_LAYERS = (*_LABEL_WEIGHT_BY_LAYER, "mesh", "body")
_MESH_RGB = (150, 160, 180)
_MANNEQUIN_RGB = (round(255 * MANNEQUIN_GRAY),) * 3
_UPDATE_INTERVAL_SECONDS = 1 / 30
# An avatar with more Gaussians is replaced by a proxy while a motion plays.
_MAX_PLAYBACK_GAUSSIANS = 200_000
_MAX_EXTENT_FRAMES = 50
_MIN_METERS_PER_PIXEL = 1e-4


class _SceneState(NamedTuple):
    """Everything that determines what is sent to the clients."""

    avatar_name: str
    labeled_avatar: Avatar  # Compared by identity. Each edit creates a new one.
    layer: str
    motion_name: str
    frame: int
    is_playing: bool
    meters_per_pixel: float


class Viewer:
    """A Viser server on 127.0.0.1. All state changes in `update`, which polls the values of the GUI controls.

    Args:
        avatars: The avatars, by the names that the GUI shows.
        motions: A motion for any of those names, which starts playing at once.
        port: The TCP port. If it is in use, the next free one is taken.
        output_file: If given, the labels of the only avatar can be corrected and saved there.
    """

    def __init__(
        self,
        avatars: Mapping[str, Avatar],
        motions: Mapping[str, MotionLike],
        port: int = 8080,
        output_file: OutputFile | None = None,
    ) -> None:
        check_range("port", port, 1, 65535)
        if not avatars:
            raise SplatwearError("avatars is empty. Pass at least one avatar.")
        if output_file is not None and len(avatars) > 1:
            raise SplatwearError(f"--out saves the labels of one avatar, got {len(avatars)} avatars. Pass only one.")
        self._animators = {name: Animator(avatar) for name, avatar in avatars.items()}
        self._proxies: dict[str, tuple[Animator, Int[Tensor, " n"]]] = {}
        self._motions = {
            (name, _GIVEN_MOTION): resolve_motion(avatars[name], motion) for name, motion in motions.items()
        }
        serve_allowed_origins = partial(websockets.asyncio.server.serve, origins=_ALLOWED_ORIGINS)
        with mock.patch.object(websockets.asyncio.server, "serve", serve_allowed_origins):
            self.server = viser.ViserServer(_HOST, port, "Splatwear", verbose=False)
        self.url = f"http://{_HOST}:{self.server.get_port()}"
        gui = self.server.gui
        gui.configure_theme(show_logo=False, show_share_button=False)
        self.avatar = gui.add_dropdown("Avatar", list(avatars))
        self.layer = gui.add_dropdown("Show", _LAYERS, initial_value="Gaussians" if output_file is None else "overlay")
        self.motion = gui.add_dropdown("Motion", [*([_GIVEN_MOTION] if motions else []), _NO_MOTION, *PRESETS])
        self.playing = gui.add_checkbox("Play", bool(motions))
        self.frame = gui.add_slider("Frame", 0, 1, 1, 0)
        self.label_panel: LabelPanel | None = None
        if output_file is None:
            gui.add_markdown("To correct labels, run with `--out`.")
        else:
            self.label_panel = LabelPanel(self.server, next(iter(avatars.values())), output_file, self._pick_gaussian)
        self._sent_state: _SceneState | None = None
        self._displayed_gaussians: Gaussians | None = None
        self._last_update_seconds = time.monotonic()
        self._fractional_frame = 0.0
        self._add_floor()
        self._set_initial_camera(face_performer=bool(motions))
        self.update()

    def update(self) -> None:
        """Apply any edits, advance the playback by the elapsed time, and send the scene if it has changed."""
        avatar = self._animators[self.avatar.value].avatar
        if self.label_panel is not None:
            self.label_panel.run_pending_commands()
            avatar = self.label_panel.editor.avatar
        motion = self._get_selected_motion()
        now = time.monotonic()
        self.frame.max = max(1, len(motion) - 1)
        self.frame.disabled = len(motion) == 1
        if self.frame.value != int(self._fractional_frame):
            self._fractional_frame = self.frame.value
        # Frames are dropped as needed to play in real time.
        elapsed_frames = self.playing.value * (now - self._last_update_seconds) * motion.fps
        self._fractional_frame = (self._fractional_frame + elapsed_frames) % len(motion)
        self._last_update_seconds = now
        frame = int(self._fractional_frame)
        if self.frame.value != frame:
            self.frame.value = frame  # type: ignore[misc]
        pose, translation = motion.poses[frame], motion.translations[frame]
        joints = self._animators[self.avatar.value].rig.compute_joints(pose, translation)
        meters_per_pixel = self._compute_meters_per_pixel(joints)
        is_playing = self.playing.value and len(motion) > 1
        state = _SceneState(
            self.avatar.value, avatar, self.layer.value, self.motion.value, frame, is_playing, meters_per_pixel
        )
        if state != (sent := self._sent_state):
            is_new_node = sent is None or state.avatar_name != sent.avatar_name or state.layer != sent.layer
            self._send_avatar(state, pose, translation, is_new_node)
            self._sent_state = state

    def run(self) -> None:
        """Print the URL and serve until interrupted."""
        print(f"Open {self.url} in a browser. Ctrl+C stops the viewer.", flush=True)
        try:
            while True:
                deadline = time.monotonic() + _UPDATE_INTERVAL_SECONDS
                if self.server.get_clients():
                    self.update()
                elif self.label_panel is not None:
                    # A client may disconnect right after it requests a save.
                    self.label_panel.run_pending_commands()
                time.sleep(max(_UPDATE_INTERVAL_SECONDS / 4, deadline - time.monotonic()))
        finally:
            self.server.stop()
            if self.label_panel is not None and self.label_panel.has_unsaved_changes:
                logger.warning("The label edits since the last save were discarded.")

    def _add_floor(self) -> None:
        self.server.scene.set_up_direction("+y")
        self.server.scene.add_grid(
            "/floor",
            8 * _SCENE_UNITS_PER_METER,
            8 * _SCENE_UNITS_PER_METER,
            plane="xz",
            cell_size=_SCENE_UNITS_PER_METER / 4,
            section_size=_SCENE_UNITS_PER_METER,
            fade_distance=30 * _SCENE_UNITS_PER_METER,
        )

    def _set_initial_camera(self, face_performer: bool) -> None:
        """Frame the whole selected motion, from its heading if `face_performer` and otherwise from yaw 0."""
        motion = self._get_selected_motion()
        subsampled = motion.resampled(motion.fps * min(1, _MAX_EXTENT_FRAMES / len(motion)))
        points = compute_motion_extent(self._animators[self.avatar.value], subsampled)
        fitted_camera = fit_camera_to_points(points, motion.heading() if face_performer else 0.0, 5)
        camera = self.server.initial_camera
        camera.position = _SCENE_UNITS_PER_METER * fitted_camera.position().numpy()
        camera.look_at = _SCENE_UNITS_PER_METER * sum(points.aminmax(dim=0), torch.zeros(3)).numpy() / 2
        camera.up = (0.0, 1.0, 0.0)
        camera.fov = 0.7
        camera.near = 0.02 * _SCENE_UNITS_PER_METER
        camera.far = 200 * _SCENE_UNITS_PER_METER

    def _get_selected_motion(self) -> Motion:
        """Return the selected preset or given motion, or else a single frame of the avatar's own pose."""
        avatar_name, motion_name = key = self.avatar.value, self.motion.value
        avatar = self._animators[avatar_name].avatar
        if key not in self._motions:
            own_pose = Motion(avatar.body.pose[None], avatar.body.translation[None], 1.0)
            self._motions[key] = resolve_motion(avatar, motion_name) if motion_name in PRESETS else own_pose
        return self._motions[key]

    def _compute_meters_per_pixel(self, joints: Float[Tensor, "joints 3"]) -> float:
        """Return the largest size of a pixel at any of `joints`, over all clients.

        It is rounded up to a third of an octave, so that a moving camera rarely causes the splats to be sent again.
        """
        pixel_sizes = [_MIN_METERS_PER_PIXEL]
        for client in self.server.get_clients().values():
            camera = client.camera
            distance = float((joints - torch.tensor(camera.position) / _SCENE_UNITS_PER_METER).norm(dim=1).max())
            pixel_sizes.append(2 * distance * math.tan(camera.fov / 2) / max(camera.image_height, 1))
        return 2 ** (math.ceil(3 * math.log2(max(pixel_sizes))) / 3)

    def _send_avatar(
        self, state: _SceneState, pose: Float[Tensor, "joints 3"], translation: Float[Tensor, "3"], is_new_node: bool
    ) -> None:
        """Send the selected layer. `is_new_node` replaces the scene node instead of updating it."""
        animator = self._animators[state.avatar_name]
        avatar = state.labeled_avatar
        if state.layer == "mesh":
            self._send_mesh(avatar.mesh.replace_vertices(animator.vertices(pose, translation)), _MESH_RGB, is_new_node)
        elif state.layer == "body":
            body = animator.rig.model(replace(avatar.body, pose=pose, translation=translation))
            self._send_mesh(create_mannequin(animator.rig.model, body.mesh.vertices), _MANNEQUIN_RGB, is_new_node)
        else:
            animator, self._displayed_indices = self._select_level_of_detail(state)
            gaussians = animator.gaussians(pose, translation)
            label_colors = PART_COLORS[avatar.gaussian_parts[self._displayed_indices]]
            colors = gaussians.colors.lerp(label_colors, _LABEL_WEIGHT_BY_LAYER[state.layer])
            # Viser culls splats that cover less than about half a square pixel, as those of a distant face do.
            min_scales = state.meters_per_pixel * (0.55 * gaussians.opacities.clamp_min(0.3).rsqrt() - 0.3).sqrt()
            scales = gaussians.scales.maximum(min_scales[:, None])
            self._send_splats(replace(gaussians, colors=colors, scales=scales), is_new_node)

    def _select_level_of_detail(self, state: _SceneState) -> tuple[Animator, Int[Tensor, " n"]]:
        """Return the animator for `state`, and the index in the avatar of each of its Gaussians."""
        animator = self._animators[state.avatar_name]
        gaussian_count = len(animator.avatar.gaussians)
        if not state.is_playing or gaussian_count <= _MAX_PLAYBACK_GAUSSIANS:
            return animator, torch.arange(gaussian_count)
        if state.avatar_name not in self._proxies:
            proxy = create_playback_proxy(animator.avatar)
            self._proxies[state.avatar_name] = Animator(proxy.avatar), proxy.gaussian_indices
        return self._proxies[state.avatar_name]

    def _pick_gaussian(self, origin: Float[Tensor, "3"], direction: Float[Tensor, "3"]) -> int | None:
        """Return the avatar's index of the Gaussian that is visible on a ray in scene units, if there is one."""
        if self._displayed_gaussians is None:
            raise SplatwearError(f"A mesh cannot be relabeled. Set Show to one of {', '.join(_LABEL_WEIGHT_BY_LAYER)}.")
        index = pick_gaussian(self._displayed_gaussians, origin / _SCENE_UNITS_PER_METER, direction)
        return None if index is None else int(self._displayed_indices[index])

    def _send_mesh(self, mesh: Mesh, color: tuple[int, int, int], is_new_node: bool) -> None:
        self._displayed_gaussians = None
        vertices = _SCENE_UNITS_PER_METER * mesh.vertices.numpy()
        if is_new_node:
            self._mesh_node = self.server.scene.add_mesh_simple(
                "/avatar", vertices, mesh.faces.numpy(), color=color, side="double"
            )
        else:
            self._mesh_node.vertices = vertices

    def _send_splats(self, gaussians: Gaussians, is_new_node: bool) -> None:
        self._displayed_gaussians = gaussians
        centers = _SCENE_UNITS_PER_METER * gaussians.means
        axes = _SCENE_UNITS_PER_METER * gaussians.axes()
        tensors = (centers, axes @ axes.mT, gaussians.colors, gaussians.opacities[:, None])
        arrays = [tensor.contiguous().numpy() for tensor in tensors]
        if is_new_node:
            self._splat_node = self.server.scene.add_gaussian_splats("/avatar", *arrays)
        else:
            self._splat_node.set_gaussians(*arrays)


def view(
    avatars: AvatarLike | Mapping[str, AvatarLike],
    motion: MotionLike | None = None,
    port: int = 8080,
    out: Path | str | None = None,
    overwrite: bool = False,
) -> None:
    """Serve an interactive viewer on 127.0.0.1 until interrupted.

    Args:
        avatars: An avatar or the path of an avatar file, or a mapping from display names to these.
        motion: A `Motion`, a preset's name or a motion file, to play on every avatar.
        port: The TCP port. If it is in use, the next free one is taken.
        out: If given, a click relabels a region of the only avatar, and the Save button writes this `.avatar` file.
        overwrite: Replace `out` if it exists.
    """
    output_file = None if out is None else OutputFile(out, overwrite)
    sources = avatars if isinstance(avatars, Mapping) else {"avatar": avatars}
    avatar_by_name = {name: resolve_avatar(source) for name, source in sources.items()}
    Viewer(avatar_by_name, {} if motion is None else dict.fromkeys(avatar_by_name, motion), port, output_file).run()
