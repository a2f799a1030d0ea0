"""A streaming GIF writer. Pillow's own keeps every frame in memory, and PyAV's library conflicts with OpenCV's."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image

APPROXIMATE_COLOR_COUNT, EXACT_COLOR_COUNT = 191, 64
TRANSPARENT_INDEX = APPROXIMATE_COLOR_COUNT + EXACT_COLOR_COUNT
MAX_FPS = 50  # browsers show a frame shorter than 20 ms for 100 ms
FINAL_FRAME_CENTISECONDS = 200  # long enough to read the score before the loop restarts


def limit_frame_rate(frames: Iterable[np.ndarray], fps: float) -> Iterator[np.ndarray]:
    """Drop the frames that exceed MAX_FPS, except the last."""
    for index, (frame, next_frame) in enumerate(itertools.pairwise(itertools.chain(frames, [None]))):
        if next_frame is None or index * MAX_FPS // fps != (index - 1) * MAX_FPS // fps:
            yield frame  # type: ignore[misc]


def quantize_pixels(pixels: np.ndarray) -> tuple[np.ndarray, bytes]:
    """Return the palette indices of uint32 RGBX `pixels`, and the palette.

    The most frequent colors are exact. An approximation would vary between frames, and leave trails on flat areas.
    """
    colors, counts = np.unique(pixels, return_counts=True)
    rgb = colors.view(np.uint8).reshape(-1, 4)[:, :3]
    approximation = Image.fromarray(rgb[None]).quantize(APPROXIMATE_COLOR_COUNT, Image.Quantize.FASTOCTREE)
    indices, most_frequent = np.array(approximation)[0], counts.argsort()[-EXACT_COLOR_COUNT:]
    indices[most_frequent] = APPROXIMATE_COLOR_COUNT + np.arange(len(most_frequent))
    palette = bytes(approximation.getpalette() or []).ljust(3 * APPROXIMATE_COLOR_COUNT) + rgb[most_frequent].tobytes()
    return indices[colors.searchsorted(pixels)], palette.ljust(3 * (TRANSPARENT_INDEX + 1))


def quantize_changes(frame: np.ndarray, previous_frame: np.ndarray | None) -> Image.Image:
    """Return a palette image, which is transparent where the two RGBX frames are equal."""
    pixels = frame.view(np.uint32)[..., 0]
    is_changed = np.ones(pixels.shape, bool)
    if previous_frame is not None:
        is_changed = pixels != previous_frame.view(np.uint32)[..., 0]
        is_changed[0, 0] = True  # Pillow cannot quantize an empty image
    indices = np.full(pixels.shape, TRANSPARENT_INDEX, np.uint8)
    indices[is_changed], palette = quantize_pixels(pixels[is_changed])
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


def write_gif(file: IO[bytes], frames: Iterable[np.ndarray], fps: float) -> None:
    """Write RGBX frames (height, width, 4) in real time: the rounding of durations to 10 ms does not accumulate."""
    previous_frame, gif_fps = None, min(fps, MAX_FPS)
    frame_pairs = itertools.pairwise(itertools.chain(limit_frame_rate(frames, fps), [None]))
    for index, (frame, next_frame) in enumerate(frame_pairs):
        assert frame is not None
        image = quantize_changes(frame, previous_frame)
        if index == 0:
            file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        centiseconds = round(100 * (index + 1) / gif_fps) - round(100 * index / gif_fps)
        duration = 10 * (FINAL_FRAME_CENTISECONDS if next_frame is None else centiseconds)
        options = {"transparency": TRANSPARENT_INDEX, "disposal": 1, "include_color_table": True}
        chunks = GifImagePlugin.getdata(image, (0, 0), duration=duration, **options)
        file.writelines(chunks)
        chunks.clear()  # a reference cycle in Pillow keeps the list until a full garbage collection
        previous_frame = frame
    file.write(b";")
