"""Rest-pose mesh patches of skin, hair and cloth, with vertex attributes that survive clipping and subdivision."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.parts import Part
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Material

_VERTEX_ATTRIBUTES = ("points", "template_points", "anchors", "normals", "weights", "tint")


@dataclass(frozen=True, eq=False)
class Patch:
    """A triangle mesh on one subject in the rest pose, with per-vertex attributes.

    Args:
        faces: Vertex indices of each triangle.
        points: Vertex positions, in meters.
        template_points: The corresponding positions on the mean body shape, on which styles are defined.
        anchors: The position beneath each vertex to which `build_rim` extends a boundary.
        normals: Vertex normals. Interpolation may leave them shorter than unit length.
        weights: Skinning weights.
        tint: RGB factors that multiply the texture.
    """

    faces: Int[Tensor, "f 3"]
    points: Float[Tensor, "v 3"]
    template_points: Float[Tensor, "v 3"]
    anchors: Float[Tensor, "v 3"]
    normals: Float[Tensor, "v 3"]
    weights: Float[Tensor, "v joints"]
    tint: Float[Tensor, "v 3"]

    @classmethod
    def from_body(cls, mesh: Mesh, template_points: Float[Tensor, "v 3"], weights: Float[Tensor, "v joints"]) -> Self:
        """Create an untinted patch from `mesh` with its `template_points` and skinning `weights`."""
        return cls(
            faces=mesh.faces,
            points=mesh.vertices,
            template_points=template_points,
            anchors=mesh.vertices,
            normals=mesh.compute_vertex_normals(),
            weights=weights,
            tint=torch.ones_like(template_points),
        )

    @property
    def mesh(self) -> Mesh:
        """The geometry without the other attributes."""
        return Mesh(self.points, self.faces)

    def resample(self, faces: Int[Tensor, "g 3"], map_attribute: Callable[[Tensor], Tensor]) -> Self:
        """Return a patch with new `faces`, and with `map_attribute` applied to each vertex attribute."""
        return replace(self, faces=faces, **{name: map_attribute(getattr(self, name)) for name in _VERTEX_ATTRIBUTES})

    def replace_points(self, points: Float[Tensor, "v 3"]) -> Self:
        """Return a patch with new `points` and recomputed normals."""
        return replace(self, points=points, normals=Mesh(points, self.faces).compute_vertex_normals())

    def offset_along_normals(self, distances: Float[Tensor, " v"]) -> Self:
        """Return a patch with each vertex moved outward by `distances`, in meters."""
        return self.replace_points(self.points + F.normalize(self.normals, dim=1) * distances[:, None])

    def multiply_tint(self, brightness: Float[Tensor, " v"]) -> Self:
        """Return a patch with each vertex's tint scaled by `brightness`."""
        return replace(self, tint=self.tint * brightness[:, None])

    def select_faces(self, face_mask: Bool[Tensor, " f"]) -> Self:
        """Return the faces in `face_mask`, without unused vertices."""
        mesh, vertex_indices = self.mesh.select_faces(face_mask)
        return self.resample(mesh.faces, lambda values: values[vertex_indices])

    def clip_to_field(self, field: Float[Tensor, " v"]) -> Self:
        """Return the region where `field` is positive, splitting triangles along its zero level set."""
        vertex_count = len(field)
        is_inside = field[self.faces] > 0
        inside_counts = is_inside.sum(1)
        is_crossed = (inside_counts == 1) | (inside_counts == 2)

        # Each crossed triangle's corners are rotated so that the apex, which is alone on its side, comes first.
        is_apex_inside = inside_counts[is_crossed] == 1
        apex = (is_inside[is_crossed] == is_apex_inside[:, None]).int().argmax(1, keepdim=True)
        corners = self.faces[is_crossed].gather(1, (apex + torch.arange(3)) % 3)

        # Each crossed edge gets one new vertex, which both adjacent triangles use.
        edges = corners[:, [[0, 1], [0, 2]]].sort(2).values
        edge_keys, crossing_indices = (edges[..., 0] * vertex_count + edges[..., 1]).unique(return_inverse=True)
        a, b, c, ab, ac = torch.cat([corners, crossing_indices + vertex_count], 1).unbind(1)
        fragments = [((a, ab, ac), is_apex_inside), ((ab, b, c), ~is_apex_inside), ((ab, c, ac), ~is_apex_inside)]
        split_faces = [torch.stack(triangle, 1)[mask] for triangle, mask in fragments]
        vertex_indices, faces = torch.cat([self.faces[inside_counts == 3], *split_faces]).unique(return_inverse=True)

        original_indices = vertex_indices[vertex_indices < vertex_count]
        starts, ends = edge_keys // vertex_count, edge_keys % vertex_count
        # A crossing exactly at a vertex would create zero-area faces.
        fractions = (field[starts] / (field[starts] - field[ends])).clamp(0.01, 0.99)[:, None]
        return self.resample(
            faces, lambda values: torch.cat([values[original_indices], values[starts].lerp(values[ends], fractions)])
        )

    def build_rim(self) -> Self:
        """Build a strip from the boundary edges to their anchors. It gives cloth thickness and hides the gap below."""
        _, face_edges = self.mesh.compute_edges()
        is_boundary = face_edges.flatten().bincount()[face_edges] == 1
        half_edges = torch.stack([self.faces, self.faces.roll(-1, 1)], 2)
        vertex_indices, boundary_edges = half_edges[is_boundary].unique(return_inverse=True)
        starts, ends = boundary_edges.unbind(1)
        inner_starts, inner_ends = starts + len(vertex_indices), ends + len(vertex_indices)
        faces = torch.cat(
            [torch.stack([ends, starts, inner_starts], 1), torch.stack([ends, inner_starts, inner_ends], 1)]
        )
        strip = self.resample(faces, lambda values: values[vertex_indices].repeat(2, 1))
        strip = replace(strip, points=torch.cat([self.points[vertex_indices], self.anchors[vertex_indices]]))
        return strip.multiply_tint(torch.tensor([0.85, 0.55]).repeat_interleave(len(vertex_indices)))


class TexturedPatch(NamedTuple):
    """A patch with its texture coordinates, material and part label."""

    patch: Patch
    uvs: Float[Tensor, "v 2"]
    material: Material
    part: Part


def create_opaque_material(image: Float[Tensor, "h w 3"]) -> Material:
    """Quantize `image`, RGB in [0, 1], to an 8-bit RGBA texture with full alpha."""
    return Material(F.pad((image.clamp(0, 1) * 255).round().byte(), (0, 1), value=255))


def paint_uniform(patch: Patch, color: Float[Tensor, "3"], part: Part) -> TexturedPatch:
    """Give `patch` a one-texel texture of `color`, RGB in [0, 1], and the label `part`."""
    return TexturedPatch(patch, torch.zeros(len(patch.points), 2), create_opaque_material(color.view(1, 1, 3)), part)
