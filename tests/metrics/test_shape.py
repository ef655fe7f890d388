"""Metrics of a clothed body's shape."""

from dataclasses import replace

import pytest
import torch

from splatwear.avatar.parts import Part
from splatwear.evaluation.avatarmix.scene import extract_shape
from splatwear.geometry.mesh import Mesh
from splatwear.metrics.shape import ClothedShape, GirthError, SurfaceDistance


def create_horizontal_triangle(height):
    vertices = torch.tensor([[0.0, height, 0], [1, height, 0], [0, height, 1]])
    return ClothedShape(Mesh(vertices, torch.tensor([[0, 1, 2]])), torch.tensor([Part.SHOES]), None, None)


def test_surface_distance_of_parallel_triangles_is_offset_in_millimeters():
    distance = SurfaceDistance()([create_horizontal_triangle(0.0)], [create_horizontal_triangle(0.007)])
    assert distance.item() == pytest.approx(7, abs=0.01)


def test_girth_error_equals_horizontal_scaling_in_percent(avatars):
    avatar = avatars(4)
    target = extract_shape(avatar)
    widened = target._replace(mesh=avatar.mesh.replace_vertices(avatar.mesh.vertices * torch.tensor([1.1, 1, 1.1])))
    assert GirthError()([widened], [target]).item() == pytest.approx(10, abs=0.01)


def test_surface_distance_ignores_translation_after_alignment(avatars):
    avatar = avatars(4)
    target = extract_shape(avatar)
    translated = replace(avatar, mesh=avatar.mesh.replace_vertices(avatar.mesh.vertices + 0.01))
    assert SurfaceDistance()([extract_shape(translated, aligned_to=target)], [target]) < 1
