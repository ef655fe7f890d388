"""Shaping and posing the default body model, Anny."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splatwear.body.model import BodyParameters
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.body.sparse import SparseBody


def test_neutral_body_has_adult_height_along_y_and_faces_z():
    model = load_body_model()
    body = model(model.create_neutral_parameters())
    assert 1.6 < np.ptp(body.mesh.vertices[:, 1].numpy()) < 1.9
    assert body.joints[JOINT["left_eye"], 2] > body.joints[JOINT["head"], 2] + 0.05
    assert body.joints[JOINT["left_wrist"], 0] > 0.3


def test_skinning_weights_sum_to_one():
    weights = load_body_model().weights
    torch.testing.assert_close(weights.sum(1), torch.ones(len(weights)))


def test_height_gradient_at_rest_pose_is_finite_and_raises_arm():
    model = load_body_model()
    pose = torch.zeros(55, 3, requires_grad=True)
    model(replace(model.create_neutral_parameters(), pose=pose)).mesh.vertices[:, 1].sum().backward()
    assert pose.grad.isfinite().all()
    assert pose.grad[JOINT["left_shoulder"], 2] > 0


def test_squared_norm_gradient_at_neutral_pose_is_finite_and_nonzero():
    model = load_body_model()
    parameters = model.create_neutral_parameters()
    parameters.pose.requires_grad_()
    model(parameters).mesh.vertices.square().sum().backward()
    assert parameters.pose.grad.isfinite().all()
    assert parameters.pose.grad.any()


def test_body_model_rejects_parameters_of_other_model():
    with pytest.raises(ValueError, match="10 shape values of smplx"):
        load_body_model()(BodyParameters("smplx", torch.zeros(10), torch.zeros(55, 3), torch.zeros(3)))


def test_autocast_does_not_change_vertices_far_from_origin():
    model = load_body_model()
    shape = torch.ones(len(model.shape_names))
    parameters = BodyParameters("anny", shape, torch.full((55, 3), 0.1), torch.full((3,), 3.0))
    with torch.autocast("cpu", torch.bfloat16):
        actual = model(parameters).mesh.vertices
    assert torch.equal(actual, model(parameters).mesh.vertices)


def test_sparse_body_jacobian_matches_finite_differences():
    torch.manual_seed(0)
    model = load_body_model()
    sparse_body = SparseBody(model, torch.arange(0, 13000, 40))
    shape_count = len(model.shape_names)
    parameters = BodyParameters("anny", torch.randn(shape_count), 0.3 * torch.randn(55, 3), torch.randn(3))
    posed = sparse_body(parameters)
    jacobian = sparse_body.compute_jacobian(posed, 55)
    parameter_count = 3 + shape_count + 55 * 3
    # The columns are the translation, the shape and the pose. Each group is perturbed separately.
    group_starts = [3, 3 + shape_count]
    for columns in torch.arange(parameter_count).tensor_split(group_starts):
        delta = torch.zeros(parameter_count).index_copy(0, columns, 0.003 * torch.randn(len(columns)))
        translation_delta, shape_delta, pose_delta = delta.tensor_split(group_starts)
        perturbed = BodyParameters(
            "anny",
            parameters.shape + shape_delta,
            parameters.pose + pose_delta.view(55, 3),
            parameters.translation + translation_delta,
        )
        expected = sparse_body(perturbed).vertices - posed.vertices
        assert (jacobian @ delta - expected).norm() < 0.05 * expected.norm()
