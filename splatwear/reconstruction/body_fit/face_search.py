"""Locate the eyes, nose and mouth of a scan, independently of the hair and of the body's pose.

The face of the body model is registered to every convex point near the head, as if that point were the tip of the
nose. Each registration is scored on its relief and on its colors: even skin, darker eyes and brows, and redder lips.
"""

import math
from functools import cache
from typing import NamedTuple

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from splatwear.body.model import BodyModel, PosedBody
from splatwear.body.regions import compute_region_weights, to_eye_frame
from splatwear.body.skeleton import JOINT
from splatwear.geometry.color import convert_rgb_to_lab
from splatwear.geometry.knn import PointIndex
from splatwear.geometry.sampling import subsample_points
from splatwear.geometry.similarity import Similarity
from splatwear.reconstruction.surface_samples import SurfaceSamples

_TEMPLATE_SPACING_METERS = 0.008
_SEARCH_RADIUS_METERS = 0.27
_NOSE_CANDIDATE_SPACING_METERS = 0.015
_NOSE_CANDIDATE_COUNT = 60
_ROLLS_RADIANS = (-0.6, -0.3, 0.0, 0.3, 0.6)
_PITCHES_RADIANS = (-0.25, 0.0, 0.25)
# For each round: the number of hypotheses that are kept, and the number of registration steps that they then take.
_ROUNDS = ((80, 4), (12, 8))
# The largest rotation of the head relative to the chest.
_MAX_HEAD_ANGLE_RADIANS = math.radians(110)
# Subtracted from a score per squared radian of that rotation.
_ANGLE_PENALTY = 0.03
# The size of adult faces, relative to the template's.
_TYPICAL_SCALE_RANGE = (0.8, 1.1)
# The distance and the difference of normals at which a template vertex counts as half matched.
_INLIER_GAP_METERS = 0.004
_INLIER_NORMAL_DIFFERENCE = 0.45
# Hair, foreheads and hands score less than this, and faces about 0.55.
MIN_FACE_SCORE = 0.37
# Below this standard deviation of Lab lightness, the scan has no texture.
_MIN_LIGHTNESS_STD = 1.5


class FaceTemplate(NamedTuple):
    """The part of a body model's face between the brows and the chin, in the rest pose.

    Args:
        region_indices: All of the model's vertices in that region.
        vertex_indices: An evenly spaced subset of them.
        points: Their positions relative to `nose_tip`, in meters.
        normals: Their unit normals.
        smooth_normals: The normals without the relief of the eyes, the nose and the lips.
        nose_tip: The position of the tip of the nose in the model's template.
        darkness: 1 at the eyes and brows, and 0 on plain skin.
        redness: 1 at the lips, and 0 on plain skin.
        is_plain_skin: The cheeks and the nose.
    """

    region_indices: Int[Tensor, " m"]
    vertex_indices: Int[Tensor, " n"]
    points: Float[Tensor, "n 3"]
    normals: Float[Tensor, "n 3"]
    smooth_normals: Float[Tensor, "n 3"]
    nose_tip: Float[Tensor, "3"]
    darkness: Float[Tensor, " n"]
    redness: Float[Tensor, " n"]
    is_plain_skin: Bool[Tensor, " n"]


class FaceMatch(NamedTuple):
    """A located face.

    Args:
        transform: From the body model's template to the scan. Its scale is the face's relative size.
        score: See `FaceMatcher.score_faces`.
        skin_colors: The RGB colors of the scan at the cheeks and the nose.
    """

    transform: Similarity
    score: float
    skin_colors: Float[Tensor, "n 3"]

    @property
    def is_found(self) -> bool:
        """Whether the scan has a face there. Otherwise, `transform` is only that of the body's current head."""
        return self.score >= MIN_FACE_SCORE


