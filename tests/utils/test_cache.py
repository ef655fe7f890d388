"""Test that cache entries are written atomically."""

import signal
import subprocess
import sys

from splatwear.utils.cache import get_or_build_cached

KILLED_BUILD_SCRIPT = """
import signal
from splatwear.utils.cache import get_or_build_cached

def build_entry(path):
    path.write_text("incomplete")
    signal.raise_signal(signal.SIGKILL)

get_or_build_cached("a.tar", build_entry)
"""


def test_killed_build_leaves_no_entry_and_next_build_removes_partial_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWEAR_CACHE", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", KILLED_BUILD_SCRIPT], check=False).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("*.partial"))) == 1
    assert not list(tmp_path.glob("*.tar"))
    assert get_or_build_cached("a.tar", lambda path: path.write_text("complete")).read_text() == "complete"
    assert not list(tmp_path.glob("*.partial"))
