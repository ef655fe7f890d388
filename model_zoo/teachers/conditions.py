"""A 2D try-on model's conditioning images, rendered from the fitted body instead of estimated from the frame."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy import ndimage
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import HEAD, Part, is_part_in
from splatwear.body.skeleton import JOINT
from splatwear.garments.canonical_body import CanonicalBody
from splatwear.garments.garment import Category
from splatwear.garments.garment_masks import compute_category_mask, compute_old_garment_mask
from splatwear.geometry.cross_sections import build_tube_mesh
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import Scan
from splatwear.geometry.skinning import skin_points
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.splats import render
from splatwear.vton.frames import Frame
from splatwear.vton.templates import resample_gaussians

# DensePose's 24 parts in OpenCV's Parula colormap, as VITON-HD stores them.
_DENSEPOSE_HEX_COLORS = """
    253ca3 1450c2 0461df 086edd 0e7ad8 1484d4 0f90d0 0b9ccb 06a6c6 16adb9 26b3ac 37b99f
    56bb90 72bd82 91bf74 aabd69 c0bc60 d8ba56 e4c04a f0c73c fcce2e fbdc24 faeb19 f9fb0e
"""
_DENSEPOSE_COLORS = torch.tensor(list(bytes.fromhex(_DENSEPOSE_HEX_COLORS))).view(-1, 3) / 255
_BODY_INFLATION_METERS = 0.01
_MASK_DILATION_METERS = 0.035
_PRESERVED_EROSION_METERS = 0.01
_GAUSSIAN_SPACING_METERS = 0.01
_SKIRT_FLARE = 0.15  # Meters of radius per meter below the waist.


class ConditionRenderer:
    """Render DensePose images and masks of one person, at a frame's pose, camera and size.

    Args:
        person: The avatar in the original outfit, in the canonical pose.
        category: The new garment's category, which determines the inpainting mask.
    """

    def __init__(self, person: Avatar, category: Category) -> None:
        self.canonical_body = body = CanonicalBody(person.body)
        self._inflated_body = body.mesh.replace_vertices(body.mesh.vertices + _BODY_INFLATION_METERS * body.normals)
        self._densepose_labels = _compute_densepose_labels(body)

        # The envelope is the surface that any garment of the category might cover.
        is_covered_face = compute_category_mask(body, category)[body.mesh.faces].all(1)
        self._envelope, envelope_vertices = self._inflated_body.select_faces(is_covered_face)
        self._envelope_weights = body.weights[envelope_vertices]
        if category != "upper":
            sections = body.trunk.limit_taper(0)
            flare = _SKIRT_FLARE * (body.waist_y - sections.heights).clamp_min(0)[:, None]
            points = sections.replace_radii(sections.radii + flare).compute_points()
            skirt = build_tube_mesh(points[sections.heights < body.waist_y][::2, ::2])
            self._envelope = Mesh.concatenate([self._envelope, skirt])
            self._envelope_weights = torch.cat([self._envelope_weights, body.compute_skirt_weights(skirt.vertices)])

        coarse_person, source_indices = resample_gaussians(person, _GAUSSIAN_SPACING_METERS)
        is_old_garment = compute_old_garment_mask(person, body, category)[source_indices]
        parts = coarse_person.gaussian_parts
        is_preserved = is_part_in(parts, *HEAD, Part.HANDS, Part.SHOES, Part.OBJECT)
        if category == "lower":
            is_preserved |= is_part_in(parts, Part.UPPER_GARMENT, Part.TORSO_SKIN, Part.LEFT_ARM, Part.RIGHT_ARM)
        self._animator = Animator(coarse_person)
        self._gaussian_labels = torch.stack([is_old_garment, is_preserved & ~is_old_garment], 1).float()

    def render_densepose(self, frame: Frame) -> Float[Tensor, "3 h w"]:
        """Render the body's DensePose parts for `frame`, as RGB in [0, 1] on black."""
        renderer = self._create_posed_renderer(self._inflated_body, self.canonical_body.weights, frame)
        hits = renderer.trace_rays(frame.get_camera())
        image = torch.zeros(*hits.covered.shape, 3)
        image[hits.covered] = _DENSEPOSE_COLORS[self._densepose_labels[hits.points.faces] - 1]
        return image.permute(2, 0, 1)

    def render_body_mask(self, frame: Frame) -> Bool[Tensor, "h w"]:
        """Render the unclothed body's silhouette for `frame`. It is foreground in any garment."""
        renderer = self._create_posed_renderer(self.canonical_body.mesh, self.canonical_body.weights, frame)
        return renderer.trace_rays(frame.get_camera()).covered

    def render_inpainting_mask(self, frame: Frame) -> Float[Tensor, "1 h w"]:
        """Render a mask for `frame` that is 1 on the old garment and wherever a new one might extend, and 0 elsewhere.

        The face, hair, hands and shoes are excluded, as is the upper body for the `lower` category.
        """
        camera = frame.get_camera()
        gaussians = self._animator.gaussians(frame.pose, frame.translation)
        old_garment, preserved = render(gaussians, camera, labels=self._gaussian_labels).labels
        renderer = self._create_posed_renderer(self._envelope, self._envelope_weights, frame)
        editable = renderer.trace_rays(camera).covered | (old_garment > 0.1)
        pixels_per_meter = float(camera.intrinsics[0, 0] / camera.to_camera(gaussians.means[::64])[:, 2].mean())
        dilated = ndimage.distance_transform_edt(~editable.numpy()) < _MASK_DILATION_METERS * pixels_per_meter
        depth_in_preserved = ndimage.distance_transform_edt((preserved > 0.5).numpy())
        protected = depth_in_preserved > _PRESERVED_EROSION_METERS * pixels_per_meter
        return torch.from_numpy(dilated & ~protected)[None].float()

    def _create_posed_renderer(self, mesh: Mesh, weights: Float[Tensor, "v joints"], frame: Frame) -> MeshRenderer:
        """Create a renderer for a canonical `mesh`, skinned by `weights` into the frame's pose."""
        posed_from_canonical = self._animator.rig.compute_posed_from_canonical(frame.pose, frame.translation)
        vertices = skin_points(mesh.vertices, weights, posed_from_canonical)
        return MeshRenderer(Scan.from_vertex_colors(mesh.replace_vertices(vertices), torch.ones_like(vertices)))


