"""Locating the face, fitting the hands, and the sex and measurements of the fitted shape."""

from dataclasses import replace

import pytest
import roma
import torch

from splatwear import SplatwearError
from splatwear.avatar.parts import SKIN, is_part_in
from splatwear.body.anny_body import SHAPE_NAMES
from splatwear.body.hands import compute_hand_space
from splatwear.body.measurements import measure_girths, measure_length
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT, get_subtree
from splatwear.people.dressing import dress, random_outfit, random_person, random_pose
from splatwear.reconstruction.body_fit.arm_search import fit_hands
from splatwear.reconstruction.body_fit.constraints import BodyConstraints
from splatwear.reconstruction.body_fit.face_search import FaceMatcher
from splatwear.reconstruction.body_fit.refinement import refine_body
from splatwear.reconstruction.body_fit.shape_prior import check_sex_is_supported
from splatwear.reconstruction.body_fit.solver import FINE, MEDIUM, BodyFitter
from splatwear.reconstruction.body_fit.validation import LOW_CONFIDENCE_THRESHOLD, validate_body_fit
from splatwear.reconstruction.surface_samples import sample_surface
from splatwear.rendering.meshes import MeshRenderer

MALE_SEED = 7
LARGE_SHAPE = {"weight": 3.5, "muscle": -1.0, "stomach-pregnant": 1.5, "waist-circ": 1.0, "torso-scale-horiz": 0.7}


@pytest.fixture(scope="module")
def subject():
    """A large man with long hair, whose head is rotated and whose left hand is a fist."""
    person = random_person(MALE_SEED)
    shape = dict(zip(SHAPE_NAMES, person.shape, strict=True)) | LARGE_SHAPE
    assert shape["femininity"] < 0
    pose = random_pose(MALE_SEED)
    pose[JOINT["head"]] = torch.tensor([0.1, 0.6, 0.15])
    hand = compute_hand_space(load_body_model(), "left")
    pose[hand.joints] = 0
    pose.index_add_(0, hand.joints, 0.8 * hand.fist[:, None] * hand.axes)
    return dress(replace(person, shape=tuple(shape.values()), hair_style="long"), random_outfit(MALE_SEED), pose)


@pytest.fixture(scope="module")
def samples(subject):
    samples = sample_surface(MeshRenderer(subject.scan), 0.007)
    return samples.select(samples.visible)


def replace_rotations(body, joints, rotation):
    pose = body.pose.clone()
    pose[joints] = torch.tensor(rotation)
    return replace(body, pose=pose)


def test_face_is_located_from_sideways_head_under_long_hair(subject, samples):
    model = load_body_model()
    wrong_body = model(replace_rotations(subject.body, JOINT["head"], (0.0, -1.0, 0.0)))
    face = FaceMatcher(model, samples, wrong_body).find_face()
    expected, eyes = model(subject.body), [JOINT["left_eye"], JOINT["right_eye"]]
    assert face.is_found
    assert (face.transform(model.template_joints[eyes]) - expected.joints[eyes]).norm(dim=1).max() < 0.01
    assert (
        roma.rotmat_geodesic_distance(face.transform.rotation, expected.posed_from_rest[JOINT["head"], :3, :3]) < 0.15
    )


def test_confidence_is_low_for_wrong_head(subject, samples):
    model = load_body_model()
    fitter = BodyFitter(model, samples, FINE)
    wrong_body = replace_rotations(subject.body, JOINT["head"], (0.1, 0.2, 0.15))
    right, wrong = (validate_body_fit(model, model(body), samples, fitter) for body in (subject.body, wrong_body))
    assert wrong["fit_confidence"] < LOW_CONFIDENCE_THRESHOLD < right["fit_confidence"]


def test_fit_hands_recovers_fist_from_wrong_wrist(subject, samples):
    model, joints = load_body_model(), get_subtree("left_wrist")
    initial = replace_rotations(replace_rotations(subject.body, joints, (0.0, 0.0, 0.0)), joints[0], (0.8, -0.8, 0.5))
    is_skin = is_part_in(subject.face_parts[samples.faces], *SKIN)
    body = fit_hands(model, initial, samples, is_skin, search_wrists=True)
    assert (model(body).joints - model(subject.body).joints)[joints].norm(dim=1).mean() < 0.01


def test_large_man_is_fitted_as_male_with_his_girths(subject, samples):
    model = load_body_model()
    initial = replace(subject.body, shape=torch.zeros_like(subject.body.shape))
    initial = BodyFitter(model, samples, MEDIUM)(initial, 10).body
    body = refine_body(model, initial, samples, subject.face_parts[samples.faces], BodyConstraints()).body
    assert body.shape[SHAPE_NAMES.index("femininity")] < -1
    assert body.shape[SHAPE_NAMES.index("bust")] < 0
    assert measure_girths(model, body) == pytest.approx(measure_girths(model, subject.body), rel=0.05)


def test_sex_and_measurements_override_scan(subject, samples):
    model = load_body_model()
    names = ("chest", "waist", "hips", "inseam")
    expected = {name: float(measure_length(model, subject.body.shape, name)[0]) - 0.05 for name in names}
    constraints = BodyConstraints("female", **{name: 100 * length for name, length in expected.items()})
    fitter = BodyFitter(model, samples, FINE, parts=subject.face_parts[samples.faces], constraints=constraints)
    shape = fitter(subject.body, 10).body.shape
    assert {name: float(measure_length(model, shape, name)[0]) for name in names} == pytest.approx(expected, abs=0.003)
    assert shape[SHAPE_NAMES.index("femininity")] > 0.8


@pytest.mark.parametrize("name", ["chest", "waist", "hips", "inseam", "stature"])
def test_measurement_gradient_matches_finite_difference(name):
    model = load_body_model()
    shape, step = torch.randn(2, len(SHAPE_NAMES), generator=torch.Generator().manual_seed(0)) * 0.3
    difference = measure_length(model, shape + 0.1 * step, name)[0] - measure_length(model, shape - 0.1 * step, name)[0]
    torch.testing.assert_close(difference, 0.2 * step @ measure_length(model, shape, name)[1], atol=2e-5, rtol=0)


def test_sex_must_match_model_without_sex_coefficients():
    model = replace(load_body_model(), name="smplx-male", shape_names=("beta0",))
    check_sex_is_supported(model, "male")
    with pytest.raises(SplatwearError, match="--body-model anny or smplx-female"):
        check_sex_is_supported(model, "female")
