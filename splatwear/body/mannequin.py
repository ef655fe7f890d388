"""A body without anatomical detail, for showing a fit beside the real person."""

from functools import cache

import igl
import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import diags_array
from scipy.sparse.linalg import splu
from torch import Tensor

from splatwear.body.model import BodyModel
from splatwear.body.regions import RegionWeights, compute_region_weights
from splatwear.geometry.graphs import label_connected_components
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.mesh_to_sdf import cap_boundaries

MANNEQUIN_GRAY = 0.8
# Features with a wavelength under 2 pi times this length are removed. Thin limbs would shrink at the torso's length.
_SMOOTHING_METERS = {
    "head": 0.02,
    "neck": 0.02,
    "torso": 0.04,
    "left_arm": 0.01,
    "right_arm": 0.01,
    "hands": 0.002,
    "left_leg": 0.018,
    "right_leg": 0.018,
    "feet": 0.012,
}


class _SurfaceFilter:
    """A thin-plate low-pass filter for the meshes of `model`, which is factorized once on the model's template."""

    def __init__(self, model: BodyModel) -> None:
        regions = compute_region_weights(model.weights)
        surface, self._vertex_indices = _remove_head_cavities(model, regions)
        closed = cap_boundaries(surface)
        faces = igl.bfs_orient(closed.faces.numpy())[0]
        vertices = closed.vertices.double().numpy()
        self._faces = torch.from_numpy(faces).long()
        oriented = Mesh(closed.vertices, self._faces)
        if (oriented.compute_area_vectors() * oriented.compute_face_centers()).sum() < 0:
            self._faces = self._faces.flip(1)
        lengths = torch.stack(regions, 1) @ torch.tensor([_SMOOTHING_METERS[name] for name in regions._fields])
        areas = igl.massmatrix(vertices, faces, igl.MASSMATRIX_TYPE_BARYCENTRIC).diagonal()
        laplacian = igl.cotmatrix(vertices, faces)
        kept = len(self._vertex_indices)
        # The vertices that `cap_boundaries` appends have no target position.
        self._data_weights = np.zeros(len(vertices))
        self._data_weights[:kept] = areas[:kept] / lengths[self._vertex_indices].double().numpy() ** 4
        system = diags_array(self._data_weights) + laplacian @ diags_array(1 / areas) @ laplacian
        self._factorization = splu(system.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})

    def __call__(self, vertices: Float[Tensor, "v 3"]) -> Mesh:
        targets = np.zeros((len(self._data_weights), 3))
        targets[: len(self._vertex_indices)] = vertices[self._vertex_indices].numpy()
        smoothed = self._factorization.solve(self._data_weights[:, None] * targets)
        return Mesh(torch.from_numpy(smoothed).float().contiguous(), self._faces)


_get_surface_filter = cache(_SurfaceFilter)


def create_mannequin(model: BodyModel, vertices: Float[Tensor, "v 3"]) -> Mesh:
    """Return a closed mesh with the proportions and pose of a body, but no face, ears, nipples, navel or genitals.

    Args:
        model: The body model. All of its mannequins have the same faces.
        vertices: The vertices of a shaped and posed mesh of `model`, in meters, on the CPU.
    """
    return _get_surface_filter(model)(vertices)


def _remove_head_cavities(model: BodyModel, regions: RegionWeights) -> tuple[Mesh, Int[Tensor, " kept"]]:
    """Return the template without its eyeballs and the inside of its head, and the indices of the remaining vertices.

    Smoothing would fold these surfaces through the face.
    """
    template = model.template
    is_kept = model.exterior_mask | (regions.head < 0.5)
    edges, face_edges = template.compute_edges()
    while True:
        components = label_connected_components(is_kept, edges)
        face_mask = (components == components.mode().values)[template.faces].all(1)
        boundary = edges[face_edges[face_mask].flatten().bincount(minlength=len(edges)) == 1]
        # Two holes that share a vertex would get a non-manifold cap, so they are merged.
        is_shared = boundary.flatten().bincount(minlength=len(is_kept)) > 2
        if not is_shared.any():
            return template.select_faces(face_mask)
        is_kept &= ~is_shared
