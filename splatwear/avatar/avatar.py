"""The avatar type that all pipelines use, and its mapping to the tensors of an `.avatar` file."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.avatar.dynamics import Dynamics
from splatwear.avatar.parts import Part
from splatwear.avatar.serialization import AvatarRecord, encode_record, open_record
from splatwear.body.model import BodyParameters
from splatwear.body.skeleton import JOINT_NAMES
from splatwear.gaussians.face_transform import transform_with_faces
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.mesh import Mesh
from splatwear.utils.files import write_bytes


class Attribution(NamedTuple):
    """The name, source and license of a model that was used to create an avatar. The field names are stored keys."""

    name: str
    source: str
    licence: str


@dataclass(frozen=True, eq=False)
class Avatar:
    """A clothed person in one pose: a mesh, Gaussians bound to its faces, and a fitted body.

    Positions are in world coordinates: meters, with Y up and the person facing +Z.

    Args:
        mesh: The clothed surface.
        face_parts: The `Part` of each face.
        weights: The skinning weights of each vertex.
        gaussians: The appearance.
        gaussian_faces: The index of the face that each Gaussian is bound to.
        gaussian_parts: The `Part` of each Gaussian, which separates skin from cloth more finely than `face_parts`.
        body: The shape and pose of the fitted body.
        joints: The posed joint positions of `body`, so that reading them requires no body model.
        credits: The models that were used to create the avatar.
        report: Quality metrics by name, such as `fit_confidence`.
        dynamics: A try-on's pose-dependent offsets. `deformed`, `select_subset` and `concatenate` discard them.
        synthesized_faces: The indices of the faces that were never seen, and that the import completed.
    """

    mesh: Mesh
    face_parts: Int[Tensor, " f"]
    weights: Float[Tensor, "v joints"]
    gaussians: Gaussians
    gaussian_faces: Int[Tensor, " n"]
    gaussian_parts: Int[Tensor, " n"]
    body: BodyParameters
    joints: Float[Tensor, "joints 3"]
    credits: tuple[Attribution, ...] = ()
    report: dict[str, float] = field(default_factory=dict)
    dynamics: Dynamics | None = None
    synthesized_faces: Int[Tensor, " s"] = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))

    def __post_init__(self) -> None:
        vertex_count = len(self.mesh.vertices)
        face_count = len(self.mesh.faces)
        gaussian_count = len(self.gaussians)
        joint_count = len(JOINT_NAMES)
        # Each tensor, its expected shape and, for indices, their exclusive upper bound.
        constraints = {
            "mesh.vertices": (self.mesh.vertices, (vertex_count, 3), None),
            "mesh.faces": (self.mesh.faces, (face_count, 3), vertex_count),
            "face_parts": (self.face_parts, (face_count,), len(Part)),
            "weights": (self.weights, (vertex_count, joint_count), None),
            "gaussian_faces": (self.gaussian_faces, (gaussian_count,), face_count),
            "gaussian_parts": (self.gaussian_parts, (gaussian_count,), len(Part)),
            "synthesized_faces": (self.synthesized_faces, (len(self.synthesized_faces),), face_count),
            "joints": (self.joints, (joint_count, 3), None),
            "body.pose": (self.body.pose, (joint_count, 3), None),
            "body.translation": (self.body.translation, (3,), None),
        }
        for name, (tensor, shape, bound) in constraints.items():
            if tensor.shape != shape:
                raise ValueError(f"Avatar.{name} must have shape {shape}, got {tuple(tensor.shape)}.")
            if bound is not None and not ((tensor >= 0) & (tensor < bound)).all():
                raise ValueError(
                    f"Avatar.{name} must be in [0, {bound - 1}], "
                    f"got values from {tensor.min().item()} to {tensor.max().item()}."
                )
        if self.dynamics is not None:
            self.dynamics.check_shapes(gaussian_count)

    @staticmethod
    def load(path: Path | str) -> Avatar:
        """Read the `.avatar` file at `path`.

        Raises:
            SplatwearError: The file is missing, is damaged or has a newer format version.
        """
        with open_record(Path(path)) as record:
            return _convert_record_to_avatar(record)

    def save(self, path: Path | str, overwrite: bool = False) -> None:
        """Write an `.avatar` file to `path` atomically.

        Raises:
            SplatwearError: `path` exists and `overwrite` is false, or a tensor contains NaN or infinite values.
        """
        path = Path(path)
        write_bytes(path, encode_avatar(self, f"{path} was not written: the avatar's"), overwrite)

    @property
    def height(self) -> float:
        """The vertical extent of the mesh in its current pose, in meters."""
        low, high = self.mesh.vertices[:, 1].aminmax()
        return float(high - low)

    def labels(self) -> Float[Tensor, "n parts"]:
        """Return each Gaussian's part as a one-hot vector, for the `labels` argument of `render`."""
        return F.one_hot(self.gaussian_parts, len(Part)).float()

    def compute_synthesized_mask(self) -> Bool[Tensor, " f"]:
        """Return a mask of `synthesized_faces`. Index it with `gaussian_faces` for a mask of the Gaussians."""
        return torch.zeros_like(self.face_parts, dtype=torch.bool).index_fill(0, self.synthesized_faces, True)

    def deformed(self, vertices: Float[Tensor, "v 3"], body: BodyParameters, joints: Float[Tensor, "joints 3"]) -> Self:
        """Return a copy whose mesh is deformed to fit another body, with the Gaussians transformed by their faces.

        Args:
            vertices: The new positions of the mesh vertices.
            body: The parameters of the new body.
            joints: The posed joint positions of `body`.
        """
        mesh = self.mesh.replace_vertices(vertices)
        gaussians = transform_with_faces(self.gaussians, self.gaussian_faces, self.mesh, mesh)
        return replace(self, mesh=mesh, gaussians=gaussians, body=body, joints=joints, dynamics=None)

    def select_subset(self, faces: Bool[Tensor, " f"], gaussians: Bool[Tensor, " n"]) -> Self:
        """Return the subset in the masks `faces` and `gaussians`, plus any faces that those Gaussians are bound to."""
        faces = faces.index_fill(0, self.gaussian_faces[gaussians], True)
        mesh, vertex_indices = self.mesh.select_faces(faces)
        return replace(
            self,
            mesh=mesh,
            face_parts=self.face_parts[faces],
            weights=self.weights[vertex_indices],
            gaussians=self.gaussians[gaussians],
            gaussian_faces=(faces.cumsum(0) - 1)[self.gaussian_faces[gaussians]],
            gaussian_parts=self.gaussian_parts[gaussians],
            dynamics=None,
            synthesized_faces=self.compute_synthesized_mask()[faces].nonzero()[:, 0],
        )

    def concatenate(self, other: Avatar) -> Self:
        """Append the mesh, Gaussians and credits of `other`. The result has this avatar's body and an empty report."""
        return replace(
            self,
            mesh=Mesh.concatenate([self.mesh, other.mesh]),
            face_parts=torch.cat([self.face_parts, other.face_parts]),
            weights=torch.cat([self.weights, other.weights]),
            gaussians=Gaussians.join([self.gaussians, other.gaussians]),
            gaussian_faces=torch.cat([self.gaussian_faces, other.gaussian_faces + len(self.mesh.faces)]),
            gaussian_parts=torch.cat([self.gaussian_parts, other.gaussian_parts]),
            credits=tuple(dict.fromkeys(self.credits + other.credits)),
            report={},
            dynamics=None,
            synthesized_faces=torch.cat([self.synthesized_faces, other.synthesized_faces + len(self.mesh.faces)]),
        )


