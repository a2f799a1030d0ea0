"""The viewer's picture as a GIF or MP4 file. pygame and PyAV are imported on first use."""

import fractions
import io
import itertools
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.files import write_atomically
from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.reporting.gif import write_gif
from dueling_toolkit.reporting.viewer.playback import Playback, open_playback
from dueling_toolkit.reporting.viewer.recording import CannotRenderError

__all__ = ["CannotRenderError", "encode_video", "render_frames", "write_video", "write_videos"]

GIF_SIZES = {1: (768, 432), 2: (1024, 576)}  # by the number of policies
MP4_SIZE = (1280, 720)


def render_frames(playback: Playback, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Yield an RGBX frame (height, width, 4) per step, until every episode has ended."""
    import pygame

    from dueling_toolkit.reporting.viewer.canvas import Canvas
    from dueling_toolkit.reporting.viewer.screen import draw_screen

    canvas = Canvas(pygame.Surface(size, depth=32))
    while True:
        draw_screen(canvas, playback, has_key_help=False)
        yield np.frombuffer(pygame.image.tobytes(canvas.surface, "RGBX"), np.uint8).reshape(size[1], size[0], 4)
        if playback.is_finished:
            return
        playback.step_forward()


def write_mp4(file: IO[bytes], frames: Iterable[np.ndarray], fps: float) -> None:
    import av

    try:
        with av.open(file, "w", format="mp4") as container:
            stream: Any = container.add_stream("libx264", fractions.Fraction(fps).limit_denominator(100))
            stream.cctx.width, stream.cctx.height = MP4_SIZE
            stream.cctx.pix_fmt = "yuv420p"
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgba")))
            container.mux(stream.encode())
    except av.error.PyAVCallbackError as error:  # it hides the file's OSError
        raise (error.__context__ or error) from None


def stream_video(
    file: IO[bytes], policies: Sequence[tuple[str, Policy]], seed: int, path: Path, max_frames: int | None
) -> None:
    """Write one episode of each (label, policy), in the format of `path` and at real-time speed."""
    from dueling_toolkit.reporting.viewer.window import use_dummy_display

    formats = {".gif": (write_gif, GIF_SIZES[len(policies)]), ".mp4": (write_mp4, MP4_SIZE)}
    if path.suffix.lower() not in formats:
        raise UsageError(f"--video must end in .gif or .mp4, not {path}")
    write_frames, size = formats[path.suffix.lower()]
    with use_dummy_display(), open_playback(policies, seed) as playback:
        write_frames(file, itertools.islice(render_frames(playback, size), max_frames), playback.fps)


def encode_video(policy: Policy, seed: int, path: Path, max_frames: int | None = None) -> bytes:
    buffer = io.BytesIO()
    stream_video(buffer, [("", policy)], seed, path, max_frames)
    return buffer.getvalue()


def write_videos(
    policies: Sequence[tuple[str, Policy]], seed: int, path: str | Path, max_frames: int | None = None
) -> None:
    """Write one or two (label, policy) pairs side by side. The frames go to a temporary file, and not to memory."""
    path = Path(path).expanduser()
    try:
        with tempfile.TemporaryFile() as file:
            stream_video(file, policies, seed, path, max_frames)
            file.flush()
            contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # has its own handle of the file
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    with contents:
        write_atomically(path, contents)


def write_video(policy: Policy, seed: int, path: str | Path, max_frames: int | None = None) -> None:
    write_videos([("", policy)], seed, path, max_frames)
