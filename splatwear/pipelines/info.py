"""Summarize an avatar: `splatwear info`."""

from typing import Any

from splatwear.avatar.avatar import AvatarLike, resolve_avatar
from splatwear.avatar.parts import Part
from splatwear.body.skeleton import JOINT_NAMES


def describe(avatar: AvatarLike) -> dict[str, Any]:
    """Return a JSON-serializable summary of an avatar or an avatar file.

    Returns:
        The counts `gaussians`, `vertices` and `faces`; `height_m`; the name of the `body_model`; `parts`, the Gaussian
        count of each part; `joints`, their world positions in meters; the avatar's `report`; and `models`, the name,
        source and license of each model that was used to create it.
    """
    avatar = resolve_avatar(avatar)
    part_counts = avatar.gaussian_parts.bincount(minlength=len(Part)).tolist()
    return {
        "gaussians": len(avatar.gaussians),
        "vertices": len(avatar.mesh.vertices),
        "faces": len(avatar.mesh.faces),
        "height_m": round(avatar.height, 4),
        "body_model": avatar.body.model,
        "parts": {part.name.lower(): part_counts[part] for part in Part},
        "joints": dict(zip(JOINT_NAMES, avatar.joints.double().round(decimals=4).tolist(), strict=True)),
        "report": avatar.report,
        "models": [attribution._asdict() for attribution in avatar.credits],
    }
