"""Adapt any Gymnasium environment's observations, rewards and seeds to the trainer."""

from typing import Any

import gymnasium as gym
import numpy as np

from dueling_toolkit.common.errors import UsageError, check_rewards
from dueling_toolkit.envs.seeds import fold_seed
from dueling_toolkit.envs.wrappers import ResetResult, StepResult

MIN_IMAGE_SIZE = 36  # smaller grids are flattened to vectors
RUNNING_NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)


def list_wrappers(env: gym.Env) -> list[gym.Wrapper]:
    return [env, *list_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def check_observations(states: np.ndarray) -> None:
    if states.dtype.kind == "f" and not np.isfinite(states).all():
        raise UsageError("the environment returned an observation with NaN or infinity; fix its observations")


class StepAdapter(gym.Wrapper):
    """Take actions from 0, pass on 32-bit seeds, and return plain scalars.

    `info` is dropped unless `keeps_info`, since vector environments cannot batch an arbitrary one.
    """

    def __init__(self, env: gym.Env, keeps_info: bool) -> None:
        super().__init__(env)
        space: Any = env.action_space
        self.keeps_info, self.first_action = keeps_info, int(space.start)
        self.action_space = gym.spaces.Discrete(space.n)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        state, info = self.env.reset(seed=None if seed is None else fold_seed(seed))
        return state, dict(info) if self.keeps_info else {}

    def step(self, action: Any) -> StepResult:
        state, reward, terminated, truncated, info = self.env.step(self.first_action + int(action))
        if np.size(reward) != 1:  # type: ignore[arg-type]
            raise UsageError(f"the reward must be one number, not {reward!r:.80}; combine them with an --env-wrapper")
        reward = float(np.asarray(reward).item())
        return state, reward, bool(terminated), bool(truncated), dict(info) if self.keeps_info else {}


class FallbackTimeLimit(gym.wrappers.TimeLimit):
    """The limit for a task that has none. Where it ends an episode, it is in info["fallback_limit"]."""

    def step(self, action: Any) -> StepResult:
        state, reward, terminated, truncated, info = super().step(action)
        if not terminated and self._elapsed_steps == self._max_episode_steps:
            info["fallback_limit"] = self._max_episode_steps
        return state, reward, terminated, truncated, info


class ScaleReward(gym.vector.VectorWrapper):
    """Scale rewards, or with `report_only` put the scaled step in info["training_signal"], as RewardShaping does."""

    def __init__(self, envs: gym.vector.VectorEnv, scale: float, report_only: bool) -> None:
        super().__init__(envs)
        self.scale, self.report_only = scale, report_only

    def step(self, actions: Any) -> StepResult:
        states, rewards, terminated, truncated, info = self.env.step(actions)
        check_rewards(rewards)
        check_observations(states)
        if self.report_only:
            info["training_signal"] = self.scale * rewards, terminated, truncated
            return states, rewards, terminated, truncated, info
        return states, self.scale * rewards, terminated, truncated, info


def is_image_space(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and sum(size >= MIN_IMAGE_SIZE for size in space.shape) >= 2


def is_discrete_space(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Tuple | gym.spaces.Dict):
        return all(map(is_discrete_space, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)


def is_numeric_space(space: gym.Space) -> bool:
    try:
        return not isinstance(space, gym.spaces.Text) and isinstance(gym.spaces.flatten_space(space), gym.spaces.Box)
    except NotImplementedError:
        return False


def adapt_images(env: gym.Env) -> gym.Env:
    """Convert gray or RGB images to stacks (4, 84, 84). Channel-first states pass through."""
    space: Any = env.observation_space
    if space.dtype != np.uint8 or len(space.shape) > 3:
        raise UsageError(f"image observations must be uint8 with 2 or 3 dimensions, not {space}; add an --env-wrapper")
    if len(space.shape) == 3 and space.shape[0] < MIN_IMAGE_SIZE:
        return env
    env = gym.wrappers.TransformObservation(env, np.asarray, gym.spaces.Box(0, 255, space.shape, np.uint8))
    if space.shape[2:] == (3,):
        env = gym.wrappers.GrayscaleObservation(env)
    elif space.shape[2:] == (1,):
        env = gym.wrappers.ReshapeObservation(env, space.shape[:2])
    elif space.shape[2:]:
        raise UsageError(f"a channel-last image must have 1 or 3 channels, not shape {space.shape}")
    return gym.wrappers.FrameStackObservation(gym.wrappers.ResizeObservation(env, (84, 84)), 4)


def adapt_vectors(env: gym.Env) -> gym.Env:
    """Flatten observations to float32 vectors. A discrete value becomes a one-hot vector."""
    space: Any = env.observation_space
    parts = getattr(space, "spaces", {})
    for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        if not is_numeric_space(part) or is_image_space(part):
            raise UsageError(
                f"the observation's entry {key!r} is {'an image' if is_image_space(part) else type(part).__name__}, "
                "which cannot join a vector; select the image or the numeric entries with an --env-wrapper"
            )
    if not is_numeric_space(space):
        raise UsageError(f"observations must be numbers of a fixed size, not {space}; add an --env-wrapper")
    flat_space: Any = gym.spaces.flatten_space(space)
    with np.errstate(over="ignore"):
        vector_space = gym.spaces.Box(flat_space.low.astype(np.float32), flat_space.high.astype(np.float32))

    def flatten_observation(observation: Any) -> np.ndarray:
        vector = observation if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, observation)
        return np.array(vector, np.float32).reshape(vector_space.shape)

    return gym.wrappers.TransformObservation(env, flatten_observation, vector_space)
