"""Write H.264 MP4 videos that are compatible with browsers and phones."""

import contextlib
import subprocess
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import imageio_ffmpeg
from jaxtyping import Float
from torch import Tensor

from splatwear.utils.errors import SplatwearError
from splatwear.utils.files import check_writable, write_atomically

# yuv420p requires an even width and height. The color space is tagged, because players otherwise guess it.
_FFMPEG_OUTPUT_OPTIONS = (
    "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2,fillborders=right={right}:bottom={bottom},scale=out_color_matrix=bt709 "
    "-c:v libx264 -preset fast -crf 17 -pix_fmt yuv420p -colorspace bt709 -color_primaries bt709 "
    "-color_trc iec61966-2-1 -movflags +faststart -f mp4"
)


def write_video(path: Path, frames: Iterable[Float[Tensor, "3 h w"]], fps: float, overwrite: bool = False) -> None:
    """Stream frames to FFmpeg and write the video atomically.

    Args:
        path: The output file.
        frames: At least one RGB image in [0, 1], all of the same size. An odd width or height is padded by repeating
            the last column or row.
        fps: Frames per second.
        overwrite: Whether an existing file may be replaced.
    """
    check_writable(path, overwrite)
    frames = iter(frames)
    first_frame = next(frames)
    height, width = first_frame.shape[1:]
    options = f"-loglevel error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i - "
    options += _FFMPEG_OUTPUT_OPTIONS.format(right=width % 2, bottom=height % 2)
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", *options.split(), f"file:{temporary_path}"]
        # If FFmpeg exits early, its own error output is more informative than the BrokenPipeError.
        with contextlib.suppress(BrokenPipeError), subprocess.Popen(command, stdin=subprocess.PIPE) as encoder:
            assert encoder.stdin is not None
            for frame in chain([first_frame], frames):
                encoder.stdin.write((frame.cpu().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy().tobytes())
        if encoder.returncode != 0:
            raise SplatwearError(f"FFmpeg failed to write {path}. Check the free disk space, or use a smaller size.")
