"""Reading THuman2.0's pickled SMPL-X fits."""

import os
import pickle

import numpy as np
import pytest
import smplx
import torch

from splatwear import SplatwearError
from splatwear.body.registry import load_body_model
from splatwear.formats.pickles import read_pickled_arrays
from splatwear.formats.thuman import read_thuman_fit
from tests.fixtures.thuman_files import save_thuman_fit


def test_thuman_fit_matches_smplx_package(tmp_path, anny_as_smplx):
    torch.manual_seed(0)
    sizes = {"betas": 10, "global_orient": 3, "body_pose": 63, "left_hand_pose": 12, "right_hand_pose": 12}
    parameters = {name: 0.4 * torch.randn(1, size) for name, size in sizes.items()}
    scale = 0.6
    translation = np.array([0.1, -0.2, 0.3])
    arrays = {name: tensor.numpy() for name, tensor in parameters.items()}
    save_thuman_fit(tmp_path / "fit.pkl", scale, translation, **arrays)
    reference_vertices = smplx.SMPLX(str(anny_as_smplx), num_pca_comps=12)(**parameters).vertices[0].detach()
    scan_vertices = (scale * reference_vertices + torch.tensor(translation)).float()
    fit = read_thuman_fit(tmp_path / "fit.pkl")
    actual = load_body_model("smplx-male")(fit.to_body_parameters()).mesh.vertices
    torch.testing.assert_close(actual, scan_vertices * fit.meters_per_unit, atol=1e-4, rtol=0)


def test_read_pickled_arrays_does_not_execute_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "fit.pkl").write_bytes(pickle.dumps({"scale": DirectoryCreator()}))
    with pytest.raises(SplatwearError, match="mkdir, but only arrays are allowed"):
        read_pickled_arrays(tmp_path / "fit.pkl")
    assert not (tmp_path / "created").exists()
