"""Size limits of scans and splat files, checked before memory is allocated for their elements."""

import gzip
import struct
from functools import partial
from pathlib import Path

from splatwear.formats.gltf_document import GltfDocument
from splatwear.formats.ply import read_ply_header
from splatwear.formats.splat_binary import SPLAT_RECORD_BYTES
from splatwear.utils.errors import SplatwearError

MAX_FACES = 20_000_000
MAX_GAUSSIANS = 10_000_000
_MAX_ELEMENT_COUNTS = {"triangles": MAX_FACES, "vertices": 3 * MAX_FACES, "Gaussians": MAX_GAUSSIANS}
_CHUNK_BYTES = 1 << 24


def check_element_count(source: object, count: int, element_type: str) -> None:
    """Raise a `SplatwearError` if `count` exceeds the limit.

    Args:
        source: The file or object that the error message names.
        count: Number of elements.
        element_type: "triangles", "vertices" or "Gaussians".
    """
    limit = _MAX_ELEMENT_COUNTS[element_type]
    if count > limit:
        raise SplatwearError(f"{source} has {count:,} {element_type}, but the limit is {limit:,}. Decimate or crop it.")


def check_file_limits(path: Path) -> None:
    """Raise a `SplatwearError` if the file at `path` declares too many triangles, vertices or Gaussians."""
    for element_type, count in _read_element_counts(path).items():
        check_element_count(path, count, element_type)


def _read_element_counts(path: Path) -> dict[str, int]:
    """Return the count of each element type without parsing the elements."""
    match path.suffix.lower():
        case ".ply":
            header = [line.split() for line in read_ply_header(path)]
            counts = {words[1]: int(words[2]) for words in header if words[:1] == ["element"]}
            point_type = "Gaussians" if any(words[-1:] == ["f_dc_0"] for words in header) else "vertices"
            return {"triangles": counts.get("face", 0), point_type: counts.get("vertex", 0)}
        case ".glb" | ".gltf":
            return _count_gltf_elements(GltfDocument(path).json)
        case ".obj":
            # OBJ has no header. A polygon counts as one triangle here, and `read_scan` checks the exact count later.
            with path.open("rb") as file:
                chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
                return {"triangles": sum(chunk.count(b"\nf ") for chunk in chunks)}
        case ".spz":
            with gzip.open(path) as file:
                return {"Gaussians": struct.unpack("<8xI", file.read(12))[0]}
        case ".splat":
            return {"Gaussians": path.stat().st_size // SPLAT_RECORD_BYTES}
    return {}


def _count_gltf_elements(gltf: dict) -> dict[str, int]:
    """Count triangles and vertices. A mesh counts once for each node that instantiates it."""
    counts = {"triangles": 0, "vertices": 0}
    for node in gltf.get("nodes", []):
        for primitive in gltf["meshes"][node["mesh"]]["primitives"] if "mesh" in node else []:
            position_accessor = primitive["attributes"]["POSITION"]
            counts["vertices"] += gltf["accessors"][position_accessor]["count"]
            counts["triangles"] += gltf["accessors"][primitive.get("indices", position_accessor)]["count"] // 3
    return counts
