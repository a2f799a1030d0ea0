"""What the viewer needs from a task: training's rewards, the action that keys select, and a map."""

import pkgutil
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from dueling_toolkit.envs.wrappers import StepResult
from dueling_toolkit.reporting.viewer.signals import AtariSignal, ReplayedSignal, ScaledSignal, TrainingSignal
from dueling_toolkit.tasks.settings import Settings

# By Settings.task. They are imported on first use, so that no task needs another's packages.
ADAPTER_NAMES = {
    "CarRacing": "racing:RacingAdapter",
    "Gymnasium": "adapters:GymAdapter",
    "Atari": "adapters:AtariAdapter",
}


def overrides_environments(settings_class: type[Settings]) -> bool:
    """Return whether a subclass replaces its task's environments, and so possibly training's rewards."""
    task_class = next(base for base in settings_class.__mro__ if "task" in vars(base))
    return any(getattr(settings_class, name) is not getattr(task_class, name) for name in ("make_env", "make_envs"))


class TaskAdapter(gym.Wrapper):
    """A task's scoring environment. This base class works for any task."""

    signal_class: ClassVar[type[TrainingSignal]] = ReplayedSignal
    episode_noun = "episode"
    control_keys = ("← →", "select an action")

    def __init__(self, settings: Settings) -> None:
        signal_class = ReplayedSignal if overrides_environments(type(settings)) else self.signal_class
        super().__init__(signal_class(settings.make_env("score"), settings))
        self.settings = settings
        self.action_names = settings.get_action_names(int(self.action_space.n))  # type: ignore[attr-defined]

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.is_done = False
        return self.env.reset(**options)

    def step(self, action: Any) -> StepResult:
        result = _, _, terminated, truncated, _ = self.env.step(action)
        self.is_done = bool(terminated or truncated)
        return result

    def select_action(self, keys: Collection[str], key_presses: Sequence[str], previous_action: int) -> int:
        """`keys` were down at any time since `previous_action`, and `key_presses` lists each press since then."""
        offset = sum((key in ("right", "down")) - (key in ("left", "up")) for key in key_presses)
        return min(max(previous_action + offset, 0), len(self.action_names) - 1)

    def get_track(self) -> np.ndarray | None:
        """Return this episode's closed path as complex numbers, or None if the task has no map."""
        return None

    def get_position(self) -> complex:
        """Return the agent's position in the coordinates of `get_track`."""
        return 0j


class GymAdapter(TaskAdapter):
    signal_class = ScaledSignal


class AtariAdapter(TaskAdapter):
    signal_class = AtariSignal
    control_keys = ("arrows, F", "move, fire")

    def select_action(self, keys: Collection[str], key_presses: Sequence[str], previous_action: int) -> int:
        """Return the action whose name, such as "upleftfire", has the most keys that are down and no others."""
        keys_by_word = {"up": "up", "down": "down", "left": "left", "right": "right", "fire": "f"}
        scores = [
            sum(1 if key in keys else -len(keys_by_word) for word, key in keys_by_word.items() if word in name)
            for name in self.action_names
        ]
        return int(np.argmax(scores))


def make_adapter(settings: Settings) -> TaskAdapter:
    name = ADAPTER_NAMES.get(settings.task, "adapters:TaskAdapter")
    return pkgutil.resolve_name(f"dueling_toolkit.reporting.viewer.{name}")(settings)