@cache
def get_face_template(model: BodyModel) -> FaceTemplate:
    """Return the cached face template of `model`."""
    neutral = model(model.create_neutral_parameters())
    offsets = to_eye_frame(neutral, neutral.mesh.vertices)
    normals = neutral.mesh.compute_vertex_normals()
    x, y, z = offsets.unbind(1)
    is_in_oval = (x / 0.056).square() + ((y + 0.035) / 0.075).square() < 1
    is_near_eyes = (x.abs() < 0.05) & (y.abs() < 0.028)
    is_head = model.exterior_mask & (compute_region_weights(model.weights).head > 0.9)
    region = (is_head & (is_in_oval | is_near_eyes) & (z > -0.015) & (normals[:, 2] > 0)).nonzero()[:, 0]
    nose_tip = neutral.mesh.vertices[region[z[region].argmax()]] * torch.tensor([0.0, 1.0, 1.0])
    indices = region[subsample_points(offsets[region], _TEMPLATE_SPACING_METERS)]

    def compute_blob(center_x: float, center_y: float, radius_x: float, radius_y: float) -> Float[Tensor, " n"]:
        squared = ((x[indices].abs() - center_x) / radius_x).square() + ((y[indices] - center_y) / radius_y).square()
        return (-squared).exp()

    darkness = compute_blob(0.031, 0.001, 0.016, 0.008) + 0.7 * compute_blob(0.032, 0.019, 0.02, 0.006)
    redness = compute_blob(0.0, -0.073, 0.022, 0.009)
    is_plain_skin = (y[indices] < -0.015) & (y[indices] > -0.045)
    points = neutral.mesh.vertices[indices] - nose_tip
    linear_basis = F.pad(points[:, :2], (0, 1), value=1.0)
    smooth_normals = linear_basis @ torch.linalg.lstsq(linear_basis, normals[indices]).solution
    return FaceTemplate(
        region, indices, points, normals[indices], smooth_normals, nose_tip, darkness, redness, is_plain_skin
    )


