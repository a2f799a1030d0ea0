"""The commands in a real window, under Xvfb and with real key presses."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import ImageGrab

from dueling_toolkit.reporting.viewer.canvas import BACKGROUND, ORANGE, PINK
from tests.helpers import PRETRAINED_POLICY, ROOT, SCRIPT, start_python, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="needs Xvfb and xdotool"),
]


class Window:
    def __init__(self, display, arguments):
        self.display, self.environment = display, {"DISPLAY": display, "SDL_VIDEODRIVER": "x11"}
        self.process = start_python(SCRIPT, *arguments, env=self.environment)

    def run_xdotool(self, *arguments):
        command = ["xdotool", *map(str, arguments)]
        return subprocess.check_output(command, env=os.environ | self.environment, text=True, timeout=40)

    def wait_until_drawn(self):
        [self.identifier] = self.run_xdotool("search", "--sync", "--onlyvisible", "--pid", self.process.pid).split()
        self.run_xdotool("windowmove", self.identifier, "0", "0", "windowfocus", "--sync", self.identifier)
        wait_until(lambda: self.capture()[0, 0].tolist() == list(BACKGROUND))

    def capture(self):
        return np.asarray(ImageGrab.grab(xdisplay=self.display))

    def wait_for_change(self, *arguments):
        """Return the screen after the xdotool command has changed it."""
        previous = self.capture()
        self.run_xdotool(*arguments)
        wait_until(lambda: not np.array_equal(self.capture(), previous))
        wait_until(lambda: all(np.array_equal(self.capture(), self.capture()) for _ in range(5)))
        return self.capture()

    def count_pixels(self, color, tolerance=0):
        return (abs(self.capture().astype(int) - color) <= tolerance).all(2).sum()

    def close_with_escape(self):
        self.run_xdotool("key", "Escape")
        _, stderr = self.process.communicate(timeout=40)
        assert self.process.returncode == 0, stderr


@pytest.fixture
def open_window():
    server = subprocess.Popen(
        ["Xvfb", "-displayfd", "1", "-noreset", "-screen", "0", "1280x720x24"], stdout=subprocess.PIPE
    )
    windows = []

    def start_command(*arguments):
        windows.append(Window(f":{int(server.stdout.readline())}", arguments))
        windows[0].wait_until_drawn()
        return windows[0]

    yield start_command
    for process in (*(window.process for window in windows), server):
        process.terminate()
        process.communicate()


def test_watch_steps_back_and_resizes(open_window):
    window = open_window("--watch", ROOT / "pretrained" / "dqn.pt", ROOT / "pretrained" / "double.pt")
    scene = np.s_[90:220, 20:180]
    first = window.wait_for_change("key", "Right")
    assert not np.array_equal(window.wait_for_change("key", "Right")[scene], first[scene])
    assert np.array_equal(window.wait_for_change("key", "Left")[scene], first[scene])
    assert first[715, 1275].tolist() != list(BACKGROUND)
    window.run_xdotool("windowsize", window.identifier, "1280", "720")
    wait_until(lambda: window.capture()[715, 1275].tolist() == list(BACKGROUND))
    window.close_with_escape()


def test_play_drives_and_hands_over(open_window):
    window = open_window("--play", PRETRAINED_POLICY)
    wait_until(lambda: window.count_pixels(PINK))
    window.run_xdotool("key", "space", "keydown", "Up")
    wait_until(lambda: window.count_pixels((0, 0, 255), tolerance=9) > 20)  # the dashboard's wheel speeds
    window.run_xdotool("keyup", "Up", "key", "Tab")
    wait_until(lambda: window.count_pixels(ORANGE) and not window.count_pixels(PINK))
    window.close_with_escape()
