"""One episode with its value and advantages, in a window or as a video (--watch)."""

import contextlib
import fractions
import io
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.files import write_atomically
from dueling_toolkit.common.system import use_one_thread
from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.evaluation.scoring import run_episode

HEIGHT, PANEL_WIDTH = 320, 260
GIF_COLORS = 32
DEFAULT_FPS = 30


class CannotRenderError(UsageError):
    """The task's environment has no "rgb_array" rendering."""


class Frame(NamedTuple):
    image: np.ndarray  # RGB
    fps: float


def get_state_value(policy: Policy, q: np.ndarray) -> float:
    """Return V(s) for the mean or max dueling network, and the mean of Q for any other."""
    return float(q.max() if policy.settings.dueling and policy.settings.advantage == "max" else q.mean())


def render_panel(q: np.ndarray, value: float, score: float, action_names: Sequence[str]) -> np.ndarray:
    panel = np.full((HEIGHT, PANEL_WIDTH, 3), 24, np.uint8)
    row_height = min(40, 234 / len(action_names))
    lines = [(f"score {score:z.0f}", 22), (f"V(s) {value:z.2f}", 46), ("A(s, a)", 70)]
    for action, advantage in enumerate((q - value).tolist()):
        top, bottom = int(80 + row_height * action), int(80 + row_height * (action + 0.8))
        color = (255, 190, 40) if action == q.argmax() else (90, 140, 200)
        cv2.rectangle(panel, (218, top), (218 + int(38 * math.tanh(advantage)), bottom), color, -1)
        lines.append((f"{action_names[action]}: {advantage:+z.2f}", (top + bottom) // 2 + 5))
    for text, y in lines:
        cv2.putText(panel, text, (8, y), cv2.FONT_HERSHEY_SIMPLEX, 0.55 if row_height > 30 else 0.4, (235, 235, 235))
    return panel


def render_episode(policy: Policy, seed: int) -> Iterator[Frame]:
    """Yield one frame per step."""
    with use_one_thread(), policy.settings.make_env("score") as env:
        action_names = policy.settings.get_action_names(int(env.action_space.n))  # type: ignore[attr-defined]
        for state, score, _ in run_episode(env, policy, seed):
            scene: Any = env.render() if env.render_mode == "rgb_array" else None
            if scene is None:
                raise CannotRenderError("the environment cannot render; its render_mode must be 'rgb_array'")
            q = policy.q_values(state)[0].numpy()
            width = HEIGHT // 2 * scene.shape[1] // scene.shape[0] * 2  # H.264 needs an even width
            scene = cv2.resize(np.asarray(scene, np.uint8), (width, HEIGHT), interpolation=cv2.INTER_AREA)
            panel = render_panel(q, get_state_value(policy, q), score, action_names)
            yield Frame(np.hstack([scene, panel]), env.metadata.get("render_fps") or DEFAULT_FPS)


def show_episode(policy: Policy, seed: int) -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    clock = pygame.time.Clock()
    pygame.display.init()
    if pygame.display.get_driver() in ("offscreen", "dummy"):
        raise UsageError("there is no display for a window; add --video lap.gif")
    for image, fps in render_episode(policy, seed):
        window = pygame.display.get_surface() or pygame.display.set_mode(image.shape[1::-1], pygame.SCALED)
        pygame.surfarray.blit_array(window, image.swapaxes(0, 1))
        pygame.display.flip()
        clock.tick(fps)
        if pygame.event.get(pygame.QUIT):
            break


def quantize_image(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return color indices and a (256, 4) ARGB palette. FFmpeg's own conversion would dither."""
    from PIL import Image

    quantized = Image.fromarray(image).quantize(GIF_COLORS, Image.Quantize.FASTOCTREE)
    colors = np.reshape(quantized.getpalette() or [], (-1, 3))
    palette = np.full((256, 4), 255, np.uint8)
    palette[: len(colors), 1:] = colors
    return np.asarray(quantized), palette


@contextlib.contextmanager
def use_dummy_display() -> Iterator[None]:
    """Gymnasium's renderers initialize a display even for arrays, and SDL prints an error where there is none."""
    is_unset = "SDL_VIDEODRIVER" not in os.environ
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        yield
    finally:
        if is_unset:
            del os.environ["SDL_VIDEODRIVER"]


def encode_video(policy: Policy, seed: int, path: Path, max_frames: int | None = None) -> bytes:
    """Encode one episode in the format of `path`, at real-time speed. Only the compressed frames stay in memory."""
    import av

    is_gif = path.suffix.lower() == ".gif"
    if not is_gif and path.suffix.lower() != ".mp4":
        raise UsageError(f"--video must end in .gif or .mp4, not {path}")
    buffer = io.BytesIO()  # PyAV would hide a file's OSError
    stream: Any = None
    with use_dummy_display(), av.open(buffer, "w", format="gif" if is_gif else "mp4") as container:
        for image, fps in itertools.islice(render_episode(policy, seed), max_frames):
            if stream is None:
                stream = container.add_stream(
                    "gif" if is_gif else "libx264", fractions.Fraction(fps).limit_denominator(100)
                )
                stream.cctx.height, stream.cctx.width = image.shape[:2]
                stream.cctx.pix_fmt = "pal8" if is_gif else "yuv420p"
            pixels: Any = quantize_image(image) if is_gif else image
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "pal8" if is_gif else "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def write_video(policy: Policy, seed: int, path: str | Path, max_frames: int | None = None) -> None:
    path = Path(path).expanduser()
    write_atomically(path, encode_video(policy, seed, path, max_frames))
