"""Build the templates that AvatarVTON's source and target branches start from (Sec. III-B)."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.avatar import Attribution, Avatar
from splatwear.body.model import BodyParameters
from splatwear.garments.garment import Category
from splatwear.garments.template import GarmentTemplate
from splatwear.utils.cache import get_or_build_cached
from splatwear.vton.frames import Frame
from splatwear.vton.silhouette_template import build_template_from_silhouettes, relabel_skin
from splatwear.vton.templates import (
    build_training_template,
    project_frame_colors,
    replace_template_colors,
    resample_gaussians,
    split_template,
)

_GRAY = 0.5
# Returns the first frames of a set, which show one pose from all sides. It is called only if they are needed.
type RingLoader = Callable[[], Sequence[Frame]]


class TemplateSettings(NamedTuple):
    """How a template's trainable Gaussians are sampled and colored.

    Args:
        spacing: Meters between Gaussians.
        on_pixels: Sample one Gaussian for each pixel of the position maps, instead of evenly over the surface.
        warm_start: Take the colors from the frames or the teacher, instead of gray.
    """

    spacing: float
    on_pixels: bool
    warm_start: bool


class TrainingInputs(NamedTuple):
    """Everything that AvatarVTON's networks are built from.

    Args:
        templates: The template of each branch that is trained, with `source` before `target`.
        retained: The part of the person that the garment leaves unchanged, if the target is trained.
        body: The person's body, in the pose that the result is stored in.
        poses: The flattened articulations of the `source` and the `target` training frames.
        frame_count: The number of the teacher's training frames.
        frame_height: In pixels.
        target_start: Whether the target's colors start `gray`, `projected` from frames, or `exact` from a 3D teacher.
        person_id: Identifies the person's input data, in exported weights.
        subject_id: Identifies the person and the garment, in checkpoints.
    """

    templates: dict[str, GarmentTemplate]
    retained: Avatar | None
    body: BodyParameters
    poses: dict[str, Float[Tensor, "_poses entries"]]
    frame_count: int
    frame_height: int
    target_start: Literal["gray", "projected", "exact"]
    person_id: str
    subject_id: str


def build_source_template(person: Avatar, load_ring: RingLoader, settings: TemplateSettings) -> GarmentTemplate:
    """Resample `person`, who is in the canonical pose, so that all their Gaussians are trainable."""
    template = GarmentTemplate.from_avatar(resample_gaussians(person, settings.spacing, settings.on_pixels)[0])
    if not settings.warm_start:
        return replace_template_colors(template, torch.full((3,), _GRAY))
    return project_frame_colors(template, load_ring(), False)


def build_target_template(
    person: Avatar,
    category: Category,
    teacher_template: GarmentTemplate | None,
    teacher_credits: tuple[Attribution, ...],
    load_ring: RingLoader,
    settings: TemplateSettings,
) -> tuple[GarmentTemplate, Avatar]:
    """Return the target's template, and the part of `person` that the garment leaves unchanged.

    Args:
        person: In the canonical pose.
        teacher_template: The garment of a teacher that works in 3D. Otherwise the shape comes from the silhouettes.
        teacher_credits: Recorded in the retained part, from which they reach the result.
    """
    dressed = teacher_template or build_template_from_silhouettes(person, load_ring(), category, settings.spacing)
    template = build_training_template(dressed, settings.spacing if settings.on_pixels else None)
    if not settings.warm_start:
        template = replace_template_colors(template, torch.full((3,), _GRAY))
    elif teacher_template is None:  # A 3D teacher's garment has its colors already, which frames could only blur.
        template = relabel_skin(project_frame_colors(template, load_ring(), True), person, category)
    garment, retained = split_template(dressed)
    return template, replace(retained, credits=tuple(dict.fromkeys(garment.credits + teacher_credits)))


def load_or_build_source_template(key: str, build: Callable[[], GarmentTemplate]) -> GarmentTemplate:
    """Return the result of `build`, through the cache entry `key`."""
    path = get_or_build_cached(f"templates/{key}.avatar", lambda path: build().avatar.save(path))
    return GarmentTemplate.from_avatar(Avatar.load(path))


def load_or_build_target_template(
    key: str, build: Callable[[], tuple[GarmentTemplate, Avatar]]
) -> tuple[GarmentTemplate, Avatar]:
    """Return the result of `build`, through the cache entry `key`."""

    def write_entry(directory: Path) -> None:
        template, retained = build()
        template.avatar.save(directory / "template.avatar")
        retained.save(directory / "retained.avatar")
        (directory / "trainable_count.json").write_text(json.dumps(template.trainable_count))

    directory = get_or_build_cached(f"templates/{key}", write_entry)
    trainable_count = json.loads((directory / "trainable_count.json").read_bytes())
    template = GarmentTemplate(Avatar.load(directory / "template.avatar"), trainable_count)
    return template, Avatar.load(directory / "retained.avatar")
