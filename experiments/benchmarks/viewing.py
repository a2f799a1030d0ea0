"""The viewer's frame rate, against the rate that real time needs."""

import time
from collections import deque
from collections.abc import Iterator

from dueling_toolkit.common.csv_files import CsvRow
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.reporting.video import render_frames
from dueling_toolkit.reporting.viewer.playback import open_playback
from experiments.benchmarks.harness import PRETRAINED, Context

POLICY_NAMES = (["driver.pt"], ["dqn.pt", "double.pt"])
SIZES = ((1280, 720), (1920, 1080))


def measure_viewer(context: Context) -> Iterator[CsvRow]:
    """Step and draw track 0 without pauses. A copy of each frame takes the place of the copy to a display."""
    for names in POLICY_NAMES:
        policies = [(name, load_policy(PRETRAINED / name)) for name in names]
        for width, height in SIZES:
            with open_playback(policies, seed=0) as playback:
                start_time = time.perf_counter()
                deque(render_frames(playback, (width, height)), maxlen=0)
                fps = (playback.step + 1) / (time.perf_counter() - start_time)
            rates = {"frames per second": round(fps, 1), "multiple of real time": round(fps / playback.fps, 1)}
            yield {"policies": " and ".join(names), "window": f"{width} × {height}", **rates}
