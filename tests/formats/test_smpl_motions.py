"""Reading SMPL motion files."""

import numpy as np
import pytest

from splatwear import SplatwearError
from splatwear.formats.smpl_motions import read_smpl_motion


@pytest.mark.parametrize(
    ("column_counts", "message"),
    [
        ({"poses": 72, "Rh": 3, "Th": 3}, "Rh and Th"),
        ({"global_orient": 3, "body_pose": 63, "left_hand_pose": 6, "right_hand_pose": 6}, "without PCA"),
    ],
    ids=["rotation_about_origin", "pca_hands"],
)
def test_read_smpl_motion_rejects_unsupported_convention(tmp_path, column_counts, message):
    np.savez(tmp_path / "motion.npz", **{key: np.zeros((4, count)) for key, count in column_counts.items()})
    with pytest.raises(SplatwearError, match=message):
        read_smpl_motion(tmp_path / "motion.npz")
