"""Multi-view voting for skin, hair and garments with a 2D human parser (AvatarMix, Sec. 3.1, after 4D-Dress)."""

from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.geometry.camera import fit_camera_to_points
from splatwear.reconstruction.segmentation.parser_classes import map_parser_classes
from splatwear.reconstruction.segmentation.surface_maps import ViewMap, project_view_maps
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.rendering.meshes import MeshRenderer
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import wrap_read_errors
from splatwear.utils.hub import resolve_weights

# The yaw and pitch of each render.
_VIEW_ANGLES_DEGREES = [(yaw + pitch, pitch) for pitch in (-15, 15) for yaw in range(0, 360, 60)]
_VIEW_SIZE_PIXELS = 768


def get_parser_directory(name: str) -> Path:
    """Return the local directory of the model `name`, a directory or a Hub repository, downloading it if necessary."""
    return resolve_weights(name, ["*.json", "*.safetensors"], "--parser")


class MultiViewHumanParser:
    """Runs a 2D human parser on 12 renders of a scan, and projects its class probabilities onto surface samples.

    Args:
        name: The Hub name or directory of a `transformers` semantic segmentation model with safetensors weights.
        renderer: Renders the scan, in the world frame.
    """

    def __init__(self, name: str, renderer: MeshRenderer) -> None:
        from transformers import AutoImageProcessor, AutoModelForSemanticSegmentation

        directory = get_parser_directory(name)
        with wrap_read_errors(f"The parser {name}"):
            processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
            network, loading_info = AutoModelForSemanticSegmentation.from_pretrained(
                directory, trust_remote_code=False, use_safetensors=True, output_loading_info=True
            )
            if loading_info["missing_keys"]:
                raise ValueError(f"the tensor {min(loading_info['missing_keys'])} is missing")
        class_names = [network.config.id2label[index] for index in range(network.config.num_labels)]
        category_matrix = map_parser_classes(class_names, name)
        device = get_compute_device()
        network = network.to(device)
        self._view_maps = []
        for yaw, pitch in _VIEW_ANGLES_DEGREES:
            camera = fit_camera_to_points(renderer.mesh.vertices, yaw, pitch, _VIEW_SIZE_PIXELS)
            image = renderer.render(camera, (1.0, 1.0, 1.0))
            with torch.no_grad():
                logits = network(**processor((255 * image.rgb).byte(), return_tensors="pt").to(device)).logits
            probabilities = logits[0].float().softmax(0).cpu().permute(1, 2, 0) @ category_matrix.T
            self._view_maps.append(ViewMap(camera, image.depth, probabilities))

    def compute_votes(self, samples: SurfaceSamples) -> Float[Tensor, "n categories"]:
        """Sum each `Category`'s probability at `samples` over the views that see them, times the viewing cosine."""
        return project_view_maps(self._view_maps, samples)
