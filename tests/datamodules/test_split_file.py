"""Reading the names of the held-out subjects from a split file."""

from pathlib import Path

import pytest

from splatwear.datamodules.splits import split_by_file
from tests.fixtures.working_directory import non_ascii_working_directory  # noqa: F401


@pytest.mark.usefixtures("non_ascii_working_directory")
def test_split_by_file_ignores_case_and_unicode_normalization():
    Path("split.txt").write_text("ZO\u00cb\n李\n")
    assert split_by_file(Path("split.txt"), {"Zoe\u0308": 0, "a": 1, "李": 2, "b": 3}) == ([1, 3], [0, 2])
