"""Load backbones, adapters and ready-to-run refiners by name."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from splatwear.model_zoo import custom_refiner
from splatwear.model_zoo.adapter import Adapter, Variant
from splatwear.model_zoo.avatarmix_format import is_avatarmix_file, read_avatarmix_file
from splatwear.model_zoo.compact import load_compact
from splatwear.model_zoo.difix import load_difix
from splatwear.model_zoo.inference import InferenceRefiner
from splatwear.model_zoo.merged import MergedRefiner
from splatwear.model_zoo.pretrained import Pretrained, Provenance
from splatwear.model_zoo.registry import DIFIX, find_weights_file, load_registry, locate_weights
from splatwear.model_zoo.weights_io import read_kind


def load_backbone(name: str | Path, option: str = "--backbone") -> Pretrained:
    """Load `nvidia/difix`, a copy of it, or a file like `compact`.

    Args:
        name: A name from the zoo, a file, a directory, a run or a Hub repository.
        option: The command-line option that errors name as the source of `name`.
    """
    path = locate_weights(name, option)
    if any((path / part).is_dir() for part in ("vae", "unet", "text_encoder")):
        return load_difix(path)
    return load_compact(find_weights_file(path, "backbone"))


def load_adapter(
    name: str | Path,
    backbone: Callable[[str], Pretrained] = load_backbone,
    option: str = "--weights",
    variant: Variant | None = None,
) -> tuple[Adapter, Pretrained]:
    """Return an adapter in Splatwear's format or AvatarMix's, and a backbone that it was checked against.

    Args:
        name: As for `load_backbone`, as is `option`.
        backbone: Loads the backbone to use, given the name of the one that the adapter was trained on.
        variant: Which file to take from a directory that contains both of AvatarMix's.
    """
    path = _find_adapter_file(locate_weights(name, option), variant)
    if is_avatarmix_file(path):
        pretrained = backbone(DIFIX)
        adapter = read_avatarmix_file(path, pretrained)
    else:
        adapter = Adapter.load(path)
        pretrained = backbone(adapter.backbone["name"])
    adapter.check_compatible(pretrained, path)
    return adapter, pretrained


class RefinerLoader:
    """Loads refiners for inference. Adapters of one backbone share it, so call `use` before each is run.

    Args:
        backbone: A local copy of the backbone that the adapters name. The zoo's own adapters ignore it.
    """

    def __init__(self, backbone: str | None = None) -> None:
        self._backbone = backbone
        self._load_backbone = cache(load_backbone)
        self._refiners: dict[Provenance, MergedRefiner] = {}

    def load(self, name: str | Path, option: str, variant: Variant | None = None) -> tuple[Adapter, InferenceRefiner]:
        """Return an adapter or a custom network's description, and its refiner. The arguments are `load_adapter`'s."""
        is_in_zoo = name in load_registry()
        # A custom network imports code, so it is never taken from the Hub.
        if not is_in_zoo and (local_path := Path(name).expanduser()).exists():
            path = _find_adapter_file(local_path, variant)
            if read_kind(path) == custom_refiner.KIND:
                return custom_refiner.load_custom_refiner(path)
        backbone = None if is_in_zoo else self._backbone
        adapter, pretrained = load_adapter(name, lambda named: self._load_backbone(backbone or named), option, variant)
        if pretrained.provenance not in self._refiners:
            self._refiners[pretrained.provenance] = MergedRefiner(pretrained)
        return adapter, self._refiners[pretrained.provenance]


def _find_adapter_file(path: Path, variant: Variant | None) -> Path:
    return find_weights_file(path, *filter(None, [variant]), "adapter")
