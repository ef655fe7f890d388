"""The base of Splatwear's LightningModules: the `compile` setting, and whether the optimizer can be fused."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.plugins.precision import MixedPrecision

from splatwear.utils.compilation import compile_function
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)


class CompilableModule(LightningModule):
    """Runs the functions that `training_step` passes through `get_compiled` under `torch.compile`.

    Validation stays eager, since its image sizes and modes would each need another graph.

    Args:
        compile: Whether to compile, with CUDA graphs on a GPU.
    """

    def __init__(self, compile: bool) -> None:
        super().__init__()
        self._should_compile = compile
        self._compiled_functions: dict[Callable[..., Any], Callable[..., Any]] | None = None

    def get_compiled[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """Return `function` compiled, or unchanged if this run does not compile."""
        if self._compiled_functions is None:
            return function
        if function not in self._compiled_functions:
            # Accumulated gradients would live in a CUDA graph's memory, which the next replay overwrites.
            cuda_graphs = self.trainer.accumulate_grad_batches == 1
            self._compiled_functions[function] = compile_function(function, self.device, cuda_graphs)
        return self._compiled_functions[function]

    def can_fuse_optimizer(self) -> bool:
        """Return False if gradients are clipped in mixed precision, which Lightning rejects for a fused optimizer."""
        return not (self.trainer.gradient_clip_val and isinstance(self.trainer.precision_plugin, MixedPrecision))

    def on_train_start(self) -> None:
        self._compiled_functions = {} if self._should_compile else None
        if self._should_compile and self.trainer.is_global_zero:
            logger.info("Compiling the networks, which takes minutes the first time.")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._compiled_functions is not None:
            torch.compiler.cudagraph_mark_step_begin()

    def on_train_end(self) -> None:
        if self._compiled_functions is not None:
            # Release the CUDA graphs' memory. It also keeps a series of runs below the recompilation limit.
            self.zero_grad()
            self._compiled_functions = None
            torch.compiler.reset()
