"""Partition work among the processes that torchrun or srun started, without a process group."""

import os
from collections.abc import Sequence
from typing import NamedTuple


class ProcessRank(NamedTuple):
    """This process's zero-based `global_rank` among the `world_size` processes of one launch."""

    global_rank: int = 0
    world_size: int = 1

    def select_partition[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's round-robin partition of `items`."""
        return items[self.global_rank :: self.world_size]

    def order_own_first[T](self, items: Sequence[T]) -> list[T]:
        """Return all `items`: this rank's partition first, and then those of the following ranks.

        With cached items, processing them in this order replaces a barrier, so a rank that dies blocks no other.
        """
        return [item for offset in range(self.world_size) for item in self._shift_rank(offset).select_partition(items)]

    def _shift_rank(self, offset: int) -> ProcessRank:
        return self._replace(global_rank=(self.global_rank + offset) % self.world_size)


def get_process_rank() -> ProcessRank:
    """Read this process's rank from the launcher's environment variables. Without a launcher it is rank 0 of 1."""
    # torchrun takes precedence, because srun may have started it. SLURM_NTASKS is not used: it is also set in an sbatch
    # script, which is a single process.
    for rank_variable, size_variable in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank_variable in os.environ and size_variable in os.environ:
            return ProcessRank(int(os.environ[rank_variable]), int(os.environ[size_variable]))
    return ProcessRank()


def get_local_rank() -> int | None:
    """Return this process's index on its node, or None unless a launcher started several processes."""
    rank = get_process_rank()
    if rank.world_size == 1:
        return None
    return int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", rank.global_rank)))
