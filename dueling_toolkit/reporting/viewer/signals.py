"""Wrappers that put training's (reward, terminated), in the units of Q, in a scored step's info["training_signal"]."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from dueling_carracing import to_batch
from dueling_toolkit.envs.wrappers import StepResult

UNKNOWN_SIGNAL = (math.nan, False)


class TrainingSignal(gym.Wrapper):
    def __init__(self, env: gym.Env, settings: Any) -> None:
        super().__init__(env)
        self.settings = settings

    def compute_signal(self, action: int, result: StepResult) -> tuple[float, bool]:
        raise NotImplementedError

    def step(self, action: Any) -> StepResult:
        result = state, reward, terminated, truncated, info = self.env.step(action)
        return state, reward, terminated, truncated, info | {"training_signal": self.compute_signal(action, result)}


class ScaledSignal(TrainingSignal):
    def compute_signal(self, action: int, result: StepResult) -> tuple[float, bool]:
        _, reward, terminated, _, _ = result
        return self.settings.reward_scale * float(reward), terminated


class AtariSignal(TrainingSignal):
    """Training clips rewards, and terminates at each lost life."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        state, info = self.env.reset(**options)
        self.lives = info["lives"]
        return state, info

    def compute_signal(self, action: int, result: StepResult) -> tuple[float, bool]:
        _, reward, terminated, _, info = result
        previous_lives, self.lives = self.lives, info["lives"]
        return float(np.clip(reward, -1, 1)), terminated or self.lives < previous_lives


class ReplayedSignal(TrainingSignal):
    """Repeat the seed and the actions in training's environment. The signal is unknown once the two states differ."""

    def __init__(self, env: gym.Env, settings: Any) -> None:
        super().__init__(env, settings)
        self.training_envs = settings.make_envs("train", 1)

    def is_same_state(self, state: Any, training_states: np.ndarray) -> bool:
        inputs = self.settings.preprocess(to_batch(state, np.shape(state)))
        return np.array_equal(inputs, to_batch(training_states, training_states.shape[1:]))

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        training_states, _ = self.training_envs.reset(**options)
        state, info = self.env.reset(**options)
        self.is_synchronized = self.is_same_state(state, training_states)
        return state, info

    def compute_signal(self, action: int, result: StepResult) -> tuple[float, bool]:
        if not self.is_synchronized:
            return UNKNOWN_SIGNAL
        training_states, [reward], [terminated], [truncated], _ = self.training_envs.step(np.array([action]))
        is_same_state = self.is_same_state(result[0], training_states)
        self.is_synchronized = is_same_state and not (terminated or truncated)
        return (reward, terminated) if is_same_state else UNKNOWN_SIGNAL

    def close(self) -> None:
        self.training_envs.close()
        super().close()
