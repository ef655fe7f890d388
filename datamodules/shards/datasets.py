"""Iterable datasets that order the samples of shards and partition them among ranks."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from splatwear.datamodules.shards.prefetch import prefetch_samples
from splatwear.datamodules.shards.reader import Shard
from splatwear.utils.distributed import ProcessRank

type SampleDecoder = Callable[[dict[str, Any], random.Random | None], tuple]

_INDEX_READER_THREAD_COUNT = 8


class _ShardDataset(IterableDataset):
    """The decoded samples of several shards, indexed consecutively.

    Partitioning samples rather than shards keeps every rank and worker busy, however few or uneven the shards are.

    Args:
        urls: Paths or URLs of the shards.
        decode: Decodes one sample, as `ShardData.decode` does.
        rank: This process's rank and the world size.
        batch_size: Samples per step on each rank.
        worker_count: Threads that read and decode samples. With 0, the iterating thread does.
    """

    def __init__(
        self, urls: list[str], decode: SampleDecoder, rank: ProcessRank, batch_size: int, worker_count: int
    ) -> None:
        with ThreadPoolExecutor(_INDEX_READER_THREAD_COUNT) as pool:
            self._shards = list(pool.map(Shard, urls))
        self._shard_starts = np.cumsum([0, *map(len, self._shards)])
        self.sample_count = int(self._shard_starts[-1])
        self._decode = decode
        self._rank = rank
        self._batch_size = batch_size
        self._worker_count = worker_count

    def __iter__(self) -> Iterator[tuple]:
        prefetch_count = 2 * max(self._worker_count, self._batch_size)
        return prefetch_samples(self.iterate_read_jobs(), self._worker_count, prefetch_count)

    def iterate_read_jobs(self) -> Iterator[Callable[[], tuple]]:
        """Yield a function for each of this rank's samples, in order, that reads and decodes it on any thread."""
        raise NotImplementedError

    def _locate_sample(self, sample_index: int) -> tuple[Shard, int]:
        """Map a dataset index to its shard and the index within that shard."""
        shard_index = int(self._shard_starts.searchsorted(sample_index, "right")) - 1
        return self._shards[shard_index], sample_index - int(self._shard_starts[shard_index])

    def _read_sample(self, sample_index: int, rng: random.Random | None) -> tuple:
        shard, index_in_shard = self._locate_sample(sample_index)
        return self._decode(shard[index_in_shard], rng)


class InfiniteShuffledDataset(_ShardDataset):
    """An infinite stream of epochs, each a new permutation of all samples.

    Positions in the stream are counted across all ranks. The sample at a position and its augmentation depend only on
    that position and `seed`. A run can therefore resume at any position, and two ranks read what one rank would at
    twice the batch size.

    Args:
        urls: Paths or URLs of the shards.
        decode: Decodes one sample with a seeded random number generator, as `ShardData.decode` does.
        rank: This process's rank and the world size.
        batch_size: Samples per step on each rank.
        worker_count: Threads that read and decode samples. With 0, the iterating thread does.
        seed: Seeds the permutations and the augmentation. It must be the same on every rank.
        start_position: The position at which each new iterator starts.
    """

    def __init__(
        self,
        urls: list[str],
        decode: SampleDecoder,
        rank: ProcessRank,
        batch_size: int,
        worker_count: int,
        seed: int,
        start_position: int,
    ) -> None:
        super().__init__(urls, decode, rank, batch_size, worker_count)
        self.seed = seed
        self.start_position = start_position
        self._epoch = -1
        self._permutation = np.arange(0)

    def iterate_read_jobs(self) -> Iterator[Callable[[], tuple]]:
        """Yield a function that reads this rank's next sample, indefinitely, from `start_position`."""
        for step_start in itertools.count(self.start_position, self._batch_size * self._rank.world_size):
            for position in self._get_rank_positions(step_start):
                rng = random.Random(f"{self.seed} {position}")
                yield partial(self._read_sample, self._get_sample_index(position), rng)

    def list_sample_names(self, step_start: int) -> list[str]:
        """Return `sample KEY of URL` for each of this rank's samples in the step at position `step_start`."""
        sample_indices = map(self._get_sample_index, self._get_rank_positions(step_start))
        locations = map(self._locate_sample, sample_indices)
        return [f"sample {shard[index_in_shard]['__key__']} of {shard.url}" for shard, index_in_shard in locations]

    def _get_rank_positions(self, step_start: int) -> range:
        """Return the positions of this rank's batch in the step that starts at position `step_start`."""
        batch_start = step_start + self._rank.global_rank * self._batch_size
        return range(batch_start, batch_start + self._batch_size)

    def _get_sample_index(self, position: int) -> int:
        """Map a position in the infinite stream to a dataset index."""
        epoch, offset = divmod(position, self.sample_count)
        if epoch != self._epoch:
            self._epoch = epoch
            self._permutation = np.random.default_rng([self.seed, epoch]).permutation(self.sample_count)
        return int(self._permutation[offset])


class SequentialDataset(_ShardDataset):
    """One pass over the samples, in order and without augmentation, partitioned round-robin among the ranks."""

    def iterate_read_jobs(self) -> Iterator[Callable[[], tuple]]:
        """Yield a function that reads each of this rank's samples. With fewer samples than ranks, each reads all."""
        sample_indices: Sequence[int] = range(self.sample_count)
        # A rank without samples would block the others. If every rank evaluates every sample, means are unchanged.
        if self.sample_count >= self._rank.world_size:
            sample_indices = self._rank.select_partition(sample_indices)
        return (partial(self._read_sample, sample_index, None) for sample_index in sample_indices)
