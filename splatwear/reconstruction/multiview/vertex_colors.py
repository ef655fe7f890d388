"""Extract a mesh from an SDF, compute its visibility in each view, and color its vertices from the views."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from scipy.ndimage import minimum_filter
from torch import Tensor

from splatwear.geometry.graphs import diffuse_values, label_connected_components
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.geometry.sdf_grid import SdfGrid
from splatwear.geometry.views import View, sample_image
from splatwear.rendering.meshes import MeshRenderer
from splatwear.utils.errors import SplatwearError


def extract_clean_surface(sdf: SdfGrid) -> Mesh:
    """Extract the zero level set of `sdf`, without cavities or tiny components, and with tangential smoothing."""
    mesh = sdf.extract_surface()
    if len(mesh.faces) == 0:
        raise SplatwearError("No surface was reconstructed. The input must show one opaque person.")
    edges = mesh.compute_edges()[0]
    vertex_components = label_connected_components(torch.ones(len(mesh.vertices), dtype=torch.bool), edges)
    face_components = vertex_components[mesh.faces[:, 0]]
    # Proportional to each component's signed volume, which is negative for a cavity.
    face_volumes = (mesh.compute_area_vectors() * (mesh.compute_face_centers() - mesh.vertices.mean(0))).sum(1)
    volumes = face_components.bincount(face_volumes)

    displacements = diffuse_values(mesh.vertices, edges, 2) - mesh.vertices
    normals = mesh.compute_vertex_normals()
    normal_displacements = (displacements * normals).sum(1, keepdim=True)
    mesh = mesh.replace_vertices(mesh.vertices + displacements - 0.9 * normals * normal_displacements)
    return mesh.select_faces(volumes[face_components] > 1e-3 * volumes.max())[0]


def compute_view_cosines(mesh: Mesh, views: Sequence[View], margin_pixels: int) -> Float[Tensor, "views v"]:
    """Return the cosine between each vertex normal and the direction to each camera.

    It is 0 where the vertex is occluded, back-facing or outside the image.

    Args:
        mesh: The surface, in the frame in which the cameras are calibrated.
        views: Provide the cameras.
        margin_pixels: Vertices this close to the silhouette of a nearer surface, such as an arm, count as occluded.
    """
    renderer = MeshRenderer(Scan.from_vertex_colors(mesh, torch.ones_like(mesh.vertices)))
    normals = mesh.compute_vertex_normals()
    tolerance = 2 * mesh.compute_areas().mean().sqrt()
    view_cosines = []
    for view in views:
        camera = view.camera
        hits = renderer.trace_rays(camera)
        depth_map = torch.full(hits.covered.shape, torch.inf).masked_scatter(hits.covered, hits.depths)
        dilated_depth_map = torch.from_numpy(minimum_filter(depth_map.numpy(), 2 * margin_pixels + 1))
        projected = camera.project(mesh.vertices)
        pixels, depths = projected[:, :2], projected[:, 2]
        cosines = (normals * F.normalize(camera.position() - mesh.vertices)).sum(1).clamp_min(0)
        # A slope-scaled bias: the approximate change of the surface's depth across one pixel.
        depth_per_pixel = depths / camera.intrinsics[0, 0] / cosines.clamp_min(0.2)
        depth_gaps = depths - sample_image(depth_map[None], pixels, "nearest")[:, 0]
        dilated_gaps = depths - sample_image(dilated_depth_map[None], pixels, "nearest")[:, 0]
        is_unoccluded = depth_gaps < tolerance + depth_per_pixel
        is_outside_margin = dilated_gaps < 2 * tolerance + 2 * margin_pixels * depth_per_pixel
        view_cosines.append(cosines * (is_unoccluded & is_outside_margin & camera.holds(projected)))
    return torch.stack(view_cosines)


def project_vertex_colors(mesh: Mesh, views: Sequence[View]) -> Scan:
    """Color each vertex of `mesh` from the most frontal `views`, or from the nearest colored vertex if none sees it."""
    view_weights = compute_view_cosines(mesh, views, 2)
    view_colors = []
    for view_index, view in enumerate(views):
        rgba = sample_image(torch.cat([view.rgb, view.alpha]).cpu(), view.camera.project(mesh.vertices)[:, :2])
        # Silhouette pixels are partly background.
        view_weights[view_index] *= rgba[:, 3]
        view_colors.append(rgba[:, :3] / rgba[:, 3:].clamp_min(0.1))
    # Outliers from the median are downweighted. Otherwise a fingertip that is missing from the mesh would be projected
    # onto the surface behind it.
    median_colors = torch.stack(view_colors).masked_fill(view_weights[..., None] < 0.2, torch.nan).nanmedian(0).values
    weighted_sums = torch.zeros(len(mesh.vertices), 4)
    for colors, weights in zip(view_colors, view_weights, strict=True):
        deviations = (colors - median_colors).nan_to_num().square().sum(1) / 0.15**2
        weighted_sums += F.pad(colors, (0, 1), value=1) * (weights**6 / (1 + deviations**3))[:, None]
    is_observed = weighted_sums[:, 3] > 1e-7
    observed_colors = (weighted_sums[is_observed, :3] / weighted_sums[is_observed, 3:]).clamp(0, 1)
    nearest = PointIndex(mesh.vertices[is_observed]).query_nearest(mesh.vertices)[1]
    return Scan.from_vertex_colors(mesh, observed_colors[nearest])
