"""Importing a synthetic subject from a capture, a splat file, a scan and a directory of scans."""

from dataclasses import replace

import numpy as np
import pytest
import roma
import torch
import trimesh

from splatwear import Avatar, SplatwearError, export, import_avatar, import_folder, render
from splatwear.avatar.parts import Part
from splatwear.body.registry import load_body_model
from splatwear.formats.thuman import find_thuman_fit
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.similarity import Similarity
from splatwear.geometry.views import View
from splatwear.people.dressing import built_in_person
from splatwear.reconstruction.appearance.detail import Detail, get_detail
from splatwear.reconstruction.body_fit.constraints import BodyConstraints
from splatwear.reconstruction.subjects import FileSubject
from splatwear.rendering.meshes import MeshRenderer
from tests.fixtures.avatars import COARSE_DETAIL
from tests.fixtures.capture_files import save_colmap
from tests.fixtures.scans import save_ply
from tests.fixtures.thuman_files import save_thuman_fit

SUBJECT_SEED = 2


@pytest.fixture(scope="module")
def subject():
    return built_in_person(SUBJECT_SEED)


def compute_joint_error(avatar, subject):
    """Return the mean distance in meters between the 22 body joints of both skeletons, after centering them."""
    errors = (avatar.joints - load_body_model()(subject.body).joints)[:22]
    return (errors - errors.mean(0)).norm(dim=1).mean()


@pytest.mark.slow
def test_capture_with_unknown_scale_recovers_joints_and_appearance(tmp_path, subject):
    renderer = MeshRenderer(subject.scan)
    vertices = subject.scan.mesh.vertices
    rotation = roma.rotvec_to_rotmat(torch.tensor([torch.pi, 0, 0]))
    capture_from_world = Similarity(rotation, 4.3, torch.tensor([0, 9.0, 0]))
    cameras = [fit_camera_to_points(vertices, 30 * index, (10, -15)[index % 2], 400) for index in range(12)]
    views = [View(capture_from_world.transform_camera(camera), *renderer.render(camera)[:2]) for camera in cameras]
    save_colmap(tmp_path, views)
    avatar = FileSubject(tmp_path, Detail(0.008, 24), height=float(vertices[:, 1].max())).load_avatar()
    assert compute_joint_error(avatar, subject) < 0.03
    held_out_camera = fit_camera_to_points(vertices, 45, 0, 256)
    errors = render(avatar.gaussians, held_out_camera).rgb - renderer.render(held_out_camera).rgb
    assert errors.square().mean() < 10**-2.8


@pytest.mark.slow
def test_rotated_and_scaled_splats_keep_gaussians_and_are_bound_to_mesh(tmp_path, avatars):
    original = avatars(SUBJECT_SEED)
    file_from_world = Similarity(roma.rotvec_to_rotmat(torch.tensor([2.6, 0, 0.3])), 100.0)
    export(replace(original, gaussians=original.gaussians.moved(file_from_world)), tmp_path / "splats.ply")
    avatar = FileSubject(tmp_path / "splats.ply", COARSE_DETAIL).load_avatar()
    # Completion replaces the Gaussians at contacts, and brightens those beside them.
    is_kept = ~avatar.compute_synthesized_mask()[avatar.gaussian_faces]
    kept = avatar.gaussians[is_kept]
    _, original_indices = PointIndex(original.gaussians.scales.log()).query_nearest(kept.scales.log())
    torch.testing.assert_close(kept.scales, original.gaussians.scales[original_indices])
    assert 0.97 * len(original.gaussians) < len(kept) <= len(original.gaussians)
    color_errors, _ = PointIndex(original.gaussians.colors).query_nearest(kept.colors)
    assert (color_errors < 1e-5).float().mean() > 0.9
    assert avatar.height == pytest.approx(original.height, abs=0.03)
    face_centers = avatar.mesh.compute_face_centers()[avatar.gaussian_faces]
    assert (face_centers - avatar.gaussians.means).norm(dim=1).median() < 0.005
    _, nearest = PointIndex(original.gaussians.means).query_nearest(kept.means)
    assert (avatar.gaussian_parts[is_kept] == original.gaussian_parts[nearest]).float().mean() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("has_smplx", [False, True], ids=["anny", "smplx"])
