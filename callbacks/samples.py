"""Log images of held-out people after each validation, to TensorBoard and to the run's `samples/` directory."""

from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torchvision.utils import make_grid

from splatwear.avatar.avatar import Avatar
from splatwear.callbacks.run_directory import get_run_directory, write_run_file
from splatwear.datamodules.double_swap import DoubleSwapData
from splatwear.editing.composition import compose_avatar
from splatwear.editing.full_body import create_full_body_camera, render_full_body
from splatwear.editing.portrait import Portrait, create_portrait_camera, paste_feathered, render_portraits
from splatwear.editing.reshape import reshape
from splatwear.formats.images import encode_png
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.reconstruction.body_fit.conversion import convert_body_model
from splatwear.reconstruction.subjects import Subject
from splatwear.rendering.splats import render

_BACKGROUND_GRAY = 0.2
_FULL_BODY_YAW_DEGREES = 20
_RESHAPE_YAW_DEGREES = 15


class _Composition(NamedTuple):
    """The user's avatar, the avatar that provides the outfit, and the user in that outfit."""

    user: Avatar
    model: Avatar
    composed: Avatar


class _SampleGridCallback(Callback):
    """Write the images of `_render_grids` on rank zero. It does nothing unless the datamodule is `DoubleSwapData`."""

    def __init__(self, pairs: int) -> None:
        self.pairs = pairs

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write each grid to `samples/NAME_STEP.png` and to TensorBoard."""
        data = getattr(trainer, "datamodule", None)
        run_directory = get_run_directory(trainer)  # This broadcasts, so it must precede the rank check.
        if trainer.sanity_checking or not trainer.is_global_zero or not isinstance(data, DoubleSwapData):
            return
        for name, grid in self._render_grids(trainer, pl_module, data).items():
            write_run_file(run_directory, f"samples/{name}_{trainer.global_step:06}.png", encode_png(grid))
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_image(name, grid.clamp(0, 1), trainer.global_step)

    def _render_grids(
        self, trainer: Trainer, module: LightningModule, data: DoubleSwapData
    ) -> dict[str, Float[Tensor, "3 h w"]]:
        """Return the RGB images to log, by name."""
        raise NotImplementedError

    def _compose_held_out_pairs(self, data: DoubleSwapData) -> list[_Composition]:
        return [_compose_subjects(user, model) for user, model in data.list_held_out_pairs()[: self.pairs]]


class CompositionSamples(_SampleGridCallback):
    """Log portraits of user | model | composed | refined, with a row for each pair and four columns for each yaw.

    Args:
        pairs: Maximum number of held-out pairs to show.
        yaws: Azimuths of the camera, in degrees.
    """

    def __init__(self, pairs: int = 4, yaws: tuple[float, ...] = (20.0, 160.0)) -> None:
        super().__init__(pairs)
        self.yaws = yaws
        self._cached_portraits: list[tuple[Portrait, ...]] = []

    def _render_grids(
        self, trainer: Trainer, module: LightningModule, data: DoubleSwapData
    ) -> dict[str, Float[Tensor, "3 h w"]]:
        if not self._cached_portraits:
            for composition in self._compose_held_out_pairs(data):
                portraits_by_avatar = [
                    render_portraits(avatar, [create_portrait_camera(avatar, yaw, 0, data.size) for yaw in self.yaws])
                    for avatar in composition
                ]
                self._cached_portraits += zip(*portraits_by_avatar, strict=True)
        tiles = []
        for user, model, composed in self._cached_portraits:
            refined = _refine_image(trainer, module, composed.rgb)
            tiles += [user.rgb, model.rgb, composed.rgb, paste_feathered(refined, composed)]
        return {"composition": make_grid(tiles, nrow=4 * len(self.yaws), pad_value=_BACKGROUND_GRAY)}


class FullBodySamples(_SampleGridCallback):
    """Log full-body images of user | model | composed | refined, with two pairs in each row.

    Args:
        pairs: Maximum number of held-out pairs to show.
    """

    def __init__(self, pairs: int = 4) -> None:
        super().__init__(pairs)
        self._cached_images: list[list[Float[Tensor, "3 h w"]]] = []

    def _render_grids(
        self, trainer: Trainer, module: LightningModule, data: DoubleSwapData
    ) -> dict[str, Float[Tensor, "3 h w"]]:
        if not self._cached_images:
            width = data.width or data.size
            for composition in self._compose_held_out_pairs(data):
                self._cached_images.append([_render_full_body_view(avatar, width, data.size) for avatar in composition])
        tiles = []
        for user, model, composed in self._cached_images:
            tiles += [user, model, composed, _refine_image(trainer, module, composed)]
        return {"composition": make_grid(tiles, nrow=8, pad_value=_BACKGROUND_GRAY)}


class ReshapeSamples(_SampleGridCallback):
    """Log full-body images of user | model | the model in the user's body shape | composed, at one scale per row.

    They do not depend on training, so they are rendered only at a run's first validation.

    Args:
        pairs: Maximum number of held-out pairs to show.
        size: Height of each image in pixels.
    """

    def __init__(self, pairs: int = 4, size: int = 512) -> None:
        super().__init__(pairs)
        self.size = size
        self._has_rendered = False

    def _render_grids(
        self, trainer: Trainer, module: LightningModule, data: DoubleSwapData
    ) -> dict[str, Float[Tensor, "3 h w"]]:
        if self._has_rendered:
            return {}
        background = (_BACKGROUND_GRAY, _BACKGROUND_GRAY, _BACKGROUND_GRAY)
        tiles = []
        for user, model, composed in self._compose_held_out_pairs(data):
            avatars = (user, model, reshape(model, composed.body), composed)
            vertices = torch.cat([avatar.mesh.vertices for avatar in avatars])
            camera = fit_camera_to_points(vertices, _RESHAPE_YAW_DEGREES, size=self.size)
            camera = camera.cropped(self.size // 8, 0, self.size * 3 // 4, self.size)
            tiles += [render(avatar.gaussians, camera, background).rgb for avatar in avatars]
        self._has_rendered = True
        return {"reshape": make_grid(tiles, nrow=4)}


@lru_cache(8)
def _compose_subjects(user: Subject, model: Subject) -> _Composition:
    """Dress `user` in the outfit of `model`. The result is cached, because several callbacks show the same pairs."""
    model_avatar = model.load_avatar()
    user_avatar = convert_body_model(user.load_avatar(), model_avatar.body.model)
    return _Composition(user_avatar, model_avatar, compose_avatar(user_avatar, model_avatar))


def _render_full_body_view(avatar: Avatar, width: int, height: int) -> Float[Tensor, "3 h w"]:
    camera = create_full_body_camera(avatar, _FULL_BODY_YAW_DEGREES, 0, width, height)
    image, _ = next(render_full_body(avatar, [camera]))
    return image


def _refine_image(trainer: Trainer, module: LightningModule, image: Float[Tensor, "3 h w"]) -> Float[Tensor, "3 h w"]:
    """Run `module` on `image` at the trainer's precision, and return the result in fp32 on the CPU."""
    with trainer.precision_plugin.forward_context():
        return module(image[None].to(module.device))[0].float().cpu()
