"""One person performing a motion in front of a fixed camera, as each kind of method renders it."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from splatwear.avatar.animation import Animator
from splatwear.avatar.avatar import Avatar
from splatwear.body.registry import load_body_model
from splatwear.evaluation.frames import EvaluationFrame, render_evaluation_frame
from splatwear.geometry.camera import fit_camera_to_points
from splatwear.model_zoo.teachers.base import Teacher, TryOnInputs, paste_into_region
from splatwear.model_zoo.teachers.known import Known
from splatwear.motion.loader import load_motion
from splatwear.motion.presets import PRESETS
from splatwear.utils.errors import SplatwearError
from splatwear.vton.frame_sources import render_posed_avatar
from splatwear.vton.frames import Frame, crop_camera_to_points

FPS = 8
_TEACHER_BATCH_SIZE = 8
_MAX_MEAN_JOINT_OFFSET_METERS = 0.015
_FRAMING_MARGIN = 1.08  # Leaves room for a garment that is wider than the person's own.


class EvaluationSequence:
    """The frames of one case. A frame's region is the person inside the try-on's mask, the same for every method.

    Args:
        teacher: The try-on's teacher, which receives `inputs`.
        size: A frame's height in pixels.
        motion: A preset, which repeats, or a file.
        frame_count: The number of frames, at `FPS`.
    """

    def __init__(self, teacher: Teacher, inputs: TryOnInputs, size: int, motion: str | Path, frame_count: int) -> None:
        self._teacher = teacher
        self._inputs = inputs
        self._animator = inputs.frame_source.animator
        resampled = load_motion(motion, self._animator.avatar).resampled(FPS).in_place()
        if len(resampled) < frame_count and str(motion) not in PRESETS:
            raise SplatwearError(f"{motion} has {len(resampled)} frames at {FPS} fps. Pass a lower --frames.")
        poses = zip(resampled.poses, resampled.translations, strict=True)
        self.poses = list(itertools.islice(itertools.cycle(poses), frame_count))
        points = torch.cat([self._animator.vertices(*pose).cpu()[::16] for pose in self.poses])
        points = torch.lerp(points.mean(0), points, _FRAMING_MARGIN)
        self.camera = crop_camera_to_points(fit_camera_to_points(points, resampled.heading(), 0, 4096), points, size)[0]
        self._get_input_frame = lru_cache(2 * _TEACHER_BATCH_SIZE)(self._render_input_frame)
        self._get_ground_truth_rgba = lru_cache(2 * _TEACHER_BATCH_SIZE)(self._render_ground_truth_rgba)

    def render_person(self, index: int) -> EvaluationFrame:
        """Return frame `index` of the unchanged person."""
        return self._convert_rgba(index, self._get_input_frame(index).rgba)

    def render_ground_truth(self, index: int) -> EvaluationFrame:
        """Return frame `index` of the ground truth, which only the `Known` teacher has."""
        return self._convert_rgba(index, self._get_ground_truth_rgba(index))

    def render_teacher_frames(self) -> Iterator[EvaluationFrame]:
        """Yield the teacher's output for each frame."""
        for indices in itertools.batched(range(len(self.poses)), _TEACHER_BATCH_SIZE):  # noqa: B911
            frames = [self._get_input_frame(index) for index in indices]
            if isinstance(self._teacher, Known):
                exact = [frame._replace(rgba=self._get_ground_truth_rgba(int(frame.number))) for frame in frames]
                dressed = [paste_into_region(frame, self._teacher.degrade_frame(frame, frame.rgba)) for frame in exact]
            else:
                dressed = self._teacher.dress_frames(self._inputs, frames, True)
            yield from (self._convert_rgba(int(frame.number), frame.rgba) for frame in dressed)

    def matches_body(self, avatar: Avatar) -> bool:
        """Return whether the person's poses apply to `avatar`. Two imports of one scan are well within the limit."""
        body, expected = avatar.body, self._animator.avatar.body
        if body.model != expected.model:
            return False
        offsets = torch.tensordot(body.shape - expected.shape, load_body_model(expected.model).joint_directions, 1)
        return bool(offsets.norm(dim=1).mean() < _MAX_MEAN_JOINT_OFFSET_METERS)

    def render_avatar_frames(self, avatar: Avatar) -> Iterator[EvaluationFrame]:
        """Yield each frame of `avatar`, with its exact motion to the next frame."""
        posed = itertools.chain(itertools.starmap(Animator(avatar).gaussians, self.poses), [None])
        empty_masks = torch.zeros(len(avatar.gaussians), 2, dtype=torch.bool)
        supersampling = 1 + (self.camera.height < 1024)  # As in training.
        for index, (current, following) in enumerate(itertools.pairwise(posed)):
            assert current is not None
            next_positions = self.camera.project((following or current).means)
            frame = render_evaluation_frame(current, self.camera, empty_masks, next_positions, supersampling)[0]
            yield self._assign_region(index, frame)

    def _render_input_frame(self, index: int) -> Frame:
        blank = torch.zeros(4, self.camera.height, self.camera.width)
        frame = Frame.from_camera(blank, *self.poses[index], self.camera, index)
        mask = self._inputs.condition_renderer.render_inpainting_mask(frame)
        return frame._replace(rgba=render_posed_avatar(self._animator, frame), region=mask)

    def _render_ground_truth_rgba(self, index: int) -> Float[Tensor, "4 h w"]:
        assert isinstance(self._teacher, Known)
        return self._teacher.get_renderer(self._inputs).render_frame(self._get_input_frame(index))

    def _convert_rgba(self, index: int, rgba: Float[Tensor, "4 h w"]) -> EvaluationFrame:
        person = rgba[3:] > 0.5
        frame = EvaluationFrame(rgba[:3], person, person, torch.zeros_like(person)).replace_rgb(rgba[:3])
        return self._assign_region(index, frame)

    def _assign_region(self, index: int, frame: EvaluationFrame) -> EvaluationFrame:
        inside = self._get_input_frame(index).region > 0.5
        return frame._replace(region=frame.person & inside, rest=frame.person & ~inside)
