"""LPIPS and the Gram loss, computed from a shared forward pass of VGG16."""

import warnings
from pathlib import Path
from typing import NamedTuple

import lpips
import torch
import torch.nn.functional as F
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from splatwear.ops.winograd import use_winograd
from splatwear.utils.errors import SplatwearError
from splatwear.utils.hub import resolve_weights

VGG16 = "timm/vgg16.tv_in1k"
VGG16_REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
# LPIPS's per-channel weights. The lpips package stores them in a pickle format that PyTorch cannot load safely.
# Their license is in the file's header.
LPIPS_WEIGHTS_PATH = Path(__file__).with_name("lpips_vgg.safetensors")
_WEIGHTS_FILE = "model.safetensors"
# Four 2x2 pooling layers precede the last feature map.
_MIN_SIDE_PIXELS = 16


class Distances(NamedTuple):
    """The LPIPS distance and the mean squared difference of the Gram matrices, for each image pair."""

    lpips: Float[Tensor, " batch"]
    gram: Float[Tensor, " batch"]


class Perceptual(nn.Module):
    """Perceptual distances between RGB images in [0, 1]. All weights are frozen.

    Args:
        weights: `timm/vgg16.tv_in1k`, which is torchvision's VGG16, or a copy in a file, directory or Hub repository.
        option: The command-line option that sets `weights`, for use in error messages.
    """

    def __init__(self, weights: str = VGG16, option: str = "--model.perceptual.weights") -> None:
        super().__init__()
        path = resolve_weights(f"{VGG16}@{VGG16_REVISION}" if weights == VGG16 else weights, [_WEIGHTS_FILE], option)
        # On the meta device, torchvision does not initialize the 120 million classifier weights that lpips discards.
        with torch.device("meta"), warnings.catch_warnings(action="ignore", category=UserWarning):
            network = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
        self.scaling_layer = lpips.ScalingLayer()
        # VGG behaves identically in both modes, and Lightning warns about modules that start training in eval mode.
        self.vgg = network.net.train()
        _load_vgg_weights(self.vgg, path / _WEIGHTS_FILE if path.is_dir() else path, option)
        calibration = load_file(LPIPS_WEIGHTS_PATH)
        self.channel_weights = nn.ParameterList(calibration[f"lin{layer}.model.1.weight"] for layer in range(network.L))
        self.requires_grad_(False)
        use_winograd(self.vgg.to(memory_format=torch.channels_last))

    def forward(
        self,
        prediction: Float[Tensor, "batch 3 h w"],
        target: Float[Tensor, "batch 3 h w"],
        region: Float[Tensor, "batch 1 h w"] | None = None,
    ) -> Distances:
        """Return the distances between each pair of images.

        Args:
            prediction: RGB images in [0, 1], with at least 16 pixels per side.
            target: The reference images, of the same size.
            region: Per-pixel weights in [0, 1] for LPIPS, which is still averaged over the whole image. They do not
                affect the Gram distance.
        """
        if min(target.shape[-2:]) < _MIN_SIDE_PIXELS:
            raise SplatwearError(
                f"LPIPS requires at least {_MIN_SIDE_PIXELS} pixels per side. Use a larger size or window."
            )
        predicted_features = self._extract_features(prediction)
        target_features = self._extract_features(target)
        layer_distances = []
        for predicted, expected, weights in zip(predicted_features, target_features, self.channel_weights, strict=True):
            # F.normalize has a finite gradient where all features are zero; lpips's own square root does not.
            difference = F.normalize(predicted, eps=1e-10) - F.normalize(expected, eps=1e-10)
            distance = (difference.square() * weights).sum(1, keepdim=True)
            if region is not None:
                distance = distance * F.adaptive_avg_pool2d(region, distance.shape[-2:])
            layer_distances.append(distance.mean((1, 2, 3)))
        gram_difference = _compute_gram_matrix(predicted_features[-1]) - _compute_gram_matrix(target_features[-1])
        gram_distance = gram_difference.square().mean((1, 2))
        return Distances(torch.stack(layer_distances).sum(0), gram_distance)

    def _extract_features(self, image: Float[Tensor, "batch 3 h w"]) -> list[Float[Tensor, "batch _channels _h _w"]]:
        return [features.float() for features in self.vgg(self.scaling_layer(image * 2 - 1))]


def _compute_gram_matrix(features: Float[Tensor, "batch channels h w"]) -> Float[Tensor, "batch channels channels"]:
    """Return the Gram matrix after VGG16's last pooling, divided by the element count, as in AvatarMix's code."""
    pooled = F.max_pool2d(features, 2, ceil_mode=True).flatten(2)
    return pooled @ pooled.mT / pooled[0].numel()


def _load_vgg_weights(vgg: nn.Module, path: Path, option: str) -> None:
    try:
        with safe_open(path, "pt") as file:
            # lpips groups the layers into slices but keeps their indices: slice2.5.bias is features.5.bias.
            state = {name: file.get_tensor(f"features.{name.partition('.')[2]}") for name in vgg.state_dict()}
        vgg.load_state_dict(state, assign=True)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise SplatwearError(f"{path} does not contain VGG16 weights. Pass a copy of {VGG16} to {option}.") from error
