"""The window and its event loop, and the display that rendering needs when there is no window."""

import contextlib
import os
from collections.abc import Iterator

import pygame

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.reporting.viewer.canvas import REFERENCE_SIZE, Canvas
from dueling_toolkit.reporting.viewer.playback import Playback
from dueling_toolkit.reporting.viewer.screen import draw_screen

DRIVER_VARIABLE = "SDL_VIDEODRIVER"
POLL_RATE = 60  # per second
KEY_REPEAT_MILLISECONDS = (300, 40)  # the delay, and the interval
MAX_DESKTOP_FRACTION = 0.9


@contextlib.contextmanager
def use_dummy_display() -> Iterator[None]:
    """Initialize SDL's dummy display, and then unset the variable that selected it.

    Many environments initialize a display even for arrays, and SDL prints an error where there is none.
    highway-env draws nothing if it finds the variable set to "dummy".
    """
    previous_driver, was_initialized = os.environ.get(DRIVER_VARIABLE), pygame.display.get_init()
    os.environ[DRIVER_VARIABLE] = "dummy"
    try:
        pygame.display.init()
        del os.environ[DRIVER_VARIABLE]
        yield
    finally:
        os.environ.pop(DRIVER_VARIABLE, None)
        if previous_driver is not None:
            os.environ[DRIVER_VARIABLE] = previous_driver
        if not was_initialized:
            pygame.display.quit()


def check_display(advice: str) -> None:
    with contextlib.suppress(pygame.error):
        pygame.display.init()
        if pygame.display.get_driver() not in ("offscreen", "dummy"):
            return
    raise UsageError(f"there is no display for a window; {advice}")


def open_window() -> None:
    pygame.display.init()
    size = pygame.Rect((0, 0), REFERENCE_SIZE).fit((0, 0), pygame.display.get_desktop_sizes()[0])
    pygame.display.set_mode(size.scale_by(MAX_DESKTOP_FRACTION).size, pygame.RESIZABLE)
    pygame.display.set_caption("dueling-carracing")
    pygame.key.set_repeat(*KEY_REPEAT_MILLISECONDS)
    pygame.key.stop_text_input()  # otherwise an input method consumes the keys


def run_window(playback: Playback) -> None:
    """Show `playback` until the user closes the window. Redraw only after an event or a step."""
    open_window()
    clock, canvas, drawn_step = pygame.time.Clock(), None, -1
    while True:
        events = [event for event in pygame.event.get() if event.type != pygame.MOUSEMOTION]
        for event in events:
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                return
            if event.type == pygame.KEYDOWN:
                playback.press_key(pygame.key.name(event.key))
            elif event.type == pygame.KEYUP:
                playback.release_key(pygame.key.name(event.key))
            elif event.type == pygame.WINDOWSIZECHANGED:
                canvas = None
        playback.advance_time(clock.tick(POLL_RATE) / 1000)
        if events or playback.step != drawn_step:
            canvas = canvas or Canvas(pygame.display.get_surface())  # type: ignore[arg-type]
            draw_screen(canvas, playback, has_key_help=True)
            pygame.display.flip()
            drawn_step = playback.step
