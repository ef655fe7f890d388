"""The contents and format version of weights files."""

from pathlib import Path

import pytest
import torch

from splatwear import SplatwearError
from splatwear.model_zoo.adapter import Adapter
from splatwear.model_zoo.weights_io import read_header, read_tensors, write_weights
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.random_geometry import PROPERTY_SEEDS, sample_gaussians
from tests.fixtures.working_directory import non_ascii_working_directory  # noqa: F401

VERSION_1_PATH = REPOSITORY_ROOT / "tests/data/version_1.safetensors"


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
def test_weights_round_trip_preserves_tensors_and_header(tmp_path, seed):
    torch.manual_seed(seed)
    tensors = sample_gaussians(100).tensors()
    path = tmp_path / "weights"
    write_weights(path, "test", tensors, {"note": '服 "é"'}, overwrite=False)
    torch.testing.assert_close(read_tensors(path), tensors, atol=0, rtol=0)
    assert read_header(path, "test", {"note"})["note"] == '服 "é"'


def test_adapter_loads_version_1_file():
    adapter = Adapter.load(VERSION_1_PATH)
    assert (adapter.variant, adapter.unet_rank, adapter.size) == ("seamfix", 1, (32, 32))


@pytest.mark.usefixtures("non_ascii_working_directory")
def test_adapter_rejects_newer_format_version():
    path = Path("newer.safetensors")
    path.write_bytes(VERSION_1_PATH.read_bytes().replace(b'version\\": 1', b'version\\": 2'))
    with pytest.raises(SplatwearError, match=r"format version 2.*Upgrade"):
        Adapter.load(path)
