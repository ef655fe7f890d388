"""One branch of AvatarVTON, and how its offsets are combined with the deformer's (Eq. 1-2).

Positions are in meters. Output maps have the front and the back side by side, so they are twice as wide as high.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from splatwear.body.rig import Rig
from splatwear.garments.template import GarmentTemplate
from splatwear.gaussians.gaussians import Gaussians
from splatwear.gaussians.mesh_binding import MeshBinding
from splatwear.gaussians.offsets import apply_offsets
from splatwear.geometry.skinning import skin_points
from splatwear.model_zoo.avatar_vton.style_unet import StyleUNet
from splatwear.vton.templates import compute_map_center, compute_map_coordinates, render_position_map

Shading = Literal["grey", "rgb"]
OUTPUT_CHANNELS = 14  # Position (3), scale (3), rotation (4), opacity (1) and color (3).
_POSITION_UNIT_METERS = 0.05  # The position offset for a network output of 1.
_MAX_DEFORMER_OFFSET_METERS = 0.15
_DISPLACEMENT_GAIN = 4.0  # Scales a limb's typical displacement in meters to about 1.


class Branch(nn.Module):
    """A template's Gaussians, plus offsets from a StyleUNet and from per-Gaussian parameters for finer detail.

    Only the template's first `trainable_count` Gaussians receive these offsets. The rest are the person's original
    Gaussians, which change only through the deformer.

    Args:
        template: The avatar in the canonical pose, and its number of trainable Gaussians.
        network: Maps the canonical front position map to offset maps, or None for no network.
        size: Side length of an offset map, in pixels. Position maps have half of it.
        detail: Whether to learn per-Gaussian offsets.
    """

    # The position maps' covered pixels, front first and then back: their flat indices, and the surface points there.
    pixel_indices: Int[Tensor, " pixels"]
    points: Float[Tensor, "pixels 3"]
    normals: Float[Tensor, "pixels 3"]
    point_weights: Float[Tensor, "pixels joints"]
    canonical_map: Float[Tensor, "1 3 h w"]
    sampling_grid: Float[Tensor, "1 1 n 2"]
    vertices: Float[Tensor, "v 3"]
    vertex_weights: Float[Tensor, "v joints"]
    # Rows are means (3), quaternions (4), scales (3), the opacity logit (1) and colors (3).
    template_values: Float[Tensor, "14 n"]

    def __init__(self, template: GarmentTemplate, network: StyleUNet | None, size: int, detail: bool) -> None:
        super().__init__()
        avatar, self.trainable_count = template
        mesh, gaussians = avatar.mesh, avatar.gaussians
        self.network = network
        self.rig = Rig(avatar.body)
        self.binding = MeshBinding(gaussians, avatar.gaussian_faces, mesh)
        self.detail = nn.Parameter(torch.zeros(OUTPUT_CHANNELS, self.trainable_count)) if detail else None

        self.map_size = size // 2
        center = compute_map_center(avatar)
        covered, surface_points = render_position_map(mesh, center, self.map_size)
        self.front_count = int(covered[0].sum())
        points = mesh.interpolate_positions(surface_points)
        pixel_indices = covered.flatten().nonzero()[:, 0]
        opacity_logits = gaussians.opacities.logit(0.01)[:, None]
        columns = (gaussians.means, gaussians.quats, gaussians.scales, opacity_logits, gaussians.colors)
        buffers = {
            "pixel_indices": pixel_indices,
            "points": points,
            "normals": F.normalize(mesh.interpolate(mesh.compute_vertex_normals(), surface_points)),
            "point_weights": mesh.interpolate(avatar.weights, surface_points),
            "canonical_map": _scatter_to_maps(points - center, pixel_indices, 2, self.map_size)[:1],
            "sampling_grid": compute_map_coordinates(avatar)[None, None],
            "vertices": mesh.vertices,
            "vertex_weights": avatar.weights,
            "template_values": torch.cat(columns, 1).T,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.contiguous(), persistent=False)

    def compute_deformer_inputs(
        self,
        articulation: Float[Tensor, "joints 3 4"],
        posed_from_canonical: Float[Tensor, "joints rows 4"],
        camera_position: Float[Tensor, "3"],
    ) -> tuple[Float[Tensor, "1 6 h w"], Float[Tensor, "2 1 h w"]]:
        """Compute the maps that condition the deformer on the pose and the view.

        Args:
            articulation: The pose, from `Rig.compute_articulation`.
            posed_from_canonical: The skinning transforms, 3x4 or 4x4.
            camera_position: In the frame that `posed_from_canonical` maps to.

        Returns:
            The posed front position map, as three channels of canonical position and three of scaled displacement; and
            front and back maps of the cosine between the normal and the view direction, which is jittered in training.
        """
        front = slice(self.front_count)
        displacements = skin_points(self.points[front], self.point_weights[front], articulation)
        displacement_map = _scatter_to_maps(displacements, self.pixel_indices[front], 1, self.map_size)
        points = skin_points(self.points, self.point_weights, posed_from_canonical)
        normals = skin_points(self.points + self.normals, self.point_weights, posed_from_canonical) - points
        view_directions = F.normalize(camera_position - points)
        if self.training:
            view_directions = F.normalize(view_directions + 0.1 * torch.randn_like(view_directions))
        cosines = (view_directions * normals).sum(1, keepdim=True)
        cosine_maps = _scatter_to_maps(cosines, self.pixel_indices, 2, self.map_size)
        return torch.cat([self.canonical_map, _DISPLACEMENT_GAIN * displacement_map], 1), cosine_maps

    def compute_canonical_gaussians(
        self, deformer_maps: Float[Tensor, "15 h w"] | None = None, trains_network: bool = True
    ) -> Gaussians:
        """Apply all offsets to the template, and return the Gaussians before skinning.

        Args:
            deformer_maps: Pose-dependent offsets from `activate_deformer_output`, or None for none.
            trains_network: Whether gradients flow into the branch's StyleUNet.
        """
        with torch.set_grad_enabled(torch.is_grad_enabled() and trains_network):
            branch_maps = None if self.network is None else self.network(self.canonical_map)
        with torch.autocast(self.template_values.device.type, enabled=False):
            terms = []
            if branch_maps is not None:
                terms.append(_sample_maps(branch_maps, self.sampling_grid[:, :, : self.trainable_count]))
            if self.detail is not None:
                terms.append(self.detail)
            output = sum(terms[1:], terms[0]) if terms else self.template_values[:, :0]
            output = F.pad(output, (0, self.template_values.shape[1] - output.shape[1]))
            position_offsets, shape_offsets, logit_offsets, color_offsets = output.split([3, 7, 1, 3])
            # The rows of `apply_offsets`. The branch changes opacity through its logit instead, and has no color gain.
            zeros = torch.zeros_like(logit_offsets)
            offsets = torch.cat([_POSITION_UNIT_METERS * position_offsets, shape_offsets, zeros, color_offsets, zeros])
            if deformer_maps is not None:
                offsets = offsets + _sample_maps(deformer_maps, self.sampling_grid)
            means, quats, scales, logits, colors = self.template_values.split([3, 4, 3, 1, 3])
            opacities = (logits + logit_offsets)[0].sigmoid()
            return apply_offsets(Gaussians(means.T, quats.T, scales.T, opacities, colors.T), offsets)

    def pose_gaussians(self, gaussians: Gaussians, posed_from_canonical: Float[Tensor, "joints 4 4"]) -> Gaussians:
        """Skin the template's mesh by `posed_from_canonical`, and move the canonical `gaussians` with its faces."""
        with torch.autocast(self.template_values.device.type, enabled=False):
            return self.binding(gaussians, skin_points(self.vertices, self.vertex_weights, posed_from_canonical))

    def compute_displacements(self, gaussians: Gaussians) -> Float[Tensor, " n"]:
        """Return the distance in meters from the template of each trainable one of the canonical `gaussians`."""
        differences = (gaussians.means.T - self.template_values[:3])[:, : self.trainable_count]
        return (differences.square().sum(0) + 1e-10).sqrt()