AvatarLike = Avatar | Path | str


def resolve_avatar(avatar: AvatarLike) -> Avatar:
    """Return `avatar` if it is an `Avatar`, and otherwise load the `.avatar` file at that path."""
    return avatar if isinstance(avatar, Avatar) else Avatar.load(avatar)


def encode_avatar(avatar: Avatar, error_prefix: str) -> bytes:
    """Return the contents of the `.avatar` file for `avatar`. `error_prefix` is as in `encode_record`."""
    weight_indices = avatar.weights.nonzero()
    tensors = {
        "mesh.vertices": avatar.mesh.vertices,
        "mesh.faces": avatar.mesh.faces.int(),
        "mesh.parts": avatar.face_parts.byte(),
        "weights.vertices": weight_indices[:, 0].int(),
        "weights.joints": weight_indices[:, 1].byte(),
        "weights.values": avatar.weights[avatar.weights != 0],
        **{f"gaussians.{name}": tensor for name, tensor in avatar.gaussians.tensors().items()},
        "gaussians.faces": avatar.gaussian_faces.int(),
        "gaussians.parts": avatar.gaussian_parts.byte(),
        "body.shape": avatar.body.shape,
        "body.pose": avatar.body.pose,
        "body.translation": avatar.body.translation,
        "body.joints": avatar.joints,
    }
    if avatar.dynamics is not None:
        tensors |= {f"dynamics.{name}": tensor for name, tensor in avatar.dynamics._asdict().items()}
        tensors["dynamics.nodes"] = avatar.dynamics.nodes.int()
    if len(avatar.synthesized_faces):
        tensors["mesh.synthesized"] = avatar.synthesized_faces.int()
    # The lowest version that represents the avatar. Its bytes identify the person in stored try-on weights.
    has_objects = any((parts == Part.OBJECT).any() for parts in (avatar.face_parts, avatar.gaussian_parts))
    header = {
        "version": 2 if has_objects or len(avatar.synthesized_faces) else 1,
        "body_model": avatar.body.model,
        "models": [credit._asdict() for credit in avatar.credits],
        "report": avatar.report,
    }
    return encode_record(AvatarRecord(header, tensors), error_prefix)


def _convert_record_to_avatar(record: AvatarRecord) -> Avatar:
    header, tensors = record
    weights = torch.zeros(len(tensors["mesh.vertices"]), len(JOINT_NAMES))
    weights[tensors["weights.vertices"], tensors["weights.joints"]] = tensors["weights.values"]
    has_dynamics = any(name.startswith("dynamics.") for name in tensors)
    return Avatar(
        mesh=Mesh(tensors["mesh.vertices"], tensors["mesh.faces"]),
        face_parts=tensors["mesh.parts"],
        weights=weights,
        gaussians=Gaussians(*(tensors[f"gaussians.{name}"] for name in Gaussians.__dataclass_fields__)),
        gaussian_faces=tensors["gaussians.faces"],
        gaussian_parts=tensors["gaussians.parts"],
        body=BodyParameters(
            header["body_model"], tensors["body.shape"], tensors["body.pose"], tensors["body.translation"]
        ),
        joints=tensors["body.joints"],
        credits=tuple(Attribution(**credit) for credit in header["models"]),
        report=header.get("report", {}),
        dynamics=Dynamics(*(tensors[f"dynamics.{name}"] for name in Dynamics._fields)) if has_dynamics else None,
        synthesized_faces=tensors.get("mesh.synthesized", torch.zeros(0, dtype=torch.int64)),
    )
