"""Read Wavefront OBJ meshes and their MTL material libraries.

trimesh is not used, because it reorders the vertices and silently ignores a missing texture.
"""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.formats.images import read_rgba, read_soft_mask
from splatwear.formats.sidecar_files import find_sidecar_file
from splatwear.geometry.mesh import Mesh, triangulate_polygons
from splatwear.geometry.scan import WHITE, Material, Scan, VertexOrigins
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import read_text

# The options that precede the file name in a texture map statement, such as "-s 1 1 1 ".
_MAP_OPTIONS_PATTERN = re.compile(r"^(?:-(?:imfchan|type)\s+\S+\s+|-\w+(?:\s+(?:[-+.\d]+|on|off)(?=\s))+\s+)*")
# The MTL statements of one material: each lowercase keyword maps to the rest of its line.
_Statements = dict[str, str]


def list_obj_sidecar_files(path: Path) -> list[Path]:
    """Return the MTL files of the OBJ file at `path`, and the color and opacity maps of the materials that it uses."""
    text = read_text(path)
    definitions = _read_material_definitions(path, text)
    used_names = {name.strip() for name in re.findall(r"usemtl[ \t]+(.*)", text)}
    used = [definition for name, definition in definitions.items() if name in used_names or len(definitions) == 1]
    texture_maps = [_find_texture_map(*definition, keyword) for definition in used for keyword in ("map_kd", "map_d")]
    return sorted({library for library, _ in definitions.values()} | {file for file in texture_maps if file})


def read_obj(path: Path) -> list[Scan]:
    """Read the OBJ file at `path` as one scan per combination of material, polygon size and index format."""
    text = read_text(path)
    definitions = _read_material_definitions(path, text)
    rows: dict[str, list[str]] = {"v": [], "vt": []}
    face_groups = defaultdict(list)
    current_material = ""
    for line in text.replace("\\\n", " ").splitlines():
        keyword, *rest = line.split(None, 1) or [""]
        if keyword in rows:
            rows[keyword].append(rest[0])
        elif keyword == "f":
            words = rest[0].partition("#")[0].split()
            if "-" in rest[0]:
                words = [_resolve_negative_indices(word, len(rows["v"]), len(rows["vt"])) for word in words]
            face_groups[current_material, len(words), words[0].count("/")].append(" ".join(words))
        elif keyword == "usemtl":
            current_material = "".join(rest).strip()
    if not face_groups:
        return []

    vertices = torch.from_numpy(np.loadtxt(rows["v"], np.float32, ndmin=2))
    # OBJ indices start at 1, so row 0 serves corners without texture coordinates.
    uvs = torch.from_numpy(np.loadtxt(["0 0", *rows["vt"]], np.float32, usecols=(0, 1), ndmin=2))
    colors = vertices[:, 3:6] / (255 if vertices[:, 3:].gt(1.001).any() else 1) if vertices.shape[1] >= 6 else None
    # Viewers assign a file's only material to faces that specify none.
    default_definition = next(iter(definitions.values())) if len(definitions) == 1 else (path, {})
    scans = []
    materials = {}
    for (name, corner_count, slash_count), lines in face_groups.items():
        corners = _parse_corners(lines, corner_count, slash_count)
        vertex_indices, uv_indices = corners[..., 0], corners[..., 1]
        if vertex_indices.min() < 1 or vertex_indices.max() > len(vertices):
            raise ValueError("a face has a vertex index that is out of range")
        if uv_indices.min() < 0 or uv_indices.max() >= len(uvs):
            raise ValueError("a face has a texture coordinate index that is out of range")
        library, statements = definitions.get(name) or default_definition
        if name not in ("", "(null)", "None") and not statements and colors is None:
            raise SplatwearError(f"{path} uses the material {name}, which no MTL file defines. Export it again.")
        # Skip fully transparent materials.
        if "map_d" not in statements and float(statements.get("d", "1").split()[-1]) == 0:
            continue
        if name not in materials:
            materials[name] = _load_material(library, statements)
        if "map_kd" in statements and not uv_indices.any():
            raise SplatwearError(f"{path} has a texture but no texture coordinates. Export it with its UVs.")
        # Each distinct pair of position and texture coordinates becomes one vertex.
        pair_keys = torch.from_numpy((vertex_indices - 1) * len(uvs) + uv_indices)
        unique_keys, faces = triangulate_polygons(pair_keys).unique(return_inverse=True)
        origins = unique_keys // len(uvs)
        mesh = Mesh(vertices[origins, :3], faces)
        scan = Scan.from_texture(mesh, _transform_uvs(uvs[unique_keys % len(uvs)], statements), materials[name])
        # Exporters write a default gray Kd even with a texture or vertex colors, so Kd applies only without either.
        if "map_kd" not in statements:
            diffuse = torch.tensor([float(word) for word in statements.get("kd", "1").split()[:3]])
            uniform_colors = diffuse.expand(len(origins), 3)
            scan = replace(scan, vertex_colors=uniform_colors.contiguous() if colors is None else colors[origins])
        scans.append(replace(scan, origins=VertexOrigins(origins, len(vertices))))
    return scans


