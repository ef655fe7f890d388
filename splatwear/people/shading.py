"""Soft studio lighting, to bake into vertex colors as it is in a real scan."""

from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.body.registry import load_body_model
from splatwear.geometry.camera import Camera
from splatwear.geometry.scan import Scan
from splatwear.rendering.meshes import MeshRenderer

_KEY_LIGHT_DIRECTION = F.normalize(torch.tensor([0.3, 0.6, 0.75]), dim=0)
_FILL_LIGHT_DIRECTION = F.normalize(torch.tensor([-0.3, 0.5, -0.8]), dim=0)
_OCCLUSION_VIEW_COUNT = 40
_DEPTH_MAP_SIZE_PIXELS = 448


def compute_diffuse_shading(normals: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
    """Return the brightness in [0.6, 1] for world-frame `normals`, from a key light in front and a fill behind."""
    normals = F.normalize(normals, dim=1)
    key, fill = (F.softplus(normals @ direction, beta=4) for direction in (_KEY_LIGHT_DIRECTION, _FILL_LIGHT_DIRECTION))
    return (0.6 + 0.42 * key + 0.34 * fill).clamp_max(1)


def compute_specular_shading(normals: Float[Tensor, "n 3"]) -> Float[Tensor, " n"]:
    """Return the key light's Blinn-Phong highlight in [0, 1] for world-frame `normals`, viewed from the front.

    It is the main shape cue on dark skin.
    """
    half_vector = F.normalize(_KEY_LIGHT_DIRECTION + torch.tensor([0, 0, 1]), dim=0)
    return (F.normalize(normals, dim=1) @ half_vector).clamp_min(0) ** 8


@cache
def compute_ambient_occlusion() -> Float[Tensor, " v"]:
    """Return the cosine-weighted fraction of ambient light that reaches each template vertex: 1 where unoccluded."""
    template = load_body_model().template
    renderer = MeshRenderer(Scan.from_vertex_colors(template, torch.ones_like(template.vertices)))
    normals = template.compute_vertex_normals()
    size = _DEPTH_MAP_SIZE_PIXELS
    visible_light = torch.zeros(len(normals))
    total_light = torch.zeros(len(normals))
    for view_index in range(_OCCLUSION_VIEW_COUNT):
        # A Fibonacci spiral over the sphere, without the directions from far below.
        pitch = float(torch.tensor(1.7 * (view_index + 0.5) / _OCCLUSION_VIEW_COUNT - 0.7).asin().rad2deg())
        camera = Camera.orbit(torch.tensor([0, 0.07, 0.1]), 10, 137.5 * view_index, pitch, size, span=1.9)
        hits = renderer.trace_rays(camera)
        depth_map = torch.full((size, size), torch.inf).masked_scatter(hits.covered, hits.depths)
        x, y, depths = camera.project(template.vertices + 0.003 * normals).unbind(1)
        is_visible = depths < depth_map[y.long().clamp(0, size - 1), x.long().clamp(0, size - 1)] + 0.003
        cosines = (-normals @ camera.world_to_camera[2, :3]).clamp_min(0)
        visible_light += cosines * is_visible
        total_light += cosines
    return visible_light / total_light
