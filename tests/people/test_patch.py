"""Clipping a surface patch to a scalar field."""

import torch

from splatwear.geometry.mesh import Mesh
from splatwear.people.patch import Patch


def test_clip_to_field_splits_triangles_at_zero_level_set():
    square = Mesh(torch.tensor([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]), torch.tensor([[0, 1, 2], [0, 2, 3]]))
    clipped = Patch.from_body(square, square.vertices, torch.ones(4, 1)).clip_to_field(0.3 - square.vertices[:, 0])
    torch.testing.assert_close(clipped.mesh.compute_area_vectors().sum(0), torch.tensor([0, 0, 0.3]))
