"""Read the meshes of glTF and GLB scenes.

trimesh is not used, because it ignores skins, morph targets and quantization, and fails on meshopt compression.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from kornia.color import linear_rgb_to_rgb
from torch import Tensor

from splatwear.formats.gltf_document import GltfDocument, get_base_color
from splatwear.formats.images import read_rgba
from splatwear.geometry.mesh import Mesh
from splatwear.geometry.scan import WHITE, Material, Scan
from splatwear.geometry.skinning import transform_points

# Primitive modes. Modes 0 to 3 are points and lines, and mode 5 is a triangle strip.
_MODE_TRIANGLES = 4
_MODE_TRIANGLE_FAN = 6


def read_gltf(path: Path) -> list[Scan]:
    """Return one scan per triangle primitive in the default scene of `path`, in scene coordinates and unanimated."""
    return list(_SceneReader(GltfDocument(path)).read_primitives())


class _SceneReader:
    """Applies node transforms, morph weights, skins and materials to the primitives of one document."""

    def __init__(self, document: GltfDocument) -> None:
        if "KHR_draco_mesh_compression" in document.json.get("extensionsRequired", []):
            raise ValueError("Draco compression is not supported")
        self.document = document
        self.json = document.json
        self.texture_cache: dict[int, Tensor] = {}
        self.nodes = self.json.get("nodes", [])
        self.parents = {child: index for index, node in enumerate(self.nodes) for child in node.get("children", [])}

    def read_primitives(self) -> Iterator[Scan]:
        """Yield the triangle primitives of the default scene, or of all nodes if the document has no scene."""
        scenes = self.json.get("scenes")
        roots = scenes[self.json.get("scene", 0)].get("nodes", []) if scenes else range(len(self.nodes))
        for node_index, node in enumerate(self.nodes):
            if "mesh" in node and self._get_path_to_root(node_index)[-1] in roots:
                mesh = self.json["meshes"][node["mesh"]]
                morph_weights = node.get("weights", mesh.get("weights", []))
                for primitive in mesh["primitives"]:
                    if primitive.get("mode", _MODE_TRIANGLES) >= _MODE_TRIANGLES:
                        vertices = self._read_vertices(node_index, primitive, morph_weights)
                        faces = self._read_faces(primitive, len(vertices))
                        yield self._apply_material(Mesh(vertices, faces), primitive)

    def _read_floats(self, accessor: int) -> Float[Tensor, "n c"]:
        return torch.from_numpy(self.document.read_accessor(accessor).astype(np.float32))

    def _read_integers(self, accessor: int) -> Int[Tensor, "n c"]:
        return torch.from_numpy(self.document.read_accessor(accessor).astype(np.int64))

    def _get_path_to_root(self, node_index: int) -> list[int]:
        """Return `node_index` followed by the indices of its ancestors."""
        if node_index not in self.parents:
            return [node_index]
        return [node_index, *self._get_path_to_root(self.parents[node_index])]

    def _compute_world_from_node(self, node_index: int) -> Float[Tensor, "4 4"]:
        matrix = torch.eye(4)
        for node in (self.nodes[index] for index in self._get_path_to_root(node_index)):
            local = torch.tensor(node.get("matrix", torch.eye(4).flatten().tolist())).float().view(4, 4).T
            if "matrix" not in node:
                rotation = roma.unitquat_to_rotmat(torch.tensor(node.get("rotation", [0, 0, 0, 1])).float())
                local[:3, :3] = rotation * torch.tensor(node.get("scale", [1, 1, 1]))
                local[:3, 3] = torch.tensor(node.get("translation", [0, 0, 0]))
            matrix = local @ matrix
        return matrix

    def _read_vertices(
        self, node_index: int, primitive: dict[str, Any], morph_weights: list[float]
    ) -> Float[Tensor, "v 3"]:
        """Return positions in scene coordinates. As glTF specifies, a skinned mesh ignores its own node's transform."""
        attributes = primitive["attributes"]
        vertices = self._read_floats(attributes["POSITION"])
        for weight, target in zip(morph_weights, primitive.get("targets", []), strict=False):
            if weight and "POSITION" in target:
                vertices += weight * self._read_floats(target["POSITION"])
        joint_sets = [name.removeprefix("JOINTS_") for name in attributes if name.startswith("JOINTS_")]
        if "skin" not in self.nodes[node_index] or not joint_sets:
            return transform_points(vertices, self._compute_world_from_node(node_index)[None])
        skin = self.json["skins"][self.nodes[node_index]["skin"]]
        matrices = torch.stack([self._compute_world_from_node(joint) for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            matrices = matrices @ self._read_floats(skin["inverseBindMatrices"]).view(-1, 4, 4).mT
        joints = torch.cat([self._read_integers(attributes[f"JOINTS_{suffix}"]) for suffix in joint_sets], 1)
        weights = torch.cat([self._read_floats(attributes[f"WEIGHTS_{suffix}"]) for suffix in joint_sets], 1)
        blended = F.embedding_bag(joints, matrices.flatten(1), per_sample_weights=F.normalize(weights, p=1), mode="sum")
        return transform_points(vertices, blended.view(-1, 4, 4))

    def _read_faces(self, primitive: dict[str, Any], vertex_count: int) -> Int[Tensor, "f 3"]:
        if "indices" in primitive:
            indices = self._read_integers(primitive["indices"])[:, 0]
        else:
            indices = torch.arange(vertex_count)
        if (mode := primitive.get("mode", _MODE_TRIANGLES)) == _MODE_TRIANGLES:
            return indices.view(-1, 3)
        faces = indices.unfold(0, 3, 1).clone()
        if mode == _MODE_TRIANGLE_FAN:
            faces[:, 0] = indices[0]
        else:
            # Every second triangle of a strip has the opposite winding.
            faces[1::2] = faces[1::2].flip(1)
        return faces

    def _apply_material(self, mesh: Mesh, primitive: dict[str, Any]) -> Scan:
        """Combine `mesh` with the primitive's vertex colors, base color texture and alpha cutoff."""
        attributes = primitive["attributes"]
        material = self.json["materials"][primitive["material"]] if "material" in primitive else {}
        texture_info, rgba = get_base_color(material)
        vertex_count = len(mesh.vertices)
        factor = torch.tensor(rgba).float()
        linear_rgb = factor[:3] * (self._read_floats(attributes["COLOR_0"])[:, :3] if "COLOR_0" in attributes else 1)
        # glTF stores textures in sRGB, but factors and vertex colors in linear RGB.
        colors = linear_rgb_to_rgb(linear_rgb.expand(vertex_count, 3).T[..., None])[..., 0].T.contiguous()
        cutoff = {"MASK": material.get("alphaCutoff", 0.5), "BLEND": 0.5}.get(material.get("alphaMode", ""), 0.0)
        cutoff /= max(float(factor[3]), 1e-3)
        uvs = torch.zeros(vertex_count, 2)
        texture = WHITE.texture
        if texture_info:
            texture = self._load_texture(texture_info["index"])
            uvs = self._read_uvs(attributes, texture_info)
        return Scan(mesh, colors, uvs, torch.zeros_like(mesh.faces[:, 0]), (Material(texture, cutoff),))

    def _load_texture(self, index: int) -> Tensor:
        if index not in self.texture_cache:
            self.texture_cache[index] = read_rgba(io.BytesIO(self.document.read_texture(index)))
        return self.texture_cache[index]

    def _read_uvs(self, attributes: dict[str, int], texture_info: dict[str, Any]) -> Float[Tensor, "v 2"]:
        """Return the texture coordinates with KHR_texture_transform applied."""
        transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
        uv_set = transform.get("texCoord", texture_info.get("texCoord", 0))
        uvs = self._read_floats(attributes[f"TEXCOORD_{uv_set}"])
        angle = transform.get("rotation", 0)
        rotation = torch.tensor([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).float()
        scale = torch.tensor(transform.get("scale", [1, 1]))
        offset = torch.tensor(transform.get("offset", [0, 0]))
        return (uvs * scale) @ rotation + offset
