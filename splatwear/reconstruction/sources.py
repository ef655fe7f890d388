"""Find input files, and read a mesh, splat file or calibrated capture as a scan with its accompanying data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from jaxtyping import Int
from torch import Tensor

from splatwear.formats.calibrated_images import read_view
from splatwear.formats.calibrations import CalibratedImage, find_calibration, read_calibrated_images
from splatwear.formats.labels import read_labels
from splatwear.formats.scans import SCAN_SUFFIXES, list_scan_files, read_scan
from splatwear.formats.splats import SPLAT_SUFFIXES, contains_splats, read_splats
from splatwear.formats.thuman import ThumanFit, find_thuman_fit, is_body_fit, read_thuman_fit
from splatwear.gaussians.gaussians import Gaussians
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.scan import Scan
from splatwear.geometry.similarity import Similarity
from splatwear.geometry.views import View
from splatwear.reconstruction.alignment.mesh_cleanup import clean_scan, find_main_cluster
from splatwear.reconstruction.alignment.scale import is_normalized
from splatwear.reconstruction.multiview.depth_fusion import fuse_depth_maps
from splatwear.reconstruction.multiview.stereo import reconstruct_surface
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.splats import render
from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_file_exists
from splatwear.utils.progress import get_logger, track_progress

logger = get_logger(__name__)

INPUT_SUFFIXES = (".avatar", *dict.fromkeys(SCAN_SUFFIXES + SPLAT_SUFFIXES))
MAX_VIEWS = 48
_MAX_VIEW_SIZE_PIXELS = 1024
_MIN_VISIBLE_OPACITY = 0.2
_MIN_VISIBLE_GAUSSIANS = 1000


@dataclass(frozen=True, eq=False)
class Source:
    """A person's surface and its accompanying data, all in one arbitrary frame.

    Args:
        scan: The colored mesh.
        parts: The user's `Part` label for each vertex.
        gaussians: Existing Gaussians, which are used instead of fitting new ones.
        views: Photos that new Gaussians are fitted to, instead of renders of the scan.
        fit: THuman2.0's body parameters for the scan. `transform` does not change them.
        is_normalized: Whether the file was scaled to a standard size, so that it has no metric scale.
    """

    scan: Scan
    parts: Int[Tensor, " v"] | None = None
    gaussians: Gaussians | None = None
    views: Sequence[View] = ()
    fit: ThumanFit | None = None
    is_normalized: bool = False

    def transform(self, similarity: Similarity) -> Self:
        """Return a copy with `similarity` applied to the scan, the Gaussians and the cameras."""
        return replace(
            self,
            scan=self.scan.replace_vertices(similarity(self.scan.mesh.vertices)),
            gaussians=None if self.gaussians is None else self.gaussians.moved(similarity),
            views=[view._replace(camera=similarity.transform_camera(view.camera)) for view in self.views],
        )


def read_source(path: Path, frame: int = 0, labels: Path | None = None) -> Source:
    """Read and clean one person, reconstructing a mesh if the input has none.

    Args:
        path: A mesh file, a splat file, or a capture's directory or calibration file.
        frame: The frame index in a capture sequence.
        labels: A file with one `Part` per vertex or Gaussian. A capture cannot have one.
    """
    if calibration := find_calibration(path):
        if labels is not None:
            raise SplatwearError("--labels requires vertices or Gaussians, and a capture has neither. Use --parser.")
        return _read_capture_source(calibration, frame)
    return _read_splat_source(path, labels) if contains_splats(path) else _read_mesh_source(path, labels)


def list_source_files(path: Path, frame: int = 0) -> list[Path]:
    """Return every file that `read_source(path, frame)` reads."""
    if calibration := find_calibration(path):
        # COLMAP stores its calibration in several files beside `cameras`.
        is_colmap = calibration.stem == "cameras"
        colmap_files = sorted(calibration.parent.glob(f"*{calibration.suffix}")) if is_colmap else []
        images = _select_calibrated_images(calibration, frame)
        return [calibration, *colmap_files, *(file for image in images for file in (image.photo, image.mask) if file)]
    check_file_exists(path)
    return [*list_scan_files(path), *filter(None, [find_thuman_fit(path)])]


def find_inputs(directory: Path) -> Iterator[Path]:
    """Yield the meshes, splat files, avatars and captures under `directory`, skipping hidden files and body fits."""
    for path in sorted(directory.iterdir()):
        if path.name.startswith((".", "__MACOSX")) or is_body_fit(path):
            continue
        if path.is_dir():
            yield from [path] if find_calibration(path) else find_inputs(path)
        elif path.suffix.lower() in INPUT_SUFFIXES:
            yield path


def resolve_single_input(path: Path) -> Path:
    """Return `path` if it is a file or a capture, and otherwise the only input under that directory."""
    if not path.is_dir() or find_calibration(path):
        return path
    inputs = list(find_inputs(path))
    if len(inputs) != 1:
        raise SplatwearError(
            f"{path} must contain one scan or capture, but contains {len(inputs)}. "
            "Pass the path of one, or import them all to an output directory."
        )
    return inputs[0]


def _select_calibrated_images(calibration: Path, frame: int) -> list[CalibratedImage]:
    """Return the images of `frame`, evenly subsampled to at most `MAX_VIEWS`."""
    check_file_exists(calibration)
    images = read_calibrated_images(calibration, frame)
    if len(images) <= MAX_VIEWS:
        return images
    return [images[index * len(images) // MAX_VIEWS] for index in range(MAX_VIEWS)]


def _read_capture_source(calibration: Path, frame: int) -> Source:
    images = _select_calibrated_images(calibration, frame)
    views = [read_view(image, _MAX_VIEW_SIZE_PIXELS) for image in track_progress(images, "Reading photos")]
    return Source(clean_scan(reconstruct_surface(views)), views=views)


def _read_mesh_source(path: Path, labels: Path | None) -> Source:
    scan = read_scan(path)
    file_vertex_count = scan.origins.source_vertex_count if scan.origins else len(scan.mesh.vertices)
    file_parts = None if labels is None else read_labels(labels, file_vertex_count)
    is_file_normalized = is_normalized(scan.mesh.vertices)
    scan = clean_scan(scan)
    parts = file_parts[scan.origins.indices] if file_parts is not None and scan.origins else None
    fit_path = find_thuman_fit(path)
    return Source(scan, parts, fit=read_thuman_fit(fit_path) if fit_path else None, is_normalized=is_file_normalized)


def _read_splat_source(path: Path, labels: Path | None) -> Source:
    """Remove floaters from the Gaussians at `path`, and fuse their rendered depth maps into a mesh."""
    gaussians = read_splats(path)
    gaussian_parts = None if labels is None else read_labels(labels, len(gaussians))
    is_file_normalized = is_normalized(gaussians.means)
    visible_points = gaussians.means[gaussians.opacities > _MIN_VISIBLE_OPACITY]
    if len(visible_points) < _MIN_VISIBLE_GAUSSIANS:
        raise SplatwearError(
            f"A person requires at least {_MIN_VISIBLE_GAUSSIANS} Gaussians with opacity above "
            f"{_MIN_VISIBLE_OPACITY}, got {len(visible_points)}."
        )
    person_points = visible_points[find_main_cluster(visible_points)]
    extent = (person_points.amax(0) - person_points.amin(0)).max()
    is_kept = PointIndex(person_points).query_nearest(gaussians.means)[0] < 0.06 * extent
    if not is_kept.all():
        logger.info(f"Removed {int((~is_kept).sum()):,} Gaussians that are far from the person.")
    gaussians = gaussians[is_kept]

    # Rasterizers clip at near and far planes, so the person is rendered at about metric scale.
    normalization = Similarity(scale=1.7 / float(extent))
    normalized = gaussians.moved(normalization).to(get_render_device())
    scan = clean_scan(fuse_depth_maps(lambda camera: render(normalized, camera), normalization(person_points)))
    scan = scan.replace_vertices(normalization.invert()(scan.mesh.vertices))
    if gaussian_parts is None:
        return Source(scan, gaussians=gaussians, is_normalized=is_file_normalized)
    nearest_gaussians = PointIndex(gaussians.means).query_nearest(scan.mesh.vertices)[1]
    return Source(scan, gaussian_parts[is_kept][nearest_gaussians], gaussians, is_normalized=is_file_normalized)
