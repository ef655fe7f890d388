"""Render AvatarVTON's training frames into cached shards: the person's own, and the teacher's."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from splatwear.datamodules.shards.frame_codec import read_frames, write_frames
from splatwear.model_zoo.teachers.base import Teacher, TryOnInputs
from splatwear.utils.cache import compute_cache_key, get_or_build_cached
from splatwear.utils.source_hash import hash_source_code
from splatwear.vton.frame_sources import FrameSource
from splatwear.vton.frames import Frame

_FRAMES_PER_SHARD = 32


class FrameRange(NamedTuple):
    """The frames of one shard: those from index `start` in a training or held-out set of `total` frames."""

    total: int
    held_out: bool
    start: int


def list_frame_ranges(total: int, held_out: bool) -> list[FrameRange]:
    """Split a set of `total` frames into shards."""
    return [FrameRange(total, held_out, start) for start in range(0, total, _FRAMES_PER_SHARD)]


class SourceFrameCache:
    """The frames of `frame_source`, `size` pixels high."""

    def __init__(self, frame_source: FrameSource, size: int) -> None:
        self._frame_source = frame_source
        self._size = size
        self.key = compute_cache_key(hash_source_code(SourceFrameCache, type(frame_source)), frame_source.key, size)

    def get_shard(self, frames: FrameRange) -> Path:
        """Return the path of the shard, which is written first if it is not cached."""
        indices = range(frames.start, min(frames.start + _FRAMES_PER_SHARD, frames.total))
        rendered = (self._frame_source.get_frame(index, frames.total, frames.held_out, self._size) for index in indices)
        return _get_or_write_shard((self.key, frames), lambda: rendered)


class TeacherFrameCache:
    """The frames of `source`, dressed by `teacher` in the garment of `inputs`."""

    def __init__(self, source: SourceFrameCache, teacher: Teacher, inputs: TryOnInputs) -> None:
        self._source = source
        self._teacher = teacher
        self._inputs = inputs

    @cached_property
    def key(self) -> str:
        """Changes whenever the frames would."""
        code = hash_source_code(TeacherFrameCache, type(self._teacher))
        return compute_cache_key(
            code, self._source.key, self._inputs.garment.key, self._teacher.compute_key(self._inputs)
        )

    def get_shard(self, frames: FrameRange) -> Path:
        """Return the path of the shard, which is written first if it is not cached."""

        def dress_frames() -> list[Frame]:
            masked = list(read_frames([self._get_masked_shard(frames)]))
            return self._teacher.dress_frames(self._inputs, masked, frames.held_out)

        return _get_or_write_shard((self.key, frames), dress_frames)

    def _get_masked_shard(self, frames: FrameRange) -> Path:
        """The source frames with the inpainting mask as their region, which all garments of a category share."""

        def add_masks() -> Iterator[Frame]:
            for frame in read_frames([self._source.get_shard(frames)]):
                yield frame._replace(region=self._inputs.condition_renderer.render_inpainting_mask(frame))

        key = (hash_source_code(TeacherFrameCache), self._source.key, self._inputs.garment.category, frames)
        return _get_or_write_shard(key, add_masks)


def _get_or_write_shard(key: tuple[object, ...], create_frames: Callable[[], Iterable[Frame]]) -> Path:
    return get_or_build_cached(f"shards/{compute_cache_key(key)}.tar", lambda path: write_frames(path, create_frames()))
