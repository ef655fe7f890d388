"""Face and eye textures: brows, beard, hair roots and irises.

Features are positioned by template height and by azimuth from the nose, in degrees about `SKULL_CENTER`.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.cross_sections import compute_azimuth
from splatwear.geometry.procedural import compute_ramp, create_noise_tile, interpolate_knots
from splatwear.geometry.scan import Material
from splatwear.people.patch import create_opaque_material
from splatwear.people.person import Person

# In template coordinates.
SKULL_CENTER = torch.tensor([0.0, 0.86, 0.055])
# The range of template heights that the face texture covers.
FACE_BOTTOM_METERS = 0.68
_FACE_TOP_METERS = 0.97
_FACE_TEXTURE_SHAPE = (384, 384)
_EYE_TEXTURE_SIZE_METERS = 0.032


def compute_highlight_color(person: Person) -> Float[Tensor, "3"]:
    """Return `person`'s skin color in a highlight. Textures store this, because vertex colors can only darken them."""
    return torch.tensor(person.skin).lerp(torch.tensor([1, 0.93, 0.88]), 0.1)


def compute_angle_from_nose(template_points: Float[Tensor, "*shape 3"]) -> Float[Tensor, "*shape"]:
    """Return the unsigned azimuth of `template_points` in degrees: 0 at the nose and 180 at the back of the head."""
    return compute_azimuth(template_points - SKULL_CENTER).abs().rad2deg()


def compute_hairline_height(angle: Float[Tensor, "*shape"], person: Person) -> Float[Tensor, "*shape"]:
    """Return the template height of `person`'s hairline at `angle` degrees from the nose.

    The hairline runs over the forehead, down the temple, around the ear and across the nape.
    """
    temple_height = 0.9 + 0.016 * person.brow_weight
    front_knots = {0.0: 0.915, 15: 0.914, 36: temple_height, 48: 0.888, 58: 0.862, 68: 0.845, 72: 0.822, 80: 0.822}
    back_knots = {85.0: 0.852, 96: 0.86, 108: 0.85, 118: 0.81, 135: 0.792, 180: 0.783}
    return interpolate_knots(angle, front_knots | back_knots)


def compute_face_uvs(template_points: Float[Tensor, "n 3"]) -> Float[Tensor, "n 2"]:
    """Map `template_points` to the face texture. Both halves of the head mirror one texture, so it has no seam."""
    u = compute_angle_from_nose(template_points) / 180
    v = (_FACE_TOP_METERS - template_points[:, 1]) / (_FACE_TOP_METERS - FACE_BOTTOM_METERS)
    half_texel = 0.5 / _FACE_TEXTURE_SHAPE[0]
    return torch.stack([u, v], 1).clamp(half_texel, 1 - half_texel)


def create_face_material(person: Person) -> Material:
    """Create the texture of `person`'s skin, brows, beard and hair roots, in the layout of `compute_face_uvs`."""
    angle = torch.linspace(0, 180, _FACE_TEXTURE_SHAPE[1])[None]
    y = torch.linspace(_FACE_TOP_METERS, FACE_BOTTOM_METERS, _FACE_TEXTURE_SHAPE[0])[:, None]
    skin_color, hair_color = compute_highlight_color(person), torch.tensor(person.hair)
    hair_noise = create_noise_tile(_FACE_TEXTURE_SHAPE, (200, 384), person.grain)
    image = skin_color * (1 + 0.008 * create_noise_tile(_FACE_TEXTURE_SHAPE, (160, 160), person.grain + 1))[..., None]
    scalp_mask = compute_ramp(y - compute_hairline_height(angle, person) + 0.0015 * hair_noise, -0.007, 0.004)
    facial_hair_color = torch.minimum(hair_color * 0.8, skin_color * 0.55)
    for coverage, color in (
        (_compute_brow_mask(angle, y, person) * (0.85 + 0.12 * hair_noise), facial_hair_color),
        (_compute_beard_mask(angle, y) * person.beard * (0.68 + 0.14 * hair_noise), facial_hair_color),
        (scalp_mask * (0.08 if person.hair_style == "bald" else 0.9), hair_color * 0.8),
    ):
        image = image.lerp(color, coverage.clamp(0, 1)[..., None])
    return create_opaque_material(image)


def _compute_brow_mask(angle: Float[Tensor, "1 w"], y: Float[Tensor, "h 1"], person: Person) -> Float[Tensor, "h w"]:
    arch_height = 0.863 + (0.0065 - 0.003 * person.brow_weight) * ((angle - 5) * (math.pi / 36)).sin()
    half_width = interpolate_knots(angle, {5: 0.6, 10: 1, 24: 0.9, 39: 0.25}) * (0.0026 + 0.0024 * person.brow_weight)
    near_arch = compute_ramp(half_width - (y - arch_height).abs(), -0.0014, 0.0012)
    return near_arch * compute_ramp(angle, 4, 9) * compute_ramp(angle, 41, 34)


def _compute_beard_mask(angle: Float[Tensor, "1 w"], y: Float[Tensor, "h 1"]) -> Float[Tensor, "h w"]:
    top = interpolate_knots(angle, {0: 0.792, 10: 0.792, 20: 0.784, 40: 0.789, 60: 0.805, 70: 0.83})
    bottom = interpolate_knots(angle, {0: 0.715, 40: 0.72, 80: 0.76})
    within_band = compute_ramp(top - y, -0.004, 0.007) * compute_ramp(y - bottom, -0.008, 0.012)
    outside_mouth = compute_ramp(torch.hypot(angle / 16, (y - 0.77) / 0.012), 0.85, 1.2)
    return within_band * compute_ramp(angle, 84, 74) * outside_mouth


def compute_eye_uvs(offsets: Float[Tensor, "n 3"]) -> Float[Tensor, "n 2"]:
    """Project `offsets` from the eyeball's center, in template coordinates, onto the eye texture."""
    return offsets[:, :2] * torch.tensor([1, -1]) / _EYE_TEXTURE_SIZE_METERS + 0.5


def create_eye_material(person: Person) -> Material:
    """Create the texture of `person`'s eyes, with a baked eyelid shadow and highlight."""
    coordinates = torch.linspace(-_EYE_TEXTURE_SIZE_METERS / 2, _EYE_TEXTURE_SIZE_METERS / 2, 96)
    x, y = coordinates[None], coordinates[:, None]
    radius = torch.hypot(x, y)[..., None]
    iris = torch.tensor(person.eyes) * (1.15 - 0.65 * compute_ramp(radius, 0.0042, 0.0062))
    sclera = torch.tensor([0.88, 0.85, 0.82]).lerp(torch.tensor([0.8, 0.62, 0.6]), compute_ramp(radius, 0.008, 0.015))
    pupil_mask = compute_ramp(radius, 0.0027, 0.0021)
    image = sclera.lerp(iris, compute_ramp(radius, 0.0066, 0.0059)) * (1 - 0.92 * pupil_mask)
    eyelid_shadow = 1 - 0.45 * compute_ramp(y, 0.0, -0.005)[..., None]
    highlight = compute_ramp(torch.hypot(x - 0.0018, y + 0.0016), 0.0011, 0.0005)[..., None]
    return create_opaque_material((image * eyelid_shadow).lerp(torch.ones(3), 0.85 * highlight))
