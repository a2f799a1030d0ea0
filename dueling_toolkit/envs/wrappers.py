"""Vector wrappers that change observations, resets or the thread that steps."""

import concurrent.futures
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from dueling_toolkit.envs.actions import get_controls
from dueling_toolkit.envs.downsampling import DASHBOARD_TOP, DOWNSAMPLED_SHAPE, downsample_frames

type StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]  # state, reward, terminated, truncated, info
type ResetResult = tuple[Any, dict[str, Any]]


def get_reset_mask(options: dict[str, Any] | None, env_count: int) -> np.ndarray:
    """Return which environments a call of `reset` restarts. The checks and their types are SyncVectorEnv's."""
    if not options or "reset_mask" not in options:
        return np.ones(env_count, bool)
    mask = options["reset_mask"]
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"reset_mask must be a NumPy array, not {type(mask).__name__}")
    if mask.shape != (env_count,):
        raise ValueError(f"reset_mask must have shape {(env_count,)}, not {mask.shape}")
    if mask.dtype != bool:
        raise TypeError(f"reset_mask must have dtype bool, not {mask.dtype}")
    if not mask.any():
        raise ValueError("reset_mask must have at least one True value")
    return mask


class BackgroundStep(gym.vector.VectorWrapper):
    """Step in another thread. The result of `step` waits for that thread when it is unpacked."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__(envs)
        self.executor = concurrent.futures.ThreadPoolExecutor(1)

    def step(self, actions: Any) -> Any:
        future = self.executor.submit(self.env.step, actions)

        def wait_for_result() -> Iterator[Any]:
            yield from future.result()

        return wait_for_result()

    def close(self, **options: Any) -> None:
        self.executor.shutdown()
        super().close(**options)


class NextStepAutoreset(gym.vector.VectorWrapper):
    """Apply next-step autoreset to episodes that an inner wrapper ended, which the base environment does not see."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> ResetResult:
        self.ended = getattr(self, "ended", False) & ~get_reset_mask(options, self.num_envs)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> StepResult:
        states, rewards, terminated, truncated, info = self.env.step(actions)
        if self.ended.any():
            states, _ = self.env.reset(options={"reset_mask": self.ended})
            is_running = ~self.ended
            rewards, terminated, truncated = rewards * is_running, terminated & is_running, truncated & is_running
            info = {name: value & is_running if name.startswith("_") else value for name, value in info.items()}
        self.ended = terminated | truncated
        return states, rewards, terminated, truncated, info


class DownsampleObservation(gym.vector.VectorWrapper):
    """Replace each state with its newest `depth` frames, downsampled.

    pygame's gray levels differ between processors. `jitter` varies them between training episodes too.
    """

    def __init__(self, envs: gym.vector.VectorEnv, depth: int, jitter: int) -> None:
        super().__init__(envs)
        self.depth, self.jitter = depth, jitter
        self.single_observation_space = gym.spaces.Box(0, 255, (depth, *DOWNSAMPLED_SHAPE), np.uint8)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.states = np.zeros((self.num_envs, depth, *DOWNSAMPLED_SHAPE), np.uint8)
        self.shifts = np.zeros((self.num_envs, 1, 1, 1), np.int16)
        self.rng = np.random.default_rng()

    def downsample_states(self, stacks: np.ndarray, selection: Any) -> np.ndarray:
        frames = stacks[selection, -self.depth :].copy()
        if self.jitter:  # only the dashboard, since ROAD_CONTRAST removes any shift from the view
            dashboards = frames[..., DASHBOARD_TOP:, :]
            dashboards[:] = np.clip(dashboards + self.shifts[selection], 0, 255)
        self.states[selection] = downsample_frames(frames)
        return self.states.copy()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> ResetResult:
        mask = get_reset_mask(options, self.num_envs)
        stacks, info = self.env.reset(seed=seed, options=options)
        if entropy := [int(value) for value in np.ravel(seed) if value is not None]:  # one seed, or a list
            self.rng = np.random.default_rng([*entropy, 1])
        self.shifts[mask, 0, 0, 0] = self.rng.integers(-self.jitter, self.jitter + 1, mask.sum())
        return self.downsample_states(stacks, mask), info

    def step(self, actions: Any) -> StepResult:
        stacks, rewards, terminated, truncated, info = self.env.step(actions)
        return self.downsample_states(stacks, slice(None)), rewards, terminated, truncated, info


class MirrorEpisodes(gym.vector.VectorWrapper):
    """Flip the states and steering of alternate episodes. Tracks turn mostly left, and this balances the data."""

    def __init__(self, envs: gym.vector.VectorEnv, action_permutation: list[int]) -> None:
        super().__init__(envs)
        self.action_permutation = np.array(action_permutation)
        self.is_mirrored = np.arange(self.num_envs) % 2 == 0

    def flip_observations(self, states: np.ndarray) -> np.ndarray:
        """Flip in place, since the inner environment returns a new array."""
        states[self.is_mirrored] = states[self.is_mirrored][..., ::-1]
        return states

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> ResetResult:
        self.is_mirrored ^= get_reset_mask(options, self.num_envs)
        states, info = self.env.reset(seed=seed, options=options)
        return self.flip_observations(states), info

    def step(self, actions: Any) -> StepResult:
        mirrored_actions = get_controls(self.action_permutation, actions, (self.num_envs,))
        actions = np.where(self.is_mirrored, mirrored_actions, actions)
        states, rewards, terminated, truncated, info = self.env.step(actions)
        return self.flip_observations(states), rewards, terminated, truncated, info
