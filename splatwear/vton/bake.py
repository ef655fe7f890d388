"""Distilling the deformer into local linear bases, so that a try-on can be animated without a network."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.dynamics import Dynamics, encode_pose, expand_pose_code
from splatwear.body.regions import compute_region_weights
from splatwear.gaussians.offsets import OFFSET_CHANNELS, OFFSET_SIZES, apply_offsets
from splatwear.utils.progress import track_progress
from splatwear.vton.pose_pca import PosePca
from splatwear.vton.templates import compute_map_coordinates

_MAX_MAP_SIZE_PIXELS = 256
_TILE_SIZE_PIXELS = 12  # Nodes are ordered by tile, so that each region is spatially compact.
_NODES_PER_REGION = 128
_BASES_PER_REGION = 12
_HIDDEN_UNIT_COUNT = 96
_POSE_SAMPLE_COUNT = 256
# The visual effect of one unit of each offset: position, log scale, rotation, opacity, color and color gain.
_CHANNEL_WEIGHTS = torch.tensor([40.0, 0.3, 0.3, 0.5, 1.0, 1.0]).repeat_interleave(torch.tensor(OFFSET_SIZES))

DeformerFunction = Callable[[Float[Tensor, "joints 3 4"], Float[Tensor, "3"]], Float[Tensor, "channels h w"]]


def bake_deformer(
    avatar: Avatar, deformer: DeformerFunction, pose_pca: PosePca, training_poses: Float[Tensor, "poses entries"]
) -> Avatar:
    """Fit `Dynamics` that approximate the deformer's offsets as a function of the pose, averaged over the views.

    Args:
        avatar: The avatar, in the canonical pose.
        deformer: Maps an articulation and a camera position to the front and back offset maps, side by side.
        pose_pca: The pose space that the deformer was trained in.
        training_poses: The flattened articulations that the deformer was trained on.

    Returns:
        `avatar` with the dynamics, and with the canonical pose's offsets applied to its Gaussians.
    """
    generator = torch.Generator().manual_seed(0)
    codes = torch.randn(_POSE_SAMPLE_COUNT, len(pose_pca.decoder), generator=generator).clamp(-2, 2)
    pose_indices = torch.randperm(len(training_poses), generator=generator)[: _POSE_SAMPLE_COUNT // 2]
    codes[: len(pose_indices)] = encode_pose(training_poses[pose_indices], pose_pca.mean, pose_pca.encoder)
    directions = torch.randn(_POSE_SAMPLE_COUNT, 3, generator=generator) * torch.tensor([1, 0.2, 1])
    camera_positions = 3.5 * F.normalize(directions)
    map_size = min(_MAX_MAP_SIZE_PIXELS, deformer(pose_pca.mean.view(-1, 3, 4), camera_positions[0]).shape[1])
    node_pixels, nodes, node_weights = _build_nodes(compute_map_coordinates(avatar), map_size)
    samples = torch.empty(_POSE_SAMPLE_COUNT, len(node_pixels), OFFSET_CHANNELS)
    for index in track_progress(range(_POSE_SAMPLE_COUNT), "Baking"):
        articulation = (pose_pca.mean + codes[index] @ pose_pca.decoder).view(-1, 3, 4)
        offset_maps = F.adaptive_avg_pool2d(deformer(articulation, camera_positions[index]), (map_size, 2 * map_size))
        samples[index] = offset_maps.flatten(1).T[node_pixels].cpu()

    # Ridge regression from the pose codes and random nonlinear features of them to each region's offsets.
    input_size = codes.shape[1] + 1
    hidden = torch.randn(input_size, _HIDDEN_UNIT_COUNT, generator=generator) * 1.2 / input_size**0.5
    features = expand_pose_code(codes, hidden)
    centered = features - features.mean(0)
    ridge_inverse = torch.linalg.solve(centered.T @ centered + torch.eye(centered.shape[1]), centered.T)
    mean_offsets = samples.mean(0)
    deviations = (samples - mean_offsets) * _CHANNEL_WEIGHTS
    deviations = deviations.view(_POSE_SAMPLE_COUNT, -1, _NODES_PER_REGION * OFFSET_CHANNELS).transpose(0, 1)
    # The prediction from the pose excludes view-dependent effects. Its principal components are the bases.
    predicted = centered @ (ridge_inverse @ deviations)
    components = torch.linalg.eigh(predicted @ predicted.mT).eigenvectors[..., -_BASES_PER_REGION:]
    weighted_bases = F.normalize(components.mT @ predicted, dim=2)
    heads = (ridge_inverse @ (deviations @ weighted_bases.mT)).mT.contiguous()
    bases = weighted_bases / _CHANNEL_WEIGHTS.repeat(_NODES_PER_REGION)

    # The face and hands get no offsets, so they stay bit-identical to the person's.
    regions = compute_region_weights(avatar.weights[avatar.mesh.faces[avatar.gaussian_faces, 0]])
    node_weights = node_weights * (1 - 2 * (regions.head + regions.hands)).clamp_min(0)[:, None]
    dynamics = Dynamics(pose_pca.mean, pose_pca.encoder, hidden, heads, bases, nodes, node_weights)
    coefficients = dynamics.compute_coefficients(torch.zeros_like(pose_pca.mean)) - heads @ features.mean(0)
    static_offsets = F.embedding_bag(nodes, mean_offsets, per_sample_weights=node_weights, mode="sum").T
    offsets = dynamics.compute_offsets(coefficients) + static_offsets
    return replace(avatar, gaussians=apply_offsets(avatar.gaussians, offsets), dynamics=dynamics)


def _build_nodes(
    coordinates: Float[Tensor, "n 2"], map_size: int
) -> tuple[Int[Tensor, " nodes"], Int[Tensor, "n 4"], Float[Tensor, "n 4"]]:
    """Create a node for each map pixel that any Gaussian samples.

    Returns:
        Each node's flat pixel index, ordered by tile and padded to whole regions; each Gaussian's four node indices;
        and their bilinear weights.
    """
    map_shape = torch.tensor([2 * map_size, map_size])
    positions = (((coordinates + 1) * map_shape - 1) / 2)[:, None]
    corners = positions.floor() + torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]])
    x, y = corners.long().clamp_min(0).minimum(map_shape - 1).unbind(2)
    tile_indices = y // _TILE_SIZE_PIXELS * map_size + x // _TILE_SIZE_PIXELS
    pixel_indices = y * 2 * map_size + x
    keys, nodes = (tile_indices << 32 | pixel_indices).unique(return_inverse=True)
    node_pixels = F.pad(keys & (2**32 - 1), (0, -len(keys) % _NODES_PER_REGION))
    return node_pixels, nodes, (1 - (corners - positions).abs()).prod(2)
