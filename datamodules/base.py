"""The base class of all datamodules, which streams samples from WebDataset shards."""

import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset

from splatwear.datamodules.shards.datasets import InfiniteShuffledDataset, SequentialDataset
from splatwear.datamodules.shards.reader import Splits
from splatwear.utils.distributed import ProcessRank, get_process_rank
from splatwear.utils.errors import check_range
from splatwear.utils.progress import get_logger, track_progress

logger = get_logger(__name__)


def get_run_seed() -> int:
    """Return the seed that was passed to `seed_everything`, or 0 if none was. It is the same on every rank."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class ShardData(LightningDataModule):
    """Stream samples from WebDataset shards, on any number of ranks, and resume at the next sample after a restart.

    Training reads an infinite shuffled stream, so that every rank takes the same number of steps. Limit it with the
    trainer's `max_steps` or `max_time`. Validation, testing and prediction each read the held-out samples once.

    A subclass implements `build_splits` and `decode`. To train on several streams at once, it also overrides
    `train_dataloader` and calls `create_training_loader` for each. This one reads shards that `write_samples` wrote:

        class Photo(NamedTuple):
            image: Tensor

        class PhotoData(ShardData):
            def __init__(self, shards: str, batch_size: int = 8, num_workers: int = 0) -> None:
                super().__init__(batch_size, num_workers)
                self.shards = shards

            def build_splits(self) -> Splits:
                return find_shards(self.shards)

            def decode(self, sample: dict[str, Any], rng: random.Random | None) -> Photo:
                image = decode_png(sample["rgb.png"])
                return Photo(image.flip(-1) if rng is not None and rng.random() < 0.5 else image)

    Args:
        batch_size: Samples per step on each rank.
        num_workers: Threads that read and decode samples, per loader. With 0, the training thread does.
    """

    def __init__(self, batch_size: int, num_workers: int) -> None:
        super().__init__()
        check_range("batch_size", batch_size, 1, 65_536)
        check_range("num_workers", num_workers, 0, 1024)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self._stream_position = 0  # Samples that all ranks together have trained on, in each stream.
        self._training_streams: dict[tuple[str, ...], InfiniteShuffledDataset] = {}
        self._checkpoint_state: dict[str, Any] = {}
        self._cached_splits: Splits | None = None

    @property
    def is_synthetic(self) -> bool:
        """Whether Splatwear generates all of the data, so that it carries no third party's terms.

        Exported weights record this. It is False unless a subclass overrides it.
        """
        return False

    def build_splits(self) -> Splits:
        """Return the paths or URLs of the shards, after writing any that are missing. A subclass implements it.

        Every rank calls it, and must get the same shards in the same order. Write them with `run_build_jobs`.
        """
        raise NotImplementedError

    def decode(self, sample: dict[str, Any], rng: random.Random | None) -> tuple:
        """Decode and augment one sample. A subclass implements it, and several threads may call it at once.

        Args:
            sample: The bytes of each file by its extension, such as `rgb.png` or `json`, and the strings `__key__` and
                `__url__`.
            rng: Seeded by the run's seed and the position in the training stream, or None for a held-out sample. It
                must be the only source of randomness, or a resumed run would differ from an uninterrupted one.

        Returns:
            A NamedTuple without a batch dimension, whose fields PyTorch's default collation can stack.
        """
        raise NotImplementedError

    def run_build_jobs(self, jobs: Sequence[Callable[[], Path]], description: str) -> list[Path]:
        """Run `jobs` in parallel across the ranks, and return all of their paths in order on every rank.

        Args:
            jobs: Functions that each return a cache entry from `get_or_build_cached`. Every rank calls every job,
                starting with its own partition, so ranks that use one cache directory build each entry only once.
            description: The label of the progress bar.
        """
        job_order = self._get_rank().order_own_first(range(len(jobs)))
        path_by_index = {index: jobs[index]() for index in track_progress(job_order, description)}
        return [path_by_index[index] for index in range(len(jobs))]

    def create_training_loader(self, urls: list[str]) -> DataLoader:
        """Return an infinite shuffled loader of the shards `urls`, which resumes after the last batch trained on.

        If there are several such loaders, each training step must take one batch from each.
        """
        stream = InfiniteShuffledDataset(
            urls,
            self.decode,
            self._get_rank(),
            self.batch_size,
            self.num_workers,
            seed=get_run_seed(),
            start_position=self._stream_position,
        )
        self._training_streams[tuple(urls)] = stream
        if self._checkpoint_state and [stream.seed, stream.sample_count] not in self._checkpoint_state["orders"]:
            self._warn_on_rank_zero(
                f"The seed ({stream.seed}) or the sample count ({stream.sample_count}) differs from the checkpoint's, "
                "so the sample order changes."
            )
        return self._create_loader(stream)

    def create_evaluation_loader(self, urls: list[str]) -> DataLoader:
        """Return a loader that reads this rank's partition of the shards `urls` once, in order."""
        dataset = SequentialDataset(urls, self.decode, self._get_rank(), self.batch_size, self.num_workers)
        return self._create_loader(dataset)

    def setup(self, stage: str) -> None:
        """Call `build_splits` on first use, for any `stage`."""
        # `prepare_data` is unsuitable: one rank runs it while the others wait at a barrier that times out.
        self._get_or_build_splits()

    def train_dataloader(self) -> Any:
        """Return the infinite loader of the training shards."""
        return self.create_training_loader(self._get_or_build_splits().train)

    def val_dataloader(self) -> DataLoader:
        """Return the loader of the held-out shards."""
        return self.create_evaluation_loader(self._get_or_build_splits().val)

    def test_dataloader(self) -> DataLoader:
        """Return the same data as `val_dataloader`."""
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader:
        """Return the same data as `val_dataloader`."""
        return self.val_dataloader()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Advance the stream position during training, and return `batch` unchanged. An override must call this."""
        # Loaders prefetch, so they cannot tell which batches were trained on.
        if self.trainer is not None and self.trainer.training:
            self._stream_position += self._get_global_batch_size()
            for stream in self._training_streams.values():
                stream.start_position = self._stream_position
        return batch

    def list_current_samples(self) -> list[str]:
        """Return `sample KEY of URL` for each sample in this rank's current training batch."""
        step_start = self._stream_position - self._get_global_batch_size()
        return [name for stream in self._training_streams.values() for name in stream.list_sample_names(step_start)]

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a checkpoint stores. Its keys are part of the checkpoint format.

        `visits` is the stream position, `visits_in_a_step` is the batch size over all ranks, and `orders` lists the
        seed and the sample count of each training stream.
        """
        return {
            "visits": self._stream_position,
            "visits_in_a_step": self._get_global_batch_size(),
            "orders": [[stream.seed, stream.sample_count] for stream in self._training_streams.values()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the stream position from `state_dict`. The batch size and the world size may have changed."""
        self._stream_position = state_dict["visits"]
        self._checkpoint_state = state_dict
        saved_size = state_dict["visits_in_a_step"]
        current_size = self._get_global_batch_size()
        if saved_size != current_size and self.trainer is not None and self.trainer.state.fn == "fit":
            self._warn_on_rank_zero(
                f"The global batch size is {current_size}, but was {saved_size} in the checkpoint. "
                "Training resumes at the next sample."
            )

    def _get_or_build_splits(self) -> Splits:
        self._cached_splits = self._cached_splits or self.build_splits()
        return self._cached_splits

    def _warn_on_rank_zero(self, message: str) -> None:
        if self._get_rank().global_rank == 0:
            logger.warning(message)

    def _get_rank(self) -> ProcessRank:
        """Return the trainer's rank, or the launcher's if no trainer is attached, as in `splatwear pairs`."""
        if self.trainer is None:
            return get_process_rank()
        return ProcessRank(self.trainer.global_rank, self.trainer.world_size)

    def _get_global_batch_size(self) -> int:
        return self.batch_size * self._get_rank().world_size

    def _create_loader(self, dataset: IterableDataset) -> DataLoader:
        # The dataset runs its own worker threads, so the DataLoader gets no worker processes.
        return DataLoader(dataset, self.batch_size, pin_memory=torch.cuda.is_available())
