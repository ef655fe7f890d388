"""Test writing, finding and reading shards on disk, over HTTP and in an object store."""

import io
import json
import random
import re
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import fsspec
import pytest
import webdataset

from splatwear.datamodules.shards.reader import find_shards, read_shard
from splatwear.datamodules.shards.writer import write_samples
from splatwear.utils.errors import SplatwearError
from tests.fixtures.pair_shards import write_gray_pair_shards
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.regression import NumberData, write_number_shards

VERSION_1_SHARD = REPOSITORY_ROOT / "tests/data/version_1.tar"


class UnreliableFileHandler(SimpleHTTPRequestHandler):
    """Serve ranges if the server's `supports_ranges` is set, and truncate one response in every `failure_interval`."""

    def do_GET(self):
        content = Path(self.translate_path(self.path)).read_bytes()
        range_header = self.headers["Range"]
        if is_partial := range_header and self.server.supports_ranges:
            first_byte, last_byte = map(int, re.findall(r"\d+", range_header))
            content = content[first_byte : last_byte + 1]
        self.send_response(206 if is_partial else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.server.request_count += 1
        is_truncated = self.server.request_count % self.server.failure_interval == 0
        self.wfile.write(content[:300] if is_truncated else content)

    def log_message(self, *_):
        """Disable the request log."""


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An HTTP server of `tmp_path` on a loopback port. The client retries without delay."""
    monkeypatch.setattr("splatwear.datamodules.shards.storage.RETRY_DELAYS_SECONDS", (0,) * 6)
    # fsspec's own retries would handle the failures before they reach `read_with_retries`.
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 0})
    initial_threads = set(threading.enumerate())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(UnreliableFileHandler, directory=tmp_path)) as http_server:
        http_server.supports_ranges = True
        http_server.request_count = 0
        http_server.failure_interval = 3
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        # Prefetches that are still running would otherwise connect to a closed port.
        for thread in threading.enumerate():
            if thread.name.startswith("splatwear-reader") and thread not in initial_threads:
                thread.join(timeout=5)
        http_server.shutdown()


def read_values(loader, batch_count=None):
    return [int(value) for batch in islice(loader, batch_count) for value in batch.value]


def write_unindexed_tar(path, names):
    """Write a tar file in which each member contains its own name, and return `path` as a string."""
    with tarfile.open(path, "w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return str(path)


@pytest.mark.parametrize("seed", range(5))
def test_samples_round_trip_through_read_shard_and_webdataset(tmp_path, seed):
    rng = random.Random(seed)
    path = tmp_path / "été 服 $(x).tar"
    sizes = [0, 1, 511, 512, 513, 20_000]
    extensions = ("a.bin", "npy")
    expected = [{extension: rng.randbytes(rng.choice(sizes)) for extension in extensions} for _ in range(seed + 1)]
    write_samples(path, expected)
    with path.open("rb") as stream:
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": stream}])
        for samples in (read_shard(str(path)), webdataset.tariterators.group_by_keys(files)):
            assert [{extension: sample[extension] for extension in extensions} for sample in samples] == expected


def test_read_shard_reads_version_1():
    assert [json.loads(sample["json"]) for sample in read_shard(str(VERSION_1_SHARD))] == [{"value": 1}, {"value": 2}]


def test_read_shard_rejects_newer_format_version(tmp_path):
    path = tmp_path / "new.tar"
    path.write_bytes(VERSION_1_SHARD.read_bytes().replace(b'"format_version": 1', b'"format_version": 2'))
    with pytest.raises(SplatwearError, match=r"new\.tar has format version 2.*Upgrade"):
        read_shard(str(path))


@pytest.mark.parametrize("byte_count", [0, 700, 5000, 8192])
def test_read_shard_rejects_truncated_shard(tmp_path, byte_count):
    shard = write_gray_pair_shards(tmp_path / "shards", train=[4]) / "train-0.tar"
    shard.write_bytes(shard.read_bytes()[:byte_count])
    with pytest.raises(SplatwearError, match=r"train-0\.tar"):
        list(read_shard(str(shard)))


def test_read_shard_reads_unindexed_tar_and_detects_truncation(tmp_path):
    path = tmp_path / "a.tar"
    samples = read_shard(write_unindexed_tar(path, ["d/a.txt", "d/a.json", "d/b.txt", "d/b.json"]))
    assert [(sample["__key__"], sample["json"]) for sample in samples] == [("d/a", b"d/a.json"), ("d/b", b"d/b.json")]
    path.write_bytes(path.read_bytes()[:2048])
    with pytest.raises(SplatwearError, match=r"a\.tar.*is truncated"):
        read_shard(str(path))


def test_read_shard_rejects_interleaved_samples(tmp_path):
    path = write_unindexed_tar(tmp_path / "a.tar", ["a.txt", "b.txt", "a.json", "b.json"])
    with pytest.raises(SplatwearError, match=r"a\.tar.*files of sample a are not contiguous"):
        read_shard(path)


def test_read_shard_does_not_execute_pipe_url(tmp_path):
    with pytest.raises(SplatwearError, match="cannot be read"):
        list(read_shard(f"pipe:touch {tmp_path}/executed"))
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("pattern", ["{train,val-0.tar", "${UNDEFINED}/{train,val}-0.tar"])
def test_find_shards_rejects_malformed_pattern(pattern):
    with pytest.raises(SplatwearError, match="nor a brace pattern"):
        find_shards(pattern)


def test_find_shards_rejects_directory_with_incomplete_marker(tmp_path):
    (write_number_shards(tmp_path, train=[1], val=[1]) / ".unfinished").touch()
    with pytest.raises(SplatwearError, match="was interrupted"):
        find_shards(str(tmp_path))


def test_object_store_directory_is_listed_and_streamed(tmp_path):
    directory = write_number_shards(tmp_path / "shards", train=[2], val=[2, 1])
    fsspec.filesystem("memory").put(str(directory), "/my.targets", recursive=True)
    assert read_values(NumberData("memory://my.targets").val_dataloader()) == [1, 2, 3]


@pytest.mark.parametrize(("supports_ranges", "num_workers"), [(True, 0), (True, 2), (False, 0)])
def test_http_streaming_retries_truncated_responses(tmp_path, server, supports_ranges, num_workers):
    write_number_shards(tmp_path, train=[5, 2], val=[1, 1])
    server.supports_ranges = supports_ranges
    remote_data = NumberData(server.url + "/{train,val}-{0..1}.tar", num_workers=num_workers)
    local_data = NumberData(str(tmp_path))
    assert read_values(remote_data.train_dataloader(), 21) == read_values(local_data.train_dataloader(), 21)
    if supports_ranges:
        assert server.request_count > 30
    else:
        # Apart from retries, each shard is requested once for its index and once for the cache.
        assert server.request_count < 10


def test_persistent_http_failure_names_url(tmp_path, server):
    write_number_shards(tmp_path, train=[2])
    server.failure_interval = 1
    with pytest.raises(SplatwearError, match=f"{server.url}/train-0.tar cannot be read"):
        list(read_shard(f"{server.url}/train-0.tar"))


def test_corrupted_download_is_evicted_from_cache(tmp_path, server):
    server.supports_ranges = False
    server.failure_interval = 1000
    shard = write_number_shards(tmp_path, train=[3]) / "train-0.tar"
    valid_content = shard.read_bytes()
    shard.write_bytes(valid_content.replace(b'"value": 2', b'"value": 9'))
    with pytest.raises(SplatwearError, match="sample 1 is corrupt"):
        list(read_shard(f"{server.url}/train-0.tar"))
    shard.write_bytes(valid_content)
    assert len(list(read_shard(f"{server.url}/train-0.tar"))) == 3
