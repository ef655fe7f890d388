"""The interface between AvatarVTON and a 2D try-on model, and helpers for implementing it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from scipy import ndimage
from torch import Tensor

from splatwear.avatar.avatar import Attribution
from splatwear.garments.foreground_mask import compute_foreground_mask
from splatwear.garments.garment import Garment
from splatwear.garments.template import GarmentTemplate
from splatwear.model_zoo.teachers.conditions import ConditionRenderer
from splatwear.vton.frame_sources import FrameSource
from splatwear.vton.frames import Frame

# The background of a 2D model's input: light gray like a studio backdrop, and distinguishable from a white garment.
BACKGROUND_GRAY = 0.93


@dataclass(frozen=True, eq=False)
class TryOnInputs:
    """The person and the garment of one try-on. Instances compare and hash by identity, so they can be cache keys.

    Args:
        frame_source: The person in the original outfit. Its `person` is the avatar in the canonical pose, and its
            `animator` poses that avatar.
        garment: The new garment. Its `photos` are the front and any back image as RGBA in [0, 1], with the garment's
            mask as alpha. It also has a `category`, a caption, and a `key` that changes with any of these.
        spacing: Distance between the Gaussians of a template for the new garment, in meters.
    """

    frame_source: FrameSource
    garment: Garment
    spacing: float

    @cached_property
    def condition_renderer(self) -> ConditionRenderer:
        """Renders DensePose images and masks of this person for any frame. It is created on first access."""
        return ConditionRenderer(self.frame_source.person, self.garment.category)


class Teacher(ABC):
    """Base class of the try-on models that generate the training frames of AvatarVTON's target branch.

    A subclass implements `compute_key` and `dress_frames`. Select it with `--data.teacher package.module.Class`, which
    also exposes its annotated `__init__` arguments as options, or pass an instance to `splatwear.tryon` as `teacher`.

    One instance may serve several garments. Its frames are cached on disk, so `dress_frames` may never be called. Load
    weights on first use, not in `__init__`.

    Attributes:
        credits: Attributions to add to every avatar that is trained on this teacher's frames.
    """

    credits: tuple[Attribution, ...] = ()

    @abstractmethod
    def compute_key(self, inputs: TryOnInputs) -> object:
        """Return the teacher's part of the cache key of its frames. It should be fast, and should not load the model.

        The person, the garment, the frame size and the source code of the teacher's class are already part of the key.
        Include everything else that affects the result of `dress_frames` or `build_template`: a name for the teacher,
        its settings and the identity of its weights.

        Args:
            inputs: The person and the garment.

        Returns:
            A JSON-serializable value that is the same in every process.
        """

    @abstractmethod
    def dress_frames(self, inputs: TryOnInputs, frames: Sequence[Frame], held_out: bool) -> list[Frame]:
        """Put the garment on the person in each frame. It is called repeatedly, with some of the frames each time.

        For a model that maps RGB to RGB, create its input with `composite_over_background(frame.rgba, BACKGROUND_GRAY)`
        and convert its output with `paste_with_matte`. For an RGBA output, use `paste_into_region`.

        Args:
            inputs: The person and the garment.
            frames: The person in the original outfit, as unbatched CPU tensors. Each has a 3:4 `rgba` image in [0, 1]
                with premultiplied alpha, the inpainting mask as `region`, a pose and a camera.
            held_out: Whether the frames are for validation or evaluation, not training. Each set numbers its frames
                from 0.

        Returns:
            The same frames in the same order, each with a new `rgba` of the same size that is unchanged outside
            `region`.
        """

    def build_template(self, inputs: TryOnInputs) -> GarmentTemplate | None:
        """Return the person in the garment as a 3D template, if the teacher works in 3D.

        It is called several times for the same `inputs`, so cache an expensive result.

        Args:
            inputs: The person, the garment and the spacing of the new Gaussians.

        Returns:
            The template in the canonical pose, whose shape and colors initialize the target branch. With None, the
            default, the shape is carved from the silhouettes in the teacher's frames.
        """
        return None

    def unload_model(self) -> None:
        """Release GPU memory before training starts. By default it does nothing.

        It may be called when nothing is loaded, and `dress_frames` may be called again afterward.
        """
        return None


def paste_into_region(frame: Frame, rgba: Float[Tensor, "4 h w"]) -> Frame:
    """Return `frame` with the pixels inside its `region` replaced by those of `rgba`, which has premultiplied alpha."""
    return frame._replace(rgba=torch.where(frame.region > 0.5, rgba, frame.rgba))


def paste_with_matte(inputs: TryOnInputs, frame: Frame, image: Float[Tensor, "3 h w"]) -> Frame:
    """Estimate a binary alpha for a 2D model's output, and paste the result into the frame's `region`.

    Pixels on the body always count as foreground, so a garment with the background's color has no holes. Connected
    components that do not overlap the original person are removed.

    Args:
        inputs: The person and the garment.
        frame: The frame that the model received.
        image: The model's output: RGB in [0, 1] on `BACKGROUND_GRAY`, at the frame's size.
    """
    foreground = compute_foreground_mask(image, BACKGROUND_GRAY) | inputs.condition_renderer.render_body_mask(frame)
    components = torch.from_numpy(ndimage.label(foreground.numpy())[0])
    foreground &= torch.isin(components, components[frame.rgba[3] > 0.5].unique())
    return paste_into_region(frame, torch.cat([image, torch.ones_like(image[:1])]) * foreground)