def _compute_densepose_labels(body: CanonicalBody) -> Int[Tensor, " f"]:
    """Assign each face a DensePose part from 1 to 24, by its first vertex's skinning weights, side and normal."""
    mesh, weights, regions = body.mesh, body.weights, body.regions
    normals = F.normalize(body.normals)
    is_left = (mesh.vertices[:, 0] > 0).long()
    is_front = (normals[:, 2] > 0).long()
    is_outer = (normals[:, 1] > 0).long()

    def sum_side_weights(joint: str) -> Float[Tensor, " v"]:
        return weights[:, JOINT[f"left_{joint}"]] + weights[:, JOINT[f"right_{joint}"]]

    # For each body region: every vertex's weight in it, and the label that the vertex would have there.
    candidates = [
        (regions.torso + regions.neck / 2, 1 + is_front),
        (regions.hands, 3 + is_left),
        (regions.feet, 6 - is_left),
        (sum_side_weights("hip"), 7 + 2 * is_front + is_left),
        (sum_side_weights("knee"), 11 + 2 * is_front + is_left),
        (sum_side_weights("shoulder"), 16 + 2 * is_outer - is_left),
        (sum_side_weights("elbow"), 20 + 2 * is_outer - is_left),
        (regions.head + regions.neck / 2, 23 + is_left),
    ]
    region_weights, labels = (torch.stack(column) for column in zip(*candidates, strict=True))
    return labels.gather(0, region_weights.argmax(0, keepdim=True))[0][mesh.faces[:, 0]]