def activate_deformer_output(output: Float[Tensor, "14 h w"], shading: Shading) -> Float[Tensor, "15 h w"]:
    """Apply the tanh of Eq. 2, and arrange the channels as `apply_offsets` expects.

    Args:
        output: The deformer's raw maps.
        shading: `rgb` adds to the color, as in the paper. The deformer is not conditioned on the branch, so that can
            transfer the old garment's print to the new one. `grey` only scales the brightness.
    """
    position, shape_and_opacity, color = output.split([3, 8, 3])
    position = _MAX_DEFORMER_OFFSET_METERS * (_POSITION_UNIT_METERS / _MAX_DEFORMER_OFFSET_METERS * position).tanh()
    zeros = torch.zeros_like(color)
    if shading == "grey":
        color_offset, color_gain = zeros, color.mean(0, keepdim=True).tanh()
    else:
        color_offset, color_gain = color.tanh(), zeros[:1]
    return torch.cat([position, shape_and_opacity.tanh(), color_offset, color_gain])


def _sample_maps(maps: Float[Tensor, "c h w"], grid: Float[Tensor, "1 1 n 2"]) -> Float[Tensor, "c n"]:
    return F.grid_sample(maps[None], grid, align_corners=False)[0, :, 0]


def _scatter_to_maps(
    values: Float[Tensor, "pixels c"], pixel_indices: Int[Tensor, " pixels"], map_count: int, size: int
) -> Float[Tensor, "maps c size size"]:
    """Write `values` at flat `pixel_indices` of square maps that are zero elsewhere."""
    maps = values.new_zeros(map_count * size * size, values.shape[1]).index_copy(0, pixel_indices, values)
    return maps.view(map_count, size, size, -1).permute(0, 3, 1, 2)
