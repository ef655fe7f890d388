"""Dress 3D Gaussian avatars."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splatwear.avatar.animation import Animator
    from splatwear.avatar.avatar import Avatar
    from splatwear.evaluation.runner import evaluate
    from splatwear.garments.garment import Garment
    from splatwear.gaussians.gaussians import Gaussians
    from splatwear.geometry.camera import Camera
    from splatwear.motion.loader import load_motion
    from splatwear.motion.motion import Motion
    from splatwear.pipelines.demo import demo
    from splatwear.pipelines.doctor import doctor
    from splatwear.pipelines.export import export
    from splatwear.pipelines.import_avatar import import_avatar, import_folder
    from splatwear.pipelines.info import describe
    from splatwear.pipelines.mix import mix
    from splatwear.pipelines.pairs import write_pairs
    from splatwear.pipelines.refine import refine_images
    from splatwear.pipelines.render import film, picture, posed
    from splatwear.pipelines.tryon import tryon, tryon_folder
    from splatwear.pipelines.view import view
    from splatwear.pipelines.zoo import export_weights, pull_weights, push_weights
    from splatwear.rendering.splats import render
    from splatwear.training.fitting_room import FittingRoom
    from splatwear.utils.errors import SplatwearError

# The module of each public name. It is imported on first access, so that `splatwear --help` does not load PyTorch.
_MODULE_BY_NAME = {
    "Animator": "avatar.animation",
    "Avatar": "avatar.avatar",
    "Camera": "geometry.camera",
    "FittingRoom": "training.fitting_room",
    "Garment": "garments.garment",
    "Gaussians": "gaussians.gaussians",
    "Motion": "motion.motion",
    "SplatwearError": "utils.errors",
    "demo": "pipelines.demo",
    "describe": "pipelines.info",
    "doctor": "pipelines.doctor",
    "evaluate": "evaluation.runner",
    "export": "pipelines.export",
    "export_weights": "pipelines.zoo",
    "film": "pipelines.render",
    "import_avatar": "pipelines.import_avatar",
    "import_folder": "pipelines.import_avatar",
    "load_motion": "motion.loader",
    "mix": "pipelines.mix",
    "picture": "pipelines.render",
    "posed": "pipelines.render",
    "pull_weights": "pipelines.zoo",
    "push_weights": "pipelines.zoo",
    "refine_images": "pipelines.refine",
    "render": "rendering.splats",
    "tryon": "pipelines.tryon",
    "tryon_folder": "pipelines.tryon",
    "view": "pipelines.view",
    "write_pairs": "pipelines.pairs",
}
__all__ = [
    "Animator",
    "Avatar",
    "Camera",
    "FittingRoom",
    "Garment",
    "Gaussians",
    "Motion",
    "SplatwearError",
    "demo",
    "describe",
    "doctor",
    "evaluate",
    "export",
    "export_weights",
    "film",
    "import_avatar",
    "import_folder",
    "load_motion",
    "mix",
    "picture",
    "posed",
    "pull_weights",
    "push_weights",
    "refine_images",
    "render",
    "tryon",
    "tryon_folder",
    "view",
    "write_pairs",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'splatwear' has no attribute {name!r}")
    return getattr(importlib.import_module(f"splatwear.{_MODULE_BY_NAME[name]}"), name)
