"""Gaussians that follow a texture, on a small tube that stands in for a shirt."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from splatwear import Camera, render
from splatwear.avatar.parts import Part
from splatwear.body.registry import load_body_model
from splatwear.gaussians.face_transform import transform_with_faces
from splatwear.geometry.mesh import Mesh, triangulate_polygons
from splatwear.geometry.scan import Scan
from splatwear.geometry.views import View
from splatwear.metrics.paired import Ssim
from splatwear.people.patch import create_opaque_material
from splatwear.reconstruction.appearance.detail import Detail, get_detail
from splatwear.reconstruction.appearance.scan_gaussians import fit_scan_gaussians
from splatwear.reconstruction.surface_samples import sample_surface
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.splats import render_supersampled
from splatwear.utils.errors import SplatwearError

RADIUS, HEIGHT, STRIPE_PERIOD = 0.04, 0.08, 0.004
CENTER = torch.tensor([0.0, HEIGHT / 2, 0.0])
DETAIL = Detail(0.005, 40, 6000)


def create_tube(colors, radius=RADIUS, bottom=0.0, top=HEIGHT):
    """Return an open vertical tube whose texture repeats `colors` around it, once in each `STRIPE_PERIOD`."""
    angles, heights = torch.cartesian_prod(torch.linspace(0, 2 * torch.pi, 65), torch.tensor([bottom, top])).T
    vertices = torch.stack([radius * angles.sin(), heights, radius * angles.cos()], 1)
    faces = triangulate_polygons(2 * torch.arange(64)[:, None] + torch.tensor([0, 2, 3, 1]))
    uvs = torch.stack([angles * radius / STRIPE_PERIOD, heights], 1)
    material = create_opaque_material(torch.tensor(colors).repeat_interleave(8, 0)[None])
    return Scan.from_texture(Mesh(vertices, faces), uvs, material)


def create_shirt():
    """Return a tube whose upper half is striped and whose lower half is plain."""
    striped = create_tube([[0.95, 0.95, 0.95], [0.25, 0.3, 0.6]], bottom=HEIGHT / 2)
    return Scan.concatenate([striped, create_tube([[0.8, 0.2, 0.2]], top=HEIGHT / 2)])


def fit_gaussians(scan, detail, photos=()):
    renderer, model = MeshRenderer(scan), load_body_model()
    samples = sample_surface(renderer, detail.spacing)
    parts = torch.where(samples.points[:, 1] > HEIGHT / 2, Part.UPPER_GARMENT, Part.LOWER_GARMENT)
    return fit_scan_gaussians(renderer, samples, parts, model(model.create_neutral_parameters()), detail, photos)


@cache
def fit_shirt(detail):
    return fit_gaussians(create_shirt(), detail)


def create_close_camera(yaw, pixel_size, span=0.06):
    return Camera.orbit(CENTER, 1.0, yaw, 4, round(span / pixel_size), span)


@pytest.mark.parametrize("yaw", [10, 200])
def test_close_up_reproduces_4_mm_stripes_only_with_subdivision(yaw):
    camera = create_close_camera(yaw, 0.0006).cropped(0, 0, 100, 46)
    expected = MeshRenderer(create_shirt()).render(camera).rgb[None]

    def compute_ssim(detail):
        return float(Ssim().compute_scores(render(fit_shirt(detail)[0], camera).rgb[None], expected))

    assert compute_ssim(DETAIL) > 0.85
    assert compute_ssim(Detail(0.005, 0)) < 0.3


def test_budget_goes_to_the_pattern_and_parts_are_inherited():
    gaussians, parts = fit_shirt(replace(DETAIL, steps=0, max_gaussians=3000))
    heights = gaussians.means[:, 1] - HEIGHT / 2
    assert len(gaussians) == 3000
    assert (heights > 0.005).sum() > 3 * (heights < -0.005).sum()
    assert (parts[heights > 0.005] == Part.UPPER_GARMENT).all() and (
        parts[heights < -0.005] == Part.LOWER_GARMENT
    ).all()
    longest_axes = gaussians[heights > 0.005].axes()[:, :, 0]
    assert (longest_axes[:, 1].abs() / longest_axes.norm(dim=1)).median() > 0.95


def test_plain_cloth_leaves_the_budget_unused():
    assert len(fit_gaussians(create_tube([[0.8, 0.2, 0.2]]), replace(DETAIL, steps=0))[0]) < 3000


def test_budget_below_the_sample_count_keeps_the_surface_covered():
    gaussians, _ = fit_gaussians(create_shirt(), Detail(0.003, 0, 1000))
    assert len(gaussians) > 1000
    assert render(gaussians, create_close_camera(0, 0.001)).alpha.min() > 0.9


def test_gaussians_stay_flat_and_near_the_surface():
    gaussians, _ = fit_shirt(DETAIL)
    assert (gaussians.means[:, ::2].norm(dim=1) - RADIUS).abs().max() < 0.003
    assert (gaussians.scales[:, 2] <= 0.51 * gaussians.scales[:, :2].amin(1)).all()


@pytest.mark.parametrize("stretch", [1.0, 1.3])
def test_single_layer_is_opaque_from_closer_than_the_training_views(stretch):
    mesh, (gaussians, _) = create_shirt().mesh, fit_shirt(DETAIL)
    front = gaussians[gaussians.means[:, 2] > 0]
    stretched_mesh = mesh.replace_vertices((mesh.vertices - CENTER) * stretch + CENTER)
    front = transform_with_faces(front, mesh.find_closest_points(front.means).faces, mesh, stretched_mesh)
    alpha = render(front, create_close_camera(0, 0.0002)).alpha
    assert alpha.mean() > 0.94 and alpha.quantile(0.001) > 0.6


def test_supersampling_limits_the_dilation_of_fine_gaussians():
    # The pixel size is that of a whole person in an image of 1024 pixels.
    camera = Camera.orbit(CENTER, 3.0, 25, 0, 1024, 2.0).cropped(0, 480, 1024, 64)
    gaussians, expected = fit_shirt(DETAIL)[0], MeshRenderer(create_shirt()).render(camera, supersampling=4).rgb
    direct_error = (render(gaussians, camera).rgb - expected).square().sum()
    assert (render_supersampled(gaussians, camera) - expected).square().sum() < direct_error / 2


def test_layer_under_cloth_gets_no_gaussians():
    inner = create_tube([[0.0, 1.0, 0.0]], RADIUS - 0.004, 0.035, 0.045)
    outer = create_tube([[0.8, 0.2, 0.2]])
    # Caps hide the inner layer from above and below.
    caps = [outer.replace_vertices(create_cap_vertices(outer.mesh.vertices, height)) for height in (0.0, HEIGHT)]
    gaussians, _ = fit_gaussians(Scan.concatenate([outer, inner, *caps]), replace(DETAIL, steps=0))
    assert (gaussians.colors[:, 1] > 0.5).float().mean() < 0.005
    assert render(gaussians[gaussians.means[:, 2] > 0], create_close_camera(0, 0.001)).alpha.min() > 0.7


def create_cap_vertices(tube_vertices, height):
    """Flatten a tube into a disk at `height`, by moving its upper rim to the axis."""
    vertices = tube_vertices * (tube_vertices[:, 1:2] == 0)
    return vertices + torch.tensor([0.0, height, 0.0])


def test_photos_get_one_gaussian_per_sample():
    camera = create_close_camera(0, 0.002, 0.1)
    photo = View(camera, *MeshRenderer(create_shirt()).render(camera)[:2])
    gaussians, _ = fit_gaussians(create_shirt(), replace(DETAIL, steps=2), [photo])
    assert len(gaussians) == len(fit_shirt(Detail(0.005, 0))[0])


def test_presets_increase_in_density_and_the_default_detail_is_not_subdivided():
    draft, standard, high = (get_detail(quality).max_gaussians for quality in ("draft", "standard", "high"))
    assert draft < standard <= 600_000 < high
    assert Detail() == Detail(0.005, 160, None)


def test_invalid_settings_are_rejected():
    with pytest.raises(SplatwearError, match="quality must be one of draft, standard, high, got 'best'"):
        get_detail("best")
    with pytest.raises(SplatwearError, match="max_gaussians must be in"):
        Detail(max_gaussians=0)
