"""A z-buffer renderer for scans, with textures and alpha masks. It requires no OpenGL and is not differentiable."""

from typing import NamedTuple

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from splatwear.geometry.camera import Camera
from splatwear.geometry.mesh import SurfacePoints
from splatwear.geometry.scan import Scan
from splatwear.rendering.splats import Color, Render
from splatwear.utils.numba_threads import compile_parallel, sync_thread_count

_NEAR_PLANE_METERS = 0.01


class _ScanArrays(NamedTuple):
    """A scan's faces and appearance as NumPy arrays for Numba, with all textures concatenated in `texels`."""

    faces: Int[np.ndarray, "f 3"]
    vertex_colors: Float[np.ndarray, "v 3"]
    uvs: Float[np.ndarray, "v 2"]
    face_materials: Int[np.ndarray, " f"]
    texels: UInt8[np.ndarray, "texels 4"]
    layouts: Int[np.ndarray, "materials 3"]  # Each texture's offset in `texels`, height and width.
    alpha_cutoffs: Float[np.ndarray, " materials"]


class RayHits(NamedTuple):
    """The nearest surface point along each pixel's ray.

    Args:
        covered: A mask of the pixels whose ray hits the mesh.
        points: The surface point of each covered pixel, in row-major order.
        depths: The depth of each of `points` along the camera's axis, in meters.
    """

    covered: Bool[Tensor, "h w"]
    points: SurfacePoints
    depths: Float[Tensor, " n"]


class MeshRenderer:
    """Renders `scan` on the CPU, unlit and two-sided. Faces with a vertex at a depth below 1 cm are culled."""

    def __init__(self, scan: Scan) -> None:
        self.mesh = scan.mesh
        sizes = np.array([material.texture.shape[:2] for material in scan.materials])
        self._arrays = _ScanArrays(
            scan.mesh.faces.contiguous().numpy(),
            scan.vertex_colors.contiguous().numpy(),
            scan.uvs.contiguous().numpy(),
            scan.face_materials.contiguous().numpy(),
            np.concatenate([material.texture.reshape(-1, 4).numpy() for material in scan.materials]),
            np.column_stack([sizes.prod(1).cumsum() - sizes.prod(1), sizes]),
            np.array([material.alpha_cutoff for material in scan.materials], np.float32),
        )

    def sample_colors(self, points: SurfacePoints) -> tuple[Float[Tensor, "n 3"], Bool[Tensor, " n"]]:
        """Return the RGB color in [0, 1] at each of `points`, and whether it passes its material's alpha test."""
        faces, barycentric = points.faces.contiguous().numpy(), points.barycentric.contiguous().numpy()
        colors, is_opaque = _shade_points(self._arrays, faces, barycentric)
        return torch.from_numpy(colors), torch.from_numpy(is_opaque)

    def trace_rays(self, camera: Camera) -> RayHits:
        """Find the nearest surface point that passes the alpha test, for each pixel center of `camera`."""
        projected = camera.project(self.mesh.vertices).numpy()
        buffers = _rasterize_faces(projected, self._arrays, camera.width, camera.height, sync_thread_count())
        is_covered = buffers[0] >= 0
        pixels = np.flatnonzero(is_covered)
        faces, barycentric, depths = (
            torch.from_numpy(buffer.reshape(-1, *buffer.shape[2:]).take(pixels, 0)) for buffer in buffers
        )
        return RayHits(torch.from_numpy(is_covered), SurfacePoints(faces.long(), barycentric), depths)

    def render(
        self,
        camera: Camera,
        background: Color | None = None,
        labels: Float[Tensor, "f classes"] | None = None,
        supersampling: int = 2,
    ) -> Render:
        """Render the same channels as `splatwear.render` does for Gaussians.

        Args:
            camera: The viewpoint and image size.
            background: The RGB color behind the scan, in [0, 1]. The default is black.
            labels: Per-face values to render into the label channels.
            supersampling: The number of samples per pixel along each axis.
        """
        hits = self.trace_rays(camera.resized(camera.width * supersampling, camera.height * supersampling))
        channels = [self.sample_colors(hits.points)[0], hits.depths[:, None]]
        if labels is not None:
            channels.append(labels[hits.points.faces].float())
        samples = F.pad(torch.cat(channels, 1), (0, 1), value=1.0) / supersampling**2
        rows, columns = hits.covered.nonzero().div(supersampling, rounding_mode="floor").T
        sums = samples.new_zeros(samples.shape[1], camera.height * camera.width)
        sums = sums.index_add_(1, rows * camera.width + columns, samples.T).view(-1, camera.height, camera.width)
        return Render.from_sums(sums[:-1], sums[-1:], background)

    def render_bytes(self, camera: Camera) -> tuple[UInt8[np.ndarray, "h w 4"], Float[np.ndarray, "h w"]]:
        """Return 8-bit RGBA and the depth in meters at each pixel center of `camera`, faster than `render` does.

        An empty pixel is zero, and has an infinite depth.
        """
        projected = camera.project(self.mesh.vertices).numpy()
        buffers = _rasterize_faces(projected, self._arrays, camera.width, camera.height, sync_thread_count())
        return _shade_pixels(self._arrays, *buffers[:2]), buffers[2]


