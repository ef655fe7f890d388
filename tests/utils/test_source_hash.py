"""Test that a source hash covers exactly the code that is reachable from its definitions."""

import importlib.util
import sys
from unittest.mock import Mock

import pytest

from splatwear.datamodules.frame_cache import TeacherFrameCache
from splatwear.garments.synthetic_photos import create_synthetic_garment
from splatwear.lightning_modules.avatar_vton import AvatarVTON
from splatwear.reconstruction.subjects import FileSubject
from splatwear.training.runner import TrainingRun
from splatwear.utils import source_hash

PACKAGE_SOURCES = {
    "__init__.py": "",
    "main.py": '''
import sample.first
import sample.second
from . import facade, tables
from .helpers import scale
from .starred import *

def build(x):
    """Build it."""
    from sample.lazy import offset
    x += sample.first.FIRST + sample.second.SECOND + facade.EXPORTED + STARRED
    return scale(x) + offset() + tables.SIZE  # The sum.

def unrelated():
    return 1
''',
    "helpers.py": "FACTOR = 2\nUNUSED = 3\n\ndef scale(x):\n    return FACTOR * x\n",
    "lazy.py": "def offset():\n    return 4\n",
    "tables.py": "SIZE = 5\n",
    "first.py": "FIRST = 1\n",
    "second.py": "SECOND = 1\n",
    "facade.py": "from .implementation import EXPORTED\n",
    "implementation.py": "EXPORTED = 1\n",
    "starred.py": "STARRED = 1\n",
}


def clear_caches():
    source_hash._analyze_symbol.cache_clear()
    source_hash._parse_module.cache_clear()


@pytest.mark.parametrize(
    ("modified_file", "old_text", "new_text", "changes_hash"),
    [
        ("main.py", "+ offset()", "- offset()", True),
        ("helpers.py", "FACTOR = 2", "FACTOR = 7", True),
        ("lazy.py", "return 4", "return 7", True),
        ("tables.py", "SIZE = 5", "SIZE = 7", True),
        ("first.py", "= 1", "= 7", True),
        ("second.py", "= 1", "= 7", True),
        ("implementation.py", "= 1", "= 7", True),
        ("starred.py", "= 1", "= 7", True),
        ("helpers.py", "UNUSED = 3", "print('a side effect')", True),
        ("main.py", "The sum.", "Another comment.", False),
        ("main.py", "Build it.", "Another docstring.", False),
        ("main.py", "return 1", "return 7", False),
        ("helpers.py", "UNUSED = 3", "UNUSED = 7", False),
    ],
)
def test_hash_changes_only_with_reachable_code(tmp_path, monkeypatch, modified_file, old_text, new_text, changes_hash):
    package = tmp_path / "sample"
    package.mkdir()
    for file_name, source in PACKAGE_SOURCES.items():
        (package / file_name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    for module in [module for module in sys.modules if module.partition(".")[0] == "sample"]:
        del sys.modules[module]
    build = importlib.import_module("sample.main").build
    clear_caches()
    original_hash = source_hash.hash_source_code(build)
    assert old_text in PACKAGE_SOURCES[modified_file]
    (package / modified_file).write_text(PACKAGE_SOURCES[modified_file].replace(old_text, new_text))
    clear_caches()
    assert (source_hash.hash_source_code(build) != original_hash) == changes_hash


@pytest.mark.parametrize(
    ("definitions", "included", "excluded"),
    [
        ((TrainingRun, AvatarVTON), "model_zoo.avatar_vton.style_unet", "model_zoo.refiner"),
        ((TeacherFrameCache,), "model_zoo.teachers.conditions", "model_zoo.avatar_vton.style_unet"),
        ((create_synthetic_garment,), "garments.synthetic_photos", "reconstruction.avatar_builder"),
        ((FileSubject,), "reconstruction.body_fit.solver", "people.dressing"),
    ],
)
def test_cache_keys_read_only_relevant_modules(monkeypatch, definitions, included, excluded):
    read_source = Mock(wraps=source_hash._read_source)
    monkeypatch.setattr(source_hash, "_read_source", read_source)
    clear_caches()
    source_hash.hash_source_code(*definitions)
    module_names = {call.args[0] for call in read_source.call_args_list}
    assert f"splatwear.{included}" in module_names
    assert importlib.util.find_spec(f"splatwear.{excluded}") is not None
    assert f"splatwear.{excluded}" not in module_names
