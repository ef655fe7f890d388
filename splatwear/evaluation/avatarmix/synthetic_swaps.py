"""Swaps of synthetic subjects, whose ground truth is the user generated in the model's outfit and pose."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.labelled_scan import LabelledScan
from splatwear.body.anny_body import SHAPE_NAMES
from splatwear.metrics.shape import ClothedShape
from splatwear.people.dressing import Outfit, Person, dress, random_outfit, random_person, random_pose
from splatwear.reconstruction.appearance.detail import Detail
from splatwear.reconstruction.avatar_builder import build_avatar_from_labelled_scan

# `answer` is the ground truth. These values appear in stored names.
Role = Literal["user", "model", "answer"]

_FIRST_SEED = 700
# Shape parameters at or beyond the ends of the ranges that `random_person` samples from.
_SHAPE_OVERRIDES: dict[str, dict[str, float]] = {
    "usual": {},
    "heavy": {"weight": 2.5, "stomach-pregnant": 0.8, "waist-circ": 1.2, "hips-circ": 1.0, "thigh-circ": 1.0},
    "thin": {"weight": -1.5, "muscle": -1.0, "waist-circ": -0.6},
    "tall": {"height": 1.0, "size": 1.0},
    "short": {"height": -2.3, "size": -1.0},
}
# The body shapes of the user and of the model.
_SHAPE_PAIRS = (("heavy", "thin"), ("thin", "heavy"), ("tall", "short"), ("short", "tall"), ("usual", "usual"))


@dataclass(frozen=True)
class SyntheticSwap:
    """The parameters from which a swap's user, model and ground truth are generated.

    Args:
        name: The two body shapes and the outfit's bottom, such as `heavy on thin, skirt`.
        user: The user's body and appearance.
        user_outfit: The outfit that the user wears before the swap.
        user_pose: The user's pose before the swap, as axis-angle rotations.
        model: The model's body and appearance.
        outfit: The outfit of the model and of the ground truth.
        pose: The pose of the model and of the ground truth, as axis-angle rotations.
    """

    name: str
    user: Person
    user_outfit: Outfit
    user_pose: Float[Tensor, "55 3"]
    model: Person
    outfit: Outfit
    pose: Float[Tensor, "55 3"]

    @classmethod
    def from_index(cls, index: int) -> Self:
        """Return swap `index`. Any 15 consecutive ones have each shape pair in a random outfit, a skirt and a coat."""
        user_seed = _FIRST_SEED + 2 * index
        model_seed = user_seed + 1
        user_shape, model_shape = _SHAPE_PAIRS[index % len(_SHAPE_PAIRS)]
        outfit = random_outfit(model_seed)
        outfit = (outfit, replace(outfit, bottom="skirt"), replace(outfit, bottom="coat", sleeves="long"))[index % 3]
        return cls(
            name=f"{user_shape} on {model_shape}, {outfit.bottom}",
            user=_create_person(user_seed, user_shape),
            user_outfit=random_outfit(user_seed),
            user_pose=random_pose(user_seed),
            model=_create_person(model_seed, model_shape),
            outfit=outfit,
            pose=random_pose(model_seed),
        )

    def build_scan(self, role: Role) -> LabelledScan:
        """Generate the labeled scan of the subject with the given `role`."""
        outfit, pose = (self.user_outfit, self.user_pose) if role == "user" else (self.outfit, self.pose)
        return dress(self.model if role == "model" else self.user, outfit, pose)

    def build_avatars(self, detail: Detail) -> tuple[Avatar, Avatar]:
        """Build the avatars of the user and the model at `detail`, each with its ground-truth body and labels."""
        user, model = self.build_scan("user"), self.build_scan("model")
        return build_avatar_from_labelled_scan(user, detail), build_avatar_from_labelled_scan(model, detail)

    def build_ground_truth(self) -> LabelledScan:
        """Generate the labeled scan of the user in the model's outfit and pose."""
        return self.build_scan("answer")


def _create_person(seed: int, shape_name: str) -> Person:
    person = random_person(seed)
    shape = dict(zip(SHAPE_NAMES, person.shape, strict=True)) | _SHAPE_OVERRIDES[shape_name]
    return replace(person, shape=tuple(shape.values()))


def align_ground_truth(result: Avatar, ground_truth: LabelledScan) -> tuple[ClothedShape, ClothedShape]:
    """Return the shapes of both, with `ground_truth` translated to `result`, which stands where the model stood."""
    offset = result.body.translation - ground_truth.body.translation
    mesh = ground_truth.scan.mesh.replace_vertices(ground_truth.scan.mesh.vertices + offset)
    return (
        ClothedShape(result.mesh, result.face_parts, result.weights, result.joints),
        ClothedShape(mesh, ground_truth.face_parts, ground_truth.weights, result.joints),
    )
