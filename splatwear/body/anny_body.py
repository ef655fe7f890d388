"""The Anny body model, linearized to a space of adult shapes on the common skeleton, and cached on disk."""

import gzip
import tempfile
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from jaxtyping import Float
from safetensors.torch import load_file, save_file
from torch import Tensor

from splatwear.body.model import BodyModel
from splatwear.body.skeleton import JOINT, JOINT_NAMES, SIDES
from splatwear.geometry.mesh import Mesh
from splatwear.utils.cache import compute_cache_key, get_or_build_cached
from splatwear.utils.progress import get_logger

logger = get_logger(__name__)

# Avatar files store coefficients of these directions, so changing any table below requires a new format version.
_MEAN_ADULT = {"age": 0.75, "height": 0.45}
# The change in Anny's phenotypes per unit of each shape coefficient.
_PHENOTYPE_STEPS = {
    "femininity": {"gender": 0.4},
    "age": {"age": 0.08},
    "muscle": {"muscle": 0.25},
    "weight": {"weight": 0.3},
    "height": {"height": 0.08},
    "proportions": {"proportions": 0.3},
    "bust": {"cupsize": 0.3},
    "african": {"african": 0.45},
    "asian": {"asian": 0.45},
}
# One unit of each coefficient sets Anny's local change of that name to 0.5, on both sides if it has a left and a right.
_LOCAL_CHANGES = """
    measure-upperarm-length-incr measure-lowerarm-length-incr measure-upperarm-circ-incr lowerarm-fat-incr
    measure-wrist-circ-incr hand-scale-incr measure-upperleg-height-incr measure-lowerleg-height-incr
    measure-thigh-circ-incr measure-knee-circ-incr measure-calf-circ-incr measure-ankle-circ-incr foot-scale-incr
    measure-hips-circ-incr measure-waist-circ-incr measure-bust-circ-incr measure-underbust-circ-incr
    measure-shoulder-dist-incr measure-napetowaist-dist-incr measure-waisttohip-dist-incr torso-scale-horiz-incr
    torso-scale-depth-incr hip-scale-horiz-incr hip-scale-depth-incr buttocks-volume-incr stomach-pregnant-incr
    measure-neck-circ-incr measure-neck-height-incr neck-scale-depth-incr neck-scale-horiz-incr neck-double-incr
    head-scale-vert-incr head-scale-horiz-incr head-scale-depth-incr head-fat-incr head-age-incr
    forehead-scale-vert-incr cheek-bones-incr cheek-volume-incr chin-height-incr chin-prominent-incr chin-width-incr
    nose-scale-depth-incr nose-scale-horiz-incr nose-scale-vert-incr mouth-scale-horiz-incr
    mouth-lowerlip-volume-incr mouth-upperlip-volume-incr mouth-angles-up eye-scale-incr eye-trans-out ear-scale-incr
""".split()  # noqa: SIM905
_SIZE_STEP_FRACTION = 0.025  # The uniform scaling per unit of the `size` coefficient.
SHAPE_NAMES = (
    *_PHENOTYPE_STEPS,
    *(name.removeprefix("measure-").removesuffix("-incr") for name in _LOCAL_CHANGES),
    "size",
)

# The Anny bone whose head is at each joint. The first table has the joints that exist on both sides.
_PAIRED_JOINT_BONES = {
    "hip": "upperleg01",
    "knee": "lowerleg01",
    "ankle": "foot",
    "foot": "toe3-1",
    "collar": "clavicle",
    "shoulder": "upperarm01",
    "elbow": "lowerarm01",
    "wrist": "wrist",
    "eye": "eye",
    **{
        f"{finger}{bone}": f"finger{finger_number}-{bone}"
        for finger_number, finger in enumerate(("thumb", "index", "middle", "ring", "pinky"), start=1)
        for bone in (1, 2, 3)
    },
}
_JOINT_BONES = {
    "pelvis": "root",
    "spine1": "spine04",
    "spine2": "spine03",
    "spine3": "spine01",
    "neck": "neck01",
    "head": "head",
    "jaw": "head",  # Anny's default rig has no jaw bone, so this joint has no skinning weights.
    **{f"{side}_{joint}": f"{bone}.{side[0].upper()}" for side in SIDES for joint, bone in _PAIRED_JOINT_BONES.items()},
}


@cache
def _load_tensors() -> dict[str, Tensor]:
    """Return the result of `_linearize_anny`, which is cached on disk."""
    key = compute_cache_key(_MEAN_ADULT, _PHENOTYPE_STEPS, _LOCAL_CHANGES, _SIZE_STEP_FRACTION, _JOINT_BONES)
    cache_path = get_or_build_cached(f"bodies/anny-{key}.safetensors", lambda path: save_file(_linearize_anny(), path))
    return load_file(cache_path)


