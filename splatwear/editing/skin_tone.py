"""Skin tone transfer by matching color statistics in Lab space (AvatarMix, Eq. 1-2)."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import BODY_SKIN, CLOTHES, Part, is_part_in
from splatwear.body.regions import compute_cheek_mask, compute_region_weights, to_eye_frame
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT, SIDES, get_subtree
from splatwear.editing.color_unmixing import unmix_colors
from splatwear.editing.head import apply_smoothstep
from splatwear.geometry.camera import Camera
from splatwear.geometry.color import convert_lab_to_rgb, convert_rgb_to_lab
from splatwear.rendering.splats import render

ToneSource = Literal["shared", "face"]

_MIN_ZONE_GAUSSIANS = 200  # With fewer, a zone's color statistics are unreliable.
_MAX_CONTRAST_GAIN = 1.5
_FACE_RADIUS_METERS = 0.07
_PALM_ZONE_INDEX = 0
_ColorSamples = tuple[Float[Tensor, "m 3"], Float[Tensor, " m"]]  # Lab colors and their weights.


def compute_lab_statistics(
    lab: Float[Tensor, "n 3"], weights: Float[Tensor, " n"]
) -> tuple[Float[Tensor, "3"], Float[Tensor, "3"]]:
    """Return the mean and standard deviation of `lab`, weighted by the unnormalized `weights` (Eq. 1)."""
    weights = weights / weights.sum()
    mean = weights @ lab
    return mean, (weights @ (lab - mean).square()).sqrt()


def transfer_skin_tone(user: Avatar, model: Avatar, source: ToneSource = "shared") -> Avatar:
    """Recolor the exposed body skin of `model` to the skin tone of `user`. Clothes keep their color.

    Args:
        user: Supplies the skin tone.
        model: The avatar to recolor.
        source: `face` matches the model's body to the user's face, as the paper does. `shared` matches each skin zone
            that is exposed on both avatars, so that palms stay lighter and facial redness does not spread to the body.
    """
    is_skin = is_part_in(model.gaussian_parts, *BODY_SKIN)
    zone_weights = compute_skin_zone_weights(model)
    transforms = _fit_zone_transforms(user, model, zone_weights, source)
    if not transforms:
        return model
    skin = unmix_colors(model.gaussians, is_skin, is_part_in(model.gaussian_parts, *CLOTHES))
    has_skin = skin.fractions > 0
    lab = convert_rgb_to_lab(skin.colors[has_skin])
    zone_lab = torch.stack([transform(lab) for transform in transforms])
    recolored = convert_lab_to_rgb(torch.einsum("nz,znc->nc", zone_weights[has_skin], zone_lab))
    color_changes = skin.fractions[has_skin, None] * (recolored - skin.colors[has_skin])
    colors = model.gaussians.colors.clone()
    colors[has_skin] = (colors[has_skin] + color_changes).clamp(0, 1)
    return replace(model, gaussians=replace(model.gaussians, colors=colors))


def measure_tone_difference(user: Avatar, other: Avatar, source: ToneSource = "shared") -> float | None:
    """Return the CIE76 delta E between the body skin of `other` and the skin of `user` that `source` selects.

    The result is the mean over the skin zones, or `None` if either avatar has no such skin.
    """
    transforms = _fit_zone_transforms(user, other, compute_skin_zone_weights(other), source)
    differences = [float((transform.user_mean - transform.model_mean).norm()) for transform in transforms]
    return sum(differences) / len(differences) if differences else None


class _ToneTransform(NamedTuple):
    """Maps Lab colors of the model's skin to the user's skin tone (Eq. 2)."""

    model_mean: Float[Tensor, "3"]
    gain: Float[Tensor, "3"]
    user_mean: Float[Tensor, "3"]

    @classmethod
    def from_samples(cls, zone_samples: list[tuple[_ColorSamples, _ColorSamples]]) -> Self:
        """Fit the transform to the (user, model) color samples of one or more zones."""
        # A zone has the same total weight for both avatars: the smaller of its two exposed areas.
        areas = [min(float(weights.sum()) for _, weights in pair) for pair in zone_samples]
        (user_mean, user_std), (model_mean, model_std) = (
            compute_lab_statistics(
                torch.cat([lab for lab, _ in samples]),
                torch.cat([weights * area / weights.sum() for (_, weights), area in zip(samples, areas, strict=True)]),
            )
            for samples in zip(*zone_samples, strict=True)
        )
        # Uniformly colored skin has almost no variance, and amplifying its noise would cause blotches.
        gain = ((user_std + 1e-3) / (model_std + 1e-3)).clamp(1 / _MAX_CONTRAST_GAIN, _MAX_CONTRAST_GAIN)
        # Shading multiplies luminance, so the same shadow spans less lightness on darker skin.
        gain[0] = gain[0].clamp_max(_MAX_CONTRAST_GAIN**0.5 * (user_mean[0] + 16) / (model_mean[0] + 16))
        return cls(model_mean, gain, user_mean)

    def __call__(self, lab: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
        mapped = (lab - self.model_mean) * self.gain + self.user_mean
        # A shadow on light skin maps to near black on dark skin. Its chroma must decrease too, or it would look red.
        old_relative_lightness = lab[:, :1] / self.model_mean[0].clamp_min(1)
        new_relative_lightness = mapped[:, :1] / self.user_mean[0].clamp_min(1)
        chroma_scale = ((new_relative_lightness + 0.01) / (old_relative_lightness + 0.01)).clamp(0, 1)
        return torch.cat([mapped[:, :1], mapped[:, 1:] * chroma_scale], 1)


def _fit_zone_transforms(
    user: Avatar, model: Avatar, model_zone_weights: Float[Tensor, "n zones"], source: ToneSource
) -> list[_ToneTransform]:
    """Return one transform for each zone, or an empty list if either avatar has no exposed skin.

    A zone that is covered on either avatar uses the pooled samples of the shared zones other than the palms. If there
    are none, it uses the user's cheeks and all of the model's body skin.
    """
    zone_count = model_zone_weights.shape[1]
    shared_samples = {}
    if source == "shared":
        user_masks, model_masks = (
            is_part_in(avatar.gaussian_parts, *BODY_SKIN)[:, None] & (zone_weights > 0.7)
            for avatar, zone_weights in ((user, compute_skin_zone_weights(user)), (model, model_zone_weights))
        )
        for zone in range(zone_count):
            user_mask, model_mask = user_masks[:, zone], model_masks[:, zone]
            if min(mask.sum() for mask in (user_mask, model_mask)) >= _MIN_ZONE_GAUSSIANS:
                shared_samples[zone] = (_get_inlier_colors(user, user_mask), _get_inlier_colors(model, model_mask))
    fallback_samples = [pair for zone, pair in shared_samples.items() if zone != _PALM_ZONE_INDEX]
    if not fallback_samples:
        user_mask = _select_visible_cheeks(user)
        model_mask = is_part_in(model.gaussian_parts, *BODY_SKIN)
        if not (user_mask.any() and model_mask.any()):
            return []
        fallback_samples = [(_get_inlier_colors(user, user_mask), _get_inlier_colors(model, model_mask))]
    return [
        _ToneTransform.from_samples([shared_samples[zone]] if zone in shared_samples else fallback_samples)
        for zone in range(zone_count)
    ]


def compute_skin_zone_weights(avatar: Avatar) -> Float[Tensor, "n 5"]:
    """Return each Gaussian's weight in the skin zones: palms, rest of the hands, arms, legs and torso."""
    body_model = load_body_model(avatar.body.model)
    regions = compute_region_weights(avatar.weights)
    rotations = body_model(avatar.body).posed_from_rest[:, :3, :3]
    palm_normals = torch.zeros(len(JOINT), 3)
    for side, sign in zip(SIDES, (1, -1), strict=True):
        landmarks = [JOINT[f"{side}_{name}"] for name in ("wrist", "index1", "pinky1")]
        wrist, index_finger, pinky = body_model.template_joints[landmarks]
        rest_normal = F.normalize(-sign * torch.linalg.cross(index_finger - wrist, pinky - wrist), dim=0)
        hand_joints = get_subtree(f"{side}_wrist")
        palm_normals[hand_joints] = rotations[hand_joints] @ rest_normal
    palm_alignment = (avatar.mesh.compute_vertex_normals() * (avatar.weights @ palm_normals)).sum(1)
    palms = regions.hands * apply_smoothstep(0.5 + palm_alignment)
    arms = regions.left_arm + regions.right_arm
    legs = regions.left_leg + regions.right_leg + regions.feet
    torso = regions.torso + regions.neck + regions.head
    vertex_weights = torch.stack([palms, regions.hands - palms, arms, legs, torso], 1)
    return vertex_weights[avatar.mesh.faces].mean(1)[avatar.gaussian_faces]


