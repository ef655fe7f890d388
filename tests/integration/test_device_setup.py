"""Test device selection and gsplat's build environment, with CUDA mocked."""

import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.utils import cpp_extension

import splatwear
from splatwear.rendering import cuda, gsplat_build
from splatwear.utils.device import get_compute_device
from splatwear.utils.errors import SplatwearError

BUILD_LOG = "Error building 'gsplat_cuda': [1/30] nvcc -c a.cu\na.cu(7): error: unsupported GNU version\nninja: stop"


@pytest.fixture
def mock_cuda(monkeypatch):
    """Simulate four GPUs, of which index 0 is initially current."""
    selected_indices = [0]
    create_ones = torch.ones
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: selected_indices[-1])
    monkeypatch.setattr(torch.cuda, "set_device", selected_indices.append)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Mock GPU")
    monkeypatch.setattr(torch, "ones", lambda *shape, device=None, **options: create_ones(*shape, **options))
    cuda.find_gsplat_error.cache_clear()
    yield
    cuda.find_gsplat_error.cache_clear()


def mock_gsplat_backend(monkeypatch, get_kernels):
    """Replace gsplat's backend with a module whose attribute `_C` is the result of `get_kernels`."""
    backend = ModuleType("gsplat.cuda._backend")
    backend.__getattr__ = lambda name: get_kernels() if name == "_C" else getattr(object, name)
    monkeypatch.setitem(sys.modules, backend.__name__, backend)


def raise_build_error():
    raise RuntimeError(BUILD_LOG)


@pytest.mark.parametrize(
    ("get_kernels", "compiler", "cause"),
    [
        (raise_build_error, "c++", "unsupported GNU version"),
        (raise_build_error, "absent++", "install g++"),
        (lambda: None, "c++", "nvcc"),
    ],
    ids=["compile-error", "missing-compiler", "missing-nvcc"],
)
def test_failed_build_moves_only_rendering_to_cpu_and_doctor_names_cause(
    mock_cuda, monkeypatch, caplog, get_kernels, compiler, cause
):
    mock_gsplat_backend(monkeypatch, get_kernels)
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "absent++" else name)
    monkeypatch.setenv("CXX", compiler)
    assert (cuda.get_render_device().type, get_compute_device().type) == ("cpu", "cuda")
    assert cause in caplog.text
    (renderer_line,) = (line for line in splatwear.doctor().splitlines() if line.startswith("Renderer"))
    assert cause in renderer_line
    assert "nvcc -c" not in renderer_line


@pytest.mark.skipif(gsplat_build.find_pip_toolkit() is None, reason="pip installs the CUDA toolkit only on Linux")
def test_build_finds_pip_tools_without_path_and_restores_environment(monkeypatch):
    def find_tools():
        runtime = Path(os.environ["LIBRARY_PATH"].split(os.pathsep)[0]) / "libcudart.so"
        return shutil.which("ninja"), Path(cpp_extension.CUDA_HOME) / "bin/nvcc", runtime

    mock_gsplat_backend(monkeypatch, find_tools)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    original_environment = dict(os.environ)
    assert all(
        Path(tool).resolve().is_relative_to(sys.prefix) and Path(tool).is_file()
        for tool in gsplat_build.load_gsplat_kernels()
    )
    assert dict(os.environ) == original_environment


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "5", "WORLD_SIZE": "6", "LOCAL_RANK": "2"},
        {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "6", "SLURM_LOCALID": "2"},
    ],
    ids=["torchrun", "srun"],
)
@pytest.mark.parametrize("function_name", ["write_pairs", "import_folder", "tryon_folder"])
def test_each_rank_selects_its_local_gpu(mock_cuda, monkeypatch, tmp_path, variables, function_name):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    empty_inputs = [tmp_path] * (2 if function_name == "tryon_folder" else 1)
    with pytest.raises(SplatwearError):
        getattr(splatwear, function_name)(*empty_inputs, tmp_path / "out")
    assert get_compute_device() == torch.device("cuda", 2)
