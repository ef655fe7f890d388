"""The device that networks run on. It does not depend on whether the rasterizer can use that device."""

import torch

from splatwear.utils.distributed import get_local_rank


def get_compute_device() -> torch.device:
    """Return the process's current CUDA device, or the CPU if CUDA is unavailable."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def set_local_cuda_device() -> None:
    """Assign each process that torchrun or srun started on a node to a different GPU of that node."""
    if (local_rank := get_local_rank()) is not None and torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
