"""Decoding buffer views that use glTF's EXT_meshopt_compression."""

from unittest import mock

import meshopt
import numpy as np
import pytest

from splatwear.formats.meshopt import decode_buffer_view

# The first byte changes by +1, -1 and an escaped +100 from the tail's 7. The other three bytes are constant.
ATTRIBUTE_STREAM = [0xA0, 1, 0b10_01_11_00, 0, 0, 0, 200, 0, 0, 0, *[0] * 28, 7, 1, 2, 3]
# The largest number of 4-byte elements that the limit of 64 output bytes per input byte allows.
MAX_ATTRIBUTE_COUNT = 64 * len(ATTRIBUTE_STREAM) // 4


def decode_stream(stream, mode, count, stride, dtype="u1", filter_name="NONE"):
    return decode_buffer_view(np.array(stream, np.uint8), mode, count, stride, filter_name).view(dtype).tolist()


def test_triangle_stream_decodes_as_specified():
    # Each code is one triangle: three new vertices; the last edge and a new vertex; the edge before it and a vertex
    # from the FIFO; the last edge and the explicit index 9.
    stream = [0xE1, 0xF0, 0x00, 0x12, 0x0F, 18, *[0] * 16]
    assert decode_stream(stream, "TRIANGLES", 12, 2, "<u2") == [0, 1, 2, 0, 2, 3, 3, 2, 1, 3, 1, 9]


def test_index_stream_decodes_as_specified():
    assert decode_stream([0xD1, 20, 0xA1, 0x06, 2, 0, 0, 0, 0], "INDICES", 3, 4, "<u4") == [5, 200, 4]


def test_attribute_stream_decodes_as_specified():
    assert decode_stream(ATTRIBUTE_STREAM, "ATTRIBUTES", 3, 4) == [8, 1, 2, 3, 7, 1, 2, 3, 107, 1, 2, 3]


def test_decoder_rejects_truncated_stream_within_ratio_limit():
    with pytest.raises(ValueError) as error:
        decode_stream(ATTRIBUTE_STREAM, "ATTRIBUTES", MAX_ATTRIBUTE_COUNT, 4)
    assert "cannot contain" not in str(error.value)


@pytest.mark.parametrize("count", [MAX_ATTRIBUTE_COUNT + 1, 3000, 60_000_000, -1])
def test_count_outside_ratio_limit_is_rejected_before_decoding(monkeypatch, count):
    decoder = mock.Mock()
    monkeypatch.setattr(meshopt, "decode_gltf_buffer", decoder)
    with pytest.raises(ValueError, match=f"stream of 42 bytes cannot contain {count:,} elements"):
        decode_stream(ATTRIBUTE_STREAM, "ATTRIBUTES", count, 4)
    decoder.assert_not_called()


def test_ratio_limit_accepts_maximally_compressed_stream():
    attributes = np.full((100_000, 4), 7, np.uint8)
    stream = list(meshopt.encode_gltf_buffer(attributes, "ATTRIBUTES"))
    assert attributes.nbytes > 63 * len(stream)
    assert decode_stream(stream, "ATTRIBUTES", len(attributes), 4) == attributes.flatten().tolist()


def test_unsupported_stream_version_is_rejected():
    with pytest.raises(ValueError, match="stream version 0xa1"):
        decode_stream([0xA1, *ATTRIBUTE_STREAM[1:]], "ATTRIBUTES", 3, 4)


def test_unsupported_filter_is_rejected():
    with pytest.raises(ValueError, match="filter OCTAHEDRAL is not supported"):
        decode_stream(ATTRIBUTE_STREAM, "ATTRIBUTES", 3, 4, filter_name="OCTAHEDRAL")
