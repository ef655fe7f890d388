"""A swap and a try-on of synthetic subjects, with VGG16 as the only download: `splatwear demo`."""

from dataclasses import replace
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.formats.images import encode_png
from splatwear.garments.synthetic_photos import create_synthetic_garment
from splatwear.geometry.views import resize_image
from splatwear.people.outfit import Fabric, random_outfit
from splatwear.pipelines.mix import mix
from splatwear.pipelines.render import film, picture
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.subjects import SyntheticSubject
from splatwear.training.fitting_room import FittingRoom
from splatwear.utils.files import check_writable, write_bytes
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

_OUTPUT_NAMES = (
    "user.avatar",
    "model.avatar",
    "swap.avatar",
    "swap.png",
    "garment.png",
    "tryon.avatar",
    "tryon.png",
    "tryon.mp4",
)
_DETAIL = Detail(steps=40)
_TILE_HEIGHT_PIXELS = 768
_BACKGROUND_RGB = (0.82, 0.82, 0.84)
_USER_SEED = 3
_MODEL_SEED = 0


def demo(out: Path | str, overwrite: bool = False) -> list[Path]:
    """Write a swap and an animated try-on of synthetic subjects, as avatars, images and a video.

    Args:
        out: The output directory.
        overwrite: Replace existing output files.

    Returns:
        The paths of the written files.
    """
    paths = {name: Path(out) / name for name in _OUTPUT_NAMES}
    for path in paths.values():
        check_writable(path, overwrite)
    logger.info("1 of 3: swapping outfits.")
    user, model = (SyntheticSubject(seed, _DETAIL).load_avatar() for seed in (_USER_SEED, _MODEL_SEED))
    swap = mix(user, model)
    for name, avatar in {"user": user, "model": model, "swap": swap}.items():
        avatar.save(paths[f"{name}.avatar"], overwrite)
    tiles = [_render_tile(user), _render_tile(model), _render_tile(swap), _render_tile(swap, 150)]
    write_bytes(paths["swap.png"], encode_png(torch.cat(tiles, 2)), overwrite)

    logger.info("2 of 3: trying on a garment from its photo.")
    fabric = Fabric("motif", (0.95, 0.76, 0.25), (0.12, 0.3, 0.55), 0.05)
    outfit = replace(
        random_outfit(0), neckline="v", sleeves="short", bottom="trousers", upper_fabric=fabric, tucked=False
    )
    garment = create_synthetic_garment(outfit, "upper")
    write_bytes(paths["garment.png"], garment.front.read_bytes(), overwrite)
    dressed = FittingRoom(user, profile="cpu").dress(garment)
    dressed.save(paths["tryon.avatar"], overwrite)
    tiles = [
        resize_image(garment.photos[0][:3], _TILE_HEIGHT_PIXELS, _TILE_HEIGHT_PIXELS * 3 // 4),
        _render_tile(user),
        _render_tile(dressed),
        _render_tile(dressed, 40, "walk"),
        _render_tile(dressed, 180, "wave"),
    ]
    write_bytes(paths["tryon.png"], encode_png(torch.cat(tiles, 2)), overwrite)

    logger.info("3 of 3: animating the try-on.")
    film(dressed, paths["tryon.mp4"], "walk", orbit=360, size=512, background=_BACKGROUND_RGB, overwrite=overwrite)
    return list(paths.values())


def _render_tile(avatar: Avatar, yaw: float = 0.0, motion: str | None = None) -> Float[Tensor, "3 h w"]:
    """Render a square image and crop it to the middle half of its width."""
    frame = 20 if motion else 0
    image = picture(avatar, yaw, size=_TILE_HEIGHT_PIXELS, background=_BACKGROUND_RGB, motion=motion, frame=frame)
    return image[..., _TILE_HEIGHT_PIXELS // 4 : -_TILE_HEIGHT_PIXELS // 4]
