"""The mannequin keeps a body's proportions and removes its detail."""

import igl
import torch

from splatwear.body.mannequin import create_mannequin
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT


def test_mannequin_is_one_closed_surface_close_to_body():
    model = load_body_model()
    mannequin = create_mannequin(model, model.template.vertices)
    assert (mannequin.compute_edges()[1].flatten().bincount() == 2).all()
    assert len(set(igl.vertex_components(mannequin.faces.numpy()).flatten())) == 1
    volumes = [
        (mesh.compute_area_vectors() * mesh.compute_face_centers()).sum() for mesh in (mannequin, model.template)
    ]
    assert 0.95 < volumes[0] / volumes[1] < 1.05
    points = model.template.vertices[model.exterior_mask]
    closest_points = mannequin.interpolate_positions(mannequin.find_closest_points(points))
    assert (closest_points - points).norm(dim=1).mean() < 0.005


def test_mannequin_face_and_trunk_have_no_creases():
    model = load_body_model()
    joints = model.template_joints

    def compute_crease_fraction(mesh):
        """Return the fraction of the faces that deviate by over 30 degrees from the normal at one of their corners."""
        x, y, _ = mesh.compute_face_centers().unbind(1)
        cosines = torch.einsum("fca,fa->fc", mesh.compute_vertex_normals()[mesh.faces], mesh.compute_face_normals())
        return (cosines.amin(1) < 0.866)[(x.abs() < 0.11) & (y > joints[JOINT["pelvis"], 1])].float().mean()

    assert compute_crease_fraction(model.template) > 0.1
    assert compute_crease_fraction(create_mannequin(model, model.template.vertices)) < 0.01
