"""Write an avatar as a textured, skinned and optionally animated glTF 2.0 binary (GLB) file."""

import json
import struct
from typing import Any

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.body.pose_transfer import compute_bone_offsets, compute_rest_joints
from splatwear.body.skeleton import JOINT_NAMES, PARENTS
from splatwear.formats.images import encode_png
from splatwear.geometry.skinning import pose_skeleton
from splatwear.rendering.textures import bake_texture

_COMPONENT_TYPES = {torch.uint8: 5121, torch.int32: 5125, torch.float32: 5126}
_ACCESSOR_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
# glTF's buffer view targets for vertex attributes and for indices.
_ARRAY_BUFFER = 34962
_ELEMENT_ARRAY_BUFFER = 34963
# The number of joint influences per vertex that game engines support.
_MAX_JOINTS_PER_VERTEX = 4

# Axis-angle poses, translations in meters, and frames per second.
AnimationFrames = tuple[Float[Tensor, "frames joints 3"], Float[Tensor, "frames 3"], float]


class _BufferBuilder:
    """Accumulates the binary chunk of a GLB file, with its buffer views and accessors."""

    def __init__(self) -> None:
        self.content = bytearray()
        self.views: list[dict[str, Any]] = []
        self.accessors: list[dict[str, Any]] = []

    def add_view(self, content: bytes, **view_fields: int) -> int:
        """Append `content`, padded to a multiple of 4 bytes, and return the index of its buffer view."""
        self.views.append({"buffer": 0, "byteOffset": len(self.content), "byteLength": len(content), **view_fields})
        self.content += content + bytes(-len(content) % 4)
        return len(self.views) - 1

    def add_accessor(self, values: Tensor, with_bounds: bool = False, **view_fields: int) -> int:
        """Append `values` and return the index of their accessor. `with_bounds` adds the `min` and `max` fields."""
        rows = values.reshape(len(values), -1)
        accessor: dict[str, Any] = {
            "bufferView": self.add_view(rows.numpy().tobytes(), **view_fields),
            "count": len(rows),
            "componentType": _COMPONENT_TYPES[rows.dtype],
            "type": _ACCESSOR_TYPES[rows.shape[1]],
        }
        if with_bounds:
            accessor |= {"min": rows.amin(0).tolist(), "max": rows.amax(0).tolist()}
        self.accessors.append(accessor)
        return len(self.accessors) - 1


