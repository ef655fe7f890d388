"""UV atlas generation: charts, packing and texel lookup."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trimesh
from scipy.spatial import KDTree

from splatwear.geometry.graphs import label_connected_components
from splatwear.geometry.mesh import Mesh, SurfacePoints
from splatwear.geometry.uv_atlas import build_atlas, locate_texels
from splatwear.geometry.uv_charts import MIN_COSINE
from splatwear.geometry.uv_packing import PADDING
from splatwear.geometry.views import sample_image

TEXEL_COUNT = 100_000
# In texels. UVs are rounded to float32.
TOLERANCE = 1e-3


def create_mesh(vertices, faces):
    return Mesh(torch.tensor(np.array(vertices), dtype=torch.float32), torch.tensor(np.array(faces), dtype=torch.int64))


def create_grid(row_count, column_count, surface):
    """Tessellate `surface(s, t)` over the unit square."""
    s, t = np.meshgrid(np.linspace(0, 1, row_count), np.linspace(0, 1, column_count), indexing="ij")
    indices = np.arange(s.size).reshape(s.shape)
    quads = np.stack([indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]], 2).reshape(-1, 4)
    return create_mesh(np.stack(surface(s, t), 2).reshape(-1, 3), quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


def create_sphere(rng, noise=0.0):
    sphere = trimesh.creation.icosphere(3)
    return create_mesh(sphere.vertices + rng.normal(0, noise, sphere.vertices.shape), sphere.faces)


def create_helicoid(rng):
    """Three revolutions with nearly parallel normals, beside a large face that keeps them under the area limit."""

    def evaluate_surface(s, t):
        return (1 + t) * np.cos(6 * np.pi * s), (1 + t) * np.sin(6 * np.pi * s), 3 * s

    large_face = create_mesh([[0, 0, -1], [60, 0, -1], [0, 60, -1]], [[0, 1, 2]])
    return Mesh.concatenate([create_grid(120, 4, evaluate_surface), large_face])


def create_folds(rng):
    """Overhanging folds whose amplitude grows from zero, so that the layers are connected."""
    return create_grid(90, 20, lambda s, t: (s + 0.06 * t * np.sin(40 * s), t, 0.04 * t * np.sin(20 * s)))


def create_soup(rng):
    """Disconnected triangles, most of them smaller than a texel."""
    vertices = rng.normal(size=(600, 1, 3)) + rng.normal(size=(600, 3, 3)) * 10 ** rng.uniform(-6, 0, (600, 1, 1))
    return create_mesh(vertices.reshape(-1, 3), np.arange(1800).reshape(-1, 3))


def create_non_manifold_mesh(rng):
    """A sphere with duplicate faces, reversed faces and additional faces on existing edges."""
    sphere = create_sphere(rng)
    vertices, faces = sphere.vertices.numpy(), sphere.faces.numpy()
    selected = faces[rng.choice(len(faces), 300)]
    tips = vertices[selected[100:]].mean(1) + rng.normal(0, 0.05, (200, 3))
    fins = np.column_stack([selected[100:, :2], len(vertices) + np.arange(200)])
    return create_mesh([*vertices, *tips], [*faces, *selected[:50], *selected[50:100, ::-1], *fins])


def create_degenerate_mesh(rng):
    """A sphere with collapsed edges, repeated indices and an unreferenced vertex."""
    sphere = create_sphere(rng)
    vertices, faces = sphere.vertices.numpy(), sphere.faces.numpy()
    collapsed = faces[rng.choice(len(faces), 60)]
    vertices[collapsed[:, 0]] = vertices[collapsed[:, 1]]
    return create_mesh([*vertices, [9, 9, 9]], [*faces, [0, 0, 0], [1, 1, 2]])


MESH_FACTORIES = {
    "plane": lambda rng: create_grid(25, 25, lambda s, t: (s, t, 0 * s)),
    "sphere": create_sphere,
    "noisy_sphere": functools.partial(create_sphere, noise=0.06),
    "helicoid": create_helicoid,
    "folds": create_folds,
    "soup": create_soup,
    "non_manifold": create_non_manifold_mesh,
    "degenerate": create_degenerate_mesh,
    "triangle": lambda rng: create_mesh(np.eye(3), [[0, 1, 2]]),
}


@pytest.fixture(scope="module", params=MESH_FACTORIES)
def mesh(request):
    return MESH_FACTORIES[request.param](np.random.default_rng(0))


@pytest.fixture(scope="module")
def atlas(mesh):
    return build_atlas(mesh, TEXEL_COUNT)


def get_texel_positions(atlas):
    return atlas.uvs.double() * torch.tensor([atlas.width, atlas.height])


def count_overlaps(triangles):
    """Count the pairs of triangles whose projections overlap by more than TOLERANCE on all six edge normals."""
    centers = triangles.mean(1)
    radii = np.linalg.norm(triangles - centers[:, None], axis=2).max(1)
    candidates = KDTree(centers).query_ball_point(centers, 2 * radii)
    pairs = np.column_stack([np.arange(len(centers)).repeat(list(map(len, candidates))), np.concatenate(candidates)])
    corners = triangles[pairs[pairs[:, 0] != pairs[:, 1]]]
    normals = (np.roll(corners, 1, 2) - corners).reshape(-1, 6, 2)[..., ::-1] * [1, -1]
    normals /= np.linalg.norm(normals, axis=2, keepdims=True).clip(1e-30)
    intervals = np.einsum("pad,ptcd->patc", normals, corners)
    return int(((intervals.max(3).min(2) - intervals.min(3).max(2)).min(1) > TOLERANCE).sum())


def compute_texels_per_meter(mesh):
    return math.sqrt(TEXEL_COUNT / mesh.compute_areas().sum())


def test_count_overlaps_distinguishes_overlap_from_contact():
    triangle = np.array([[0.0, 0], [1, 0], [0, 1]])
    assert count_overlaps(np.stack([triangle, 1 - triangle])) == 0
    assert count_overlaps(np.stack([triangle, 0.9 - triangle])) > 0
    assert count_overlaps(np.stack([triangle, 0.1 + 0.1 * triangle])) > 0


def test_atlas_preserves_faces(mesh, atlas):
    assert torch.equal(atlas.source_vertices[atlas.mesh.faces], mesh.faces)
    assert torch.equal(atlas.mesh.get_triangles(), mesh.get_triangles())


def test_faces_do_not_overlap(atlas):
    assert count_overlaps(get_texel_positions(atlas)[atlas.mesh.faces].numpy()) == 0


@pytest.mark.parametrize("seed", range(3))
def test_faces_on_interior_edges_do_not_overlap(seed):
    """A small face on a non-manifold edge can lie wholly inside a chart, crossing none of its boundary faces."""
    rng = np.random.default_rng(seed)
    plane = create_grid(40, 40, lambda s, t: (s, t, 0 * s))
    vertices, faces = plane.vertices.numpy(), plane.faces.numpy()
    selected = faces[rng.choice(len(faces), 1000)]
    fins = np.column_stack([selected[:, :2], len(vertices) + np.arange(len(selected))])
    tips = vertices[selected].mean(1) + rng.normal(0, 0.002, (len(selected), 3))
    atlas = build_atlas(create_mesh([*vertices, *tips], [*faces, *fins]), TEXEL_COUNT)
    assert count_overlaps(get_texel_positions(atlas)[atlas.mesh.faces].numpy()) == 0


def test_charts_are_padded(atlas):
    positions = get_texel_positions(atlas)
    edges = atlas.mesh.compute_edges()[0]
    assert positions.min() >= PADDING / 2 - TOLERANCE
    assert (torch.tensor([atlas.width, atlas.height]) - positions).min() >= PADDING / 2 - TOLERANCE

    edge_charts = label_connected_components(torch.ones(len(positions), dtype=torch.bool), edges)[edges[:, 0]]
    weights = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None, None]
    samples = positions[edges[:, 0]].lerp(positions[edges[:, 1]], weights).flatten(0, 1)
    pairs = KDTree(samples.numpy()).query_pairs(PADDING - TOLERANCE, output_type="ndarray")
    first_charts, second_charts = edge_charts.repeat(len(weights)).numpy()[pairs.T]
    assert np.array_equal(first_charts, second_charts)


def test_distortion_is_bounded(mesh, atlas):
    triangles = mesh.get_triangles().double() * compute_texels_per_meter(mesh)
    uv_triangles = get_texel_positions(atlas)[atlas.mesh.faces]
    edges = triangles[:, 1:] - triangles[:, :1]
    uv_edges = uv_triangles[:, 1:] - uv_triangles[:, :1]
    is_measurable = torch.linalg.svdvals(edges)[:, 1] > 0.1
    stretches = torch.linalg.svdvals(edges[is_measurable].pinverse() @ uv_edges[is_measurable])
    assert stretches.min() > 0.99 * MIN_COSINE
    assert stretches.max() < 1.01 / math.sqrt(MIN_COSINE)
    assert (stretches[:, 1] / stretches[:, 0]).min() > 0.99 * MIN_COSINE
    assert uv_edges.det().sum() / 2 == pytest.approx(TEXEL_COUNT, rel=0.01)


def test_bilinear_filtering_reads_only_nearby_surface_points(mesh, atlas):
    mask, points = locate_texels(atlas)
    texture = torch.full((atlas.height, atlas.width, 3), 1e6)
    texture[mask] = mesh.interpolate_positions(points)
    # The high power concentrates the samples near edges and corners.
    weights = torch.rand(20 * len(mesh.faces), 3, generator=torch.Generator().manual_seed(0)) ** 6
    samples = SurfacePoints(torch.arange(len(mesh.faces)).repeat(20), F.normalize(weights, p=1, eps=1e-30))
    positions = atlas.mesh.interpolate(get_texel_positions(atlas).float(), samples)
    filtered = sample_image(texture.permute(2, 0, 1), positions)
    errors = (filtered - mesh.interpolate_positions(samples)).norm(dim=1) * compute_texels_per_meter(mesh)
    # At most two texels along the steepest admissible slope. Zero-area faces are never rendered.
    assert errors[mesh.compute_areas()[samples.faces] > 0].max() < 2 / MIN_COSINE
    assert errors.median() < 0.5


def test_smooth_mesh_has_compact_atlas():
    sphere = trimesh.creation.icosphere(5)
    atlas = build_atlas(create_mesh(sphere.vertices, sphere.faces), 1_000_000)
    assert atlas.width * atlas.height < 2_200_000
    assert len(atlas.uvs) < 1.4 * len(sphere.vertices)


@pytest.mark.parametrize("thickness", [0, 1e-12])
def test_sliver_mesh_has_small_atlas(thickness):
    atlas = build_atlas(create_grid(5, 2, lambda s, t: (s, thickness * t, 0 * s)), TEXEL_COUNT)
    assert atlas.width * atlas.height < TEXEL_COUNT
    assert ((atlas.uvs > 0) & (atlas.uvs < 1)).all()
    assert locate_texels(atlas)[1].barycentric.isfinite().all()


def test_atlas_is_deterministic(mesh, atlas):
    assert torch.equal(build_atlas(mesh, TEXEL_COUNT).uvs, atlas.uvs)


@pytest.mark.parametrize(
    ("vertices", "faces", "texel_count", "message"),
    [
        (np.eye(3), np.empty((0, 3)), 100, "must be positive, got 0 and 100"),
        (np.eye(3), [[0, 1, 2]], 0, "must be positive, got 1 and 0"),
        (np.full((3, 3), np.nan), [[0, 1, 2]], 100, "must be finite"),
    ],
)
def test_build_atlas_rejects_invalid_input(vertices, faces, texel_count, message):
    with pytest.raises(ValueError, match=message):
        build_atlas(create_mesh(vertices, faces), texel_count)
