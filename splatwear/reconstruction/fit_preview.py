"""A preview image of an import, for checking the body fit and the part labels."""

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import Part
from splatwear.body.mannequin import MANNEQUIN_GRAY, create_mannequin
from splatwear.body.registry import load_body_model
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.geometry.scan import Scan
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.splats import render

_HEX_COLOR_BY_PART_NAME = {
    "FACE": "ffd9a0",
    "HAIR": "7a3b12",
    "TORSO_SKIN": "ff8a5c",
    "LEFT_ARM": "2fd0c8",
    "RIGHT_ARM": "1c7fd6",
    "LEFT_LEG": "b6e03a",
    "RIGHT_LEG": "2e9e44",
    "HANDS": "ff4fa3",
    "UPPER_GARMENT": "d92b2b",
    "LOWER_GARMENT": "6a4cd6",
    "SHOES": "f2f2f2",
    "OBJECT": "ffd400",
}
# RGB in [0, 1], indexed by `Part`.
PART_COLORS = torch.tensor([list(bytes.fromhex(_HEX_COLOR_BY_PART_NAME[part.name])) for part in Part]) / 255
_BACKGROUND_COLOR = (0.25, 0.25, 0.28)
_ROW_HEIGHT_PIXELS = 640


def render_fit_preview(scan: Scan, avatar: Avatar) -> Float[Tensor, "3 h w"]:
    """Render a grid of `scan`, the fitted body, the part labels and the Gaussians of `avatar`, in that column order.

    The top row shows the front and the bottom row shows the back. The body is shown as a gray mannequin, because the
    scan beside it is of a real person. Both arguments must be in the world frame.
    """
    size = _ROW_HEIGHT_PIXELS
    vertices = avatar.mesh.vertices
    model = load_body_model(avatar.body.model)
    body_mesh = create_mannequin(model, model(avatar.body).mesh.vertices)
    scan_renderer = MeshRenderer(scan)
    cameras = [fit_camera_to_points(vertices, yaw, 0, size) for yaw in (20, 160)]
    half_width = int(max(float((camera.project(vertices)[:, 0] - size / 2).abs().max()) for camera in cameras)) + 8
    rows = []
    for square_camera in cameras:
        camera = square_camera.cropped(size // 2 - half_width, 0, 2 * half_width, size)
        shading = 0.3 + 0.65 * (body_mesh.compute_vertex_normals() @ camera.world_to_camera[2, :3]).abs()
        body_scan = Scan.from_vertex_colors(body_mesh, MANNEQUIN_GRAY * shading[:, None].expand(-1, 3))
        body_render = MeshRenderer(body_scan).render(camera)
        scan_render = scan_renderer.render(camera, _BACKGROUND_COLOR)
        splat_render = render(avatar.gaussians, camera, _BACKGROUND_COLOR, PART_COLORS[avatar.gaussian_parts])
        body_overlay = body_render.rgb + (1 - body_render.alpha) * (0.5 * scan_render.rgb + 0.12)
        labels = splat_render.labels + (1 - splat_render.alpha) * _BACKGROUND_COLOR[0]
        rows.append(torch.cat([scan_render.rgb, body_overlay, labels, splat_render.rgb], 2))
    return torch.cat(rows, 1)