def encode_glb(avatar: Avatar, frames: AnimationFrames | None = None) -> bytes:
    """Serialize an avatar's mesh and skeleton as a GLB file, with a texture that is baked from its Gaussians.

    The avatar's current pose is the bind pose, so a reader that ignores the skin still shows the avatar correctly.

    Args:
        avatar: The avatar to export.
        frames: An animation to include, or None for a static file.
    """
    buffer = _BufferBuilder()
    body = avatar.body
    rest_joints = compute_rest_joints(body)
    scan = bake_texture(avatar.mesh, avatar.gaussians, avatar.gaussian_faces)
    assert scan.origins is not None
    normals = avatar.mesh.compute_vertex_normals()[scan.origins.indices]
    # glTF requires unit normals, even at degenerate vertices.
    normals[normals.norm(dim=1) < 0.5] = torch.tensor([0.0, 1.0, 0.0])
    weights, joints = _select_largest_weights(avatar.weights[scan.origins.indices])
    attributes = {
        "POSITION": buffer.add_accessor(scan.mesh.vertices, with_bounds=True, target=_ARRAY_BUFFER),
        "NORMAL": buffer.add_accessor(normals, target=_ARRAY_BUFFER),
        "TEXCOORD_0": buffer.add_accessor(scan.uvs, target=_ARRAY_BUFFER),
        "JOINTS_0": buffer.add_accessor(joints.byte(), target=_ARRAY_BUFFER),
        "WEIGHTS_0": buffer.add_accessor(weights, target=_ARRAY_BUFFER),
    }
    indices = buffer.add_accessor(scan.mesh.faces.flatten().int(), target=_ELEMENT_ARRAY_BUFFER)
    image_view = buffer.add_view(encode_png(scan.materials[0].texture[..., :3].permute(2, 0, 1) / 255))

    offsets = compute_bone_offsets(rest_joints)
    offsets[0] += body.translation
    rotations = roma.rotvec_to_unitquat(body.pose)
    nodes: list[dict[str, Any]] = []
    for name, parent, offset, rotation in zip(JOINT_NAMES, PARENTS, offsets, rotations, strict=True):
        if parent >= 0:
            nodes[parent].setdefault("children", []).append(len(nodes))
        nodes.append({"name": name, "translation": offset.tolist(), "rotation": rotation.tolist()})
    joint_from_world = pose_skeleton(rest_joints, PARENTS, body.pose)
    joint_from_world[:, :3, 3] += body.translation
    joint_from_world[:, :3] = joint_from_world.inverse()[:, :3]
    joint_from_world[:, :3, 3] -= rest_joints
    inverse_bind_matrices = buffer.add_accessor(joint_from_world.mT)

    metallic_roughness = {"baseColorTexture": {"index": 0}, "metallicFactor": 0.0, "roughnessFactor": 0.9}
    document = {
        "asset": {
            "version": "2.0",
            "generator": "Splatwear",
            "extras": {"models": [credit._asdict() for credit in avatar.credits]},
        },
        "scene": 0,
        "scenes": [{"nodes": [0, len(nodes)]}],
        "nodes": [*nodes, {"name": "avatar", "mesh": 0, "skin": 0}],
        "meshes": [{"name": "avatar", "primitives": [{"attributes": attributes, "indices": indices, "material": 0}]}],
        "skins": [{"joints": list(range(len(nodes))), "inverseBindMatrices": inverse_bind_matrices}],
        "materials": [{"name": "avatar", "pbrMetallicRoughness": metallic_roughness, "doubleSided": True}],
        "textures": [{"source": 0}],
        "images": [{"bufferView": image_view, "mimeType": "image/png"}],
        **({} if frames is None else {"animations": [_add_animation(buffer, rest_joints[0], *frames)]}),
        "accessors": buffer.accessors,
        "bufferViews": buffer.views,
        "buffers": [{"byteLength": len(buffer.content)}],
    }
    return _pack_glb(document, buffer.content)


def _pack_glb(document: dict[str, Any], binary_chunk: bytearray) -> bytes:
    """Concatenate the GLB header, the JSON chunk and the binary chunk."""
    json_chunk = json.dumps(document, separators=(",", ":")).encode()
    json_chunk += b" " * (-len(json_chunk) % 4)
    prefix = struct.pack("<I4s", len(json_chunk), b"JSON") + json_chunk + struct.pack("<I4s", len(binary_chunk), b"BIN")
    return struct.pack("<4sII", b"glTF", 2, 12 + len(prefix) + len(binary_chunk)) + prefix + binary_chunk


def _select_largest_weights(weights: Float[Tensor, "v joints"]) -> tuple[Tensor, Tensor]:
    """Return each vertex's largest weights, renormalized, and their joint indices. Zero weights get joint 0."""
    largest, joints = weights.clamp_min(0).topk(_MAX_JOINTS_PER_VERTEX)
    return F.normalize(largest, p=1), joints * (largest > 0)


def _add_animation(
    buffer: _BufferBuilder,
    rest_root: Float[Tensor, "3"],
    poses: Float[Tensor, "frames joints 3"],
    translations: Float[Tensor, "frames 3"],
    fps: float,
) -> dict[str, Any]:
    """Append the keyframes to `buffer` and return the glTF animation that references them."""
    quaternions = roma.rotvec_to_unitquat(poses)
    # Importers that interpolate each component separately spin a joint whose quaternion changes sign between frames.
    quaternions[1:] *= torch.where((quaternions[1:] * quaternions[:-1]).sum(2, keepdim=True) < 0, -1, 1).cumprod(0)
    tracks = [(0, "translation", rest_root + translations)]
    tracks += [(joint, "rotation", quaternions[:, joint]) for joint in range(len(PARENTS))]
    times = buffer.add_accessor(torch.arange(len(poses)) / fps, with_bounds=True)
    samplers = [{"input": times, "output": buffer.add_accessor(values)} for _, _, values in tracks]
    targets = [{"node": node, "path": path} for node, path, _ in tracks]
    channels = [{"sampler": index, "target": target} for index, target in enumerate(targets)]
    return {"name": "motion", "samplers": samplers, "channels": channels}
