"""IDM-VTON (Choi et al., 2024), the 2D try-on model that supervises AvatarVTON, for many frames of one garment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.utils.torch_utils import randn_tensor
from jaxtyping import Float
from torch import Tensor, nn

from splatwear.geometry.views import resize_image
from splatwear.model_zoo.idm.encoders import Prompts
from splatwear.model_zoo.idm.loader import IDM_VTON, load_networks
from splatwear.model_zoo.idm.unets import (
    GarmentFeatures,
    compile_transformer_blocks,
    compute_garment_features,
    set_garment_features,
    set_prompts,
)
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import SplatwearError, check_range

# With more steps the schedule approaches t = 999, where the signal coefficient that it divides by is zero.
_MAX_STEPS = 250
# Enough frames per UNet call that a fast GPU does not wait for Python.
_GPU_BATCH_SIZE = 4


class _Garment(NamedTuple):
    """The image that was passed to `wear`, and the embeddings of that image and its caption."""

    image: Float[Tensor, "3 h w"]
    prompts: Prompts


class _FeatureCache(NamedTuple):
    """The garment UNet's features at each denoising step, which all frames of one `height` share."""

    height: int
    features_by_step: list[GarmentFeatures]


class IdmVton:
    """Inpaint a garment onto images of people. All images are CPU tensors in [0, 1].

    Args:
        weights: A Hub repository or a local copy of one.
        steps: Number of DDPM steps, from 1 to 250.
        guidance: Classifier-free guidance scale, from 0 to 30.
        seed: Seed of the noise. Every frame gets the same noise, so its result does not depend on its batch.
        low_memory: Keep only the active network on the device, and only one step's garment features.
        dresscode_weights: A repository or copy to load the try-on UNet from, such as `yisol/IDM-VTON-DC`, which its
            authors use for trousers, skirts and dresses.
        compile: Whether to run the try-on UNet's transformer blocks under `torch.compile`.
    """

    def __init__(
        self,
        weights: str = IDM_VTON,
        steps: int = 30,
        guidance: float = 2.0,
        seed: int = 42,
        low_memory: bool = False,
        dresscode_weights: str | None = None,
        compile: bool = False,
    ) -> None:
        check_range("steps", steps, 1, _MAX_STEPS)
        check_range("guidance", guidance, 0, 30)
        self._weights = weights
        self._guidance = guidance
        self._seed = seed
        self._low_memory = low_memory
        self._device = get_compute_device()
        self._dtype = torch.float16 if self._device.type == "cuda" else torch.float32
        self._batch_size = _GPU_BATCH_SIZE if self._device.type == "cuda" and not low_memory else 1
        networks = load_networks(str(weights), self._dtype, dresscode_weights and str(dresscode_weights))
        self._try_on_unet, self._garment_unet, self._vae, self._encoders, self._scheduler = networks
        if compile:
            compile_transformer_blocks(self._try_on_unet)
        self._scheduler.set_timesteps(steps)
        self._timesteps = self._scheduler.timesteps.to(self._device)
        self._vae_stride = 2 ** (len(self._vae.config.block_out_channels) - 1)
        self._garment: _Garment | None = None
        self._feature_cache: _FeatureCache | None = None

    @torch.no_grad()
    def wear(self, garment: Float[Tensor, "3 h w"], caption: str) -> None:
        """Set the garment for later calls.

        Args:
            garment: An RGB photo of the garment on white, padded to 3:4.
            caption: A short description, such as "short sleeve t-shirt".
        """
        self._feature_cache = None
        with self._use_network(self._encoders, always_offload=True):
            self._garment = _Garment(garment.clone(), self._encoders(garment, caption))

    @torch.no_grad()
    def __call__(
        self, people: Float[Tensor, "n 3 h w"], masks: Float[Tensor, "n 1 h w"], denseposes: Float[Tensor, "n 3 h w"]
    ) -> Float[Tensor, "n 3 h w"]:
        """Dress each person in the garment that was passed to `wear`.

        Args:
            people: RGB images, whose height and width are multiples of 8.
            masks: 1 where to inpaint. Where a mask is 0 the input is returned bit for bit, and other values blend.
            denseposes: RGB images of DensePose's body parts.

        Returns:
            The RGB images with the garment.
        """
        height, width = people.shape[2:]
        if self._garment is None:
            raise SplatwearError("IdmVton has no garment. Call wear first.")
        if height % self._vae_stride or width % self._vae_stride:
            raise SplatwearError(
                f"IDM-VTON's image width and height must be multiples of {self._vae_stride}, got {width}x{height}."
            )
        if self._feature_cache is None or self._feature_cache.height != height:
            self._feature_cache = None  # Released first, so that two caches are never in memory at once.
            self._feature_cache = self._prepare_garment(self._garment, height)
        generators = [self._create_generator() for _ in people]
        with self._use_network(self._vae):
            frames = zip(people, masks, denseposes, generators, strict=True)
            conditions = torch.cat([self._encode_conditions(*frame) for frame in frames])
        with self._use_network(self._try_on_unet):
            latents = self._sample_latents(conditions, generators, self._feature_cache, self._garment.prompts)
        with self._use_network(self._vae):
            inpainted = torch.cat([self._decode_latent(latent) for latent in latents.split(1)])
        return torch.where(masks > 0, people.lerp(inpainted, masks.to(people)), people)

    def _prepare_garment(self, garment: _Garment, height: int) -> _FeatureCache:
        """Compute the garment's features at every step for frames of `height`, and set the try-on UNet's prompts."""
        width = self._vae_stride * round(0.75 * height / self._vae_stride)
        prompts = garment.prompts
        with self._use_network(self._vae):
            image = resize_image(garment.image, height, width).to(self._device)
            latent = self._encode_image(image * 2 - 1, self._create_generator()).to(self._dtype)
        storage_device = "cpu" if self._low_memory else self._device
        features_by_step = []
        with self._use_network(self._garment_unet):
            for timestep in self._timesteps:
                features = compute_garment_features(self._garment_unet, latent, timestep, prompts.garment_text)
                features_by_step.append({name: tokens.to(storage_device) for name, tokens in features.items()})
        with self._use_network(self._try_on_unet):
            set_prompts(self._try_on_unet, prompts.try_on_text, prompts.image_patches)
        return _FeatureCache(height, features_by_step)

    def _encode_conditions(
        self,
        person: Float[Tensor, "3 h w"],
        mask: Float[Tensor, "1 h w"],
        densepose: Float[Tensor, "3 h w"],
        generator: torch.Generator,
    ) -> Float[Tensor, "1 9 lh lw"]:
        """Concatenate the downsampled mask, the masked person's latent and the DensePose image's latent."""
        is_masked = mask.to(self._device) >= 0.5
        person_latent = self._encode_image((person.to(self._device) * 2 - 1) * ~is_masked, generator)
        pose_latent = self._encode_image(densepose.to(self._device) * 2 - 1, generator)
        latent_mask = F.interpolate(is_masked[None].to(person_latent), person_latent.shape[2:])
        return torch.cat([latent_mask, person_latent, pose_latent], 1)

    def _sample_latents(
        self,
        conditions: Float[Tensor, "n 9 lh lw"],
        generators: list[torch.Generator],
        feature_cache: _FeatureCache,
        prompts: Prompts,
    ) -> Float[Tensor, "n 4 lh lw"]:
        """Run DDPM sampling with classifier-free guidance, with one generator for each frame."""
        latents = randn_tensor((len(conditions), 4, *conditions.shape[2:]), generators, self._device)
        height, width = (self._vae_stride * side for side in conditions.shape[2:])
        # SDXL's size conditioning: the original size, the crop's offset and the target size.
        time_ids = torch.tensor([height, width, 0, 0, height, width], device=self._device)
        text = prompts.try_on_text.repeat_interleave(self._batch_size, 0)
        added_conditions = {
            "text_embeds": prompts.pooled_text.repeat_interleave(self._batch_size, 0),
            "time_ids": time_ids.expand(2 * self._batch_size, -1),
        }
        # The last batch is padded, since another batch size would need other compiled kernels.
        padding = (0, 0, 0, 0, 0, 0, 0, -len(latents) % self._batch_size)
        # Steps are the outer loop and frames the inner one, so that only one step's keys and values exist at a time.
        steps = zip(self._scheduler.timesteps, self._timesteps, feature_cache.features_by_step, strict=True)
        for host_timestep, timestep, features in steps:
            set_garment_features(self._try_on_unet, features)
            guided = []
            for batch in F.pad(torch.cat([latents, conditions], 1), padding).to(self._dtype).split(self._batch_size):
                output = self._try_on_unet(batch.repeat(2, 1, 1, 1), timestep, text, added_cond_kwargs=added_conditions)
                unconditional, conditional = output.sample.float().chunk(2)
                guided.append(unconditional + self._guidance * (conditional - unconditional))
            noise = torch.cat(guided)[: len(latents)]
            latents = self._scheduler.step(noise, host_timestep, latents, generator=generators).prev_sample
        set_garment_features(self._try_on_unet, None)
        return latents

    def _encode_image(self, image: Float[Tensor, "3 h w"], generator: torch.Generator) -> Float[Tensor, "1 4 lh lw"]:
        """Sample a scaled latent for `image`, RGB in [-1, 1]."""
        moments = self._vae.encode(image[None].to(self._dtype)).latent_dist.parameters
        # Sampled in fp32, so that a seed gives the same noise in every precision.
        return DiagonalGaussianDistribution(moments.float()).sample(generator) * self._vae.config.scaling_factor

    def _decode_latent(self, latent: Float[Tensor, "1 4 lh lw"]) -> Float[Tensor, "1 3 h w"]:
        """Decode a scaled latent to RGB in [0, 1] on the CPU."""
        image = self._vae.decode((latent / self._vae.config.scaling_factor).to(self._dtype)).sample.float()
        # Checked before the clamp, which would convert infinite values to black or white.
        if not image.isfinite().all():
            raise SplatwearError(
                f"The output of {self._weights} is NaN or infinite: its weights are corrupt or have overflowed. "
                "Pass an unmodified copy to --teacher-weights."
            )
        return (image / 2 + 0.5).clamp(0, 1).cpu()

    def _create_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed)

    @contextmanager
    def _use_network(self, network: nn.Module, always_offload: bool = False) -> Iterator[None]:
        """Move `network` to the device. Afterward, move it back to the CPU under `low_memory` or `always_offload`."""
        network.to(self._device)
        try:
            # A trainer's autocast would change the networks' precision.
            with torch.autocast(self._device.type, enabled=False):
                yield
        finally:
            if always_offload or self._low_memory:
                network.cpu()
