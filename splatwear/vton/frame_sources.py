"""Sources of a person's training frames: renders of one avatar, or of a synthetic subject with moving cloth."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar
from splatwear.avatar.labelled_scan import LabelledScan
from splatwear.body.rig import Rig
from splatwear.geometry.skinning import skin_points, unskin_points
from splatwear.people.cloth_deformation import ClothDeformation
from splatwear.people.dressing import dress
from splatwear.people.outfit import Outfit, random_outfit
from splatwear.people.person import random_person
from splatwear.people.poses import random_pose
from splatwear.reconstruction.subjects import Subject, SyntheticSubject
from splatwear.rendering.cuda import get_render_device
from splatwear.rendering.meshes import MeshRenderer
from splatwear.utils.cache import compute_cache_key
from splatwear.vton.frames import Frame, crop_camera_to_points, render_rgba, sample_pose_and_camera


class FrameSource(ABC):
    """Provides images of one person in one outfit, in many poses and from many directions.

    Attributes:
        name: A display name.
        origin: Identifies only the person's input data, like `Subject.origin`.
        key: A cache key that changes whenever the avatar or the frames would, like `Subject.key`.
        has_cloth_dynamics: Whether the cloth has pose-dependent deformation beyond skinning.
    """

    name: str
    origin: str
    key: str
    has_cloth_dynamics = True

    @abstractmethod
    def load_avatar(self) -> Avatar:
        """Return the person's avatar, in any pose."""

    @abstractmethod
    def get_pose(self, index: int, frame_count: int) -> Float[Tensor, "joints 3"]:
        """Return the axis-angle pose of training frame `index` of `frame_count`, without loading its image."""

    @abstractmethod
    def get_frame(self, index: int, frame_count: int, held_out: bool, size: int) -> Frame:
        """Return one frame of a set that is distributed evenly over poses and cameras.

        Args:
            index: Index of the frame in its set. The first `RING_FRAME_COUNT` training frames have the same pose.
            frame_count: Number of frames in the set.
            held_out: Whether to use the held-out set instead of the training set.
            size: Image height in pixels. The width is 3/4 of it.
        """

    @cached_property
    def animator(self) -> Animator:
        """An animator of the person's avatar, on the render device."""
        return Animator(self.load_avatar(), get_render_device())

    @cached_property
    def person(self) -> Avatar:
        """The avatar in the canonical pose."""
        return self.animator.canonical()


class AvatarFrameSource(FrameSource):
    """Renders the avatar of `subject` in sampled poses."""

    has_cloth_dynamics = False

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.name = subject.name
        self.origin = subject.origin
        self.key = subject.key

    def load_avatar(self) -> Avatar:
        """Return the subject's avatar."""
        return self.subject.load_avatar()

    def get_pose(self, index: int, frame_count: int) -> Float[Tensor, "joints 3"]:
        """Return the sampled pose of training frame `index`, which does not depend on `frame_count`."""
        return sample_pose_and_camera(self.animator.rig, index, False)[0]

    def get_frame(self, index: int, frame_count: int, held_out: bool, size: int) -> Frame:
        """Render a sampled pose from a sampled camera. See `FrameSource.get_frame` for the arguments."""
        pose, camera = sample_pose_and_camera(self.animator.rig, index, held_out)
        translation = torch.zeros(3)
        camera = crop_camera_to_points(camera, self.animator.vertices(pose, translation).cpu(), size)[0]
        empty_frame = Frame.from_camera(torch.zeros(4, size, camera.width), pose, translation, camera, index)
        return empty_frame._replace(rgba=self._render_frame(empty_frame))

    def _render_frame(self, frame: Frame) -> Float[Tensor, "4 h w"]:
        return render_posed_avatar(self.animator, frame)


def render_posed_avatar(animator: Animator, frame: Frame) -> Float[Tensor, "4 h w"]:
    """Render the avatar of `animator` with the pose and camera of `frame`. Returns premultiplied RGBA on the CPU."""
    return render_rgba(animator.gaussians(frame.pose, frame.translation), frame).cpu()


@dataclass(frozen=True)
class SyntheticRenderer:
    """Renders the synthetic subject of `seed` wearing `outfit`, with pose-dependent wrinkles and sway."""

    seed: int
    outfit: Outfit

    @cached_property
    def _rigged_scan(self) -> tuple[LabelledScan, Rig, ClothDeformation]:
        labeled_scan = dress(random_person(self.seed), self.outfit, random_pose(self.seed))
        scan, body = labeled_scan.scan, labeled_scan.body
        rig = Rig(body)
        posed_from_canonical = rig.compute_posed_from_canonical(body.pose, body.translation)
        canonical = scan.replace_vertices(unskin_points(scan.mesh.vertices, labeled_scan.weights, posed_from_canonical))
        return labeled_scan, rig, ClothDeformation(labeled_scan._replace(scan=canonical), rig)

    def render_frame(self, frame: Frame) -> Float[Tensor, "4 h w"]:
        """Render premultiplied RGBA with the pose and camera of `frame`."""
        labeled_scan, rig, cloth_deformation = self._rigged_scan
        scan = cloth_deformation(frame.pose)
        posed_from_canonical = rig.compute_posed_from_canonical(frame.pose, frame.translation)
        vertices = skin_points(scan.mesh.vertices, labeled_scan.weights, posed_from_canonical)
        return torch.cat(MeshRenderer(scan.replace_vertices(vertices)).render(frame.get_camera())[:2])


class SyntheticFrameSource(AvatarFrameSource):
    """Renders the ground-truth mesh of a synthetic `subject` with moving cloth, which simulates a captured sequence."""

    has_cloth_dynamics = True

    def __init__(self, subject: SyntheticSubject) -> None:
        super().__init__(subject)
        self.key = compute_cache_key(subject.key, "in motion")
        self.renderer = SyntheticRenderer(subject.seed, random_outfit(subject.seed))

    def _render_frame(self, frame: Frame) -> Float[Tensor, "4 h w"]:
        return self.renderer.render_frame(frame)
