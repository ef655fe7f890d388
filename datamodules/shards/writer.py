"""Write indexed WebDataset shards."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import webdataset

from splatwear.datamodules.shards.index import read_index


def write_samples(path: Path, samples: Iterable[Mapping[str, bytes | dict]]) -> None:
    """Write a tar file that contains an index followed by `samples`, whose keys count from `000000`.

    Args:
        path: The output file. The write is not atomic, so use `get_or_build_cached` or `write_atomically` around it.
        samples: Each maps WebDataset extensions to contents, such as `rgb.png` to bytes and `json` to a dict.
    """
    # The index comes first but depends on all samples, so they are written to a temporary file.
    with tempfile.TemporaryFile(dir=path.parent) as unindexed_tar:
        with webdataset.TarWriter(unindexed_tar, compress=False, mtime=0) as writer:
            for sample_index, sample in enumerate(samples):
                writer.write({"__key__": f"{sample_index:06}", **sample})
        unindexed_tar.seek(0)
        index = read_index(unindexed_tar, str(path))
        unindexed_tar.seek(0)
        with path.open("wb") as file:
            file.write(index.encode_tar_member())
            shutil.copyfileobj(unindexed_tar, file)
