"""Orient a scan's faces by the side from which they can be seen."""

import torch
from jaxtyping import Bool
from torch import Tensor

from splatwear.geometry.graphs import diffuse_values
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.reconstruction.surface_samples import orient_normals
from splatwear.rendering.meshes import MeshRenderer

_SMOOTHING_ITERATIONS = 3


def orient_outward(mesh: Mesh) -> tuple[Mesh, Bool[Tensor, " f"]]:
    """Return `mesh` with regions that are seen only from behind flipped, and a mask of its visible faces.

    Where a scan's layers cross each other, no consistent winding faces outward everywhere.
    """
    normals = mesh.compute_face_normals()
    renderer = MeshRenderer(Scan.from_vertex_colors(mesh, torch.ones_like(mesh.vertices)))
    outward_normals, is_visible = orient_normals(renderer, mesh.compute_face_centers(), normals)
    face_votes = torch.stack([is_visible * (outward_normals * normals).sum(1), is_visible, torch.ones(len(normals))], 1)
    votes = torch.zeros_like(mesh.vertices).index_add(0, mesh.faces.flatten(), face_votes.repeat_interleave(3, 0))
    agreements, visible_counts, counts = (
        diffuse_values(votes, mesh.compute_edges()[0], _SMOOTHING_ITERATIONS)[mesh.faces].sum(1).T
    )
    faces = torch.where(agreements[:, None] < -0.1 * counts[:, None], mesh.faces.flip(1), mesh.faces)
    return Mesh(mesh.vertices, faces), is_visible | (visible_counts > 0.5 * counts)
