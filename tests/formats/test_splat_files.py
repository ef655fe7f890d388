"""Reading and writing Gaussians in the PLY, SPZ and .splat formats."""

import gzip
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch

from splatwear import Avatar, Gaussians, export
from splatwear.formats.splat_ply import encode_splat_ply
from splatwear.formats.splats import read_splats
from splatwear.formats.spz import encode_spz
from tests.fixtures.paths import REPOSITORY_ROOT
from tests.fixtures.random_geometry import PROPERTY_SEEDS, compute_covariances, sample_gaussians

PLY_PROPERTY_COUNT = 62
# The spherical harmonic of degree 0.
SH_C0 = 0.2820948
SPLAT_RECORD = struct.pack("<6f8B", -1, 2, 0.5, 1, 1, 1, 128, 128, 128, 51, 205, 128, 230, 128)


def create_spz(version, rotation_bytes):
    """Return an SPZ file that contains the Gaussian of `SPLAT_RECORD`, with 12 fractional bits per coordinate."""
    header = struct.pack("<4sIIBBxx", b"NGSP", version, 1, 0, 12)
    position = b"".join(value.to_bytes(3, "little", signed=True) for value in (-4096, 8192, 2048))
    opacity_color_and_scales = bytes([51, 128, 128, 128, 160, 160, 160])
    return gzip.compress(header + position + opacity_color_and_scales + rotation_bytes)


@pytest.fixture
def extreme_opacity_gaussians():
    """Two Gaussians with opacities 0 and 1, whose logits are infinite."""
    rows = torch.tensor([[1, -2, 0.5, 0, 0, 1, 0, 1, 1, 1, opacity, 1, 0.5, 0] for opacity in (0, 1)])
    means, quats, scales, opacities, colors = rows.split([3, 4, 3, 1, 3], 1)
    return Gaussians(means, quats, scales, opacities[:, 0], colors)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.splat", SPLAT_RECORD),
        ("a.spz", create_spz(2, bytes([128, 230, 128]))),
        # Version 3 omits the largest component, y. The stored x and z are 0, and w is 0.6.
        ("a.spz", create_spz(3, struct.pack("<I", 1 << 30 | 434))),
    ],
    ids=["splat", "spz_version_2", "spz_version_3"],
)
def test_read_splats_decodes_known_bytes(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    actual = torch.cat([tensor.flatten() for tensor in read_splats(tmp_path / file_name).tensors().values()]).tolist()
    assert actual == pytest.approx([-1, 2, 0.5, 0.6, 0, 0.8, 0, 1, 1, 1, 0.2, 0.5, 0.5, 0.5], abs=0.01)


def test_encode_splat_ply_writes_standard_values_with_finite_logits(extreme_opacity_gaussians):
    header, payload = encode_splat_ply(extreme_opacity_gaussians).split(b"end_header\n")
    assert len(payload) == 2 * 4 * PLY_PROPERTY_COUNT
    assert header.count(b"property float") == PLY_PROPERTY_COUNT
    rows = np.frombuffer(payload, "<f4").reshape(2, PLY_PROPERTY_COUNT)
    assert rows[0, :9] == pytest.approx([1, -2, 0.5, 0, 0, 0, np.pi**0.5, 0, -(np.pi**0.5)])
    assert rows[0, 55:].tolist() == [0, 0, 0, 0, 0, 1, 0]
    assert -20 < rows[0, 54] < -10
    assert 10 < rows[1, 54] < 20


def test_encode_spz_writes_standard_bytes(extreme_opacity_gaussians):
    content = gzip.decompress(encode_spz(extreme_opacity_gaussians))
    assert struct.unpack_from("<4sIIBB", content) == (b"NGSP", 3, 2, 0, 16)
    assert content[16:].hex() == "0000010000fe008000" * 2 + "00ff" + "c3803c" * 2 + "a0a0a0" * 2 + "00000040" * 2


def test_exported_ply_has_standard_layout(tmp_path):
    avatar = Avatar.load(REPOSITORY_ROOT / "tests/data/version_1.avatar")
    expected = replace(avatar.gaussians, opacities=torch.linspace(0, 1, 100))
    export(replace(avatar, gaussians=expected), tmp_path / "a.ply")
    header, payload = (tmp_path / "a.ply").read_bytes().split(b"end_header\n")
    assert b"binary_little_endian" in header
    rows = torch.tensor(np.frombuffer(payload, "<f4").reshape(100, PLY_PROPERTY_COUNT))
    assert rows.isfinite().all()
    actual = {
        "means": rows[:, :3],
        "quats": rows[:, 58:],
        "scales": rows[:, 55:58].exp(),
        "opacities": rows[:, 54].sigmoid(),
        "colors": rows[:, 6:9] * SH_C0 + 0.5,
    }
    torch.testing.assert_close(actual, expected.tensors())


@pytest.mark.parametrize("seed", PROPERTY_SEEDS)
@pytest.mark.parametrize(
    ("encode", "suffix", "tolerance"),
    [(encode_splat_ply, ".ply", 1e-5), (encode_spz, ".spz", 0.08)],
    ids=["ply", "spz"],
)
def test_splat_round_trip_is_within_format_precision(tmp_path, encode, suffix, tolerance, seed):
    torch.manual_seed(seed)
    expected = sample_gaussians()
    path = tmp_path / f"a{suffix}"
    path.write_bytes(encode(expected))
    actual = read_splats(path)
    for name in ("means", "opacities", "colors"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), atol=tolerance / 10, rtol=0)
    expected_covariances = compute_covariances(expected)
    errors = (compute_covariances(actual) - expected_covariances).norm(dim=(1, 2))
    assert (errors < tolerance * expected_covariances.norm(dim=(1, 2))).all()
