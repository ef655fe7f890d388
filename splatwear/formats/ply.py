"""Read PLY headers, and PLY meshes with vertex colors or textures."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from plyfile import PlyData, PlyElementParseError

from splatwear.formats.images import read_rgba
from splatwear.formats.sidecar_files import find_sidecar_file
from splatwear.geometry.mesh import Mesh, triangulate_polygons
from splatwear.geometry.scan import Material, Scan, VertexOrigins

_TRIANGLE_LIST_LENGTHS = {"face": {"vertex_indices": 3, "vertex_index": 3, "texcoord": 6}}
_MAX_HEADER_BYTES = 1 << 16


def read_ply_header(path: Path) -> list[str]:
    """Return the lines that precede `end_header` in the PLY file at `path`."""
    with path.open("rb") as file:
        return file.read(_MAX_HEADER_BYTES).partition(b"end_header")[0].decode(errors="surrogateescape").splitlines()


def list_ply_textures(path: Path) -> list[Path]:
    """Return the files that the `TextureFile` comments of the PLY file at `path` reference."""
    comments = [line for line in read_ply_header(path) if line.lower().startswith("comment texturefile ")]
    return [find_sidecar_file(path, comment.split(None, 2)[2].strip()) for comment in comments]


def read_ply(path: Path) -> list[Scan]:
    """Read the PLY mesh at `path` as one scan per polygon size. A file without faces gives an empty list."""
    try:
        content = PlyData.read(path, known_list_len=_TRIANGLE_LIST_LENGTHS)
    except PlyElementParseError:  # The fast path with fixed list lengths works only if every face is a triangle.
        content = PlyData.read(path)
    if "face" not in content or content["face"].count == 0:
        return []
    vertex_rows = content["vertex"].data
    face_rows = content["face"].data

    def stack_vertex_columns(*alternatives: str) -> np.ndarray | None:
        """Stack the first of `alternatives`, each a space-separated list of properties, that the file has in full."""
        for names in map(str.split, alternatives):
            if set(names) <= set(vertex_rows.dtype.names):
                return np.stack([vertex_rows[name] for name in names], 1)
        return None

    vertices = torch.tensor(stack_vertex_columns("x y z")).float()
    colors = torch.ones(len(vertex_rows), 3)
    stored_colors = stack_vertex_columns("red green blue", "diffuse_red diffuse_green diffuse_blue", "r g b")
    if stored_colors is not None:
        full_scale = next(limit for limit in (1, 255, 65535) if stored_colors.max() <= limit)
        colors = torch.from_numpy(stored_colors.astype(np.float32)) / full_scale
    materials = tuple(Material(read_rgba(texture)) for texture in list_ply_textures(path))

    polygons = face_rows["vertex_indices" if "vertex_indices" in face_rows.dtype.names else "vertex_index"]
    sizes = np.full(len(polygons), 3) if polygons.ndim == 2 else np.array([len(polygon) for polygon in polygons])
    scans = []
    for size in np.unique(sizes[sizes >= 3]):
        selected = sizes == size
        corners = torch.from_numpy(_stack_lists(polygons[selected]).astype(np.int64))
        if not materials:
            scan = Scan.from_vertex_colors(Mesh(vertices, triangulate_polygons(corners)), colors)
            scans.append(replace(scan, origins=VertexOrigins.create_identity(len(vertex_rows))))
            continue
        if "texcoord" in face_rows.dtype.names:
            uvs = torch.tensor(_stack_lists(face_rows["texcoord"][selected])).view(-1, 2)
        else:
            uvs = torch.tensor(stack_vertex_columns("s t", "u v", "texture_u texture_v"))[corners.flatten()]
        uvs = uvs.float() * torch.tensor([1, -1]) + torch.tensor([0, 1])
        if "texnumber" in face_rows.dtype.names:
            texture_indices = face_rows["texnumber"][selected].astype(np.int64)
        else:
            texture_indices = np.zeros(len(corners), np.int64)
        face_materials = torch.arange(len(materials))[texture_indices].repeat_interleave(int(size) - 2)
        # Texture coordinates may differ between the faces at a vertex, so every corner becomes a separate vertex.
        faces = triangulate_polygons(torch.arange(corners.numel()).view(corners.shape))
        mesh = Mesh(vertices[corners.flatten()], faces)
        origins = VertexOrigins(corners.flatten(), len(vertex_rows))
        scans.append(Scan(mesh, torch.ones_like(mesh.vertices), uvs, face_materials, materials, origins))
    return scans


def _stack_lists(lists: np.ndarray) -> np.ndarray:
    """Convert an object array of equally long lists to a 2D array. A 2D array is returned unchanged."""
    return lists if lists.ndim == 2 else np.stack(list(lists))
