"""Load `yisol/IDM-VTON` into the standard classes of diffusers and transformers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPVisionModelWithProjection

from splatwear.model_zoo.diffusers_io import check_files_exist, load_encoder, load_tokenizer, read_config
from splatwear.model_zoo.idm.encoders import Encoders
from splatwear.model_zoo.idm.unets import build_garment_unet, build_try_on_unet, remove_output_layers
from splatwear.model_zoo.weights_io import check_same_tensors, read_tensors
from splatwear.ops.onednn_linear import use_onednn
from splatwear.utils.errors import SplatwearError, wrap_read_errors
from splatwear.utils.hub import download_repository, resolve_weights

IDM_VTON = "yisol/IDM-VTON"
IDM_VTON_DRESSCODE = "yisol/IDM-VTON-DC"
_PINNED_REVISIONS = {
    IDM_VTON: "585a32e74aee241cbc0d0cc3ab21392ca58c916a",
    IDM_VTON_DRESSCODE: "0fcf915a04a97a353678e2f17f89587127fce7f0",
}

_TRY_ON_UNET_FILE = "unet/diffusion_pytorch_model.bin"
_GARMENT_UNET_FILE = "unet_encoder/diffusion_pytorch_model.safetensors"
_VAE_FILE = "vae/diffusion_pytorch_model.safetensors"
_SCHEDULER_FILE = "scheduler/scheduler_config.json"
_ENCODER_CLASSES = {
    "text_encoder": CLIPTextModel,
    "text_encoder_2": CLIPTextModelWithProjection,
    "image_encoder": CLIPVisionModelWithProjection,
}
_TOKENIZER_NAMES = ("tokenizer", "tokenizer_2")
# All required files except the try-on UNet's weights, which may come from another repository. The repository's pose
# and parsing networks are not needed.
_SHARED_FILES = (
    _GARMENT_UNET_FILE,
    _VAE_FILE,
    _SCHEDULER_FILE,
    *(f"{component}/config.json" for component in ("unet", "unet_encoder", "vae", *_ENCODER_CLASSES)),
    *(f"{component}/model.safetensors" for component in _ENCODER_CLASSES),
    *(f"{component}/*" for component in _TOKENIZER_NAMES),
)


class IdmNetworks(NamedTuple):
    """The components of IDM-VTON, with frozen weights."""

    try_on_unet: UNet2DConditionModel
    garment_unet: UNet2DConditionModel
    vae: AutoencoderKL
    encoders: Encoders
    scheduler: DDPMScheduler


def load_networks(weights: str, dtype: torch.dtype, dresscode_weights: str | None = None) -> IdmNetworks:
    """Load every network onto the CPU.

    Args:
        weights: A Hub repository or a local copy of one.
        dtype: Precision of all networks. IDM-VTON's VAE is the variant of SDXL's that is safe in fp16.
        dresscode_weights: A repository or copy to load the try-on UNet's weights from instead. Its config still comes
            from `weights`.
    """
    if dresscode_weights is None:
        directory = _resolve_repository(weights, (_TRY_ON_UNET_FILE, *_SHARED_FILES), "--teacher-weights", IDM_VTON)
        try_on_directory = directory
    else:
        directory = _resolve_repository(weights, _SHARED_FILES, "--teacher-weights", IDM_VTON)
        try_on_directory = _resolve_repository(
            dresscode_weights, [_TRY_ON_UNET_FILE], "--teacher-dresscode-weights", IDM_VTON_DRESSCODE
        )

    def assemble_network(build: Callable[[dict[str, Any]], Any], tensors: dict[str, Tensor], path: Path) -> Any:
        """Call `build` on the config of the component that `path` belongs to, and assign `tensors` to the result."""
        config_path = directory / path.parent.name / "config.json"
        with wrap_read_errors(config_path), torch.device("meta"):
            network = build(read_config(config_path, IDM_VTON))
        check_same_tensors(tensors, network.state_dict(), path)
        network.load_state_dict({name: tensor.to(dtype) for name, tensor in tensors.items()}, assign=True)
        use_onednn(network)
        return network.requires_grad_(False).eval()

    try_on_path = try_on_directory / _TRY_ON_UNET_FILE
    garment_path = directory / _GARMENT_UNET_FILE
    # The checkpoint still contains SDXL's size embedding, which the garment UNet does not use.
    garment_tensors = {
        name: tensor for name, tensor in read_tensors(garment_path).items() if not name.startswith("add_embedding.")
    }
    *text_encoders, image_encoder = (
        load_encoder(model_class, directory / name, IDM_VTON, dtype) for name, model_class in _ENCODER_CLASSES.items()
    )
    with wrap_read_errors(directory / _SCHEDULER_FILE):
        scheduler = DDPMScheduler.from_config(read_config(directory / _SCHEDULER_FILE, IDM_VTON))
    try_on_unet = assemble_network(build_try_on_unet, _read_torch_checkpoint(try_on_path), try_on_path)
    garment_unet = remove_output_layers(assemble_network(build_garment_unet, garment_tensors, garment_path))
    vae = assemble_network(AutoencoderKL.from_config, read_tensors(directory / _VAE_FILE), directory / _VAE_FILE)
    tokenizers = [load_tokenizer(directory / name, IDM_VTON) for name in _TOKENIZER_NAMES]
    return IdmNetworks(try_on_unet, garment_unet, vae, Encoders(tokenizers, text_encoders, image_encoder), scheduler)


def _resolve_repository(name: str, files: Sequence[str], option: str, repository: str) -> Path:
    """Return a directory that contains `files`. The published repositories are downloaded at their pinned revisions.

    `option` and `repository` appear only in error messages.
    """
    if name in _PINNED_REVISIONS and not Path(name).exists():
        directory = download_repository(name, files, option, _PINNED_REVISIONS[name])
    else:
        directory = resolve_weights(name, files, option)
    check_files_exist(directory, files, repository)
    return directory


def _read_torch_checkpoint(path: Path) -> dict[str, Tensor]:
    try:
        return {name: tensor.detach() for name, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items()}
    # A corrupt file can raise many exception types, from RuntimeError to AttributeError.
    except Exception as error:
        raise SplatwearError(
            f"{path} is not a valid checkpoint that contains only tensors; it may be truncated or a Git LFS pointer. "
            "Download it again."
        ) from error