def load_anny() -> BodyModel:
    """Load the Anny body model, whose shape coefficients are named in `SHAPE_NAMES`."""
    tensors = _load_tensors()
    return BodyModel(
        name="anny",
        source="Anny 0.6 (NAVER), on MakeHuman's CC0 assets",
        license="Apache-2.0",
        template=Mesh(tensors["vertices"][0], tensors["faces"]),
        template_joints=tensors["joints"][0],
        shape_names=SHAPE_NAMES,
        shape_directions=tensors["vertices"][1:],
        joint_directions=tensors["joints"][1:],
        weights=tensors["weights"],
    )


def load_anny_uvs() -> Float[Tensor, "f 3 2"]:
    """Return the texture coordinates of each face corner in MakeHuman's layout, with the origin at the top left."""
    return _load_tensors()["uvs"]


def _linearize_anny() -> dict[str, Tensor]:
    """Linearize Anny around the mean adult by central differences.

    Row 0 of `joints` and `vertices` is the mean adult. Each other row is the displacement per unit of one coefficient.
    """
    logger.info("Preparing the Anny body model. This happens once.")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        anny = _build_anny()

        def compute_rest_points(
            phenotype_steps: dict[str, float], local_change: str | None, sign: float
        ) -> Float[Tensor, "points 3"]:
            """Return the joints, followed by the vertices, at `sign` units from the mean adult."""
            phenotypes = _MEAN_ADULT | {
                name: _MEAN_ADULT.get(name, 0.5) + sign * step for name, step in phenotype_steps.items()
            }
            labels = (local_change, f"l-{local_change}", f"r-{local_change}")
            local_changes = {label: sign / 2 for label in anny.local_change_labels if label in labels}
            output = anny(phenotype_kwargs=phenotypes, local_changes_kwargs=local_changes)
            joints = output["rest_bone_heads"][0, [anny.bone_labels.index(_JOINT_BONES[name]) for name in JOINT_NAMES]]
            x, y, z = torch.cat([joints, output["rest_vertices"][0]]).unbind(1)
            return torch.stack([x, z, -y], 1).float()  # In Anny's coordinates, Z is up and the body faces -Y.

        steps: list[tuple[dict[str, float], str | None]] = [(step, None) for step in _PHENOTYPE_STEPS.values()]
        steps += [({}, name) for name in _LOCAL_CHANGES]
        mean = compute_rest_points({}, None, 0)
        directions = [(compute_rest_points(*step, 1) - compute_rest_points(*step, -1)) / 2 for step in steps]
        points = torch.stack([mean, *directions, mean * _SIZE_STEP_FRACTION])
    u, v = anny.texture_coordinates[anny.face_texture_coordinate_indices].float().unbind(2)
    return {
        "joints": points[:, : len(JOINT_NAMES)].contiguous(),
        "vertices": points[:, len(JOINT_NAMES) :].contiguous(),
        "faces": anny.faces.long().contiguous(),
        "weights": _merge_skinning_weights(anny),
        "uvs": torch.stack([u, 1 - v], 2),
    }


def _merge_skinning_weights(anny: Any) -> Float[Tensor, "v joints"]:
    """Add each bone's weights to its own joint or that of its nearest mapped ancestor. Toes go to the foot joint."""
    joint_by_bone = {bone: JOINT[joint] for joint, bone in _JOINT_BONES.items() if joint != "jaw"}
    bone_joints: list[int] = []
    for bone, parent in zip(anny.bone_labels, anny.bone_parents, strict=True):
        bone = f"toe3-1.{bone[-1]}" if bone.startswith("toe") else bone
        bone_joints.append(joint_by_bone[bone] if bone in joint_by_bone else bone_joints[parent])
    joints = torch.tensor(bone_joints)[anny.vertex_bone_indices]
    return torch.zeros(len(joints), len(JOINT_NAMES)).scatter_add(1, joints, anny.vertex_bone_weights.float())


def _build_anny() -> Any:
    """Construct the `anny` package's model, with all phenotypes and local changes."""
    import anny  # It imports Warp, which takes seconds.

    def read_blend_shape(filename: str, vertices_count: int, world_transformation: Any, dtype: torch.dtype) -> Tensor:
        rows = torch.from_numpy(np.array(gzip.decompress(Path(filename).read_bytes()).split(), float).reshape(-1, 4))
        offsets = torch.zeros(vertices_count, 3, dtype=dtype).index_copy(0, rows[:, 0].long(), rows[:, 1:].to(dtype))
        return world_transformation.apply(offsets)

    # Anny parses its thousand blend shape files row by row, which takes over a minute; whole files take seconds.
    # Its own cache of them is large and would never be read again, so it goes to a temporary directory.
    original_cache_path = anny.paths.get_anny_cache_path()
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("anny.models.full_model.load_blend_shape", read_blend_shape),
    ):
        anny.paths.set_anny_cache_path(directory)
        try:
            return anny.Anny(
                local_changes="all", phenotypes="all", skinning_method="lbs", phenotype_blendshapes="original"
            )
        finally:
            anny.paths.set_anny_cache_path(original_cache_path)
