"""Run Numba kernels with PyTorch's thread count, which a launcher or OMP_NUM_THREADS limits."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numba
import torch


def sync_thread_count() -> int:
    """Limit Numba to PyTorch's thread count, and return Numba's new thread count."""
    torch_thread_count = torch.get_num_threads()
    numba_thread_count = min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(numba_thread_count)
    # Numba starts with one thread per core. That changes PyTorch's count too, because both use one OpenMP runtime.
    if torch.get_num_threads() != torch_thread_count:
        torch.set_num_threads(torch_thread_count)
    return numba_thread_count


def compile_parallel(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator like `numba.njit(parallel=True, cache=True, **options)` that syncs the thread count.

    The decorated function takes only positional arguments, and can be called from Python but not from other kernels.
    """

    def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel = numba.njit(parallel=True, cache=True, **options)(function)

        @wraps(function)
        def call_kernel(*arguments: Any) -> Any:
            sync_thread_count()
            return kernel(*arguments)

        return call_kernel

    return compile_kernel