def _select_visible_cheeks(avatar: Avatar) -> Bool[Tensor, " n"]:
    """Return a mask of the skin between the eyes and any beard, without occluded skin such as the nose's interior."""
    eye_center = avatar.joints[[JOINT["left_eye"], JOINT["right_eye"]]].mean(0)
    near_eyes = (avatar.gaussians.means - eye_center).norm(dim=1) < _FACE_RADIUS_METERS
    yaw = math.degrees(math.atan2(*(eye_center - avatar.joints[JOINT["head"]])[::2]))
    camera = Camera.orbit(eye_center, 2.0, yaw, 0, 96, 2.2 * _FACE_RADIUS_METERS)
    x, y, depth = camera.project(avatar.gaussians.means[near_eyes]).unbind(1)
    is_visible = depth < render(avatar.gaussians[near_eyes], camera).depth[0, y.long(), x.long()] + 0.002
    eye_frame_means = to_eye_frame(load_body_model(avatar.body.model)(avatar.body), avatar.gaussians.means)
    on_cheeks = compute_cheek_mask(eye_frame_means)
    return near_eyes.index_put((near_eyes,), is_visible) & on_cheeks & (avatar.gaussian_parts == Part.FACE)


def _get_inlier_colors(avatar: Avatar, mask: Bool[Tensor, " n"]) -> _ColorSamples:
    """Return the Lab colors in `mask`, without outliers such as stubble and nails, weighted by opacity times area."""
    gaussians = avatar.gaussians[mask]
    lab = convert_rgb_to_lab(gaussians.colors)
    distances = (lab - lab.median(0).values).norm(dim=1)
    is_inlier = distances <= 3 * distances.median()
    weights = gaussians.opacities.clamp_min(1e-6) * gaussians.scales.topk(2).values.prod(1)
    return lab[is_inlier], weights[is_inlier]
