"""Build and load gsplat's CUDA kernels: python -m splatwear.rendering.gsplat_build

gsplat compiles its kernels at first use, with the nvcc and ninja that the environment specifies. This module
supplies those that pip installed. With TORCH_CUDA_ARCH_LIST set, the build needs no GPU.
"""

import importlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import ninja
import torch
from filelock import FileLock

from splatwear.utils.cache import compute_cache_key, get_cache_directory, get_or_build_cached
from splatwear.utils.compilation import find_missing_host_tool
from splatwear.utils.errors import SplatwearError

_MAX_BUILD_JOBS = 10  # Each job uses up to 3 GB of memory.


def load_gsplat_kernels() -> ModuleType:
    """Import gsplat's extension module, compiling it first if necessary.

    Raises:
        SplatwearError: The build failed. The message names the cause.
    """
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    # Without the lock, each process that finds no finished build deletes the one that another has started.
    with FileLock(get_cache_directory() / ".gsplat.lock"), _use_pip_toolkit():
        try:
            kernels = importlib.import_module("gsplat.cuda._backend")._C
        except Exception as error:  # PyTorch raises RuntimeError, ImportError, IndexError or CalledProcessError.
            raise SplatwearError(find_missing_host_tool() or _summarize_build_error(error)) from error
    if kernels is None:
        raise SplatwearError("nvcc was not found; run pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm]' or set CUDA_HOME")
    return kernels


def find_pip_toolkit() -> Path | None:
    """Return the directory of the CUDA toolkit that pip installed for PyTorch's major CUDA version, if any."""
    major_version = (torch.version.cuda or "").partition(".")[0]
    candidates = (Path(entry) / "nvidia" / f"cu{major_version}" for entry in sys.path)
    return next((directory for directory in candidates if (directory / "bin/nvcc").is_file()), None)


@contextmanager
def _use_pip_toolkit() -> Iterator[None]:
    """Point PyTorch's extension builder at pip's ninja, and at pip's CUDA toolkit unless CUDA_HOME names another."""
    variables = {
        "PATH": _prepend_search_path("PATH", ninja.BIN_DIR),
        "MAX_JOBS": os.environ.get("MAX_JOBS", str(min(os.cpu_count() or 1, _MAX_BUILD_JOBS))),
    }
    toolkit = None if "CUDA_HOME" in os.environ else find_pip_toolkit()
    if toolkit is not None:
        variables["CUDA_HOME"] = str(toolkit)
        variables["LIBRARY_PATH"] = _prepend_search_path("LIBRARY_PATH", _link_cuda_runtime(toolkit))
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        from torch.utils import cpp_extension

        if toolkit is not None:
            # The module read CUDA_HOME when it was first imported, which may have been earlier.
            cpp_extension.CUDA_HOME = str(toolkit)
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _prepend_search_path(variable: str, directory: Path | str) -> str:
    return os.pathsep.join(filter(None, [str(directory), os.environ.get(variable)]))


def _link_cuda_runtime(toolkit: Path) -> Path:
    """Return a directory with the `libcudart.so` that the linker looks for. The wheel has only `libcudart.so.N`."""

    def create_link(directory: Path) -> None:
        directory.mkdir()
        (directory / "libcudart.so").symlink_to(min((toolkit / "lib").glob("libcudart.so.*")))

    return get_or_build_cached(f"toolkits/{compute_cache_key(str(toolkit))}", create_link)


def _summarize_build_error(error: Exception) -> str:
    """Select the compiler's first diagnostic from a build log, which starts with pages of command lines."""
    lines = str(error).splitlines() or [type(error).__name__]
    return next((line for line in lines if "error:" in line or "fatal" in line), lines[-1]).strip()[:300]


if __name__ == "__main__":
    if not (torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST")):
        sys.exit("No GPU was found. Set TORCH_CUDA_ARCH_LIST to the compute capability to build for, such as 9.0.")
    try:
        print(f"gsplat {importlib.metadata.version('gsplat')} loaded {load_gsplat_kernels().__file__}")
    except SplatwearError as error:
        sys.exit(f"gsplat's kernels could not be built: {error}")
