"""Hair as an opaque shell around the skull. It is built in template coordinates, then warped to the subject's head."""

import math
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.geometry.cross_sections import CrossSections, build_tube_mesh, create_azimuth_directions
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.procedural import compute_ramp, create_noise_tile, interpolate_knots, sample_value_noise
from splatwear.geometry.scan import Material
from splatwear.people.face import SKULL_CENTER, compute_angle_from_nose, compute_hairline_height
from splatwear.people.patch import Patch, TexturedPatch, create_opaque_material
from splatwear.people.person import Person
from splatwear.people.rest_body import RestBody
from splatwear.people.skin import load_vertex_mask

_AZIMUTH_COUNT = 112
_HANGING_STYLES = ("bob", "long")
_CURLY_STYLES = ("afro", "cropped")
# The position at which each tied style is gathered, in template coordinates.
_TIE_POSITIONS = {"bun": (0.0, 0.925, -0.045), "ponytail": (0.0, 0.885, -0.05)}


def build_hair(rest_body: RestBody, person: Person) -> list[TexturedPatch]:
    """Build `person`'s hair on `rest_body`: a shell, plus a bun or ponytail if tied. Bald subjects have neither."""
    if person.hair_style == "bald":
        return []
    shell = _build_hanging_shell(person) if person.hair_style in _HANGING_STYLES else _build_scalp_shell(person)
    uvs = _compute_strand_uvs(shell.template_points, person)
    material = _create_hair_material(person)
    shell = _add_clumps(shell, uvs, person)
    shell = replace(shell, points=shell.points + _interpolate_shape_offsets(shell.points, rest_body))
    components = [TexturedPatch(shell, uvs, material, Part.HAIR)]
    if person.hair_style in _TIE_POSITIONS:
        tied_hair, uvs = _build_tied_hair(person)
        offset = _interpolate_shape_offsets(torch.tensor([_TIE_POSITIONS[person.hair_style]]), rest_body)
        components.append(TexturedPatch(replace(tied_hair, points=tied_hair.points + offset), uvs, material, Part.HAIR))
    return components


def _get_parting_side(person: Person) -> int:
    """Return the sign of x on the side where the hair is parted, or 0 for neither side."""
    return person.grain % 3 - 1


def _compute_parting_offset(template_points: Float[Tensor, "n 3"], person: Person) -> Float[Tensor, " n"]:
    """Return the signed distance along x from the parting, in meters."""
    return template_points[:, 0] - 0.018 * _get_parting_side(person) * compute_ramp(template_points[:, 1], 0.86, 0.92)


def _create_hair_patch(mesh: Mesh) -> Patch:
    """Skin `mesh` to the head, blending to the upper spine where long hair rests on the back."""
    weights = torch.zeros(len(mesh.vertices), len(JOINT))
    head_weights = compute_ramp(mesh.vertices[:, 1], 0.63, 0.8)
    weights[:, JOINT["head"]] = head_weights
    weights[:, JOINT["spine3"]] = 1 - head_weights
    return Patch.from_body(mesh, mesh.vertices, weights)


@cache
def _compute_scalp_rings() -> Float[Tensor, "rows columns 3"]:
    """Return horizontal rings on the template head, without its ears, from the crown to below the nape."""
    template = load_body_model().template
    is_head = (template.vertices[:, 1] > 0.72) & (load_vertex_mask("ears") < 0.2)
    head = template.select_faces(is_head[template.faces].all(1))[0]
    crown_height = float(head.vertices[:, 1].max()) - 2e-4
    dome_heights = SKULL_CENTER[1] + (crown_height - SKULL_CENTER[1]) * torch.linspace(0, math.pi / 2, 30).cos()
    heights = torch.cat([dome_heights, torch.linspace(float(SKULL_CENTER[1]), 0.76, 22)[1:]])
    rings = CrossSections.from_mesh(head, SKULL_CENTER, heights, _AZIMUTH_COUNT).compute_points()
    # Shrinking the top ring closes the crown.
    rings[0] = rings[0].mean(0).lerp(rings[0], 0.05)
    return rings


