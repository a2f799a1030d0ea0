"""The viewer's adapter for CarRacing."""

from collections.abc import Collection, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import pygame

from dueling_toolkit.envs.box2d import Box2DTelemetry
from dueling_toolkit.envs.shaping import RewardShaping, ShapingSettings
from dueling_toolkit.envs.tracks import get_centerline
from dueling_toolkit.envs.wrappers import StepResult
from dueling_toolkit.reporting.viewer.adapters import TaskAdapter
from dueling_toolkit.reporting.viewer.signals import TrainingSignal
from dueling_toolkit.tasks.racing import Racing

SCENE_WIDTH, SCENE_HEIGHT = 600, 400
CONTROL_WEIGHTS = (3, 1, 2)  # steer, gas, brake: if no action combines two keys, the larger weight wins


class ShapedSignal(TrainingSignal):
    """Step the environment as a batch of one, through training's own RewardShaping."""

    def __init__(self, env: gym.Env, settings: Any) -> None:
        super().__init__(env, settings)
        shaping = ShapingSettings._make(getattr(settings, name) for name in ShapingSettings._fields)
        self.batch = RewardShaping(gym.vector.SyncVectorEnv([lambda: Box2DTelemetry(env)]), shaping, report_only=True)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        [state], _ = self.batch.reset(**options)
        return state, {}

    def step(self, action: Any) -> StepResult:
        [state], [reward], [terminated], [truncated], info = self.batch.step(np.array([action]))
        [shaped_reward], [shaped_terminated], _ = info["training_signal"]
        return state, reward, terminated, truncated, {"training_signal": (shaped_reward, shaped_terminated)}


class RacingAdapter(TaskAdapter):
    settings: Racing
    signal_class = ShapedSignal
    episode_noun = "track"
    control_keys = ("arrows", "drive")

    def select_action(self, keys: Collection[str], key_presses: Sequence[str], previous_action: int) -> int:
        """Return the action nearest to the keys, each of which requests its control's largest value in the table."""
        controls = self.settings.controls
        requested = (("right" in keys) - ("left" in keys), "up" in keys, "down" in keys)
        errors = controls / np.maximum(abs(controls).max(0), 1e-6) - requested
        return int((errors**2 @ CONTROL_WEIGHTS).argmin())

    def render(self) -> Any:
        """Reuse the surface that the observation was scaled from. Drawing it again would add only skid marks."""
        if not isinstance(self.env, ShapedSignal):  # a subclass has its own environment
            return super().render()
        base_env: Any = self.unwrapped
        scene = pygame.transform.smoothscale(base_env.surf, (SCENE_WIDTH, SCENE_HEIGHT))
        return np.frombuffer(pygame.image.tobytes(scene, "RGB"), np.uint8).reshape(SCENE_HEIGHT, SCENE_WIDTH, 3)

    def get_track(self) -> np.ndarray:
        return get_centerline(self.unwrapped)[0]

    def get_position(self) -> complex:
        return complex(*self.unwrapped.car.hull.position)  # type: ignore[attr-defined]