def test_unit_height_thuman_scan_gets_metric_height_from_fit(tmp_path, subject, request, caplog, has_smplx):
    if has_smplx:
        request.getfixturevalue("anny_as_smplx")
    height = float(subject.scan.mesh.vertices[:, 1].max())
    scan_path = tmp_path / "scans/0007/0007.ply"
    scan_path.parent.mkdir(parents=True)
    save_ply(subject.scan.replace_vertices(subject.scan.mesh.vertices / height), scan_path)
    # The two cases also cover both directory layouts of the fits.
    fit_path = tmp_path / ("smplx/0007.pkl" if has_smplx else "THuman2.0_smplx/0007/smplx_param.pkl")
    save_thuman_fit(
        fit_path,
        scale=1 / height,
        translation=(subject.body.translation / height).numpy(),
        betas=subject.body.shape[:10].numpy(),
        body_pose=subject.body.pose[1:22].numpy(),
    )
    assert find_thuman_fit(scan_path) == fit_path
    avatar = FileSubject(scan_path, COARSE_DETAIL).load_avatar()
    assert avatar.height == pytest.approx(height, abs=0.01)
    assert compute_joint_error(avatar, subject) < 0.03
    assert avatar.body.model == ("smplx-male" if has_smplx else "anny")
    assert ("Fitting anny instead" in caplog.text) != has_smplx


def test_import_rejects_label_count_that_differs_from_vertex_count(tmp_path, subject):
    scan_path = save_ply(subject.scan, tmp_path / "a.ply")
    label_count = len(subject.scan.mesh.vertices) - 1
    np.savetxt(tmp_path / "labels.txt", np.full(label_count, int(Part.FACE)))
    with pytest.raises(SplatwearError, match=rf"labels\.txt has {label_count:,} labels"):
        import_avatar(scan_path, labels=tmp_path / "labels.txt")


@pytest.mark.slow
def test_label_file_determines_gaussian_parts(tmp_path, subject):
    scan_path = save_ply(subject.scan, tmp_path / "a.ply")
    vertices = torch.tensor(trimesh.load(scan_path, process=False).vertices)
    labels = torch.where(vertices[:, 0] > 0, Part.SHOES, Part.UPPER_GARMENT)
    labels[vertices[:, 1] > 1.3] = Part.FACE
    np.save(tmp_path / "labels.npy", labels)
    avatar = FileSubject(scan_path, COARSE_DETAIL, labels=tmp_path / "labels.npy").load_avatar()
    x, y, _ = avatar.gaussians.means.unbind(1)
    assert avatar.gaussian_parts[(x > 0.03) & (y < 1.25)].unique().tolist() == [Part.SHOES]


def test_import_folder_continues_after_failure_and_skips_existing_outputs(tmp_path, subject, monkeypatch):
    monkeypatch.setattr("splatwear.pipelines.import_avatar.get_detail", lambda quality: COARSE_DETAIL)
    input_directory = tmp_path / "scans é"
    output_directory = tmp_path / "avatars"
    (input_directory / "day 2").mkdir(parents=True)
    (input_directory / "a.glb").write_bytes(b"corrupted")
    save_ply(subject.scan, input_directory / "day 2/b v1.2.ply")
    first_result = import_folder(input_directory, output_directory)
    second_result = import_folder(input_directory, output_directory)
    assert first_result.written == second_result.skipped == [output_directory / "day 2/b v1.2.avatar"]
    assert first_result.skipped == second_result.written == []
    assert list(first_result.failed) == list(second_result.failed) == [input_directory / "a.glb"]
    assert (output_directory / "day 2/b v1.2.fit.png").is_file()
    assert Avatar.load(first_result.written[0]).report["fit_confidence"] > 0.8
    # An interruption between the two writes leaves a preview without an avatar.
    first_result.written[0].unlink()
    assert import_folder(input_directory, output_directory).written == first_result.written


def test_import_does_not_replace_unrelated_preview_file(tmp_path):
    (tmp_path / "a.ply").write_bytes(b"never read")
    (tmp_path / "a.fit.png").write_bytes(b"a photo")
    with pytest.raises(SplatwearError, match=r"a\.fit\.png already exists.*--overwrite"):
        import_avatar(tmp_path / "a.ply", parser="none", out=tmp_path / "a.avatar")
    assert (tmp_path / "a.fit.png").read_bytes() == b"a photo"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"waist": 0.8}, "waist must be in .* centimeters"), ({"sex": "m"}, "sex must be"), ({"quality": "x"}, "quality")],
)
@pytest.mark.parametrize("import_function", [import_avatar, import_folder])
def test_import_rejects_invalid_option(tmp_path, import_function, options, message):
    (tmp_path / "a.glb").write_bytes(b"never read")
    with pytest.raises(SplatwearError, match=message):
        import_function(tmp_path, out=tmp_path / "out", **options)


def test_cache_key_depends_on_quality_sex_and_measurements(tmp_path):
    (path := tmp_path / "a.ply").write_bytes(b"never read")
    constraints = [{}, {"sex": "male"}, {"chest": 90}, {"waist": 90}, {"hips": 90}, {"inseam": 90}, {"inseam": 91}]
    subjects = [FileSubject(path, parser="none", constraints=BodyConstraints(**options)) for options in constraints]
    subjects += [FileSubject(path, get_detail(quality), parser="none") for quality in ("draft", "standard", "high")]
    assert len({subject.key for subject in subjects}) == len(subjects)
