"""IDM-VTON as a teacher, as in the AvatarVTON paper."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Attribution
from splatwear.model_zoo.teachers.base import BACKGROUND_GRAY, Teacher, TryOnInputs, paste_with_matte
from splatwear.utils.cache import compute_cache_key
from splatwear.vton.frames import Frame, composite_over_background

if TYPE_CHECKING:
    from splatwear.model_zoo.idm.pipeline import IdmVton


class Idm(Teacher):
    """Dress frames with IDM-VTON. Frames that view the person from behind use the garment's back photo, if it has one.

    Args:
        weights: A Hub repository, or a directory with a copy.
        steps: Number of DDPM steps.
        guidance: Classifier-free guidance scale.
        seed: Seed of the noise, which is the same for every frame.
        low_memory: Keep only the active network on the GPU.
        dresscode_weights: The repository or copy with the try-on UNet for the `lower` and `dress` categories.
        compile: Whether to run the try-on UNet under `torch.compile`.
    """

    credits = (Attribution("IDM-VTON", "yisol/IDM-VTON (Choi et al.)", "CC BY-NC-SA 4.0"),)

    def __init__(
        self,
        weights: str = "yisol/IDM-VTON",
        steps: int = 30,
        guidance: float = 2.0,
        seed: int = 42,
        low_memory: bool = False,
        dresscode_weights: str = "yisol/IDM-VTON-DC",
        compile: bool = False,
    ) -> None:
        self.weights = weights
        self.steps = steps
        self.guidance = guidance
        self.seed = seed
        self.low_memory = low_memory
        self.dresscode_weights = dresscode_weights
        self.compile = compile
        self._pipeline: IdmVton | None = None
        # What `_pipeline` is set up for: the result of `_select_unet_weights`, and the garment's key and photo index.
        self._loaded_unet_weights: str | None = None
        self._current_photo: tuple[str, int] | None = None

    def compute_key(self, inputs: TryOnInputs) -> object:
        """Return the sampling settings and the identity of the weights for the garment's category."""
        key = "idm", self.weights, _hash_file_stats(self.weights), self.steps, self.guidance, self.seed
        unet_weights = self._select_unet_weights(inputs)
        return key if unet_weights is None else (*key, unet_weights, _hash_file_stats(unet_weights))

    def dress_frames(self, inputs: TryOnInputs, frames: Sequence[Frame], held_out: bool) -> list[Frame]:
        """Inpaint the garment into `frames`, loading the networks if necessary. `held_out` has no effect."""
        pipeline = self._load_pipeline(inputs)
        photos = inputs.garment.photos
        photo_indices = [int(len(photos) > 1 and _is_back_view(inputs, frame)) for frame in frames]
        dressed = list(frames)
        for photo_index in sorted(set(photo_indices)):
            if self._current_photo != (inputs.garment.key, photo_index):
                pipeline.wear(_pad_to_portrait(photos[photo_index]), inputs.garment.words)
                self._current_photo = (inputs.garment.key, photo_index)
            indices = [index for index in range(len(frames)) if photo_indices[index] == photo_index]
            people = torch.stack([composite_over_background(frames[index].rgba, BACKGROUND_GRAY) for index in indices])
            masks = torch.stack([frames[index].region for index in indices])
            denseposes = torch.stack([inputs.condition_renderer.render_densepose(frames[index]) for index in indices])
            for index, image in zip(indices, pipeline(people, masks, denseposes), strict=True):
                dressed[index] = paste_with_matte(inputs, frames[index], image)
        return dressed

    def unload_model(self) -> None:
        """Release the networks and their GPU memory. The next call to `dress_frames` loads them again."""
        if self._pipeline is not None:
            self._pipeline = None
            self._current_photo = None
            gc.collect()
            torch.cuda.empty_cache()

    def _select_unet_weights(self, inputs: TryOnInputs) -> str | None:
        """Return the repository of the try-on UNet for the garment's category, or None if it is `weights`."""
        is_separate = inputs.garment.category != "upper" and self.dresscode_weights != self.weights
        return self.dresscode_weights if is_separate else None

    def _load_pipeline(self, inputs: TryOnInputs) -> IdmVton:
        """Return the pipeline for the garment's category, reusing the loaded one if it has the right try-on UNet."""
        # Imported on first use, since diffusers and transformers are slow to import.
        from splatwear.model_zoo.idm.pipeline import IdmVton

        unet_weights = self._select_unet_weights(inputs)
        if self._pipeline is None or self._loaded_unet_weights != unet_weights:
            self.unload_model()
            self._pipeline = IdmVton(
                self.weights, self.steps, self.guidance, self.seed, self.low_memory, unet_weights, self.compile
            )
            self._loaded_unet_weights = unet_weights
        return self._pipeline


def _hash_file_stats(weights: str) -> str:
    """Hash the sizes and modification times of a local copy's files. Hashing 20 GB would take longer than inference."""
    files = sorted(filter(Path.is_file, Path(weights).expanduser().rglob("*")))
    return compute_cache_key([(path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def _is_back_view(inputs: TryOnInputs, frame: Frame) -> bool:
    """Return whether the root joint faces away from the frame's camera."""
    posed_from_canonical = inputs.frame_source.animator.rig.compute_posed_from_canonical(frame.pose, frame.translation)
    forward = posed_from_canonical[0, :3, 2]
    return bool(forward @ frame.world_to_camera[2, :3] > 0)


def _pad_to_portrait(photo: Float[Tensor, "4 h w"]) -> Float[Tensor, "3 height width"]:
    """Pad the RGB channels symmetrically to a 3:4 aspect ratio. Stretching would distort the garment's print."""
    height, width = photo.shape[1:]
    extra_width = max(0, round(0.75 * height) - width)
    extra_height = max(0, round(width / 0.75) - height)
    left, top = extra_width // 2, extra_height // 2
    return F.pad(photo[:3], (left, extra_width - left, top, extra_height - top), "replicate")
