"""The skin and eyes that an outfit leaves visible, with their colors and part labels."""

import importlib.util
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.anny_body import load_anny_uvs
from splatwear.body.registry import load_body_model
from splatwear.geometry.procedural import compute_ramp, sample_value_noise
from splatwear.people.face import (
    FACE_BOTTOM_METERS,
    compute_eye_uvs,
    compute_face_uvs,
    compute_highlight_color,
    create_eye_material,
    create_face_material,
)
from splatwear.people.garment_boundaries import compute_clothing_field
from splatwear.people.outfit import Outfit
from splatwear.people.patch import Patch, TexturedPatch, paint_uniform
from splatwear.people.person import Person
from splatwear.people.rest_body import RestBody, get_template_joints, sum_joint_weights
from splatwear.people.shading import compute_ambient_occlusion, compute_specular_shading
from splatwear.people.skirts import LINING_HEIGHT_METERS

# The distance by which skin extends under a garment's boundary.
_GARMENT_OVERLAP_METERS = 0.007
# Later entries override earlier ones, so the hands follow the arms.
_PART_ROOT_JOINTS = {
    Part.FACE: ("head",),
    Part.LEFT_ARM: ("left_shoulder",),
    Part.RIGHT_ARM: ("right_shoulder",),
    Part.LEFT_LEG: ("left_hip",),
    Part.RIGHT_LEG: ("right_hip",),
    Part.HANDS: ("left_wrist", "right_wrist"),
}


@cache
def load_vertex_mask(name: str) -> Float[Tensor, " v"]:
    """Sample the MakeHuman mask texture `name` (such as "ears" or "lips") at Anny's vertices, in [0, 1]."""
    # Importing `anny` takes seconds, and only its directory is needed.
    spec = importlib.util.find_spec("anny")
    assert spec is not None and spec.origin is not None
    with Image.open(Path(spec.origin).parent / "data/mpfb2/textures" / f"mpfb_{name}.jpg") as image:
        mask = torch.from_numpy(np.array(image.convert("L").reduce(2))) / 255
    columns, rows = (load_anny_uvs() * len(mask)).long().clamp(0, len(mask) - 1).flatten(0, 1).T
    template = load_body_model().template
    return torch.zeros(len(template.vertices)).scatter_reduce(0, template.faces.flatten(), mask[rows, columns], "amax")


def build_visible_skin(rest_body: RestBody, person: Person, outfit: Outfit) -> list[TexturedPatch]:
    """Build `person`'s skin and eyes on `rest_body`, without the skin under `outfit`, which could penetrate it."""
    skin = _apply_complexion(rest_body.skin, person)
    clothing_field = compute_clothing_field(skin, outfit)
    non_head_weights = compute_ramp(sum_joint_weights(skin.weights, "head"), 0.5, 0.3)
    # Garments cast a contact shadow along their boundaries.
    skin = skin.multiply_tint(1 - 0.25 * compute_ramp(clothing_field, -0.02, 0.004) * non_head_weights)

    is_eye = (sum_joint_weights(skin.weights, "left_eye", "right_eye") > 0.99)[skin.faces].all(1)
    is_ear = (load_vertex_mask("ears") > 0.5)[skin.faces].any(1)
    color = compute_highlight_color(person)
    components = [
        _texture_eyes(rest_body.skin.select_faces(is_eye), person),
        paint_uniform(skin.select_faces(is_ear), color, Part.FACE),
    ]

    y = skin.template_points[:, 1]
    is_under_skirt = outfit.has_skirt & (y < 0) & (y > -0.7)
    overlap = _GARMENT_OVERLAP_METERS + 2 * LINING_HEIGHT_METERS * is_under_skirt
    visible_skin = replace(skin, faces=skin.faces[~is_eye & ~is_ear]).clip_to_field(overlap - clothing_field)
    face_parts = _label_skin_faces(visible_skin)
    face_material = create_face_material(person)
    is_textured = (visible_skin.template_points[:, 1] > FACE_BOTTOM_METERS)[visible_skin.faces].all(1)
    for part in map(Part, face_parts.unique().tolist()):
        textured = visible_skin.select_faces((face_parts == part) & is_textured)
        untextured = visible_skin.select_faces((face_parts == part) & ~is_textured)
        components += [
            TexturedPatch(textured, compute_face_uvs(textured.template_points), face_material, part),
            paint_uniform(untextured, color, part),
        ]
    return components


def _texture_eyes(eyes: Patch, person: Person) -> TexturedPatch:
    joints = get_template_joints()
    centers = torch.where(eyes.template_points[:, :1] > 0, joints["left_eye"], joints["right_eye"])
    return TexturedPatch(eyes, compute_eye_uvs(eyes.template_points - centers), create_eye_material(person), Part.FACE)


def _label_skin_faces(skin: Patch) -> Int[Tensor, " f"]:
    """Return the `Part` of each face, from its skinning weights."""
    face_parts = torch.full((len(skin.faces),), Part.TORSO_SKIN)
    for part, roots in _PART_ROOT_JOINTS.items():
        face_parts[sum_joint_weights(skin.weights, *roots)[skin.faces].mean(1) > 0.5] = part
    return face_parts


def _apply_complexion(skin: Patch, person: Person) -> Patch:
    """Tint the whole body's `skin` with highlights, redness, lips, eyelashes and warm ambient occlusion."""
    x, y, z = skin.template_points.unbind(1)
    cheek_mask = compute_ramp(torch.hypot(x.abs() - 0.045, y - 0.808), 0.035, 0) * compute_ramp(z, 0.08, 0.1)
    noise = sample_value_noise(skin.template_points * 30, person.grain)
    redness = 0.6 * cheek_mask + 0.6 * load_vertex_mask("ears") + 0.22 * (1 + noise)
    lip_tint = torch.tensor([0.88, 0.76, 0.77]).lerp(torch.tensor([0.86, 0.55, 0.62]), person.lip_color)
    eyelash_mask = load_vertex_mask("eyelids") ** 2 * (0.45 + 0.55 * compute_ramp(y, 0.843, 0.847))
    diffuse_tint = torch.tensor(person.skin) / compute_highlight_color(person)
    tint = diffuse_tint.lerp(torch.ones(3), compute_specular_shading(skin.normals)[:, None])
    for strength, color in (
        (redness, torch.tensor([0.99, 0.91, 0.91])),
        (load_vertex_mask("lips"), lip_tint),
        (eyelash_mask, torch.full((3,), 0.42 - 0.25 * person.lip_color)),
        (1 - compute_ambient_occlusion(), torch.tensor([0.52, 0.42, 0.4])),
    ):
        tint = tint * (1 + strength[:, None] * (color - 1))
    return replace(skin, tint=tint)
