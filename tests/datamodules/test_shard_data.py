"""Test ShardData's partitioning across ranks, its worker threads and its position in the training stream."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from splatwear.utils.cache import get_or_build_cached
from splatwear.utils.errors import SplatwearError
from tests.fixtures.ranks import attach_mock_trainer
from tests.fixtures.regression import NumberData, write_number_shards
from tests.fixtures.regression_runs import (
    assert_latest_state_equals,
    compute_uninterrupted_state,
    corrupt_training_shard,
    fit_regression,
    write_regression_task,
)
from tests.fixtures.training_runs import load_latest_checkpoint


@pytest.fixture
def regression_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_regression_task()


def read_values(loader, batch_count=None):
    return [int(value) for batch in islice(loader, batch_count) for value in batch.value]


def create_rank_data(shards, rank, world_size, num_workers=0):
    return attach_mock_trainer(NumberData(str(shards), num_workers=num_workers), rank, world_size)


@pytest.mark.parametrize("shard_sizes", [[8], [5, 2, 1], [3, 4]], ids=str)
@pytest.mark.parametrize(("world_size", "num_workers"), [(2, 0), (3, 0), (2, 2)])
def test_ranks_together_read_each_sample_once_per_epoch(tmp_path, shard_sizes, world_size, num_workers):
    write_number_shards(tmp_path, train=shard_sizes, val=[1])
    loaders = [
        create_rank_data(tmp_path, rank, world_size, num_workers).train_dataloader() for rank in range(world_size)
    ]
    values = [value for step in zip(*(read_values(loader, 12) for loader in loaders), strict=True) for value in step]
    assert values == read_values(NumberData(str(tmp_path), batch_size=world_size).train_dataloader(), 12)
    sample_count = sum(shard_sizes)
    epochs = [values[start : start + sample_count] for start in range(0, 3 * sample_count, sample_count)]
    assert [sorted(epoch) for epoch in epochs] == 3 * [list(range(1, sample_count + 1))]
    assert epochs[0] != epochs[1] != epochs[2]


def test_each_rank_reads_all_held_out_samples_if_ranks_outnumber_them(tmp_path):
    write_number_shards(tmp_path, train=[1], val=[2])
    assert [read_values(create_rank_data(tmp_path, rank, 3).val_dataloader()) for rank in range(3)] == 3 * [[1, 2]]


def test_workers_run_concurrently_with_bounded_prefetch_and_exit_with_loader(tmp_path, monkeypatch):
    data = NumberData(str(write_number_shards(tmp_path, train=[4], val=[1])), batch_size=1, num_workers=2)
    barrier = threading.Barrier(2)
    decoding_threads = []

    def decode_sample(sample, rng):
        decoding_threads.append(threading.current_thread())
        if len(decoding_threads) <= 2:
            barrier.wait(timeout=30)
        return NumberData.decode(data, sample, rng)

    monkeypatch.setattr(data, "decode", decode_sample)
    assert sorted(read_values(data.train_dataloader(), 4)) == [1, 2, 3, 4]
    for thread in set(decoding_threads):
        thread.join(timeout=30)
        assert not thread.is_alive()
    assert len(decoding_threads) <= 8


def test_run_build_jobs_builds_each_entry_once_and_returns_all_paths_on_each_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWEAR_CACHE", str(tmp_path))
    builds = []
    barrier = threading.Barrier(2, timeout=20)

    def run_rank(rank):
        def build_entry(index, path):
            builds.append((index, rank))
            path.write_text(str(index))
            barrier.wait()

        jobs = [partial(get_or_build_cached, str(index), partial(build_entry, index)) for index in range(6)]
        return [path.read_text() for path in create_rank_data("", rank, 2).run_build_jobs(jobs, "")]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_rank, range(2))) == 2 * [list("012345")]
    assert sorted(builds) == [(index, index % 2) for index in range(6)]


def test_limit_train_batches_does_not_restart_stream(regression_task):
    limited_state = compute_uninterrupted_state("--trainer.limit_train_batches=3", "--data.num_workers=1")
    fit_regression()
    assert_latest_state_equals(limited_state)


def test_resume_warns_about_changed_batch_size_and_sample_count(regression_task, caplog):
    fit_regression("--trainer.max_steps=5")
    write_number_shards(Path("shards"), train=[6])
    fit_regression("--ckpt_path=last", "--data.batch_size=2")
    assert load_latest_checkpoint()["NumberData"]["visits"] == 5 + 2 * 15
    assert "batch size is 2, but was 1" in caplog.text
    assert "order changes" in caplog.text


def test_workers_do_not_fork(regression_task, monkeypatch):
    """A fork can copy a lock that one of gloo's threads has acquired, which deadlocks the worker."""
    expected_state = compute_uninterrupted_state()
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("os.fork was called."))
    fit_regression("--data.num_workers=2")
    assert_latest_state_equals(expected_state)


def test_worker_error_names_corrupted_shard_in_one_line(regression_task):
    corrupt_training_shard()
    with pytest.raises(SplatwearError, match=r"^The shard shards/train-1\.tar .*sample 1 is corrupt.*\Z"):
        fit_regression("--data.num_workers=1")
