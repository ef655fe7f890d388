"""`torch.compile` behind the `compile` setting, and the host tools that compiling GPU kernels requires."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch

_MIN_TRITON_CAPABILITY = (8, 0)


def find_missing_host_tool() -> str | None:
    """Describe the first missing tool among those that gsplat's build and Triton require, or return None."""
    if shutil.which(compiler := os.environ.get("CXX", "c++")) is None:
        return f"the C++ compiler {compiler} is not on PATH; install g++"
    if not (header := Path(sysconfig.get_path("include")) / "Python.h").is_file():
        return f"{header} is missing; install Python's development headers"
    return None


def is_compile_supported(device: torch.device) -> bool:
    """Whether `device` is a GPU for which this machine can build Triton kernels."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= _MIN_TRITON_CAPABILITY
        and importlib.util.find_spec("triton") is not None
        and find_missing_host_tool() is None
    )


def compile_function[**P, T](function: Callable[P, T], device: torch.device, cuda_graphs: bool) -> Callable[P, T]:
    """Compile `function` for static shapes.

    Args:
        function: A function or a module.
        device: The device that it will run on.
        cuda_graphs: Replay the kernels as CUDA graphs if `device` is a GPU. The outputs and their gradients are then
            valid only until the next call of `torch.compiler.cudagraph_mark_step_begin`.
    """
    mode = "reduce-overhead" if cuda_graphs and device.type == "cuda" else "default"
    return torch.compile(function, mode=mode, dynamic=False)
