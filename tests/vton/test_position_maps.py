"""The front and back position maps of a person, and their PCA over poses."""

import pytest
import torch

from splatwear.geometry.skinning import skin_points
from splatwear.reconstruction.subjects import InMemorySubject
from splatwear.vton.frame_sources import AvatarFrameSource
from splatwear.vton.pose_pca import PosePca
from splatwear.vton.templates import MAP_EXTENT_METERS, compute_map_center, render_position_map
from tests.fixtures.articulations import sample_articulations

PCA_COMPONENT_COUNT = 20


@pytest.fixture(scope="module")
def frame_source(avatars):
    return AvatarFrameSource(InMemorySubject(avatars(0)))


def test_front_and_back_position_maps_use_same_pixel_grid(frame_source):
    person = frame_source.person
    center = compute_map_center(person)
    mask, surface_points = render_position_map(person.mesh, center, 64)
    sides, rows, columns = mask.nonzero().T
    positions = person.mesh.interpolate_positions(surface_points) - center
    expected_xy = torch.stack([columns - 31.5, 31.5 - rows], 1) * MAP_EXTENT_METERS / 64
    assert (positions[:, :2] - expected_xy).abs().max() < 0.004
    assert positions[sides == 0, 2].mean() > positions[sides == 1, 2].mean() + 0.08


def test_pose_pca_projection_matches_clamped_pca_of_position_maps(frame_source):
    rig = frame_source.animator.rig
    points = frame_source.person.mesh.vertices[::50]
    weights = frame_source.person.weights[::50]
    articulations = sample_articulations(rig, range(12, 72))
    outlier = 4 * sample_articulations(rig, [99])[0]

    def compute_position_map(articulation):
        return skin_points(points, weights, articulation.view(-1, 3, 4)).flatten().double()

    maps = torch.stack([compute_position_map(articulation) for articulation in articulations])
    mean_map = maps.mean(0)
    _, singular_values, components = torch.linalg.svd(maps - mean_map, full_matrices=False)
    components = components[:PCA_COMPONENT_COUNT]
    limits = 2 * singular_values[:PCA_COMPONENT_COUNT] / len(maps) ** 0.5  # Two standard deviations.
    outlier_map = compute_position_map(outlier)
    expected = mean_map + (components @ (outlier_map - mean_map)).clamp(-limits, limits) @ components

    actual = compute_position_map(PosePca.fit(articulations, points, weights).project(outlier.view(-1, 3, 4)))
    assert (actual - expected).abs().max() < 1e-3
    assert (expected - outlier_map).abs().max() > 0.1
