"""A stand-in for CarRacing with no physics, and the wrapper names of the chapter's Gymnasium."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from dueling_toolkit.checks.states import ACTION_COUNT

FRAMES = [np.full((96, 96, 3), level, np.uint8) for level in range(20, 240)]


class ScriptedEnv(gym.Env):
    """Each frame is one gray level brighter than the last. After `length` frames, the flag `ending` stays true."""

    metadata = {"render_modes": ["human", "rgb_array", "state_pixels"], "render_fps": 50}

    def __init__(self, length: int = 1000, ending: str = "truncated", continuous: bool = False) -> None:
        self.length, self.ending, self.continuous = length, ending, continuous
        self.observation_space = gym.spaces.Box(0, 255, FRAMES[0].shape, np.uint8)
        controls = gym.spaces.Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))
        self.action_space = controls if continuous else gym.spaces.Discrete(ACTION_COUNT)
        self.get_reward: Callable[[int], float] = lambda frame_index: 0.05
        self.actions: list[Any] = []  # one per frame of this episode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.actions = []
        return self.render(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.actions.append(action)
        ending = self.ending if len(self.actions) >= self.length else None
        return self.render(), self.get_reward(len(self.actions)), ending == "terminated", ending == "truncated", {}

    def render(self) -> Any:
        return FRAMES[len(self.actions) % len(FRAMES)]


class ResizeObservation(wrappers.ResizeObservation):
    def __init__(self, env: gym.Env, shape: Any) -> None:
        super().__init__(env, (shape, shape) if isinstance(shape, int) else tuple(shape))


class FrameStack(wrappers.FrameStackObservation):
    def __init__(self, env: gym.Env, num_stack: int, lz4_compress: bool = False) -> None:
        super().__init__(env, num_stack)


WRAPPER_REPLACEMENTS = {
    "GrayScaleObservation": wrappers.GrayscaleObservation,
    "ResizeObservation": ResizeObservation,
    "FrameStack": FrameStack,
    "RecordVideo": lambda env, *arguments, **options: env,
    "HumanRendering": lambda env: env,
}
