"""Reading textured meshes from OBJ, glTF and PLY files."""

import base64
import json
import socketserver
import threading

import numpy as np
import pytest
import torch
import trimesh
from plyfile import PlyData, PlyElement

from splatwear import SplatwearError
from splatwear.formats.gltf_document import get_base_color
from splatwear.formats.scans import list_scan_files, read_scan
from splatwear.geometry.remeshing import weld_vertices
from splatwear.reconstruction.subjects import FileSubject
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.scans import BLUE_RGBA, FRONT_CAMERA, sample_quadrants
from tests.fixtures.textured_quads import create_quadrant_texture, create_textured_quad

OBJ_TEXT = """# Exported by Café
mtllib my quad.mtl
v -1 0 0
v 1 0 0
v 1 1 0
v -1 1 0
vt 0 0.5
vt 1 0.5
vt 1 1
vt 0 1
usemtl top
f -4/-4 -3/-3 -2/-2 -1/-1
v -1 -1 0
v 1 -1 0
vn 0 0 1
usemtl solid blue
f 5//1 6//1 2//1
f 5//1 2//1 1//1
"""
MTL_TEXT = """newmtl top
Kd 0.8 0.8 0.8
map_Kd -s 1 1 1 -clamp on C:\\Users\\me\\Quad Texture.PNG
newmtl solid blue
Kd 0 0 1
"""
GLTF_COMPONENT_TYPES = {"uint8": 5121, "int16": 5122, "float32": 5126}


def render_quadrant_colors(scan):
    return sample_quadrants(MeshRenderer(scan).render(FRONT_CAMERA).rgb)


def save_obj(directory, encoding="utf-8", newline="\n"):
    for name, text in (("quad.obj", OBJ_TEXT), ("my quad.mtl", MTL_TEXT)):
        (directory / name).write_text(text, encoding, newline=newline)
    create_quadrant_texture().save(directory / "quad texture.png")
    return directory / "quad.obj"


def save_gltf(directory, image_uri="a%20b.webp"):
    """Save a quantized triangle strip that fills `FRONT_CAMERA` once a morph target scales it and a joint moves it."""
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]])
    # Each accessor's array, and whether it is normalized.
    accessors = [
        ((32767 * corners).astype("<i2"), True),
        (corners.astype("<f4"), False),
        ((corners[:, :2] * [2, -2]).astype("<f4"), False),
        (np.zeros((4, 4), "u1"), False),
        (np.tile(np.array([255, 0, 0, 0], "u1"), (4, 1)), True),
    ]
    arrays = [array for array, _ in accessors]
    attributes = {"POSITION": 0, "TEXCOORD_0": 2, "JOINTS_0": 3, "WEIGHTS_0": 4}
    primitive = {"attributes": attributes, "mode": 5, "material": 0, "targets": [{"POSITION": 1}]}
    texture = {"index": 0, "extensions": {"KHR_texture_transform": {"scale": [0.5, 0.5], "offset": [0, 1]}}}
    document = {
        "buffers": [{"uri": "data:;base64," + base64.b64encode(array.tobytes()).decode()} for array in arrays],
        "bufferViews": [{"buffer": index, "byteLength": array.nbytes} for index, array in enumerate(arrays)],
        "accessors": [
            {
                "bufferView": index,
                "type": f"VEC{array.shape[1]}",
                "componentType": GLTF_COMPONENT_TYPES[array.dtype.name],
                "count": len(array),
                "normalized": is_normalized,
            }
            for index, (array, is_normalized) in enumerate(accessors)
        ],
        "images": [{"uri": image_uri}],
        "textures": [{"extensions": {"EXT_texture_webp": {"source": 0}}}],
        "materials": [{"pbrMetallicRoughness": {"baseColorTexture": texture}, "alphaMode": "MASK"}],
        "meshes": [{"primitives": [primitive], "weights": [1]}],
        "skins": [{"joints": [2]}],
        "nodes": [
            {"mesh": 0, "skin": 0, "scale": [9, 9, 9]},
            {"translation": [-1, 0, 0], "children": [2]},
            {"translation": [0, -1, 0]},
        ],
        "scenes": [{"nodes": [0, 1]}],
    }
    create_quadrant_texture().save(directory / "a b.webp", lossless=True)
    (directory / "quad.gltf").write_text(json.dumps(document))
    return directory / "quad.gltf"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("cp1252", "\r")])
def test_obj_supports_multiple_materials_quads_and_negative_indices(tmp_path, encoding, newline):
    scan = read_scan(save_obj(tmp_path, encoding, newline))
    assert render_quadrant_colors(scan) == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]]
    file_vertices = torch.tensor([[-1.0, 0], [1, 0], [1, 1], [-1, 1], [-1, -1], [1, -1]])
    assert torch.equal(scan.mesh.vertices[:, :2], file_vertices[scan.origins.indices])
    assert len(scan.mesh.vertices) == 8
    assert len(weld_vertices(scan.mesh).vertices) == 6


