"""Read a colored mesh from any supported format, selected by the file's suffix."""

from pathlib import Path

from splatwear.formats.gltf import read_gltf
from splatwear.formats.gltf_document import GltfDocument
from splatwear.formats.limits import check_element_count, check_file_limits
from splatwear.formats.obj import list_obj_sidecar_files, read_obj
from splatwear.formats.ply import list_ply_textures, read_ply
from splatwear.geometry.scan import Scan
from splatwear.utils.errors import SplatwearError, wrap_read_errors
from splatwear.utils.files import check_file_exists

_READERS = {".glb": read_gltf, ".gltf": read_gltf, ".obj": read_obj, ".ply": read_ply}
SCAN_SUFFIXES = tuple(_READERS)


def read_scan(path: Path) -> Scan:
    """Read all meshes of the GLB, glTF, OBJ or PLY file at `path` as one scan, in the file's own axes and units.

    Only base colors are read. A file without triangles or colors, or with non-finite coordinates, is rejected.
    """
    check_file_exists(path)
    suffix = path.suffix.lower()
    if suffix not in SCAN_SUFFIXES:
        raise SplatwearError(f"{path} is not in a supported scan format. Save it as GLB, OBJ or PLY.")
    with wrap_read_errors(path):
        check_file_limits(path)
        parts = [part for part in _READERS[suffix](path) if len(part.mesh.faces)]
        if any(part.mesh.faces.min() < 0 or part.mesh.faces.max() >= len(part.mesh.vertices) for part in parts):
            raise ValueError("a face has a vertex index that is out of range")
    if not parts:
        raise SplatwearError(f"{path} contains no triangles. Pass a mesh or Gaussian splats, not a point cloud.")
    scan = Scan.concatenate(parts)
    check_element_count(path, len(scan.mesh.faces), "triangles")
    if not (scan.mesh.vertices.isfinite().all() and scan.uvs.isfinite().all()):
        raise SplatwearError(f"{path} has NaN or infinite coordinates. Export it again.")
    is_untextured = all(material.texture.numel() == 4 for material in scan.materials)
    if is_untextured and scan.vertex_colors.std(0).max() < 1e-4:
        raise SplatwearError(f"{path} has no colors. Export it with its texture or with vertex colors.")
    return scan


def list_scan_files(path: Path) -> list[Path]:
    """Return `path` and its sidecar files: every file whose content affects the result of `read_scan`."""
    check_file_exists(path)
    with wrap_read_errors(path):
        check_file_limits(path)
        match path.suffix.lower():
            case ".obj":
                return [path, *list_obj_sidecar_files(path)]
            case ".glb" | ".gltf":
                return [path, *GltfDocument(path).list_sidecar_files()]
            case ".ply":
                return [path, *list_ply_textures(path)]
    return [path]
