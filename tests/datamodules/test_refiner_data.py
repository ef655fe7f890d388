"""Test the refiners' datamodules, DoubleSwapData and SplatArtifactData."""

import itertools

import pytest
import torch

from splatwear.datamodules.double_swap import DoubleSwapData
from splatwear.datamodules.splat_artifacts import SplatArtifactData
from tests.fixtures.pair_shards import collect_gray_levels, write_gray_pair_shards
from tests.fixtures.ranks import attach_mock_trainer


@pytest.mark.parametrize(("world_size", "num_workers"), [(1, 0), (2, 0), (2, 2)])
def test_validation_reads_each_pair_once_across_ranks_and_workers(tmp_path, world_size, num_workers):
    directory = write_gray_pair_shards(tmp_path / "shards #1 {a}", train=[1], val=[5, 2, 1])
    data = DoubleSwapData(shards=str(directory), batch_size=2, num_workers=num_workers)
    levels_by_rank = [
        collect_gray_levels(attach_mock_trainer(data, rank, world_size).val_dataloader()) for rank in range(world_size)
    ]
    assert sorted(itertools.chain(*levels_by_rank)) == list(range(1, 9))


def test_training_stream_is_infinite_deterministic_and_differs_between_ranks(tmp_path):
    directory = write_gray_pair_shards(tmp_path / "shards", train=[5, 2, 1], val=[1, 1, 1])
    data = DoubleSwapData(shards=f"{directory}/{{train,val}}-{{0..2}}.tar")

    def read_levels(rank):
        torch.manual_seed(0)
        return collect_gray_levels(itertools.islice(attach_mock_trainer(data, rank, 2).train_dataloader(), 100))

    levels = read_levels(0)
    assert len(levels) == 100
    assert set(levels) == set(range(1, 9))
    assert read_levels(0) == levels
    assert read_levels(1) != levels


def test_default_pairs_reach_paper_sample_count_without_repeating_identities(monkeypatch):
    data = DoubleSwapData()
    data.identities = [(index,) for index in range(416)], [(index,) for index in range(416, 526)]
    monkeypatch.setattr(
        "splatwear.datamodules.double_swap.get_double_swap_shard", lambda subject, partner, *_: f"{subject} {partner}"
    )
    train_shards = data.build_splits().train
    samples_per_shard = 144
    assert 19_000 <= samples_per_shard * len(train_shards) < 19_000 + samples_per_shard
    assert len(set(" ".join(train_shards).split())) == 2 * len(train_shards)


@pytest.mark.slow
def test_splat_artifact_data_degrades_renders_slightly():
    (batch,) = SplatArtifactData(built_in_people=2, size=32, views=8, batch_size=8).val_dataloader()
    assert 0 < (batch.degraded - batch.target).abs().mean() < batch.target.mean() / 5