@numba.njit(fastmath=True, forceinline=True, error_model="numpy")
def _sample_texture(scan: _ScanArrays, face: int, b0: float, b1: float, b2: float) -> tuple[float, float, float, float]:
    """Return the bilinearly filtered RGBA in [0, 1] of `face` at the barycentric coordinates (`b0`, `b1`, `b2`)."""
    material = scan.face_materials[face]
    uvs, texels = scan.uvs, scan.texels
    offset, height, width = scan.layouts[material, 0], scan.layouts[material, 1], scan.layouts[material, 2]
    i, j, k = scan.faces[face, 0], scan.faces[face, 1], scan.faces[face, 2]
    x = (b0 * uvs[i, 0] + b1 * uvs[j, 0] + b2 * uvs[k, 0]) * width - 0.5
    y = (b0 * uvs[i, 1] + b1 * uvs[j, 1] + b2 * uvs[k, 1]) * height - 0.5
    left, top = int(np.floor(x)), int(np.floor(y))
    r = g = b = a = 0.0
    row, first_column = top % height, left % width
    for row_weight in (1 - (y - top), y - top):
        column = first_column
        for column_weight in (1 - (x - left), x - left):
            weight, index = row_weight * column_weight / 255, np.uint64(offset + row * width + column)
            r, g = r + weight * texels[index, 0], g + weight * texels[index, 1]
            b, a = b + weight * texels[index, 2], a + weight * texels[index, 3]
            column = column + 1 if column + 1 < width else 0
        row = row + 1 if row + 1 < height else 0
    return r, g, b, a


@compile_parallel(fastmath=True, error_model="numpy")
def _shade_points(
    scan: _ScanArrays, faces: Int[np.ndarray, " n"], barycentric: Float[np.ndarray, "n 3"]
) -> tuple[Float[np.ndarray, "n 3"], Bool[np.ndarray, " n"]]:
    """Return each point's texture color times its vertex color, and whether it passes the alpha test."""
    colors = np.zeros((len(faces), 3), np.float32)
    is_opaque = np.empty(len(faces), np.bool_)
    for i in numba.prange(len(faces)):
        rgba = _sample_texture(scan, faces[i], barycentric[i, 0], barycentric[i, 1], barycentric[i, 2])
        is_opaque[i] = rgba[3] >= scan.alpha_cutoffs[scan.face_materials[faces[i]]]
        for corner in range(3):
            vertex = scan.faces[faces[i], corner]
            for channel in range(3):
                colors[i, channel] += rgba[channel] * barycentric[i, corner] * scan.vertex_colors[vertex, channel]
    return colors, is_opaque