class FaceMatcher:
    """Registers the face of `model` to the `samples` of a scan that are near the head of the coarsely fitted `body`."""

    def __init__(self, model: BodyModel, samples: SurfaceSamples, body: PosedBody) -> None:
        self._template = get_face_template(model)
        self._body = body
        distances = (samples.points - body.joints[JOINT["head"]]).norm(dim=1)
        self._samples = samples.select(distances < max(_SEARCH_RADIUS_METERS, float(distances.kthvalue(200).values)))
        self._index = PointIndex(self._samples.points)
        self._lab = convert_rgb_to_lab(self._samples.colors)
        self._has_texture = bool(self._lab[:, 0].std() > _MIN_LIGHTNESS_STD)

    def find_face(self) -> FaceMatch:
        """Return the registration with the highest score, or the current head if none of them is a face."""
        template = self._template
        rotations, positions = self._enumerate_hypotheses()
        current_head = rotations[-1], positions[-1], 1.0
        scales = torch.ones(len(positions))
        chest_rotation = self._body.posed_from_rest[JOINT["spine3"], :3, :3]

        def rank_hypotheses(stride: int) -> tuple[Float[Tensor, " b"], Int[Tensor, " b"]]:
            points = scales[:, None, None] * template.points @ rotations.mT + positions[:, None]
            scores = self.score_faces(points, rotations, stride)
            angles = roma.rotmat_to_rotvec(chest_rotation.T @ rotations).norm(dim=1)
            penalties = _ANGLE_PENALTY * angles.square() + (angles > _MAX_HEAD_ANGLE_RADIANS)
            penalties += (scales / scales.clamp(*_TYPICAL_SCALE_RANGE)).log().abs()
            return scores, (scores - penalties).argsort(descending=True, stable=True)

        for round_index, (count, step_count) in enumerate(_ROUNDS):
            kept = rank_hypotheses(1 if round_index else 3)[1][:count]
            rotations, positions, scales = rotations[kept], positions[kept], scales[kept]
            for _ in range(step_count):
                rotations, positions, scales = self._take_registration_step(rotations, positions, scales)
        scores, order = rank_hypotheses(1)
        rotation, position, scale = rotations[order[0]], positions[order[0]], float(scales[order[0]])
        if scores[order[0]] < MIN_FACE_SCORE:
            rotation, position, scale = current_head
        skin_points = scale * template.points[template.is_plain_skin] @ rotation.T + position
        skin_colors = self._samples.colors[self._index.query_knn(skin_points, 4)[1].unique()]
        transform = Similarity(rotation, scale, position - scale * rotation @ template.nose_tip)
        return FaceMatch(transform, float(scores[order[0]]), skin_colors)

    def score_faces(
        self, points: Float[Tensor, "b n 3"], rotations: Float[Tensor, "b 3 3"], stride: int = 1
    ) -> Float[Tensor, " b"]:
        """Return how well the scan matches each placement of the template's vertices, at most 1.

        Args:
            points: The positions of the vertices, in meters.
            rotations: The rotation of the head.
            stride: Use only every `stride`-th vertex.
        """
        template = self._template
        points, normals = points[:, ::stride], template.normals[::stride]
        distances, nearest = self._query_nearest(points)
        scan_normals = self._samples.normals[nearest]
        gaps = ((self._samples.points[nearest] - points) * scan_normals).sum(2).abs()
        gaps = gaps.maximum(distances - self._samples.spacings[nearest])
        errors = (gaps / _INLIER_GAP_METERS).square()
        scan_normals = scan_normals @ rotations
        errors += (scan_normals - normals).square().sum(2) / _INLIER_NORMAL_DIFFERENCE**2
        # Any round surface, such as a forehead, is close to the template, but does not correlate with its relief.
        smooth_normals = template.smooth_normals[::stride]
        relief = (normals - smooth_normals).flatten()
        correlations = _correlate((scan_normals - smooth_normals).flatten(1), relief, 0.05)
        relief_scores = ((1 / (1 + errors)).mean(1) + correlations) / 2
        if not self._has_texture:
            return relief_scores
        lab = self._lab[nearest]
        is_plain_skin, redness = template.is_plain_skin[::stride], template.redness[::stride]
        skin = lab[:, is_plain_skin].median(1, keepdim=True).values
        # Beards are dark too, so the eyes are compared only with the upper half of the face.
        is_upper = (template.points[::stride, 1] > -0.005) | is_plain_skin
        # The whites of the eyes are brighter than dark skin, so any difference from the skin counts.
        contrasts = (lab[:, is_upper] - skin).norm(dim=2) + (skin - lab[:, is_upper])[..., 0] / 2
        eye_scores = _correlate(contrasts, template.darkness[::stride][is_upper], 3.0)
        lip_scores = _correlate(lab[..., 1] - 0.5 * lab[..., 2], redness, 1.0)
        deviations = ((lab[:, is_plain_skin] - skin) * torch.tensor([0.5, 1.0, 1.0])).square().sum(2)
        skin_scores = (1 / (1 + deviations / 8.0**2)).mean(1) * (skin[:, 0, 1:].sum(1) / 10).clamp(0, 1)
        return 0.6 * relief_scores + 0.2 * eye_scores + 0.1 * lip_scores + 0.1 * skin_scores

    def _query_nearest(self, points: Float[Tensor, "b n 3"]) -> tuple[Float[Tensor, "b n"], Int[Tensor, "b n"]]:
        distances, nearest = self._index.query_nearest(points.flatten(0, 1))
        return distances.view(points.shape[:2]), nearest.view(points.shape[:2])

    def _enumerate_hypotheses(self) -> tuple[Float[Tensor, "b 3 3"], Float[Tensor, "b 3"]]:
        """Return initial rotations of the template, and the positions of its nose tip. The current head is last."""
        points, normals = self._samples.points, self._samples.normals
        nodes = subsample_points(points, _NOSE_CANDIDATE_SPACING_METERS / 2)
        # About 3 cm around each node.
        neighborhoods = nodes[PointIndex(points[nodes]).query_knn(points[nodes], 64)[1]]
        mean_normals = normals[neighborhoods].mean(1)
        forwards = F.normalize(mean_normals)
        # A nose protrudes from a surface that faces one way, unlike a finger, an ear or a strand of hair.
        heights = ((points[nodes] - points[neighborhoods].mean(1)) * mean_normals).sum(1)
        if self._has_texture:
            heights *= (self._lab[nodes, 1:].sum(1) / 15).clamp(0.3, 1)
        is_peak = heights >= heights[PointIndex(points[nodes]).query_knn(points[nodes], 12)[1]].amax(1)
        candidates = (heights - 1.0 * ~is_peak).argsort(descending=True, stable=True)[:_NOSE_CANDIDATE_COUNT]

        forwards = forwards[candidates]
        up = self._body.posed_from_rest[JOINT["spine3"], :3, 1]
        lefts = F.normalize(torch.linalg.cross(up[None], forwards) + 1e-6)
        frames = torch.stack([lefts, torch.linalg.cross(forwards, lefts), forwards], 2)
        tilts = torch.tensor([(pitch, 0.0, roll) for pitch in _PITCHES_RADIANS for roll in _ROLLS_RADIANS])
        rotations = (frames[:, None] @ roma.rotvec_to_rotmat(tilts)).flatten(0, 1)
        positions = points[nodes[candidates]].repeat_interleave(len(tilts), 0)
        head_rotation = self._body.posed_from_rest[JOINT["head"], :3, :3]
        face_center = self._body.mesh.vertices[self._template.vertex_indices].mean(0)
        nose_tip = face_center - head_rotation @ self._template.points.mean(0)
        return torch.cat([rotations, head_rotation[None]]), torch.cat([positions, nose_tip[None]])

    def _take_registration_step(
        self, rotations: Float[Tensor, "b 3 3"], positions: Float[Tensor, "b 3"], scales: Float[Tensor, " b"]
    ) -> tuple[Float[Tensor, "b 3 3"], Float[Tensor, "b 3"], Float[Tensor, " b"]]:
        """Take one robust point-to-plane step on each hypothesis."""
        offsets = scales[:, None, None] * self._template.points @ rotations.mT
        nearest = self._query_nearest(offsets + positions[:, None])[1]
        normals = F.normalize(self._samples.normals[nearest] + self._template.normals @ rotations.mT, dim=2)
        gaps = ((self._samples.points[nearest] - offsets - positions[:, None]) * normals).sum(2)
        jacobian = torch.cat([torch.linalg.cross(offsets, normals), normals, (offsets * normals).sum(2, True)], 2)
        weighted = jacobian / (1 + (gaps[..., None] / _INLIER_GAP_METERS).square())
        # The damping of the logarithm of the scale is also its prior, because a smaller face fits any surface better.
        damping = torch.tensor([1e-3, 1e-3, 1e-3, 0.5, 0.5, 0.5, 4e-3])
        descent = (weighted * gaps[..., None]).sum(1)
        descent[:, 6] -= damping[6] * scales.log()
        update = torch.linalg.solve(weighted.mT @ jacobian + damping.diag(), descent)
        return roma.rotvec_to_rotmat(update[:, :3]) @ rotations, positions + update[:, 3:6], scales * update[:, 6].exp()


def _correlate(values: Float[Tensor, "b n"], pattern: Float[Tensor, " n"], noise: float) -> Float[Tensor, " b"]:
    """Return the correlation of each row of `values` with `pattern`, attenuated for deviations below `noise`."""
    centered = values - values.mean(1, keepdim=True)
    pattern = (pattern - pattern.mean()) / pattern.std(correction=0)
    return (centered * pattern).mean(1) / (centered.square().mean(1) + noise**2).sqrt()
