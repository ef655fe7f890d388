"""Labeling synthetic subjects whose parts are known, with the difficulties of real scans added to them."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import trimesh
from torch import Tensor

from splatwear.avatar.parts import SKIN, Part, is_part_in
from splatwear.body.model import PosedBody
from splatwear.body.regions import compute_region_weights
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.body.transfer import project_to_body
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.people.dressing import dress, random_outfit, random_person, random_pose
from splatwear.people.outfit import Fabric
from splatwear.reconstruction.segmentation.label_transfer import select_nodes, transfer_labels
from splatwear.reconstruction.segmentation.part_labels import label_parts
from splatwear.reconstruction.surface_samples import SurfaceSamples, sample_surface
from splatwear.rendering.meshes import MeshRenderer

GREEN = Fabric("plain", (0.2, 0.45, 0.3), (0.9, 0.9, 0.9), 0.05)
NAVY = Fabric("plain", (0.15, 0.2, 0.35), (0.9, 0.9, 0.9), 0.05)
SPACING_METERS = 0.014


class Subject(NamedTuple):
    body: PosedBody
    samples: SurfaceSamples
    expected: Tensor

    def paint(self, mask, color):
        colors = torch.where(mask[:, None], torch.as_tensor(color), self.samples.colors)
        return self._replace(samples=self.samples._replace(colors=colors))

    def predict_parts(self):
        return label_parts(load_body_model(), self.body, self.samples)

    def get_offsets(self, joint):
        return self.samples.points - self.body.joints[JOINT[joint]]

    def compute_median_color(self, part):
        return self.samples.colors[self.expected == part].median(0).values


def create_subject(bottom, box_extents=None):
    """Return the visible samples of a dressed person, with a box of `box_extents` meters below the right hand."""
    person = replace(random_person(1), hair_style="bob", hair=(0.2, 0.14, 0.1), skin=(0.85, 0.65, 0.52), beard=0.0)
    outfit = replace(
        random_outfit(1), bottom=bottom, sleeves="short", neckline="crew", upper_fabric=GREEN, lower_fabric=NAVY
    )
    labelled_scan = dress(person, replace(outfit, length=0.5, tucked=False), random_pose(1))
    body = load_body_model()(labelled_scan.body)
    scan, face_parts = labelled_scan.scan, labelled_scan.face_parts
    if box_extents is not None:
        box = trimesh.creation.box(extents=box_extents)
        center = body.joints[JOINT["right_middle3"]] - torch.tensor([0.0, box_extents[1] / 2, 0.0])
        mesh = Mesh(torch.tensor(box.vertices).float() + center, torch.tensor(box.faces))
        scan = Scan.concatenate([scan, Scan.from_vertex_colors(mesh, torch.ones(8, 3))])
        face_parts = torch.cat([face_parts, torch.full((len(mesh.faces),), Part.OBJECT)])
    samples = sample_surface(MeshRenderer(scan), SPACING_METERS)
    samples = samples.select(samples.visible)
    return Subject(body, samples, face_parts[samples.faces])


def compute_recall(actual, mask, *parts):
    assert mask.sum() >= 10
    return is_part_in(actual[mask], *parts).float().mean()


@pytest.fixture(scope="module")
def trousers_subject():
    return create_subject("trousers")


@pytest.fixture(scope="module")
def dress_subject():
    return create_subject("dress")


@pytest.fixture(scope="module")
def bag_subject():
    return create_subject("trousers", (0.09, 0.26, 0.32))


def test_hair_down_the_back_is_hair(trousers_subject):
    x, y, z = trousers_subject.get_offsets("neck").unbind(1)
    is_long_hair = (x.abs() < 0.11) & (y > -0.35) & (y < 0.1) & (z < 0) & (trousers_subject.samples.normals[:, 2] < 0.2)
    actual = trousers_subject.paint(is_long_hair, trousers_subject.compute_median_color(Part.HAIR)).predict_parts()
    assert compute_recall(actual, is_long_hair, Part.HAIR) > 0.95
    is_top = (trousers_subject.expected == Part.UPPER_GARMENT) & ~is_long_hair
    assert compute_recall(actual, is_top, Part.UPPER_GARMENT) > 0.95


def test_skin_colored_print_is_garment(trousers_subject):
    x, y, z = trousers_subject.get_offsets("neck").unbind(1)
    is_print = (trousers_subject.expected == Part.UPPER_GARMENT) & (x.hypot(y + 0.15) < 0.05) & (z > 0)
    actual = trousers_subject.paint(is_print, trousers_subject.compute_median_color(Part.FACE)).predict_parts()
    assert compute_recall(actual, is_print, Part.UPPER_GARMENT) == 1
    assert compute_recall(actual, is_part_in(trousers_subject.expected, *SKIN), *SKIN) > 0.9


def test_bare_midriff_is_skin(trousers_subject):
    y = trousers_subject.get_offsets("pelvis")[:, 1]
    model, samples = load_body_model(), trousers_subject.samples
    projection = project_to_body(model, trousers_subject.body, samples.points, samples.normals)
    is_on_torso = compute_region_weights(projection.weights).torso > 0.5
    is_midriff = (trousers_subject.expected == Part.UPPER_GARMENT) & is_on_torso & (y > 0.07) & (y < 0.18)
    points = samples.points - (is_midriff * projection.heights)[:, None] * projection.normals
    subject = trousers_subject._replace(samples=samples._replace(points=points))
    actual = subject.paint(is_midriff, subject.compute_median_color(Part.LEFT_ARM)).predict_parts()
    assert compute_recall(actual, is_midriff, Part.TORSO_SKIN) > 0.9
    assert compute_recall(actual, subject.expected == Part.LEFT_ARM, Part.LEFT_ARM) > 0.9


def test_watch_is_no_garment_and_sock_is_shoe(dress_subject):
    wrist_distances = dress_subject.get_offsets("left_wrist").norm(dim=1)
    is_watch = (dress_subject.expected == Part.LEFT_ARM) & (wrist_distances < 0.06)
    is_sock = (dress_subject.expected == Part.LEFT_LEG) & (dress_subject.samples.points[:, 1] < 0.25)
    actual = dress_subject.paint(is_watch | is_sock, (0.1, 0.1, 0.6)).predict_parts()
    assert compute_recall(actual, is_watch, Part.LEFT_ARM, Part.HANDS) == 1
    assert compute_recall(actual, is_sock, Part.SHOES) > 0.95


def test_dress_with_contrasting_border_is_one_upper_garment(dress_subject):
    is_dress = dress_subject.expected == Part.UPPER_GARMENT
    is_border = is_dress & (dress_subject.get_offsets("pelvis")[:, 1] < -0.13)
    actual = dress_subject.paint(is_border, (0.8, 0.1, 0.5)).predict_parts()
    assert compute_recall(actual, is_border, Part.UPPER_GARMENT) > 0.97
    assert not (actual == Part.OBJECT).any()


def test_skirt_that_starts_at_waist_is_lower_garment(dress_subject):
    is_skirt = (dress_subject.expected == Part.UPPER_GARMENT) & (dress_subject.get_offsets("pelvis")[:, 1] < 0.06)
    actual = dress_subject.paint(is_skirt, (0.8, 0.1, 0.5)).predict_parts()
    assert compute_recall(actual, is_skirt, Part.LOWER_GARMENT) > 0.95


def test_coat_tail_is_upper_garment_over_trousers():
    subject = create_subject("coat")
    actual = subject.predict_parts()
    is_tail = (subject.expected == Part.UPPER_GARMENT) & (subject.get_offsets("pelvis")[:, 1] < 0)
    assert compute_recall(actual, is_tail, Part.UPPER_GARMENT) > 0.95
    assert compute_recall(actual, subject.expected == Part.LOWER_GARMENT, Part.LOWER_GARMENT) > 0.9


@pytest.mark.parametrize("color", [(0.7, 0.1, 0.1), NAVY.ground], ids=["red", "trouser_color"])
def test_held_bag_is_object(bag_subject, color):
    is_bag = bag_subject.expected == Part.OBJECT
    actual = bag_subject.paint(is_bag, color).predict_parts()
    assert compute_recall(actual, is_bag, Part.OBJECT) > 0.9
    assert is_bag[actual == Part.OBJECT].float().mean() > 0.95
    assert compute_recall(actual, bag_subject.expected == Part.HANDS, Part.HANDS) > 0.85


def test_transfer_labels_follows_color_boundary_between_nodes():
    points = torch.cartesian_prod(torch.arange(100.0), torch.arange(60.0), torch.zeros(1)) * 0.001
    is_sleeve = points[:, 0] + 0.3 * points[:, 1] > 0.0575
    colors = torch.where(is_sleeve[:, None], torch.tensor(GREEN.ground), torch.tensor([0.85, 0.65, 0.52]))
    normals, ones = torch.eye(3)[2].expand_as(points), torch.ones(len(points))
    samples = SurfaceSamples(points, normals, colors, ones.long(), 0.001 * ones, ones.bool())
    nodes = select_nodes(samples)
    node_parts = torch.where(nodes.colors[:, 0] < 0.5, Part.UPPER_GARMENT, Part.LEFT_ARM)
    assert len(node_parts) < len(points) / 25
    assert torch.equal(transfer_labels(nodes, node_parts, samples) == Part.UPPER_GARMENT, is_sleeve)