def _build_scalp_shell(person: Person) -> Patch:
    """Build the shell of a style that ends at the hairline all around the head."""
    scalp = _create_hair_patch(build_tube_mesh(_compute_scalp_rings()))
    angle = compute_angle_from_nose(scalp.template_points)
    # Short hair without a parting extends over the forehead in an irregular fringe.
    has_fringe = person.hair_style == "short" and _get_parting_side(person) == 0
    fringe_noise = sample_value_noise(scalp.template_points * torch.tensor([110, 0, 0]), person.grain)
    fringe_lengths = has_fringe * compute_ramp(angle, 55, 35) * (0.014 + 0.008 * fringe_noise)
    shell = scalp.clip_to_field(scalp.template_points[:, 1] - compute_hairline_height(angle, person) + fringe_lengths)

    hairline_distances = PointIndex(shell.build_rim().template_points).query_nearest(shell.template_points)[0]
    volume = person.hair_volume
    x, y, z = shell.template_points.unbind(1)
    # The shell reaches its full `thickness` at `taper_width` meters from the hairline.
    match person.hair_style:
        case "afro":
            thickness = (0.022 + 0.035 * volume) * (0.55 + 0.45 * compute_ramp(y, 0.78, 0.9))
            thickness = thickness + 0.003 * sample_value_noise(shell.template_points * 80, person.grain)
            taper_width = 0.03 + 0.02 * volume
        case "short":
            front_lift = compute_ramp(z, 0.02, 0.13) * (1 + 0.4 * (x * 25).tanh() * _get_parting_side(person))
            thickness = 0.002 + compute_ramp(y, 0.8, 0.92) * (0.008 + 0.007 * volume + 0.009 * volume * front_lift)
            taper_width = 0.022
        case "cropped":
            thickness = 0.001 + 0.005 * volume * compute_ramp(y, 0.84, 0.93)
            taper_width = 0.015
        case _:
            thickness = 0.004 + (0.003 + 0.005 * volume) * compute_ramp(y, 0.82, 0.92)
            taper_width = 0.02
    taper = 1 - (1 - hairline_distances / taper_width).clamp_min(0) ** 2
    directions = F.normalize(shell.template_points - SKULL_CENTER, dim=1)
    return shell.replace_points(shell.points + directions * (0.0012 + thickness * taper)[:, None])


def _build_hanging_shell(person: Person) -> Patch:
    """Build the shell of a bob or long hair, which covers the ears and stays outside the widest collar."""
    is_long = person.hair_style == "long"
    rings = torch.cat([_compute_scalp_rings()[:29], _compute_hanging_rings(is_long)])
    shell = _create_hair_patch(build_tube_mesh(rings))
    shell = shell.clip_to_field(torch.minimum(*_compute_hanging_fields(shell.template_points, person)))

    face_distances, tip_distances = _compute_hanging_fields(shell.template_points, person)
    _, y, z = shell.template_points.unbind(1)
    fullness = 0.009 + (0.011 + 0.008 * person.hair_volume) * compute_ramp(y, 0.95, 0.85) * compute_ramp(y, 0.62, 0.8)
    taper = 1 - (1 - face_distances / 0.03).clamp(0, 1) ** 2
    thickness = 0.001 + fullness * taper * (0.35 + 0.65 * compute_ramp(tip_distances, -0.01, 0.04))
    parting_distances = _compute_parting_offset(shell.template_points, person).abs()
    parting_mask = compute_ramp(parting_distances, 0.008, 0.001) * compute_ramp(z, 0.02, 0.06)
    return shell.offset_along_normals(thickness * (1 - 0.5 * parting_mask)).multiply_tint(1 - 0.45 * parting_mask)