def test_obj_applies_texture_offset_and_ignores_unused_material_and_vertex(tmp_path):
    path = save_obj(tmp_path)
    path.write_text(OBJ_TEXT + "v 9 9 9\n")
    (tmp_path / "textures").mkdir()
    (tmp_path / "quad texture.png").rename(tmp_path / "textures/quad texture.png")
    mtl_text = MTL_TEXT.replace("-s 1 1 1", "-o 0.5 0 0").replace("me\\", "me\\Textures\\")
    (tmp_path / "my quad.mtl").write_text(mtl_text + "newmtl unused\nmap_Kd missing.png\n")
    scan = read_scan(path)
    assert render_quadrant_colors(scan)[:2] == [[0, 1, 0], [1, 0, 0]]
    assert scan.origins.source_vertex_count == 7
    assert len(list_scan_files(path)) == 3


def test_obj_texture_is_included_in_cache_key(tmp_path):
    path = save_obj(tmp_path)
    original_key = FileSubject(path).key
    create_quadrant_texture(BLUE_RGBA).save(tmp_path / "quad texture.png")
    assert FileSubject(path).key != original_key


def test_obj_missing_texture_error_names_file(tmp_path):
    path = save_obj(tmp_path)
    (tmp_path / "quad texture.png").unlink()
    with pytest.raises(SplatwearError, match=r"Quad Texture\.PNG, which is missing"):
        read_scan(path)


def test_gltf_applies_skin_morph_target_quantization_and_texture_transform(tmp_path):
    assert render_quadrant_colors(read_scan(save_gltf(tmp_path))) == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_gltf_image_url_is_treated_as_file_name_and_not_downloaded(tmp_path):
    client_addresses = []

    def record_connection(connection, client_address, server):
        client_addresses.append(client_address)

    with socketserver.TCPServer(("127.0.0.1", 0), record_connection) as server:
        path = save_gltf(tmp_path, f"https://127.0.0.1:{server.server_address[1]}/skin.png")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(SplatwearError, match=r"skin\.png, which is missing"):
                read_scan(path)
        finally:
            server.shutdown()
    assert client_addresses == []


def test_get_base_color_reads_specular_glossiness_material():
    material = {"extensions": {"KHR_materials_pbrSpecularGlossiness": {"diffuseFactor": [0, 0, 0.5, 1]}}}
    assert get_base_color(material) == (None, [0, 0, 0.5, 1])


def test_get_base_color_uses_emissive_texture_when_base_color_is_black():
    black_base_color = {"baseColorTexture": {"index": 0}, "baseColorFactor": [0, 0, 0, 1]}
    material = {"pbrMetallicRoughness": black_base_color, "emissiveTexture": {"index": 1}}
    assert get_base_color(material) == ({"index": 1}, [1, 1, 1, 1])


@pytest.mark.parametrize("is_ascii", [False, True], ids=["binary", "ascii"])
@pytest.mark.parametrize("is_textured", [False, True], ids=["vertex_colors", "texture"])
@pytest.mark.parametrize("polygons", [[[0, 1, 2], [0, 2, 3]], [[0, 1, 2, 3], [0, 1, 2]]], ids=["triangles", "mixed"])
def test_ply_preserves_colors_and_vertex_order(tmp_path, is_ascii, is_textured, polygons):
    corners = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]])
    vertex_dtype = [(name, "f4") for name in ("x", "y", "z", "diffuse_red", "diffuse_green", "diffuse_blue")]
    vertices = np.array([(*corner, 255, 51 * (corner[1] + 1), 0) for corner in corners], vertex_dtype)
    faces = np.empty(2, [("vertex_indices", "O"), ("texcoord", "O")])
    faces[:] = [(np.array(polygon), (corners[polygon, :2].flatten() + 1) / 2) for polygon in polygons]
    elements = [
        PlyElement.describe(vertices, "vertex"),
        PlyElement.describe(faces, "face", val_types={"texcoord": "f4"}),
    ]
    create_quadrant_texture().save(tmp_path / "a.png")
    PlyData(elements, is_ascii, comments=["TextureFile a.png"] if is_textured else []).write(tmp_path / "a.ply")
    scan = read_scan(tmp_path / "a.ply")
    assert render_quadrant_colors(scan)[0] == pytest.approx([1, 0, 0] if is_textured else [1, 0.3, 0], abs=0.02)
    assert scan.mesh.vertices.tolist() == corners[scan.origins.indices].tolist()


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("truncated.glb", create_textured_quad().export(file_type="glb")[:200], "cannot be read"),
        ("empty.glb", b"", "cannot be read"),
        ("scan.fbx", b"x", "Save it as GLB"),
        ("uncolored.ply", trimesh.creation.box().export(file_type="ply"), "no colors"),
        ("points.ply", trimesh.PointCloud(np.eye(3)).export(file_type="ply"), "no triangles"),
    ],
    ids=["truncated", "empty", "unsupported_format", "no_colors", "point_cloud"],
)
def test_read_scan_error_names_file_and_cause(tmp_path, file_name, content, message):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(SplatwearError, match=f"{file_name}.*{message}"):
        read_scan(tmp_path / file_name)
