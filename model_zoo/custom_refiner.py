"""Refiner networks from the user's own package: their base class, and their weights file."""

import importlib.util
import json
import pkgutil
from pathlib import Path
from typing import Any, Self

from jaxtyping import Float
from torch import Tensor, nn

from splatwear.model_zoo.adapter import PAPER_SIZES, Adapter, Variant
from splatwear.model_zoo.inference import InferenceRefiner
from splatwear.model_zoo.pretrained import Provenance
from splatwear.model_zoo.weights_io import check_same_tensors, read_header, read_tensors, write_weights
from splatwear.utils.cache import hash_file
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import SplatwearError, check_choice, check_range, wrap_read_errors

KIND = "refiner network"
_HEADER_FIELDS = {"class_path", "args", "kwargs", "variant", "size", "source", "license", "scores"}


class RefinerNetwork(nn.Module):
    """The base of a custom refiner, which `fit` trains and `mix`, `refine` and `evaluate` then load.

    A subclass defines `forward`. Its weights file records its class path and its constructor's arguments, so those
    must be JSON values, and its module must be importable wherever the file is used.

    Attributes:
        license: Recorded in the weights file, and in each avatar that the network refines.
    """

    license = "Not stated by the network's author"
    _constructor_arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        try:
            network._constructor_arguments = json.loads(json.dumps({"args": args, "kwargs": kwargs}))
        except TypeError as error:
            raise SplatwearError(f"The arguments of {cls.__name__} must be JSON values ({error}).") from error
        return network

    def forward(self, degraded: Float[Tensor, "batch 3 h w"]) -> Float[Tensor, "batch 3 h w"]:
        """Return the refined images. Both are RGB in [0, 1] over black, at any size."""
        raise NotImplementedError

    def export(
        self, directory: Path, variant: Variant, size: tuple[int, int], source: str, scores: dict[str, float]
    ) -> Path:
        """Write the network into `directory` and return the file's path. The other arguments are `Adapter`'s."""
        path, class_path = directory / "refiner.safetensors", f"{type(self).__module__}:{type(self).__qualname__}"
        header = {"class_path": class_path, "variant": variant, "size": size, "source": source, "scores": scores}
        # Copies, because safetensors rejects tensors that share memory.
        tensors = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        write_weights(path, KIND, tensors, header | self._constructor_arguments | {"license": self.license}, True)
        return path


def load_custom_refiner(path: Path) -> tuple[Adapter, InferenceRefiner]:
    """Load a file of `RefinerNetwork.export`. The `Adapter` only describes it, and has no tensors."""
    header, tensors, digest = read_header(path, KIND, _HEADER_FIELDS), read_tensors(path), hash_file(path)
    with wrap_read_errors(path):
        check_choice(f"variant in {path}", header["variant"], PAPER_SIZES)
        width, height = map(int, header["size"])
        for side in (width, height):
            check_range(f"size in {path}", side, 8, 4096)
        network = _import_network_class(header["class_path"], path)(*header["args"], **header["kwargs"])
    check_same_tensors(tensors, network.state_dict(), path)
    network.load_state_dict(tensors)
    source, license, device = header["source"], header["license"], get_compute_device()
    provenance = Provenance(header["class_path"], digest, source, license)._asdict()
    adapter = Adapter(
        {}, header["variant"], (width, height), provenance, 0, 0, source, license, header["scores"], digest
    )
    return adapter, InferenceRefiner(network.requires_grad_(False).eval().to(device), device)


def _import_network_class(class_path: str, path: Path) -> type[RefinerNetwork]:
    """Import only an installed package that mentions Splatwear, so that a file cannot run an arbitrary module."""
    module_name = class_path.partition(":")[0]
    package, *submodules = module_name.split(".")
    spec = importlib.util.find_spec(package) if package != "__main__" else None
    sources = [] if spec is None or submodules else [Path(spec.origin or "")]
    for root in (spec and spec.submodule_search_locations) or ():
        sources += [Path(root, *submodules).with_suffix(".py"), Path(root, *submodules, "__init__.py")]
    if not any(source.is_file() and b"splatwear" in source.read_bytes() for source in sources):
        raise SplatwearError(
            f"{path} needs {class_path}, but no installed module {module_name} imports splatwear. "
            "Install its package or add it to PYTHONPATH. If the module is installed, add `import splatwear` to it."
        )
    network_class = pkgutil.resolve_name(class_path)
    if not (isinstance(network_class, type) and issubclass(network_class, RefinerNetwork)):
        raise SplatwearError(f"{path} names {class_path}, which is not a RefinerNetwork. Export the network again.")
    return network_class
