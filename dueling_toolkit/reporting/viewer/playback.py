"""The viewer's state, and how keys and time change it. It needs no display."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from dueling_toolkit.common.system import use_one_thread
from dueling_toolkit.evaluation.policy import Policy
from dueling_toolkit.reporting.viewer.recording import Recording, Snapshot
from dueling_toolkit.tasks.settings import Settings

SPEEDS = (0.125, 0.25, 0.5, 1, 2, 4)
SPEED_KEYS = {"-": -1, "[-]": -1, "+": 1, "=": 1, "[+]": 1}  # by pygame's key names; brackets are the keypad's
MAX_ELAPSED_SECONDS = 0.25  # after a longer stall, playback falls behind instead of jumping


class Playback:
    """Play recordings of one seed in step. With `is_interactive`, the user controls the first, and only, one."""

    def __init__(self, recordings: Sequence[Recording], seed: int, is_interactive: bool = False) -> None:
        self.recordings, self.is_interactive = recordings, is_interactive
        self.fps = max(recording.fps for recording in recordings)
        self.speed: float = 1
        self.is_human_in_control = is_interactive
        self.held_keys: set[str] = set()
        self.start(seed)

    def start(self, seed: int) -> None:
        self.seed, self.step, self.pending_steps = seed, 0, 0.0
        self.is_paused = self.is_interactive
        self.key_presses: list[str] = []  # since the previous step, so that a press shorter than a step counts
        for recording in self.recordings:
            recording.start(seed)

    def convert_step(self, recording: Recording, step: int) -> int:
        """Return the recording's own step at the same time. The two differ if it has a larger frame skip."""
        return math.floor(step * recording.fps / self.fps + 1e-9)

    def get_snapshot(self, recording: Recording) -> Snapshot:
        return recording.get_snapshot(self.convert_step(recording, self.step))

    @property
    def is_finished(self) -> bool:
        return all(item.env.is_done and self.get_snapshot(item) is item.latest for item in self.recordings)

    def select_human_action(self) -> int | None:
        if not self.is_human_in_control:
            return None
        [recording] = self.recordings
        return recording.env.select_action(self.held_keys | set(self.key_presses), self.key_presses, recording.action)

    def get_human_action(self, recording: Recording) -> int | None:
        """Return the action that the user took in the displayed state, or is about to take."""
        snapshot = self.get_snapshot(recording)
        is_pending = snapshot is recording.latest and not recording.env.is_done
        return self.select_human_action() if is_pending else snapshot.human_action

    def step_forward(self) -> None:
        if self.is_finished:
            return
        self.step += 1
        for recording in self.recordings:
            if not recording.env.is_done and self.convert_step(recording, self.step) > recording.latest.step:
                recording.advance(self.select_human_action())
        self.key_presses.clear()

    def step_back(self) -> None:
        if all(self.convert_step(item, self.step - 1) >= item.snapshots[0].step for item in self.recordings):
            self.step -= 1

    def advance_time(self, seconds: float) -> None:
        if self.is_paused:
            return
        elapsed_steps = min(seconds, MAX_ELAPSED_SECONDS) * self.fps * self.speed
        step_count, self.pending_steps = divmod(self.pending_steps + elapsed_steps, 1)
        for _ in range(int(step_count)):
            self.step_forward()

    def press_key(self, key: str) -> None:
        """A key that is already down repeats only the step commands."""
        if key in ("left", "right") and (self.is_paused or not self.is_human_in_control):
            self.is_paused = True
            self.held_keys.discard(key)
            return self.step_back() if key == "left" else self.step_forward()
        if key in self.held_keys:
            return
        self.held_keys.add(key)
        if key == "space":
            self.is_paused = not self.is_paused
        elif key in SPEED_KEYS:
            index = SPEEDS.index(self.speed) + SPEED_KEYS[key]
            self.speed = SPEEDS[min(max(index, 0), len(SPEEDS) - 1)]
        elif key in ("return", "enter"):
            self.start(self.seed + 1)
        elif key == "backspace":
            self.start(self.seed)
        elif key == "tab" and self.can_hand_over:
            self.is_human_in_control = not self.is_human_in_control
        elif not (self.is_paused or self.is_finished):
            self.key_presses.append(key)

    def release_key(self, key: str) -> None:
        self.held_keys.discard(key)

    @property
    def can_hand_over(self) -> bool:
        return self.is_interactive and self.recordings[0].policy is not None

    def get_key_help(self) -> list[tuple[str, str]]:
        """Return each key that applies now, with its effect."""
        env = self.recordings[0].env
        entries = [("Space", "run" if self.is_paused else "pause")]
        entries.append(env.control_keys if self.is_human_in_control and not self.is_paused else ("← →", "step"))
        if self.can_hand_over:
            entries.append(("Tab", "hand over" if self.is_human_in_control else "take over"))
        entries += [("− +", f"speed {self.speed:g}×"), ("Enter", f"next {env.episode_noun}")]
        return [*entries, ("Backspace", "restart"), ("Esc", "quit")]


@contextlib.contextmanager
def open_playback(
    sources: Sequence[tuple[str, Policy | Settings]], seed: int, history_bytes: int = 0, is_interactive: bool = False
) -> Iterator[Playback]:
    """Each source is a label and a policy, or only a task's settings if the user alone acts."""
    with use_one_thread(), contextlib.ExitStack() as cleanup:
        recordings = [
            cleanup.enter_context(contextlib.closing(Recording(source, label, history_bytes)))
            for label, source in sources
        ]
        yield Playback(recordings, seed, is_interactive)
