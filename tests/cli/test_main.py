"""The `splatwear` entry point: its imports, and how it reports invalid arguments."""

import subprocess
import sys

import pytest

from splatwear.cli.main import main

# Prints the help text, and then the names of all imported modules.
HELP_SCRIPT = """
import atexit, sys
atexit.register(lambda: print(*sys.modules))
from splatwear.cli.main import main
main(["--help"])
"""


def test_help_does_not_import_torch_numpy_or_lightning():
    process = subprocess.run([sys.executable, "-c", HELP_SCRIPT], capture_output=True, text=True, check=True)
    tokens = set(process.stdout.split())
    assert {"mix", "fit", "splatwear.cli.main"} <= tokens
    assert {"torch", "numpy", "lightning"}.isdisjoint(tokens)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("mix a.glb b.glb --out old.avatar", "already exists"),
        ("mix old.avatar b.glb --out new.avatar", "b.glb is not a file"),
        ("render old.avatar --out a.jpg", "must end in .png"),
        ("export old.avatar --out a.ply", "old.avatar is damaged"),
        ("mix a.glb b.glb --out new.avatar --seamfix fullbodyfix-compact", "is a fullbodyfix adapter"),
        ("refine . --weights seamfix-compact --out refined", "neither an image nor a directory of images"),
        ("zoo pull ./nothing.safetensors", "no weights named"),
        ("pairs nowhere --out shards", "nowhere is not a directory"),
    ],
)
def test_invalid_command_exits_with_one_line_and_writes_nothing(tmp_path, monkeypatch, command_line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.avatar").write_bytes(b"original")
    with pytest.raises(SystemExit, match=f"^splatwear: .*{message}.*$"):
        main(command_line.split())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"original"]
