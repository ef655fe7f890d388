"""Rejecting oversized scans and splat files before their elements are parsed."""

import gzip
import json
import struct
from pathlib import Path

import pytest

from splatwear import SplatwearError
from splatwear.cli.main import main
from splatwear.reconstruction.sources import list_source_files
from tests.fixtures.working_directory import non_ascii_working_directory  # noqa: F401

pytestmark = pytest.mark.usefixtures("non_ascii_working_directory")

# One instance of the mesh is within the limit, and 30 exceed it.
INSTANCED_GLTF = {
    "accessors": [{"count": 3_000_000}],
    "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
    "nodes": 30 * [{"mesh": 0}],
}


@pytest.mark.parametrize(
    ("file_name", "content", "element_count"),
    [
        ("a.ply", b"ply\nelement vertex 3\nelement face 4000000000\nend_header\n", "4,000,000,000 triangles"),
        ("a.ply", b"ply\nelement vertex 4000000000\nelement face 1\nend_header\n", "4,000,000,000 vertices"),
        ("a.ply", b"ply\nelement vertex 10000001\nproperty float f_dc_0\nend_header\n", "10,000,001 Gaussians"),
        ("a.spz", gzip.compress(struct.pack("<4sII", b"NGSP", 3, 2**31), mtime=0), "2,147,483,648 Gaussians"),
        ("a.gltf", json.dumps(INSTANCED_GLTF).encode(), "30,000,000 triangles"),
    ],
    ids=["ply_triangles", "ply_vertices", "ply_gaussians", "spz", "gltf_instances"],
)
def test_import_rejects_oversized_file_from_header(file_name, content, element_count):
    Path(file_name).write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^splatwear: {file_name} has {element_count}, but the limit is.*\Z"):
        main(["import", file_name, "--out", "a.avatar"])


@pytest.mark.parametrize(
    ("file_name", "content", "element_type"),
    [("a.obj", 3 * b"\nf not parsed", "triangles"), ("a.splat", bytes(3 * 32), "Gaussians")],
    ids=["obj", "splat"],
)
def test_oversized_headerless_file_is_rejected_without_parsing(monkeypatch, file_name, content, element_type):
    monkeypatch.setattr("splatwear.formats.limits._MAX_ELEMENT_COUNTS", {"triangles": 2, "Gaussians": 2})
    Path(file_name).write_bytes(content)
    with pytest.raises(SplatwearError, match=f"has 3 {element_type}, but the limit is 2"):
        list_source_files(Path(file_name))