def _compute_hanging_rings(is_long: bool) -> Float[Tensor, "rows columns 3"]:
    """Return the horizontal rings on which hair hangs, from the skull's center down the back."""
    template = load_body_model().template
    x, y, _ = template.vertices.unbind(1)
    is_support = (y > 0.45) & (x.abs() < 0.075) & (load_vertex_mask("ears") < 0.2)
    support = template.select_faces(is_support[template.faces].all(1))[0]
    heights = torch.linspace(float(SKULL_CENTER[1]), 0.5, 46)
    sections = CrossSections.from_mesh(support, SKULL_CENTER, heights, _AZIMUTH_COUNT)
    collar_clearance = 0.018 * compute_ramp(heights, 0.78, 0.72)[:, None]
    sections = sections.replace_radii(sections.radii + collar_clearance).limit_taper(0 if is_long else 0.1)
    # Hair flares out well above the shoulders, instead of following the concavity of the neck.
    flared_radii = sections.replace_radii(sections.radii.flip(0)).limit_taper(0.22).radii.flip(0)
    back_weights = compute_ramp(create_azimuth_directions(_AZIMUTH_COUNT)[:, 2], 0.3, -0.4)
    flare_weights = compute_ramp(heights, 0.86, 0.78)[:, None] * (1 if is_long else 0.3) * back_weights
    return sections.replace_radii(sections.radii.lerp(flared_radii, flare_weights)).blur(3).compute_points()


def _compute_hanging_fields(
    template_points: Float[Tensor, "n 3"], person: Person
) -> tuple[Float[Tensor, " n"], Float[Tensor, " n"]]:
    """Return approximate distances in meters, positive inside the hair, to the face opening and to the tips."""
    angle = compute_angle_from_nose(template_points)
    y = template_points[:, 1]
    opening_angle = interpolate_knots(
        y, {0.5: 145, 0.62: 132, 0.69: 112, 0.73: 76, 0.78: 62, 0.85: 55, 0.88: 44, 0.9: 26, 0.915: 0, 0.96: -60}
    )
    is_long = person.hair_style == "long"
    if is_long:
        tip_height = 0.6 - 0.07 * person.hair_volume + 0.03 * compute_ramp(angle, 180, 130)
    else:
        tip_height = 0.735 + 0.025 * person.hair_volume + 0.015 * compute_ramp(angle, 70, 170)
    directions = F.normalize(template_points[:, [0, 2, 2]] - SKULL_CENTER[[0, 2, 2]], dim=1)
    tip_noise = (0.009 if is_long else 0.004) * sample_value_noise(directions * 18, person.grain)
    return (angle - opening_angle) * 0.0012, y - tip_height + tip_noise


def _build_tied_hair(person: Person) -> tuple[Patch, Float[Tensor, "v 2"]]:
    """Build a bun or a ponytail, as rings of varying radius along a path, and its UVs."""
    t = torch.linspace(0, 1, 24)[:, None, None]
    directions = create_azimuth_directions(32)
    tie_position = torch.tensor(_TIE_POSITIONS[person.hair_style])
    profile = (t * math.pi).sin().clamp_min(1e-4)
    if person.hair_style == "bun":
        radius = 0.032 + 0.012 * person.hair_volume
        rings = tie_position + radius * (directions * profile + torch.tensor([0, 0.9, 0]) * (t * math.pi).cos())
    else:
        downward = torch.tensor([0, -0.2 - 0.08 * person.hair_volume, 0]) * t**1.3
        backward = torch.tensor([0, 0, -0.05]) * (1 - (1 - t) ** 5)
        path = tie_position + torch.tensor([0, 0.015, 0.005]) + downward + backward
        rings = path + directions * 0.028 * profile**0.5 * (1.15 - 0.6 * t)
    uvs = torch.stack([(directions[:, 0] * 0.15).expand(24, -1), t[..., 0].expand(-1, 32) * 0.6], 2)
    return _create_hair_patch(build_tube_mesh(rings)), uvs.flatten(0, 1)


