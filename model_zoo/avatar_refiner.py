"""Refine a composed avatar's renders, and fit its Gaussians to them (AvatarMix, Sec. 3.3)."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from splatwear.avatar.avatar import Attribution, Avatar
from splatwear.avatar.parts import HEAD, is_part_in
from splatwear.editing.full_body import create_full_body_camera, render_full_body
from splatwear.editing.portrait import (
    create_portrait_camera,
    feather_mask,
    list_view_angles,
    render_portraits,
    select_seam_gaussians,
)
from splatwear.geometry.camera import Camera
from splatwear.model_zoo.adapter import Adapter, Variant
from splatwear.model_zoo.inference import InferenceRefiner
from splatwear.model_zoo.loading import RefinerLoader
from splatwear.rendering.color_fit import fit_gaussian_colors
from splatwear.utils.errors import SplatwearError
from splatwear.utils.progress import track_progress

_VIEW_COUNT = 36
_VIEWS_PER_CALL = 6
_FIT_ITERATIONS = 4
_VIEW_MARGIN_PIXELS = 8
# A refiner changes every pixel slightly. Color changes below this fix nothing, and would only erode valid detail.
_MIN_PIXEL_CHANGE = 0.015
# An inpainting SeamFix also blurs a collar's valid corners and trims, by up to this much. Real stains need more.
_MIN_INPAINTED_CHANGE = 0.09


class AvatarRefiner:
    """Applies SeamFix or FullbodyFix to avatars.

    Args:
        weights: For each variant, a name from the zoo, a file, a directory, a run or a Hub repository.
        backbone: A local copy of the backbone that the adapters name.
    """

    def __init__(self, weights: Mapping[Variant, str | Path], backbone: str | None = None) -> None:
        loader = RefinerLoader(backbone)
        self._refiners: dict[Variant, tuple[Adapter, InferenceRefiner]] = {}
        for variant, name in weights.items():
            adapter, _ = self._refiners[variant] = loader.load(name, f"--{variant}", variant)
            if adapter.variant != variant:
                raise SplatwearError(f"{name} is a {adapter.variant} adapter. Pass it to --{adapter.variant}.")

    def get_adapter(self, variant: Variant) -> Adapter:
        """Return the adapter that was loaded for `variant`."""
        return self._refiners[variant][0]

    def select_refiner(self, variant: Variant) -> InferenceRefiner:
        """Return the image refiner of `variant`. It is valid until another variant is selected."""
        adapter, refiner = self._refiners[variant]
        refiner.use(adapter)
        return refiner

    def __call__(self, avatar: Avatar, variant: Variant) -> Avatar:
        """Return `avatar` refined by `variant`. Only the colors of the Gaussians in its region change."""
        adapter, refiner = self.get_adapter(variant), self.select_refiner(variant)
        in_region = select_seam_gaussians(avatar) if variant == "seamfix" else ~is_part_in(avatar.gaussian_parts, *HEAD)
        views = _refine_views(avatar, adapter, refiner)
        # Gaussians outside every view would only slow the fit.
        visible = in_region | _is_in_any_view([camera for camera, _ in views], avatar)
        colors = fit_gaussian_colors(avatar.gaussians[visible], views, in_region[visible], _FIT_ITERATIONS).colors
        if refiner.inpaints and variant == "seamfix":
            original = avatar.gaussians.colors[visible]
            change = (colors - original).abs().amax(1, keepdim=True)
            colors = original.lerp(colors, (change / _MIN_INPAINTED_CHANGE - 1).clamp(0, 1))
        gaussians = replace(avatar.gaussians, colors=avatar.gaussians.colors.index_put((visible,), colors))
        credits = (
            Attribution(variant, f"{adapter.source}; SHA-256 {adapter.digest}", adapter.licence),
            Attribution(*(adapter.backbone[key] for key in Attribution._fields)),
        )
        return replace(avatar, gaussians=gaussians, credits=tuple(dict.fromkeys(avatar.credits + credits)))


def _refine_views(
    avatar: Avatar, adapter: Adapter, refiner: InferenceRefiner
) -> list[tuple[Camera, Float[Tensor, "3 h w"]]]:
    """Render the adapter's views of `avatar`, and return each camera with its refined image."""
    angles = list_view_angles(_VIEW_COUNT)
    if adapter.variant == "seamfix":
        cameras = [create_portrait_camera(avatar, yaw, pitch, max(adapter.size)) for yaw, pitch in angles]
        portraits = list(render_portraits(avatar, cameras))
        images = torch.stack([portrait.rgb for portrait in portraits])
        weights = torch.stack([feather_mask(portrait.compute_seam_mask()) for portrait in portraits])
    else:
        cameras = [create_full_body_camera(avatar, yaw, pitch, *adapter.size) for yaw, pitch in angles]
        images, weights = torch.stack([rgb for rgb, _ in render_full_body(avatar, cameras)]), torch.ones(())
    changes = torch.cat([refiner(batch) - batch for batch in track_progress(images.split(_VIEWS_PER_CALL), "Refining")])
    refined = images + changes * weights * (changes.abs().amax(1, keepdim=True) / _MIN_PIXEL_CHANGE - 1).clamp(0, 1)
    return list(zip(cameras, refined, strict=True))


def _is_in_any_view(cameras: list[Camera], avatar: Avatar) -> Bool[Tensor, " n"]:
    margin = _VIEW_MARGIN_PIXELS
    wider = [
        camera.cropped(-margin, -margin, camera.width + 2 * margin, camera.height + 2 * margin) for camera in cameras
    ]
    return torch.stack([camera.holds(camera.project(avatar.gaussians.means)) for camera in wider]).any(0)
