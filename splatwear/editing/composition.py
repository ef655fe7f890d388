"""Composing one avatar's head, body shape and skin tone with another's outfit and pose (AvatarMix, Sec. 3.2)."""

from dataclasses import replace

from splatwear.avatar.avatar import Avatar
from splatwear.avatar.parts import CLOTHES, Part, is_part_in
from splatwear.body.registry import load_body_model
from splatwear.body.skeleton import JOINT
from splatwear.editing.gsreshape.settings import DEFAULT, Reshaping
from splatwear.editing.head import extract_body, extract_head, repose_head
from splatwear.editing.hole_filling import fill_holes
from splatwear.editing.neck import blend_neck_seam, lift_hair, remove_collar_penetration
from splatwear.editing.reshape import reshape, transfer_body_shape
from splatwear.editing.skin_tone import ToneSource, transfer_skin_tone
from splatwear.editing.surface_layers import BodySurface

# The head and the body both keep this length of neck, so that no background is visible through the seam.
_NECK_OVERLAP_METERS = 0.005
# The two necks are compared down to this distance below the neck plane.
_NECK_COMPARISON_METERS = 0.02


def compose_avatar(
    user: Avatar,
    model: Avatar,
    tone_source: ToneSource | None = "shared",
    reshaping: Reshaping | None = DEFAULT,
    fill_gaps: bool = True,
    refit: bool = True,
) -> Avatar:
    """Combine the head, body shape and skin tone of `user` with the outfit and pose of `model`.

    Args:
        user: Supplies the identity.
        model: Supplies the outfit, the pose and the world position. It must have the same body model as `user`.
        tone_source: See `transfer_skin_tone`. `None` keeps the skin tone of `model`, as in an ablation.
        reshaping: The `settings` of `reshape`.
        fill_gaps: Whether to fill in skin and cloth that both avatars are missing. The paper leaves that to SeamFix.
        refit: Whether to run GSReshape. Its ablation puts the head of `user` on the body shape of `model`.

    Returns:
        The composed avatar. Its report has the metrics of `reshape`, and `garment_coverage`: the fraction of the
        clothes' area that comes from the scan rather than from hole filling.
    """
    target = transfer_body_shape(user.body, model.body)
    recolored = model if tone_source is None else transfer_skin_tone(user, model, tone_source)
    if refit:
        reshaped = reshape(recolored, target, reshaping)
    else:
        reshaped = replace(recolored, report={"garment_stretch": 1.0})
        head_offset = (model.joints - load_body_model(target.model)(target).joints)[JOINT["head"]]
        target = replace(target, translation=target.translation + head_offset)

    body_surface = BodySurface(reshaped.body)
    user_neck = repose_head(extract_head(user, _NECK_COMPARISON_METERS), target)
    model_neck = extract_head(reshaped, _NECK_COMPARISON_METERS)
    body = blend_neck_seam(extract_body(reshaped), (user_neck, model_neck), body_surface)
    original_head = extract_head(user, _NECK_OVERLAP_METERS)
    head = remove_collar_penetration(repose_head(original_head, target), body, body_surface)
    composed = body.concatenate(lift_hair(head, body, body_surface, (original_head, extract_body(user))))

    scanned_area = _compute_clothes_area(composed)
    if fill_gaps:
        removed_hair = reshaped.gaussians.means[reshaped.gaussian_parts == Part.HAIR]
        composed = fill_holes(composed, body_surface, removed_hair)
    coverage = scanned_area / _compute_clothes_area(composed) if scanned_area else 1.0
    return replace(composed, report={"garment_coverage": coverage, **reshaped.report})


def _compute_clothes_area(avatar: Avatar) -> float:
    return float(avatar.mesh.compute_areas()[is_part_in(avatar.face_parts, *CLOTHES)].sum())
