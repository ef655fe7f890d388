"""Test that write_pairs writes WebDataset shards, caches them by content and resumes after an interruption."""

import json
import shutil
from functools import partial

import pytest
import webdataset

from splatwear import SplatwearError, write_pairs
from splatwear.datamodules.double_swap import DoubleSwapData
from splatwear.datamodules.shards.pair_codec import decode_pair
from splatwear.datamodules.shards.reader import read_shard


@pytest.fixture
def people_directory(avatars, tmp_path):
    """A directory with the avatars of four synthetic subjects."""
    directory = tmp_path / "people"
    for seed in range(4):
        avatars(seed).save(directory / f"{seed}.avatar")
    return directory


def test_write_pairs_writes_webdataset_shards_cached_by_content(avatars, people_directory, tmp_path):
    train_shard, val_shard = write_pairs(people_directory, tmp_path / "out", size=32, views=2)
    splits = [list(webdataset.WebDataset(str(path), shardshuffle=False)) for path in (train_shard, val_shard)]
    train_names, val_names = (
        {json.loads(sample["json"])[role] for sample in split for role in ("subject", "partner")} for split in splits
    )
    assert [len(split) for split in splits] == [4, 4]
    assert len(train_names | val_names) == 4
    assert train_names.isdisjoint(val_names)
    with pytest.raises(SplatwearError, match="--overwrite"):
        write_pairs(people_directory, tmp_path / "out", size=32, views=2)

    original_splits = DoubleSwapData(people_directory, size=32, views=2).build_splits()
    copied_directory = shutil.copytree(people_directory, tmp_path / "copy")
    assert DoubleSwapData(copied_directory, size=32, views=2).build_splits() == original_splits
    avatars(4).save(people_directory / "0.avatar", overwrite=True)
    assert DoubleSwapData(people_directory, size=32, views=2).build_splits() != original_splits


def test_write_pairs_resumes_after_interrupted_swap(people_directory, tmp_path, monkeypatch):
    split_file = tmp_path / "split.txt"
    split_file.write_text("1\n2\n")
    write_shards = partial(
        write_pairs, people_directory, tmp_path / "out", size=64, views=1, variant="fullbodyfix", split=split_file
    )
    full_body_arguments = []

    def interrupt_second_swap(subject, partner, generator, full_body):
        full_body_arguments.append(full_body)
        if len(full_body_arguments) == 2:
            raise KeyboardInterrupt
        return subject, partner

    monkeypatch.setattr("splatwear.datamodules.pair_cache.swap_heads_twice", interrupt_second_swap)
    with pytest.raises(KeyboardInterrupt):
        write_shards()
    _, val_shard = write_shards()
    samples = list(read_shard(str(val_shard)))
    assert full_body_arguments == [True] * 3
    assert {json.loads(sample["json"])["subject"] for sample in samples} == {"1.avatar", "2.avatar"}
    assert decode_pair(samples[0]).target.shape == (3, 64, 32)


def test_write_pairs_finishes_interrupted_renames_on_rank_zero_without_overwrite(
    people_directory, tmp_path, monkeypatch
):
    output_directory = tmp_path / "out"
    write_shards = partial(write_pairs, people_directory, output_directory, size=32, views=2)
    train_shard, val_shard = write_shards()
    train_shard.unlink()
    (output_directory / ".unfinished").touch()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, expected_names in (("1", {".unfinished", val_shard.name}), ("0", {train_shard.name, val_shard.name})):
        monkeypatch.setenv("RANK", rank)
        write_shards()
        assert {path.name for path in output_directory.iterdir()} == expected_names
