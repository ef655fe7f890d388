"""Covering meshes with Gaussians, and assembling those surfaces into a garment template."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import Part
from splatwear.body.regions import compute_region_weights
from splatwear.garments.garment_masks import select_gaussians
from splatwear.garments.template import GarmentTemplate
from splatwear.gaussians.gaussians import Gaussians, create_surface_gaussians
from splatwear.geometry.mesh import Mesh, SurfacePoints

# The label of each body region, in the order that `compute_region_weights` returns the regions.
_REGION_PARTS = (
    Part.FACE,
    Part.TORSO_SKIN,
    Part.TORSO_SKIN,
    Part.LEFT_ARM,
    Part.RIGHT_ARM,
    Part.HANDS,
    Part.LEFT_LEG,
    Part.RIGHT_LEG,
    Part.SHOES,
)


def assemble_template(person: Avatar, keep_mask: Bool[Tensor, " n"], surfaces: list[Avatar]) -> GarmentTemplate:
    """Concatenate `surfaces`, which become trainable, and the Gaussians of `person` that `keep_mask` selects."""
    avatar = select_gaussians(person, keep_mask)
    for surface in surfaces:
        avatar = surface.concatenate(avatar)
    return GarmentTemplate(avatar, sum(len(surface.gaussians) for surface in surfaces))


def label_skin_parts(weights: Float[Tensor, "n joints"]) -> Int[Tensor, " n"]:
    """Return the `Part` of the dominant body region for each row of skinning `weights`. Feet are `Part.SHOES`."""
    return torch.tensor(_REGION_PARTS)[torch.stack(compute_region_weights(weights)).argmax(0)]


def create_surface_avatar(
    person: Avatar,
    mesh: Mesh,
    weights: Float[Tensor, "v joints"],
    surface_points: SurfacePoints,
    rgba: Float[Tensor, "n 4"],
    parts: Int[Tensor, " f"] | Part,
    spacing: float,
) -> Avatar:
    """Create an avatar that consists of one mesh covered with Gaussians.

    Args:
        person: Supplies the body parameters and metadata.
        mesh: The surface, in the pose of `person`, in meters.
        weights: Skinning weights of the vertices of `mesh`.
        surface_points: Positions of the Gaussians on `mesh`.
        rgba: Color of each Gaussian. Those with alpha of at most 0.5 are dropped, along with their faces.
        parts: Label of each face, or one label for all faces.
        spacing: Distance between neighboring Gaussians, in meters.
    """
    face_parts = torch.as_tensor(parts).long().expand(len(mesh.faces))
    spacings = torch.full((len(rgba),), spacing)
    gaussians = create_overlapping_gaussians(mesh, surface_points, spacings, rgba[:, :3].contiguous())
    avatar = replace(
        person,
        mesh=mesh,
        face_parts=face_parts,
        weights=weights,
        gaussians=gaussians,
        gaussian_faces=surface_points.faces,
        gaussian_parts=face_parts[surface_points.faces],
        dynamics=None,
        synthesized_faces=person.synthesized_faces[:0],
    )
    return select_gaussians(avatar, rgba[:, 3] > 0.5, spacing)


def create_overlapping_gaussians(
    mesh: Mesh, surface_points: SurfacePoints, spacings: Float[Tensor, " n"], colors: Float[Tensor, "n 3"]
) -> Gaussians:
    """Create disk-shaped Gaussians that are wide and thick enough to leave no gaps at grazing angles or when bent.

    Args:
        mesh: The surface, in meters.
        surface_points: Positions of the Gaussians on `mesh`.
        spacings: Distance from each Gaussian to its neighbors, in meters.
        colors: RGB in [0, 1].
    """
    means = mesh.interpolate_positions(surface_points)
    normals = mesh.compute_face_normals()[surface_points.faces]
    disks = create_surface_gaussians(means, normals, spacings, colors)
    return replace(disks, scales=disks.scales[:, :1] * torch.tensor([1.22, 1.22, 0.3]))