@compile_parallel(fastmath=True, error_model="numpy")
def _shade_pixels(
    scan: _ScanArrays, faces: Int[np.ndarray, "h w"], barycentric: Float[np.ndarray, "h w 3"]
) -> UInt8[np.ndarray, "h w 4"]:
    """Return the RGBA image of the `faces` and `barycentric` coordinates from `_rasterize_faces`."""
    height, width = faces.shape
    image = np.zeros((height, width, 4), np.uint8)
    for row in numba.prange(height):
        for column in range(width):
            face = faces[row, column]
            if face < 0:
                continue
            b0, b1, b2 = barycentric[row, column, 0], barycentric[row, column, 1], barycentric[row, column, 2]
            rgba = _sample_texture(scan, face, b0, b1, b2)
            i, j, k = scan.faces[face, 0], scan.faces[face, 1], scan.faces[face, 2]
            tints = scan.vertex_colors
            for channel in range(3):
                tint = b0 * tints[i, channel] + b1 * tints[j, channel] + b2 * tints[k, channel]
                image[row, column, channel] = min(255 * rgba[channel] * tint + 0.5, 255)
            image[row, column, 3] = 255
    return image


@compile_parallel(error_model="numpy")
def _rasterize_faces(
    projected: Float[np.ndarray, "v 3"], scan: _ScanArrays, width: int, height: int, thread_count: int
) -> tuple[Int[np.ndarray, "h w"], Float[np.ndarray, "h w 3"], Float[np.ndarray, "h w"]]:
    """Return each pixel's nearest face (-1 for none), perspective-correct barycentric coordinates and depth.

    `projected` is the result of `Camera.project`. Each thread rasterizes one horizontal band of the image.
    """
    faces = np.full((height, width), -1, np.int32)
    barycentric = np.empty((height, width, 3), np.float32)
    depths = np.full((height, width), np.inf, np.float32)
    for band in numba.prange(thread_count):
        band_top = height * np.int64(band) // thread_count
        band_bottom = height * (np.int64(band) + 1) // thread_count
        for face in range(len(scan.faces)):
            i, j, k = scan.faces[face, 0], scan.faces[face, 1], scan.faces[face, 2]
            # Double precision makes the edge tests exact, so that adjacent faces leave no cracks.
            ay, by, cy = np.float64(projected[i, 1]), np.float64(projected[j, 1]), np.float64(projected[k, 1])
            top, bottom = max(np.ceil(min(ay, by, cy) - 0.5), band_top), min(max(ay, by, cy) + 0.5, band_bottom)
            az, bz, cz = projected[i, 2], projected[j, 2], projected[k, 2]
            if top >= bottom or min(az, bz, cz) < _NEAR_PLANE_METERS:
                continue
            ax, bx, cx = np.float64(projected[i, 0]), np.float64(projected[j, 0]), np.float64(projected[k, 0])
            left, right = max(np.ceil(min(ax, bx, cx) - 0.5), 0), min(max(ax, bx, cx) + 0.5, width)
            area = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)
            if area == 0:
                continue
            alpha_cutoff = scan.alpha_cutoffs[scan.face_materials[face]]
            winding = np.sign(area)
            for row in range(int(top), int(bottom)):
                for column in range(int(left), int(right)):
                    x, y = column + 0.5, row + 0.5
                    b0 = winding * ((bx - x) * (cy - y) - (by - y) * (cx - x))
                    b1 = winding * ((cx - x) * (ay - y) - (cy - y) * (ax - x))
                    b2 = winding * ((ax - x) * (by - y) - (ay - y) * (bx - x))
                    if min(b0, b1, b2) < 0:
                        continue
                    b0, b1, b2 = b0 / az, b1 / bz, b2 / cz
                    total = b0 + b1 + b2
                    b0, b1, b2 = b0 / total, b1 / total, b2 / total
                    depth = abs(area) / total
                    if depth >= depths[row, column]:
                        continue
                    if alpha_cutoff > 0 and _sample_texture(scan, face, b0, b1, b2)[3] < alpha_cutoff:
                        continue
                    faces[row, column], depths[row, column] = face, depth
                    barycentric[row, column, 0], barycentric[row, column, 1], barycentric[row, column, 2] = b0, b1, b2
    return faces, barycentric, depths
