"""Find and read the SMPL-X fits that are distributed with THuman2.0 scans."""

from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.body.model import BodyParameters
from splatwear.body.smplx_body import decode_hand_poses
from splatwear.formats.pickles import read_pickled_arrays
from splatwear.utils.errors import wrap_read_errors

# THuman2.0 fits the male model to every subject, regardless of sex.
FIT_BODY_MODEL = "smplx-male"
_PARAMETER_SIZES = {
    "betas": 10,
    "global_orient": 3,
    "body_pose": 63,
    "jaw_pose": 3,
    "leye_pose": 3,
    "reye_pose": 3,
    "left_hand_pose": 12,
    "right_hand_pose": 12,
    "scale": 1,
    "translation": 3,
}


class ThumanFit(NamedTuple):
    """The parameters of one fit, by name. A body vertex `v` maps to `scale * v + translation` in the scan."""

    values: dict[str, Float[Tensor, " n"]]

    @property
    def meters_per_unit(self) -> float:
        """The length of the scan's unit in meters."""
        return 1 / float(self.values["scale"])

    def to_body_parameters(self) -> BodyParameters:
        """Return the body in the scan's coordinate frame, scaled to meters.

        This requires the SMPL-X model files, which contain the PCA basis of the hand poses.
        """
        values = self.values
        body_poses = [values[name] for name in ("global_orient", "body_pose", "jaw_pose", "leye_pose", "reye_pose")]
        hand_poses = decode_hand_poses("male", values["left_hand_pose"], values["right_hand_pose"])
        pose = torch.cat([*body_poses, hand_poses]).view(-1, 3)
        return BodyParameters(FIT_BODY_MODEL, values["betas"], pose, values["translation"] * self.meters_per_unit)


def find_thuman_fit(scan_path: Path) -> Path | None:
    """Return the SMPL-X fit of the scan at `scan_path`, or None.

    The scan must be named after its directory, as in `0001/0001.obj`. Its fit is either in that directory, or in a
    directory up to two levels above whose name contains "smpl".
    """
    directory = scan_path.absolute().parent
    name = scan_path.stem
    if directory.name != name:
        return None
    fit_directories = [match for parent in directory.parents[:2] for match in sorted(parent.glob("*[Ss][Mm][Pp][Ll]*"))]
    candidates = [directory / "smplx_param.pkl"]
    for fit_directory in fit_directories:
        candidates += [fit_directory / f"{name}.pkl", fit_directory / name / "smplx_param.pkl"]
    # Some projects store SMPL fits next to the SMPL-X ones. Only the latter have hand poses.
    return next((path for path in candidates if path.is_file() and b"left_hand_pose" in path.read_bytes()), None)


def is_body_fit(path: Path) -> bool:
    """Return whether `path` is a directory of fits or the body mesh of a fit, rather than a scan."""
    if path.is_dir():
        return "smpl" in path.name.lower() and any(path.rglob("*.pkl"))
    return path.name in ("mesh_smplx.obj", "mesh_smpl.obj")


def read_thuman_fit(path: Path) -> ThumanFit:
    """Read and validate the pickled fit at `path`."""
    arrays = read_pickled_arrays(path)
    with wrap_read_errors(path):
        values = {key: torch.tensor(arrays[key].astype("f4")).flatten() for key in _PARAMETER_SIZES if key in arrays}
        for key, size in _PARAMETER_SIZES.items():
            if key not in values or len(values[key]) != size or not values[key].isfinite().all():
                raise ValueError(f"a THuman2.0 fit must have {size} finite values in {key}")
        if values["scale"] <= 0:
            raise ValueError(f"scale must be positive, got {float(values['scale']):g}")
    return ThumanFit(values)
