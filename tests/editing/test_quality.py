"""The quality metrics of a composition, and the decision to run FullbodyFix."""

import pytest
import torch

from splatwear import mix
from splatwear.avatar.parts import HEAD, Part, is_part_in
from splatwear.editing.quality import measure_garment_stretch, needs_full_body_refinement
from splatwear.geometry.knn import compute_nearest_distance
from tests.fixtures.avatar_parts import DARK_SKIN_SEED, LONG_HAIR_SEED, select_part_means


@pytest.mark.parametrize(("stretch", "coverage", "expected"), [(1.2, 1.0, False), (1.9, 1.0, True), (1.2, 0.9, True)])
def test_high_stretch_or_low_coverage_requires_full_body_refinement(stretch, coverage, expected):
    is_needed, reason = needs_full_body_refinement({"garment_stretch": stretch, "garment_coverage": coverage})
    assert is_needed == expected
    assert f"garment_stretch is {stretch:.2f}" in reason
    assert f"garment_coverage is {coverage:.1%}" in reason


def test_cloth_occluded_by_hair_lowers_garment_coverage(avatars):
    user = avatars(DARK_SKIN_SEED)
    model = avatars(LONG_HAIR_SEED)
    hair_means = select_part_means(model, Part.HAIR)

    def compute_visible_mask(parts, points):
        return is_part_in(parts, *HEAD) | (compute_nearest_distance(hair_means, points) > 0.04)

    occluded_model = model.select_subset(
        compute_visible_mask(model.face_parts, model.mesh.compute_face_centers()),
        compute_visible_mask(model.gaussian_parts, model.gaussians.means),
    )
    complete_report = mix(user, model, reshape="offsets", refine="none").report
    occluded_report = mix(user, occluded_model, reshape="offsets", refine="none").report
    assert occluded_report["garment_coverage"] < complete_report["garment_coverage"] - 0.005


def test_garment_stretch_is_largest_principal_stretch(avatars):
    avatar = avatars(4)
    stretched = avatar.deformed(avatar.mesh.vertices * torch.tensor([0.9, 1.3, 1]), avatar.body, avatar.joints)
    assert measure_garment_stretch(avatar, stretched) == pytest.approx(1.3, abs=0.005)
