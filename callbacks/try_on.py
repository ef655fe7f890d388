"""Sample images of a try-on during training, and its baked avatar at the end."""

import itertools
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from splatwear.callbacks.run_directory import get_run_directory, stage_run_directory, write_run_file
from splatwear.datamodules.shards.frame_codec import read_frames
from splatwear.datamodules.try_on import TryOnData
from splatwear.formats.images import encode_png
from splatwear.geometry.views import resize_image
from splatwear.lightning_modules.avatar_vton import AvatarVTON
from splatwear.vton.frames import composite_over_background

_COLUMN_COUNT = 8
_TEACHER_ROW_COUNT = 3
_TILE_HEIGHT = 384
_BACKGROUND_GRAY = 0.6


class TryOnResults(Callback):
    """Write `samples/teacher.png` before training, held-out frames at each validation, and `tryon.avatar` last."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run_directory, data = get_run_directory(trainer), trainer.datamodule  # type: ignore[attr-defined]
        if trainer.is_global_zero and isinstance(data, TryOnData) and "target" in data.branches:
            write_run_file(run_directory, "samples/teacher.png", render_teacher_preview(data))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run_directory, data = get_run_directory(trainer), trainer.datamodule  # type: ignore[attr-defined]
        if trainer.is_global_zero and not trainer.sanity_checking and isinstance(data, TryOnData):
            frames = list(itertools.islice(read_frames(data.build_splits().val), _COLUMN_COUNT))
            renders = [pl_module(frame.to(pl_module.device)).cpu() for frame in frames]
            grid = _encode_grid([_create_tiles(frame.rgba for frame in frames), _create_tiles(renders)])
            write_run_file(run_directory, f"samples/held-out-{trainer.global_step:06}.png", grid)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, AvatarVTON)
        run_directory = get_run_directory(trainer)
        if trainer.is_global_zero and "target" in pl_module.inputs.templates:
            with stage_run_directory(run_directory) as directory:
                pl_module.bake_avatar().save(directory / "tryon.avatar", overwrite=True)
            print(f"Avatar:   {run_directory}/tryon.avatar")


def render_teacher_preview(data: TryOnData) -> bytes:
    """Return a PNG of the teacher's first frames in `data`: one pose from all sides, and then other poses."""
    frames = itertools.islice(read_frames(data.get_shards("target").train), _TEACHER_ROW_COUNT * _COLUMN_COUNT)
    tiles = _create_tiles(frame.rgba for frame in frames)
    return _encode_grid([tiles[start : start + _COLUMN_COUNT] for start in range(0, len(tiles), _COLUMN_COUNT)])


def _create_tiles(images: Iterable[Float[Tensor, "4 h w"]]) -> list[Float[Tensor, "3 height width"]]:
    opaque = (composite_over_background(image, _BACKGROUND_GRAY) for image in images)
    return [resize_image(image, _TILE_HEIGHT, _TILE_HEIGHT * 3 // 4) for image in opaque]


def _encode_grid(rows: Sequence[list[Float[Tensor, "3 height width"]]]) -> bytes:
    strips = [torch.cat(row, 2) for row in rows]
    width = strips[0].shape[2]
    return encode_png(
        torch.cat([F.pad(strip, (0, width - strip.shape[2]), value=_BACKGROUND_GRAY) for strip in strips], 1)
    )
