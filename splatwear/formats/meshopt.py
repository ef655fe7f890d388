"""Decode buffer views that use glTF's EXT_meshopt_compression extension."""

import meshopt
import numpy as np

# The first byte of a stream identifies its codec and version. The extension allows one version for each mode.
_HEADER_BYTES = {"ATTRIBUTES": 0xA0, "TRIANGLES": 0xE1, "INDICES": 0xD1}
# The other filters encode normals and animated rotations, neither of which is read.
_SUPPORTED_FILTERS = ("NONE", "EXPONENTIAL")
# Constant attributes compress best: each group of 16 bytes then takes only its 2 header bits.
_MAX_COMPRESSION_RATIO = 64


def decode_buffer_view(
    source: np.ndarray, mode: meshopt.Mode, count: int, stride: int, filter_name: meshopt.Filter
) -> np.ndarray:
    """Decompress one buffer view.

    Args:
        source: Compressed bytes, as a flat uint8 array.
        mode: ATTRIBUTES, TRIANGLES or INDICES.
        count: Number of elements.
        stride: Size of one element in bytes.
        filter_name: NONE or EXPONENTIAL. Only the ATTRIBUTES mode uses it.

    Returns:
        A uint8 array of shape (count * stride,).
    """
    if source[0] != _HEADER_BYTES[mode]:
        raise ValueError(f"unsupported meshopt stream version {source[0]:#x}")
    if mode == "ATTRIBUTES" and filter_name not in _SUPPORTED_FILTERS:
        raise ValueError(f"the meshopt filter {filter_name} is not supported for positions, colors or weights")
    # The decoder allocates and fills its whole output before it detects a truncated stream.
    if not 0 <= count * stride <= _MAX_COMPRESSION_RATIO * len(source):
        raise ValueError(f"a meshopt stream of {len(source):,} bytes cannot contain {count:,} elements")
    return meshopt.decode_gltf_buffer(source.tobytes(), count, stride, mode, filter_name).view(np.uint8).reshape(-1)
