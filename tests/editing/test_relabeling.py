"""Picking, region growing and undo, on flat square patches with known regions."""

from dataclasses import fields, replace

import pytest
import torch

from splatwear import Avatar, SplatwearError
from splatwear.avatar.parts import Part
from splatwear.body.model import BodyParameters
from splatwear.body.skeleton import JOINT_NAMES
from splatwear.editing.relabeling import MAX_COLOR_TOLERANCE, MAX_RADIUS_METERS, LabelEditor, pick_gaussian
from splatwear.gaussians.gaussians import create_surface_gaussians
from splatwear.geometry.mesh import Mesh, triangulate_polygons

# A patch is 0.2 m wide, with 10 mm quads and a Gaussian every 5 mm.
QUAD_COUNT = 20
GAUSSIAN_SPACING = 0.005
BLUE = torch.tensor([0.1, 0.2, 0.8])
BROWN = torch.tensor([0.3, 0.15, 0.05])
BACKWARD = torch.tensor([0.0, 0.0, -1.0])


def create_patch(z=0.0):
    """Return a blue upper garment that spans [0, 0.2] in x and y."""

    def create_grid(coordinates):
        return torch.cartesian_prod(coordinates, coordinates, torch.tensor([z]))

    indices = torch.arange((QUAD_COUNT + 1) ** 2).view(QUAD_COUNT + 1, -1)
    quads = torch.stack([indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]], 2).flatten(0, 1)
    mesh = Mesh(create_grid(torch.linspace(0, 0.2, QUAD_COUNT + 1)), triangulate_polygons(quads))
    means = create_grid((torch.arange(2 * QUAD_COUNT) + 0.5) * GAUSSIAN_SPACING)
    count, joint_count = len(means), len(JOINT_NAMES)
    return Avatar(
        mesh=mesh,
        face_parts=torch.full((len(mesh.faces),), Part.UPPER_GARMENT),
        weights=torch.full((len(mesh.vertices), joint_count), 1 / joint_count),
        gaussians=create_surface_gaussians(
            means, BACKWARD.expand(count, 3), torch.full((count,), GAUSSIAN_SPACING), BLUE.expand(count, 3)
        ),
        gaussian_faces=mesh.find_closest_points(means).faces,
        gaussian_parts=torch.full((count,), Part.UPPER_GARMENT),
        body=BodyParameters("anny", torch.zeros(1), torch.zeros(joint_count, 3), torch.zeros(3)),
        joints=torch.zeros(joint_count, 3),
    )


def paint_gaussians(avatar, mask, color):
    colors = torch.where(mask[:, None], color, avatar.gaussians.colors)
    return replace(avatar, gaussians=replace(avatar.gaussians, colors=colors))


def find_gaussian(avatar, x, y, z=0.0):
    return int((avatar.gaussians.means - torch.tensor([x, y, z])).norm(dim=1).argmin())


def test_pick_returns_nearest_opaque_gaussian_in_front_of_origin():
    avatar = create_patch().concatenate(create_patch(z=0.004))
    gaussians = avatar.gaussians
    origin = torch.tensor([0.0525, 0.1025, 1.0])
    rear, front = (find_gaussian(avatar, 0.0525, 0.1025, z) for z in (0, 0.004))
    assert pick_gaussian(gaussians, origin, 7 * BACKWARD) == front
    assert pick_gaussian(gaussians, origin + 2 * BACKWARD, -BACKWARD) == rear
    translucent = replace(gaussians, opacities=gaussians.opacities.where(gaussians.means[:, 2] == 0, 0.02))
    assert pick_gaussian(translucent, origin, BACKWARD) == rear
    assert pick_gaussian(gaussians, origin, -BACKWARD) is None
    assert pick_gaussian(gaussians, torch.tensor([0.3, 0.1, 1.0]), BACKWARD) is None


def test_region_on_uniform_surface_is_disk_of_given_radius():
    avatar = create_patch()
    seed = find_gaussian(avatar, 0.1, 0.1)
    expected = (avatar.gaussians.means - avatar.gaussians.means[seed]).norm(dim=1) <= 0.042
    assert torch.equal(LabelEditor(avatar).grow_region(seed, 0.042, 10), expected)


def test_region_stops_at_color_edge_and_includes_isolated_outliers():
    avatar = create_patch()
    x = avatar.gaussians.means[:, 0]
    avatar = paint_gaussians(avatar, (x > 0.1) & (x < 0.14), BROWN)
    seed = find_gaussian(avatar, 0.05, 0.1)
    # The clicked Gaussian is an outlier too.
    editor = LabelEditor(paint_gaussians(avatar, torch.arange(len(x)) == seed, torch.ones(3)))
    assert torch.equal(editor.grow_region(seed, MAX_RADIUS_METERS, 10), x < 0.1)
    assert editor.grow_region(seed, MAX_RADIUS_METERS, MAX_COLOR_TOLERANCE).all()


