"""The SMPL-X body model, loaded from the user's licensed files with the `smplx` package."""

import os
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.model import BodyModel
from splatwear.geometry.mesh import Mesh
from splatwear.utils.errors import SplatwearError

_SHAPE_COEFFICIENT_COUNT = 10


def find_smplx(gender: str) -> Path:
    """Return the path of the model file for `gender` (`neutral`, `female` or `male`) in $SPLATWEAR_SMPLX.

    Raises:
        SplatwearError: The variable is not set, or the file does not exist.
    """
    file_name = f"SMPLX_{gender.upper()}.npz"
    directory = os.environ.get("SPLATWEAR_SMPLX")
    instructions = (
        "It is licensed separately. "
        f"Download it from the SMPL-X site and set SPLATWEAR_SMPLX to the directory that contains {file_name}."
    )
    if not directory:
        raise SplatwearError(f"SMPL-X is not set up. {instructions}")
    if not (path := Path(directory).expanduser() / file_name).is_file():
        raise SplatwearError(f"SMPL-X model not found: {path}. {instructions}")
    return path


def is_smplx_installed(gender: str) -> bool:
    """Return whether `find_smplx` finds the model file for `gender`."""
    try:
        find_smplx(gender)
    except SplatwearError:
        return False
    return True


def load_smplx(name: str, gender: str) -> BodyModel:
    """Load the SMPL-X model for `gender`, with 10 shape coefficients, as a body model called `name`."""
    path = find_smplx(gender)
    try:
        import smplx
    except ImportError as error:
        raise SplatwearError("SMPL-X requires the non-commercial smplx package. Run pip install smplx.") from error

    # The package would load the file with allow_pickle=True. These arrays need no pickle, so they are loaded here.
    required_keys = (
        "v_template f shapedirs posedirs J_regressor kintree_table weights hands_componentsl hands_componentsr "
        "hands_meanl hands_meanr lmk_faces_idx lmk_bary_coords"
    )
    with np.load(path) as file:
        arrays = smplx.utils.Struct(**{key: file[key] for key in required_keys.split()})
    model = smplx.SMPLH(
        str(path), data_struct=arrays, num_betas=_SHAPE_COEFFICIENT_COUNT, use_pca=False, flat_hand_mean=True
    )
    directions = model.shapedirs.permute(2, 0, 1).contiguous()
    return BodyModel(
        name=name,
        source=f"SMPL-X, {gender} (Max Planck Institute for Intelligent Systems)",
        license="SMPL-X license: non-commercial research",
        template=Mesh(model.v_template, model.faces_tensor),
        template_joints=model.J_regressor @ model.v_template,
        shape_names=tuple(f"beta{index}" for index in range(len(directions))),
        shape_directions=directions,
        joint_directions=torch.einsum("jv,svc->sjc", model.J_regressor, directions),
        weights=model.lbs_weights,
        pose_directions=model.posedirs.view(len(model.posedirs), -1, 3),
    )


def decode_hand_poses(gender: str, left: Float[Tensor, " k"], right: Float[Tensor, " k"]) -> Float[Tensor, "90"]:
    """Decode SMPL-X's PCA hand poses into the flattened rotation vectors of the left and right finger joints.

    Args:
        gender: The model whose components are used, as in `find_smplx`.
        left: The left hand's coefficients of the first principal components, relative to the relaxed mean hand.
        right: The same for the right hand.
    """
    with np.load(find_smplx(gender)) as file:
        hands = [
            coefficients.numpy() @ file[f"hands_components{side}"][: len(coefficients)] + file[f"hands_mean{side}"]
            for side, coefficients in (("l", left), ("r", right))
        ]
    return torch.from_numpy(np.concatenate(hands)).float()
