"""DINOv2 patch features of a scan's renders, averaged over the views on its surface."""

from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.geometry.camera import Camera
from splatwear.geometry.knn import PointIndex
from splatwear.ops.onednn_linear import use_onednn
from splatwear.ops.precision import has_bf16
from splatwear.reconstruction.segmentation.surface_maps import ViewMap, project_view_maps
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.rendering.meshes import MeshRenderer
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import wrap_read_errors

# The yaw and pitch of each render.
_VIEW_ANGLES_DEGREES = ((0, 0), (60, 20), (120, -15), (180, 0), (240, 20), (300, -15))
_CAMERA_DISTANCE_METERS = 4.0
_BACKGROUND_COLOR = (0.6, 0.6, 0.6)
_IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_COMPONENT_COUNT = 96
# The values of `model_type` in the configs of the supported models.
FEATURE_MODEL_TYPES = ("dinov2", "dinov2_with_registers")


class SurfaceFeatures:
    """Runs DINOv2 once on renders from around a scan, and interpolates the features at any points of its surface.

    Args:
        directory: A local DINOv2 model of any size, in the layout of `transformers`.
        renderer: Renders the scan, in the world frame.
        patch_meters: The width of one of the model's patches on the scan. The cost is about its inverse square.
    """

    def __init__(self, directory: Path, renderer: MeshRenderer, patch_meters: float) -> None:
        network = _load_network(directory)
        patch_pixels = network.config.patch_size
        views = []
        for yaw, pitch in _VIEW_ANGLES_DEGREES:
            camera = _create_camera(renderer.mesh.vertices, yaw, pitch, patch_meters, patch_pixels)
            image = renderer.render(camera, _BACKGROUND_COLOR, supersampling=2)
            coverage = F.avg_pool2d(image.alpha, patch_pixels)[0]
            views.append((camera, image.depth, coverage, _compute_patch_features(network, image.rgb, coverage > 0)))
        foreground = torch.cat([features[coverage > 0.5] for *_, coverage, features in views])
        mean = foreground.mean(0)
        components = torch.linalg.eigh(foreground.T.cov())[1].flip(1)[:, :_COMPONENT_COUNT]
        self._view_maps = []
        for camera, depth, coverage, features in views:
            # The last channel is the weight by which the others are premultiplied, so that no background leaks in.
            values = F.pad((features - mean) @ components, (0, 1), value=1.0) * coverage[..., None]
            self._view_maps.append(ViewMap(camera, depth, values))

    def compute_features(self, samples: SurfaceSamples) -> Float[Tensor, "n channels"]:
        """Return a unit vector for each of `samples`. One that no render shows gets that of the nearest one shown."""
        sums = project_view_maps(self._view_maps, samples)
        features, is_seen = F.normalize(sums[:, :-1]), sums[:, -1] > 0.05
        nearest = PointIndex(samples.points[is_seen]).query_nearest(samples.points[~is_seen])[1]
        features[~is_seen] = features[is_seen][nearest]
        return features


def _load_network(directory: Path) -> Any:
    """Load the model in `directory` for inference, and raise an error instead of initializing weights randomly."""
    from transformers import AutoModel

    device = get_compute_device()
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    # `transformers` draws a progress bar even though loading takes a fraction of a second.
    with wrap_read_errors(f"The feature model {directory}"), redirect_stderr(StringIO()):
        network, loading_info = AutoModel.from_pretrained(
            directory, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise ValueError(f"the tensor {min(loading_info['missing_keys'])} is missing")
    if dtype == torch.float32:
        use_onednn(network)
    return network.requires_grad_(False).eval().to(device)


def _create_camera(
    vertices: Float[Tensor, "v 3"], yaw: float, pitch: float, patch_meters: float, patch_pixels: int
) -> Camera:
    """Return a camera that frames `vertices` with whole patches and a margin of at least one patch."""
    center = (vertices.amin(0) + vertices.amax(0)) / 2
    camera = Camera.orbit(center, _CAMERA_DISTANCE_METERS, yaw, pitch, patch_pixels, patch_meters)
    low, high = (camera.project(vertices)[:, :2] / patch_pixels).aminmax(dim=0)
    corner, size = low.floor() - 1, high.ceil() - low.floor() + 2
    return camera.cropped(*(patch_pixels * torch.cat([corner, size])).long().tolist())


@torch.no_grad()
def _compute_patch_features(
    network: Any, rgb: Float[Tensor, "3 h w"], is_foreground: Bool[Tensor, "rows columns"]
) -> Float[Tensor, "rows columns channels"]:
    """Return each patch's tokens after two thirds of the layers, which describe texture, and after all of them.

    Background away from the silhouette is skipped, and gets zeros.
    """
    is_kept = F.max_pool2d(is_foreground[None].float(), 3, 1, 1)[0] > 0
    mean, std = torch.tensor(_IMAGENET_MEAN_STD)[..., None, None]
    tokens = network.embeddings(((rgb - mean) / std)[None].to(network.device, network.dtype))
    # The class token and any register tokens precede the patches.
    prefix_length = tokens.shape[1] - is_kept.numel()
    tokens = tokens[:, F.pad(is_kept.flatten(), (prefix_length, 0), value=True)]
    layers = network.encoder.layer
    for layer in layers[: 2 * len(layers) // 3]:
        tokens = layer(tokens)
    middle_tokens = F.layer_norm(tokens, tokens.shape[2:])
    for layer in layers[2 * len(layers) // 3 :]:
        tokens = layer(tokens)
    outputs = torch.cat([middle_tokens, network.layernorm(tokens)])[:, prefix_length:].float().cpu()
    features = torch.zeros(*is_kept.shape, 2 * tokens.shape[2])
    features[is_kept] = F.normalize(outputs, dim=2).transpose(0, 1).flatten(1)
    return features