def test_region_does_not_cross_another_label():
    avatar = create_patch()
    x = avatar.gaussians.means[:, 0]
    avatar = replace(avatar, gaussian_parts=avatar.gaussian_parts.masked_fill((x > 0.1) & (x < 0.12), Part.HANDS))
    assert torch.equal(LabelEditor(avatar).grow_region(find_gaussian(avatar, 0.05, 0.1), 1, 10), x < 0.1)


def test_fill_holes_includes_only_small_enclosed_patches():
    avatar = create_patch()

    def create_square_mask(x, y, width):
        return (avatar.gaussians.means[:, :2] - torch.tensor([x, y])).abs().amax(1) < width / 2

    small_hole, large_hole = create_square_mask(0.05, 0.05, 0.01), create_square_mask(0.15, 0.15, 0.04)
    parts = avatar.gaussian_parts.masked_fill(small_hole | large_hole, Part.LEFT_LEG)
    editor = LabelEditor(replace(avatar, gaussian_parts=parts))
    seed = find_gaussian(avatar, 0.1, 0.1)
    assert torch.equal(editor.grow_region(seed, 1, 10), ~(small_hole | large_hole))
    assert torch.equal(editor.grow_region(seed, 1, 10, fill_holes=True), ~large_hole)
    # This radius reaches only a corner of the large hole.
    assert torch.equal(editor.grow_region(seed, 0.052, 10, fill_holes=True), editor.grow_region(seed, 0.052, 10))


def test_region_does_not_spread_to_nearby_unconnected_surface():
    avatar = create_patch().concatenate(create_patch(z=0.002))
    region = LabelEditor(avatar).grow_region(find_gaussian(avatar, 0.1, 0.1), 1, 10)
    assert torch.equal(region, avatar.gaussians.means[:, 2] == 0)


def test_faces_without_gaussians_connect_region_and_are_relabeled():
    avatar = create_patch()
    is_kept = torch.rand(len(avatar.gaussians), generator=torch.Generator().manual_seed(0)) < 0.03
    editor = LabelEditor(avatar.select_subset(torch.ones(len(avatar.mesh.faces), dtype=torch.bool), is_kept))
    assert editor.relabel(editor.grow_region(0, 1, 10), Part.HAIR) == is_kept.sum()
    assert (editor.avatar.face_parts == Part.HAIR).all()


@pytest.mark.parametrize("part", [part for part in Part if part != Part.UPPER_GARMENT])
def test_relabel_changes_gaussian_and_face_parts_and_no_other_field(part):
    avatar = create_patch()
    editor = LabelEditor(avatar)
    region = avatar.gaussians.means[:, 0] < 0.1
    assert editor.relabel(region, part) == region.sum()
    assert torch.equal(editor.avatar.gaussian_parts == part, region)
    assert torch.equal(editor.avatar.face_parts == part, avatar.mesh.compute_face_centers()[:, 0] < 0.1)
    assert (avatar.gaussian_parts == Part.UPPER_GARMENT).all()
    for name in {field.name for field in fields(Avatar)} - {"gaussian_parts", "face_parts"}:
        assert getattr(editor.avatar, name) is getattr(avatar, name)


def test_undo_reverts_edits_in_reverse_order_and_skips_empty_edits():
    editor = LabelEditor(create_patch())
    x = editor.avatar.gaussians.means[:, 0]
    versions = []
    for region, part in ((x < 0.1, Part.HAIR), (x > 0.05, Part.SHOES)):
        versions.append(editor.avatar)
        editor.relabel(region, part)
    assert editor.relabel(x > 0.05, Part.SHOES) == 0
    for expected in (versions[1], versions[0], versions[0]):
        editor.undo()
        torch.testing.assert_close(editor.avatar.gaussian_parts, expected.gaussian_parts)
        torch.testing.assert_close(editor.avatar.face_parts, expected.face_parts)


@pytest.mark.parametrize(("radius", "tolerance", "name"), [(torch.nan, 10, "radius"), (0.1, -1, "color_tolerance")])
def test_grow_region_rejects_invalid_settings(radius, tolerance, name):
    with pytest.raises(SplatwearError, match=f"{name} must be in"):
        LabelEditor(create_patch()).grow_region(0, radius, tolerance)
