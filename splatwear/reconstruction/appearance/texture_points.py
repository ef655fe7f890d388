"""Dense colored points of a scan, grouped into the Voronoi cells of its samples."""

import math

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.geometry.sampling import sample_mesh_surface
from splatwear.reconstruction.surface_samples import SurfaceSamples
from splatwear.rendering.meshes import MeshRenderer
from splatwear.rendering.projection import f32
from splatwear.utils.numba_threads import compile_parallel

# The columns of a point: its coordinates in meters in the tangent frame of its sample, its RGB color, and the first two
# components of its unit normal in that frame.
U, V, HEIGHT, RED, GREEN, BLUE, NORMAL_U, NORMAL_V = range(8)

_MAX_GRID_CELLS = 16_000_000
# The weight of an offset along a sample's normal in the distance to it. It separates layers of cloth.
_NORMAL_DISTANCE_WEIGHT = f32(4)


def compute_tangent_frames(normals: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3 3"]:
    """Return rotation matrices whose third columns are `normals`. The first is horizontal where possible."""
    is_level = normals[:, 1:2].abs() > 0.95
    references = torch.where(is_level, torch.tensor([0.0, 0.0, 1.0]), torch.tensor([0.0, 1.0, 0.0]))
    tangents = F.normalize(torch.linalg.cross(references, normals))
    return torch.stack([tangents, torch.linalg.cross(normals, tangents), normals], 2)


def group_surface_points(
    renderer: MeshRenderer,
    samples: SurfaceSamples,
    frames: Float[Tensor, "samples 3 3"],
    is_kept: Bool[Tensor, " samples"],
    resolutions: Float[Tensor, " samples"],
) -> tuple[Float[np.ndarray, "m 8"], Int[np.ndarray, " samples+1"]]:
    """Return points on the opaque surface, sorted by their nearest sample, and the offset of each sample's points.

    Args:
        renderer: Renders the scan, in meters.
        samples: Samples of the whole scan.
        frames: The result of `compute_tangent_frames` for the samples.
        is_kept: The samples whose points are returned.
        resolutions: The distance between the points around each sample, in meters.
    """
    mesh = renderer.mesh
    face_samples = _find_nearest_samples(mesh.compute_face_centers().numpy(), samples)
    # The index -1, for no sample, selects the appended element here and below.
    face_resolutions = torch.cat([resolutions, resolutions.amax(0, keepdim=True)])[face_samples]
    surface_points = sample_mesh_surface(mesh, face_resolutions**-2)
    colors, is_opaque = renderer.sample_colors(surface_points)
    positions = mesh.interpolate_positions(surface_points).numpy()
    nearest = _find_nearest_samples(positions, samples)
    nearest[~(is_opaque.numpy() & np.append(is_kept.numpy(), False)[nearest])] = -1
    normals = surface_points.faces.numpy(), mesh.compute_face_normals().numpy()
    return _sort_points(nearest, positions, colors.numpy(), *normals, samples.points.numpy(), frames.numpy())


def _find_nearest_samples(positions: Float[np.ndarray, "m 3"], samples: SurfaceSamples) -> Int[np.ndarray, " m"]:
    """Return the index of the nearest of `samples` to each of `positions`, or -1 if none is nearby."""
    low, high = samples.points.aminmax(dim=0)
    cell_size = max(float(samples.spacings.max()), math.cbrt(float((high - low).prod()) / _MAX_GRID_CELLS))
    origin = low - 2 * cell_size
    shape = ((high - origin) / cell_size).long() + 3
    x, y, z = ((samples.points - origin) / cell_size).long().T
    cells, order = ((x * shape[1] + y) * shape[2] + z).sort(stable=True)
    offsets = torch.bincount(cells + 1, minlength=int(shape.prod()) + 1).cumsum(0, dtype=torch.int32)
    oriented_points = torch.cat([samples.points, samples.normals], 1)[order]
    grid = origin.numpy(), f32(1 / cell_size), tuple(shape.tolist()), offsets.numpy()
    return _search_grid(positions, oriented_points.numpy(), order.numpy(), *grid)


@compile_parallel(fastmath=True, error_model="numpy")
def _search_grid(
    positions: Float[np.ndarray, "m 3"],
    oriented_points: Float[np.ndarray, "samples 6"],
    sample_indices: Int[np.ndarray, " samples"],
    origin: Float[np.ndarray, "3"],
    cells_per_meter: float,
    shape: tuple[int, int, int],
    offsets: Int[np.ndarray, " cells+1"],
) -> Int[np.ndarray, " m"]:
    """Search the 27 grid cells around each of `positions`. Each cell's `oriented_points` start at its `offsets`."""
    nearest = np.full(len(positions), -1, np.int32)
    for i in numba.prange(len(positions)):
        px, py, pz = positions[i, 0], positions[i, 1], positions[i, 2]
        x = min(max(int((px - origin[0]) * cells_per_meter), 1), shape[0] - 2)
        y = min(max(int((py - origin[1]) * cells_per_meter), 1), shape[1] - 2)
        z = min(max(int((pz - origin[2]) * cells_per_meter), 1), shape[2] - 2)
        best_distance, best = f32(1e30), np.int64(-1)
        for neighbor_x in range(x - 1, x + 2):
            for neighbor_y in range(y - 1, y + 2):
                cell = np.uint64((neighbor_x * shape[1] + neighbor_y) * shape[2] + z - 1)
                for j in range(np.uint64(offsets[cell]), np.uint64(offsets[cell + np.uint64(3)])):
                    dx, dy, dz = px - oriented_points[j, 0], py - oriented_points[j, 1], pz - oriented_points[j, 2]
                    height = dx * oriented_points[j, 3] + dy * oriented_points[j, 4] + dz * oriented_points[j, 5]
                    distance = dx * dx + dy * dy + dz * dz + (_NORMAL_DISTANCE_WEIGHT * height) ** 2
                    if distance < best_distance:
                        best_distance, best = distance, np.int64(j)
        if best >= 0:
            nearest[i] = sample_indices[best]
    return nearest


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _sort_points(
    nearest: Int[np.ndarray, " m"],
    positions: Float[np.ndarray, "m 3"],
    colors: Float[np.ndarray, "m 3"],
    faces: Int[np.ndarray, " m"],
    face_normals: Float[np.ndarray, "f 3"],
    origins: Float[np.ndarray, "samples 3"],
    frames: Float[np.ndarray, "samples 3 3"],
) -> tuple[Float[np.ndarray, "kept 8"], Int[np.ndarray, " samples+1"]]:
    """Group the points by their `nearest` sample with a counting sort, omitting those without one."""
    counts = np.zeros(len(origins) + 1, np.int64)
    for sample in nearest:
        counts[sample + 1] += sample >= 0
    offsets = np.cumsum(counts)
    points = np.empty((offsets[-1], 8), f32)
    write_offsets = offsets.copy()
    for i, sample in enumerate(nearest):
        if sample < 0:
            continue
        row = write_offsets[sample]
        write_offsets[sample] += 1
        normal_u = normal_v = normal_height = f32(0)
        for axis in range(3):
            coordinate = f32(0)
            for k in range(3):
                coordinate += (positions[i, k] - origins[sample, k]) * frames[sample, k, axis]
            points[row, axis], points[row, RED + axis] = coordinate, colors[i, axis]
            component = face_normals[faces[i], axis]
            normal_u += component * frames[sample, axis, U]
            normal_v += component * frames[sample, axis, V]
            normal_height += component * frames[sample, axis, HEIGHT]
        # The winding of faces is unreliable.
        sign = f32(-1) if normal_height < 0 else f32(1)
        points[row, NORMAL_U], points[row, NORMAL_V] = sign * normal_u, sign * normal_v
    return points, offsets
