"""Low-level access to the JSON, accessors and images of a glTF or GLB file."""

import base64
import json
import struct
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from splatwear.formats import meshopt
from splatwear.formats.sidecar_files import find_sidecar_file

_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_MAX_ROW_COUNT = 60_000_000


class GltfDocument:
    """A parsed glTF or GLB file whose buffers are loaded on demand.

    Nothing is downloaded: a URI is either inline data or the name of a local file.

    Args:
        path: The glTF or GLB file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        content = path.read_bytes()
        self._binary_chunk = memoryview(b"")
        if content.startswith(b"glTF"):
            # A GLB file has a 12-byte header, then a JSON chunk and a binary chunk with an 8-byte header each.
            (json_length,) = struct.unpack_from("<I", content, 12)
            self._binary_chunk = memoryview(content)[28 + json_length :]
            content = content[20 : 20 + json_length]
        self.json: dict[str, Any] = json.loads(content)
        self._buffer_cache: dict[int, np.ndarray] = {}
        self._view_cache: dict[int, np.ndarray] = {}

    def list_sidecar_files(self) -> list[Path]:
        """Return the external buffers and color textures. Other texture maps are never read, so they may be missing."""
        texture_infos = [get_base_color(material)[0] for material in self.json.get("materials", [])]
        images = [self._get_image(texture_info["index"]) for texture_info in texture_infos if texture_info]
        uris = [entry.get("uri", "data:") for entry in (*self.json.get("buffers", []), *images)]
        return [self._resolve_uri(uri) for uri in uris if not uri.startswith("data:")]

    def read_texture(self, index: int) -> bytes:
        """Return the encoded image of the texture at `index`."""
        image = self._get_image(index)
        return self._read_uri(image["uri"]) if "uri" in image else self._read_view(image["bufferView"]).tobytes()

    def read_accessor(self, index: int) -> np.ndarray:
        """Return the accessor at `index` with shape (count, components). Normalized integers become floats."""
        accessor = self.json["accessors"][index]
        dtype = np.dtype(_COMPONENT_DTYPES[accessor["componentType"]])
        shape = (accessor["count"], _COMPONENT_COUNTS[accessor["type"]])
        _check_row_count(shape[0])
        rows = self._read_rows(accessor, shape, dtype) if "bufferView" in accessor else np.zeros(shape, dtype)
        if sparse := accessor.get("sparse"):
            index_dtype = np.dtype(_COMPONENT_DTYPES[sparse["indices"]["componentType"]])
            indices = self._read_rows(sparse["indices"], (sparse["count"], 1), index_dtype)[:, 0]
            rows[indices] = self._read_rows(sparse["values"], (sparse["count"], shape[1]), dtype)
        return (rows / np.float32(np.iinfo(dtype).max)).clip(min=-1) if accessor.get("normalized") else rows

    def _read_rows(self, location: dict[str, Any], shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        """Copy an array from the `bufferView` and `byteOffset` that `location` specifies."""
        stride = self.json["bufferViews"][location["bufferView"]].get("byteStride", shape[1] * dtype.itemsize)
        view = self._read_view(location["bufferView"])
        return np.ndarray(shape, dtype, view, location.get("byteOffset", 0), (stride, dtype.itemsize)).copy()

    def _read_view(self, index: int) -> np.ndarray:
        """Return the bytes of a buffer view, decompressed if necessary."""
        if index not in self._view_cache:
            view = self.json["bufferViews"][index]
            compression = view.get("extensions", {}).get("EXT_meshopt_compression")
            location = compression or view
            content = self._read_buffer(location["buffer"])[location.get("byteOffset", 0) :][: location["byteLength"]]
            if compression:
                count = compression["count"]
                _check_row_count(count)
                filter_name = compression.get("filter", "NONE")
                content = meshopt.decode_buffer_view(
                    content, compression["mode"], count, compression["byteStride"], filter_name
                )
            self._view_cache[index] = content
        return self._view_cache[index]

    def _read_buffer(self, index: int) -> np.ndarray:
        if index not in self._buffer_cache:
            uri = self.json["buffers"][index].get("uri")
            content = self._binary_chunk if uri is None else self._read_uri(uri)
            self._buffer_cache[index] = np.frombuffer(content, np.uint8)
        return self._buffer_cache[index]

    def _get_image(self, texture_index: int) -> dict[str, Any]:
        texture = self.json["textures"][texture_index]
        extensions = texture.get("extensions", {})
        candidates = [texture, *(extensions.get(name, {}) for name in ("EXT_texture_webp", "EXT_texture_avif"))]
        if not (sources := [candidate["source"] for candidate in candidates if "source" in candidate]):
            raise ValueError("textures must be PNG, JPEG, WebP or AVIF")
        return self.json["images"][sources[0]]

    def _read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        return self._resolve_uri(uri).read_bytes()

    def _resolve_uri(self, uri: str) -> Path:
        return find_sidecar_file(self.path, unquote(uri))


def get_base_color(material: dict[str, Any]) -> tuple[dict[str, Any] | None, list[float]]:
    """Return the glTF `textureInfo` (or None) and the linear RGBA factor that define the color of `material`."""
    metallic_roughness = material.get("pbrMetallicRoughness", {})
    specular_glossiness = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", {})
    texture_info = specular_glossiness.get("diffuseTexture", metallic_roughness.get("baseColorTexture"))
    factor = specular_glossiness.get("diffuseFactor", metallic_roughness.get("baseColorFactor", [1, 1, 1, 1]))
    # Scans with baked lighting sometimes store their colors as emission over a black base color.
    if "emissiveTexture" in material and (texture_info is None or not any(factor[:3])):
        return material["emissiveTexture"], [1, 1, 1, 1]
    # trimesh treats an identity factor of integer ones as 8-bit values and saves it as 1/255.
    return texture_info, [1, 1, 1, 1] if texture_info and np.allclose(factor[:3], 1 / 255) else factor


def _check_row_count(count: int) -> None:
    if count > _MAX_ROW_COUNT:
        raise ValueError(f"an array has {count:,} rows, but the limit is {_MAX_ROW_COUNT:,}")