def _compute_strand_uvs(template_points: Float[Tensor, "n 3"], person: Person) -> Float[Tensor, "n 2"]:
    """Return UVs in which strands run along v: away from the parting or crown, or toward the tie."""
    offsets = template_points - SKULL_CENTER
    if person.hair_style in _CURLY_STYLES:
        # A stereographic projection from below is conformal, so curls stay circular all over the head.
        x, y, z = offsets.unbind(1)
        return torch.stack([x, z], 1) / (offsets.norm(dim=1) + y)[:, None] * 0.6
    waviness = 0.008 * sample_value_noise(template_points * 25, person.grain)
    if person.hair_style in _HANGING_STYLES:
        # Strands start at a parting that runs back to the crown, and then hang straight down.
        x, z = _compute_parting_offset(template_points, person), offsets[:, 2]
        u = torch.atan2(x.abs(), z.clamp_max(0)) / math.pi - 3 * z.clamp_min(0)
        return torch.stack([u * 1.3 + waviness, template_points[:, 1] * 3 - x.abs() * 2], 1)
    side = _get_parting_side(person)
    pole = torch.tensor(_TIE_POSITIONS.get(person.hair_style, (0.045 * side, 0.95, 0.07 * abs(side))))
    axis = F.normalize(pole - SKULL_CENTER, dim=0)
    lateral = F.normalize(torch.tensor([1.0, 0, 0]) - axis * axis[0], dim=0)
    angle = torch.atan2((offsets @ lateral).abs(), offsets @ torch.linalg.cross(lateral, axis))
    return torch.stack([angle / math.pi + waviness, (template_points - pole).norm(dim=1) * 3], 1)


def _add_clumps(shell: Patch, uvs: Float[Tensor, "v 2"], person: Person) -> Patch:
    """Displace and shade straight hair with ridges that follow its strands."""
    if person.hair_style in _CURLY_STYLES:
        return shell
    clumps = sample_value_noise(F.pad(uvs * torch.tensor([22, 2.5]), (0, 1)), person.grain + 1)
    thickness_weights = compute_ramp((shell.points - shell.template_points).norm(dim=1), 0.002, 0.012)
    shell = shell.multiply_tint(1 - 0.2 * compute_ramp(shell.template_points[:, 1], 0.92, 0.76))
    return shell.offset_along_normals(0.0025 * clumps * thickness_weights).multiply_tint(0.94 + 0.08 * clumps)


def _create_hair_material(person: Person) -> Material:
    size = (256, 384)
    fine_cells, coarse_cells = ((150, 220), (50, 70)) if person.hair_style in _CURLY_STYLES else ((9, 280), (5, 70))
    fine_noise = create_noise_tile(size, fine_cells, person.grain)
    coarse_noise = create_noise_tile(size, coarse_cells, person.grain + 1)
    # Light-colored hair scatters more light, which lowers the contrast between strands.
    strands = (0.13 * fine_noise + 0.08 * coarse_noise) * (1 - 0.7 * sum(person.hair) / 3)
    # The specular term does not scale with the color, so strands remain visible in black hair.
    specular = 0.1 * strands.clamp_min(0)[..., None]
    return create_opaque_material(torch.tensor(person.hair) * (1.08 + strands[..., None]) + specular)


def _interpolate_shape_offsets(points: Float[Tensor, "n 3"], rest_body: RestBody) -> Float[Tensor, "n 3"]:
    """Return the displacement from the template to `rest_body` of the skin near `points`, in meters."""
    skin = rest_body.skin
    x, y, z = skin.template_points.unbind(1)
    is_under_hair = (y > 0.45) & (x.abs() < 0.13) & (load_vertex_mask("ears") < 0.2) & ((z < 0.09) | (y > 0.875))
    distances = torch.cdist(points, skin.template_points[is_under_hair])
    # The kernel widens with the distance from the skin, so that distant points do not inherit its fine detail.
    bandwidths = 0.006 + 0.7 * distances.amin(1, keepdim=True)
    weights = (-(distances / bandwidths).square()).clamp_min(-30).softmax(1)
    return weights @ (skin.points - skin.template_points)[is_under_hair]
