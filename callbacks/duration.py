"""Report early in a run how long it will take."""

import statistics
import time
from datetime import timedelta
from itertools import pairwise
from typing import Any

from lightning import Callback, LightningModule, Trainer

from splatwear.lightning_modules.training_length import get_step_limit, get_time_budget
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)
_WARMUP_BATCHES = 3  # These include compilation and the recording of CUDA graphs.
_MEASURED_BATCHES = 20
_MAX_MEASURED_SECONDS = 10.0


class ReportExpectedDuration(Callback):
    """Log the remaining training time once, extrapolated from the median duration of the first batches."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_times: list[float] = []
        self._is_pending = trainer.is_global_zero

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._is_pending:
            return
        self._end_times.append(time.monotonic())
        durations = [end - start for start, end in pairwise(self._end_times[_WARMUP_BATCHES - 1 :])]
        if len(durations) < _MEASURED_BATCHES and sum(durations) < _MAX_MEASURED_SECONDS:
            return
        self._is_pending = False
        step_seconds = statistics.median(durations) * trainer.accumulate_grad_batches
        estimates = []
        if (step_limit := get_step_limit(trainer)) is not None:
            estimates.append((step_limit - trainer.global_step) * step_seconds)
        if (budget := get_time_budget(trainer)) is not None:
            estimates.append(budget[1])
        if estimates:
            remaining = timedelta(seconds=round(min(estimates)))
            logger.info(
                f"Expected duration: {remaining} (h:mm:ss) at {1000 * step_seconds:,.0f} ms per step, plus validation."
            )