def _parse_corners(lines: list[str], corner_count: int, slash_count: int) -> np.ndarray:
    """Parse face lines to shape (faces, corner_count, 2): the vertex index, and the UV index or 0 if there is none."""
    indices = np.fromstring(" ".join(lines).replace("//", "/0/").replace("/", " "), np.int64, sep=" ")
    return np.pad(indices.reshape(len(lines), corner_count, slash_count + 1), ((0, 0), (0, 0), (0, 1)))[..., :2]


def _transform_uvs(uvs: Float[Tensor, "v 2"], statements: _Statements) -> Float[Tensor, "v 2"]:
    """Apply the scale (-s) and offset (-o) of the color map, and move the UV origin to the top left."""
    color_map = statements.get("map_kd", "")
    scale, offset = (re.search(rf"(?:^|\s)-{option}\s+([-+.\d]+)\s+([-+.\d]+)\s", color_map) for option in "so")
    uvs = uvs * torch.tensor([float(word) for word in scale.groups()]) if scale else uvs
    uvs = uvs + torch.tensor([float(word) for word in offset.groups()]) if offset else uvs
    return uvs * torch.tensor([1, -1]) + torch.tensor([0, 1])


def _resolve_negative_indices(corner: str, vertex_count: int, uv_count: int) -> str:
    """Make the indices of `corner` absolute. Negative ones are relative to the number of rows read so far."""
    fields = zip(corner.split("/"), (vertex_count, uv_count, 0), strict=False)
    return "/".join(str(int(field) + count + 1) if field.startswith("-") else field for field, count in fields)


def _read_material_definitions(path: Path, text: str) -> dict[str, tuple[Path, _Statements]]:
    """Map each material name to its MTL file and statements. `text` is the content of the OBJ file at `path`."""
    definitions: dict[str, tuple[Path, _Statements]] = {}
    # For meshes with vertex colors, exporters may reference an MTL file without writing it.
    if re.search(r"\n[ \t]*v(?:[ \t]+[-+.\deE]+){6}", "\n" + text[: 1 << 16]) and "\nvt" not in text:
        return definitions
    for file_names in re.findall(r"\n[ \t]*mtllib[ \t]+(.*\S)", "\n" + text):
        for file_name in re.findall(r"\S.*?(?:\.mtl(?=\s)|$)", file_names, re.IGNORECASE):
            library = find_sidecar_file(path, file_name.strip('"'))
            statements: _Statements = {}
            for keyword, value in re.findall(r"^[ \t]*(\w+)[ \t]+(.*\S)", read_text(library), re.MULTILINE):
                if keyword == "newmtl":
                    statements = {}
                    definitions[value] = library, statements
                statements[keyword.lower()] = value
    return definitions


def _find_texture_map(library: Path, statements: _Statements, keyword: str) -> Path | None:
    if keyword not in statements:
        return None
    return find_sidecar_file(library, _MAP_OPTIONS_PATTERN.sub("", statements[keyword]).strip('"'))


def _load_material(library: Path, statements: _Statements) -> Material:
    """Combine the color map (map_Kd) and the opacity map (map_d) into one RGBA texture."""
    color_path = _find_texture_map(library, statements, "map_kd")
    opacity_path = _find_texture_map(library, statements, "map_d")
    texture = WHITE.texture if color_path is None else read_rgba(color_path)
    if opacity_path is not None:
        alpha = read_soft_mask(opacity_path, None if color_path is None else texture.shape[:2])[0]
        texture = torch.cat([texture[..., :3].expand(*alpha.shape, 3), (255 * alpha[..., None]).round().byte()], 2)
    return Material(texture, 0.5)
