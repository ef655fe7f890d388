"""Meshes with textures and vertex colors, as exported by 3D scanners and modeling tools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from splatwear.geometry.mesh import Mesh


class Material(NamedTuple):
    """An sRGB `texture` with alpha. Texels whose alpha is below `alpha_cutoff`, in [0, 1], are discarded."""

    texture: UInt8[Tensor, "h w 4"]
    alpha_cutoff: float = 0.0


class VertexOrigins(NamedTuple):
    """Each vertex's index in its source file or mesh (`indices`), and the source's vertex count (`total`)."""

    indices: Int[Tensor, " v"]
    source_vertex_count: int

    @classmethod
    def create_identity(cls, vertex_count: int) -> Self:
        """Map each of `vertex_count` vertices to itself."""
        return cls(torch.arange(vertex_count), vertex_count)


WHITE = Material(torch.full((1, 1, 4), 255, dtype=torch.uint8))


@dataclass(frozen=True, eq=False)
class Scan:
    """A colored mesh. The color of a surface point is its texture color times its interpolated vertex color.

    Args:
        mesh: The surface.
        vertex_colors: RGB in [0, 1].
        uvs: Texture coordinates, with the origin at the top left. Textures repeat outside [0, 1].
        face_materials: Each face's index into `materials`.
        materials: The textures.
        origins: The mapping to the source's vertices, if reading or cleaning has changed the vertex order.
    """

    mesh: Mesh
    vertex_colors: Float[Tensor, "v 3"]
    uvs: Float[Tensor, "v 2"]
    face_materials: Int[Tensor, " f"]
    materials: tuple[Material, ...]
    origins: VertexOrigins | None = None

    @classmethod
    def from_vertex_colors(cls, mesh: Mesh, vertex_colors: Float[Tensor, "v 3"]) -> Self:
        """Create a scan of `mesh` with `vertex_colors` and a white texture."""
        return replace(cls.from_texture(mesh, torch.zeros(len(mesh.vertices), 2), WHITE), vertex_colors=vertex_colors)

    @classmethod
    def from_texture(cls, mesh: Mesh, uvs: Float[Tensor, "v 2"], material: Material) -> Self:
        """Create a scan of `mesh` with white vertex colors and one `material`, mapped by `uvs`."""
        return cls(mesh, torch.ones_like(mesh.vertices), uvs, torch.zeros_like(mesh.faces[:, 0]), (material,))

    @classmethod
    def concatenate(cls, scans: Sequence["Scan"]) -> Self:
        """Combine `scans` into one, and deduplicate materials that have the same texture object and cutoff.

        The result has `origins` only if all `scans` do, in which case they must refer to the same source.
        """

        def get_key(material: Material) -> tuple[int, float]:
            return id(material.texture), material.alpha_cutoff

        materials = {get_key(material): material for scan in scans for material in scan.materials}
        material_indices = {key: index for index, key in enumerate(materials)}
        face_materials = [
            torch.tensor([material_indices[get_key(material)] for material in scan.materials])[scan.face_materials]
            for scan in scans
        ]
        scan_origins = [scan.origins for scan in scans if scan.origins is not None]
        origins = None
        if len(scan_origins) == len(scans):
            origins = VertexOrigins(
                torch.cat([entry.indices for entry in scan_origins]), scan_origins[0].source_vertex_count
            )
        return cls(
            Mesh.concatenate([scan.mesh for scan in scans]),
            torch.cat([scan.vertex_colors for scan in scans]),
            torch.cat([scan.uvs for scan in scans]),
            torch.cat(face_materials),
            tuple(materials.values()),
            origins,
        )

    def select_subset(self, face_mask: Bool[Tensor, " f"]) -> Self:
        """Return the scan of the faces in `face_mask`, with updated `origins`."""
        mesh, vertex_indices = self.mesh.select_faces(face_mask)
        source_indices, source_count = self.origins or VertexOrigins.create_identity(len(self.mesh.vertices))
        return type(self)(
            mesh,
            self.vertex_colors[vertex_indices],
            self.uvs[vertex_indices],
            self.face_materials[face_mask],
            self.materials,
            VertexOrigins(source_indices[vertex_indices], source_count),
        )

    def replace_vertices(self, vertices: Float[Tensor, "v 3"]) -> Self:
        """Return a copy whose mesh has new `vertices`."""
        return replace(self, mesh=self.mesh.replace_vertices(vertices))
