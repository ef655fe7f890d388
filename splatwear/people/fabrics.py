"""Procedural fabric textures, and the UV mapping that wraps them around a body."""

from random import Random

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.procedural import compute_ramp, create_noise_tile
from splatwear.geometry.scan import Material
from splatwear.people.outfit import Fabric
from splatwear.people.patch import create_opaque_material

# The side of a fabric texture, which tiles. Its center maps to the chest.
TILE_SIZE_METERS = 0.6
_TILE_SIZE_TEXELS = 384
_TEXEL_SIZE_METERS = TILE_SIZE_METERS / _TILE_SIZE_TEXELS


def compute_panel_uvs(
    offsets: Float[Tensor, "n 3"], axial_distances: Float[Tensor, " n"], radius: float
) -> Float[Tensor, "n 2"]:
    """Compute cylindrical UVs for a front and a back panel. They mirror at the sides, so there is no UV seam.

    Args:
        offsets: Each point's offset from the cylinder's axis, which is Y. Only its direction in x and z is used.
        axial_distances: Each point's distance down the axis from the texture's center, in meters.
        radius: The cylinder's radius, in meters.
    """
    arc_lengths = torch.atan2(offsets[:, 0], offsets[:, 2].abs()) * radius
    return torch.stack([arc_lengths, axial_distances], 1) / TILE_SIZE_METERS + 0.5


def create_fabric_texture(fabric: Fabric, seed: int, is_front: bool = False, has_buttons: bool = False) -> Material:
    """Create a tiling material for `fabric`.

    Args:
        fabric: The pattern and its colors.
        seed: Seeds the motif and the weave noise.
        is_front: Whether this is a garment's front panel, which is the only one that shows a motif.
        has_buttons: Whether to add a vertical placket with buttons.
    """
    coordinates = (torch.arange(_TILE_SIZE_TEXELS) + 0.5) * _TEXEL_SIZE_METERS - TILE_SIZE_METERS / 2
    x, y = coordinates[None], coordinates[:, None]
    size = (_TILE_SIZE_TEXELS, _TILE_SIZE_TEXELS)
    base_color, print_color = torch.tensor(fabric.ground), torch.tensor(fabric.ink)
    image = base_color.lerp(print_color, _compute_pattern_coverage(fabric, x, y).expand(size)[..., None])
    if is_front and fabric.pattern == "motif":
        accent_color = print_color.roll(1).lerp(1 - base_color, 0.4)
        for field, color in zip(_sample_motif_fields(x, y, Random(seed)), (print_color, accent_color), strict=True):
            image = image.lerp(color, _compute_coverage(field)[..., None])
    if has_buttons:
        placket_seams = _compute_coverage(0.0012 - (x.abs() - 0.015).abs())
        image = image * (1 - 0.25 * placket_seams)[..., None]
        buttons = _compute_coverage(0.0055 - torch.hypot(x, y % 0.075 - 0.0375))
        image = image.lerp(torch.full((3,), 0.9 if base_color.mean() < 0.6 else 0.35), buttons[..., None])
    return create_opaque_material(image * (1 + 0.012 * create_noise_tile(size, (192, 256), seed))[..., None])


def _compute_coverage(field: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Convert a signed distance in meters, positive inside a shape, to antialiased texel coverage."""
    return compute_ramp(field, -_TEXEL_SIZE_METERS, _TEXEL_SIZE_METERS)


def _compute_pattern_coverage(
    fabric: Fabric, x: Float[Tensor, "1 w"], y: Float[Tensor, "h 1"]
) -> Float[Tensor, "#h #w"]:
    """Return the print's coverage at texture coordinates `x` and `y`, in meters from the center."""
    # The period must divide the tile, or the pattern would break where the texture repeats.
    period = TILE_SIZE_METERS / round(TILE_SIZE_METERS / fabric.repeat)

    def compute_line_distance(coordinates: Tensor, phase: float = 0.0) -> Tensor:
        return ((coordinates / period + phase) % 1 - 0.5).abs() * period

    match fabric.pattern:
        case "stripes":
            return _compute_coverage(0.19 * period - compute_line_distance(y))
        case "checks":
            vertical, horizontal = (
                0.4 * _compute_coverage(0.22 * period - compute_line_distance(coordinates))
                + 0.15 * _compute_coverage(-compute_line_distance(coordinates, 0.5))
                for coordinates in (x, y)
            )
            return vertical + horizontal
        case "dots":
            dot_distances = (
                torch.hypot(compute_line_distance(x, phase), compute_line_distance(y, phase)) for phase in (0, 0.5)
            )
            return _compute_coverage(0.13 * period - torch.minimum(*dot_distances))
        case _:
            return torch.zeros(1, 1)


def _sample_motif_fields(x: Float[Tensor, "1 w"], y: Float[Tensor, "h 1"], rng: Random) -> tuple[Tensor, Tensor]:
    """Return signed distances, positive inside, to a random emblem and to its accent.

    The emblem is off-center, so that a mirrored garment is detectable.
    """
    side = rng.choice((-1, 1))
    size = rng.uniform(0.055, 0.08)
    x, y = side * x - 0.02, y - 0.02
    radius, angle = torch.hypot(x, y), torch.atan2(y, x)
    match rng.choice(("flower", "peaks", "planet")):
        case "flower":
            petals = size * (0.75 + 0.25 * (rng.randint(5, 7) * angle + 1).cos()) - radius
            return petals, 0.28 * size - radius
        case "peaks":
            ridge = torch.maximum(y + 0.6 * size - 1.3 * (x + 0.5 * size).abs(), y - 1.3 * (x - 0.4 * size).abs())
            sun = 0.28 * size - torch.hypot(x - 0.6 * size, y + 0.6 * size)
            return torch.minimum(ridge / 1.6, 0.7 * size - y), sun
        case _:
            tilted_x, tilted_y = 0.9 * x - 0.44 * y, 0.44 * x + 0.9 * y
            ring = 0.07 * size - (torch.hypot(tilted_x, 3.2 * tilted_y) - 1.05 * size).abs() / 2
            return 0.62 * size - radius, torch.minimum(ring, torch.maximum(tilted_y, radius - 0.62 * size))
