"""Generate a labeled scan of any synthetic subject in any outfit and pose."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.labelled_scan import LabelledScan
from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT_NAMES
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.geometry.skinning import skin_points
from splatwear.people.garment_boundaries import get_waist_height
from splatwear.people.garment_surface import add_wrinkles, build_garment_surface
from splatwear.people.garments import build_top, build_trousers
from splatwear.people.hair import build_hair
from splatwear.people.outfit import Outfit, random_outfit
from splatwear.people.patch import TexturedPatch
from splatwear.people.person import Person, random_person
from splatwear.people.poses import random_pose
from splatwear.people.rest_body import RestBody
from splatwear.people.shading import compute_diffuse_shading
from splatwear.people.shoes import build_shoes
from splatwear.people.skin import build_visible_skin
from splatwear.people.skirts import build_skirt

__all__ = ["Outfit", "Person", "built_in_person", "dress", "random_outfit", "random_person", "random_pose"]


def built_in_person(seed: int) -> LabelledScan:
    """Generate the synthetic subject whose person, outfit and pose are all sampled from `seed`."""
    return dress(random_person(seed), random_outfit(seed), random_pose(seed))


def dress(person: Person, outfit: Outfit, pose: Float[Tensor, "55 3"]) -> LabelledScan:
    """Generate a scan of `person` wearing `outfit` in `pose`.

    Args:
        person: Body shape and appearance.
        outfit: Garments and shoes.
        pose: One rotation vector per joint of the Anny body model, in radians.

    Returns:
        A scan in the world frame (meters, facing +Z, feet at y = 0), with its ground-truth part labels, skinning
        weights and body parameters.
    """
    if pose.shape != (len(JOINT_NAMES), 3):
        raise ValueError(f"pose must be {len(JOINT_NAMES)} rotation vectors of size 3, got shape {tuple(pose.shape)}.")
    model = load_body_model()
    with torch.autocast("cpu", enabled=False):
        body = BodyParameters(model.name, torch.tensor(person.shape), pose, torch.zeros(3))
        posed_from_rest = model(body).posed_from_rest
        rest_body = RestBody(body.shape)
        garment_surface = build_garment_surface(rest_body, outfit.looseness, get_waist_height(outfit))
        garment_surface = add_wrinkles(garment_surface, outfit.grain)
        components = [
            *build_visible_skin(rest_body, person, outfit),
            *build_hair(rest_body, person),
            *build_top(garment_surface, rest_body, outfit),
            *([] if outfit.has_skirt else build_trousers(garment_surface, rest_body, outfit)),
            *(build_skirt(rest_body, outfit, posed_from_rest) if outfit.has_skirt or outfit.bottom == "coat" else []),
            *build_shoes(rest_body, outfit),
        ]
        components = [component for component in components if len(component.patch.faces)]
        scan = _merge_components(components)
    weights = torch.cat([component.patch.weights for component in components])
    vertices = skin_points(scan.mesh.vertices, weights, posed_from_rest)
    translation = torch.tensor([0.0, -float(vertices[:, 1].min()), 0.0])
    face_parts = torch.cat([torch.full((len(component.patch.faces),), component.part) for component in components])
    scan = scan.replace_vertices(vertices + translation)
    return LabelledScan(scan, face_parts, weights, replace(body, translation=translation))


def _merge_components(components: list[TexturedPatch]) -> Scan:
    """Concatenate `components` into one scan that contains each material once.

    Lighting is baked into the vertex colors in the rest pose, so the colors are the same in every pose.
    """
    patches = [component.patch for component in components]
    materials = {id(component.material): component.material for component in components}
    material_indices = [list(materials).index(id(component.material)) for component in components]
    face_counts = [len(patch.faces) for patch in patches]
    colors = torch.cat([patch.multiply_tint(compute_diffuse_shading(patch.normals)).tint for patch in patches])
    return Scan(
        Mesh.concatenate([patch.mesh for patch in patches]),
        colors.clamp(0, 1),
        torch.cat([component.uvs for component in components]),
        torch.tensor(material_indices).repeat_interleave(torch.tensor(face_counts)),
        tuple(materials.values()),
    )
