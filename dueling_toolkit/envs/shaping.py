"""Reward shaping, and the early endings of training episodes."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dueling_toolkit.envs.wrappers import ResetResult, StepResult, get_reset_mask

OUT_OF_BOUNDS_THRESHOLD = -50  # leaving the playfield terminates an episode with a reward of -100
MEAN_TILE_COUNT = 295


class ShapingSettings(NamedTuple):
    """The fields of Racing that RewardShaping reads."""

    frame_skip: int
    reward_scale: float
    smooth_progress: bool
    grass_penalty: float
    edge_penalty: float
    slide_penalty: float
    stall_penalty: float
    miss_penalty: float
    stall_steps: int
    spin_ends: bool
    endless: bool


class RewardShaping(gym.vector.VectorWrapper):
    """Shape rewards and endings from the telemetry in `info`. info["episode"]["r"] is the unshaped return.

    With `report_only`, steps are unchanged, and info["training_signal"] has the shaped (reward, terminated, truncated).
    """

    def __init__(self, envs: gym.vector.VectorEnv, settings: ShapingSettings, report_only: bool = False) -> None:
        super().__init__(envs)
        self.settings, self.report_only = settings, report_only
        # Per car, in this episode: the unshaped return, the previous step's telemetry, and steps with no new tile.
        self.returns, self.progress, self.coverage, self.misses, self.stalled_steps = np.zeros((5, self.num_envs))

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> ResetResult:
        mask = get_reset_mask(options, self.num_envs)
        for array in (self.returns, self.progress, self.coverage, self.misses, self.stalled_steps):
            array[mask] = 0
        return self.env.reset(seed=seed, options=options)

    def shape_rewards(self, rewards: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        settings = self.settings
        if settings.smooth_progress:
            lap_fraction = (info["progress"] - self.progress + 0.5) % 1 - 0.5  # wraps at the start line
            tile_count = np.clip(lap_fraction * info["tiles"], -settings.frame_skip, settings.frame_skip)
            progress_reward = 1000 / MEAN_TILE_COUNT * tile_count - 0.1 * settings.frame_skip
            rewards = np.where(rewards < OUT_OF_BOUNDS_THRESHOLD, rewards, progress_reward)
        cost = settings.grass_penalty * info["wheels_on_grass"]
        cost += settings.edge_penalty * np.clip(info["lateral_offset"] - 6.5, 0, 2)  # the road's half-width is 6.67
        cost += settings.slide_penalty * np.maximum(info["lateral_speed"] - 5, 0)
        cost += settings.stall_penalty * (info["speed"] < 2)
        new_misses = np.maximum(info["misses"] - self.misses, 0)
        return settings.reward_scale * (rewards - cost * settings.frame_skip / 4 - settings.miss_penalty * new_misses)

    def shape_endings(
        self, terminated: np.ndarray, truncated: np.ndarray, info: dict[str, Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.settings.endless:
            lap_nearly_complete = (info["progress"] > 0.98) & (info["coverage"] > 0.5)  # even with a missed tile
            at_finish_line = lap_nearly_complete | info.get("lap_finished", False)
            terminated = terminated & ~at_finish_line
            truncated = truncated | at_finish_line
        if self.settings.spin_ends:  # observations do not show the track's direction, so Q cannot learn a spin's cost
            terminated = terminated | (info["heading_cosine"] < -0.3)  # the cosine of 107 degrees
        if self.settings.stall_steps:
            truncated = truncated | (self.stalled_steps >= self.settings.stall_steps)
        return terminated, truncated

    def step(self, actions: Any) -> StepResult:
        states, rewards, terminated, truncated, info = self.env.step(actions)
        if "progress" not in info:  # SyncVectorEnv autoreset every environment
            return states, rewards, terminated, truncated, info
        self.returns += rewards
        self.stalled_steps[:] = np.where(info["coverage"] > self.coverage, 0, self.stalled_steps + 1)
        shaped_rewards = self.shape_rewards(rewards, info)
        shaped_terminated, shaped_truncated = self.shape_endings(terminated, truncated, info)
        self.progress[:] = info["progress"]
        self.coverage[:] = info["coverage"]
        self.misses[:] = np.maximum(info["misses"], self.misses)
        if self.report_only:
            info["training_signal"] = shaped_rewards, shaped_terminated, shaped_truncated
            return states, rewards, terminated, truncated, info
        info |= {"episode": {"r": self.returns.copy()}, "_episode": shaped_terminated | shaped_truncated}
        return states, shaped_rewards, shaped_terminated, shaped_truncated, info
