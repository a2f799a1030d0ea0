"""Any Gymnasium task with discrete actions (--env-id)."""

import importlib
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from dueling_toolkit.agents.networks import Affine, make_centered_conv_trunk, make_dense_layers
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs.wrappers import StepResult
from dueling_toolkit.tasks.fields import define_setting
from dueling_toolkit.tasks.settings import Settings

MIN_IMAGE_SIZE = 36  # smaller grids are flattened to vectors
FALLBACK_STEP_LIMITS = {False: 1000, True: 27_000}  # by whether states are images, for a task with no time limit
MAX_SCALED_RANGE = 2.5  # wider bounds, such as those of velocities, are usually far beyond the typical values
TEXTBOOK: SettingValues = {  # one-step DQN with uniform replay
    "gamma": 0.99,
    "n_steps": 1,
    "priority": 0.0,
    "layer_norm": False,
    "anneal_fraction": 0.0,
    "learning_rate": 1e-3,
    "batch_size": 128,
    "train_frequency": 64,
}


class ScaleReward(gym.vector.VectorWrapper):
    """Scale rewards, or with `report_only` put the scaled step in info["training_signal"], as RewardShaping does."""

    def __init__(self, envs: gym.vector.VectorEnv, scale: float, report_only: bool) -> None:
        super().__init__(envs)
        self.scale, self.report_only = scale, report_only

    def step(self, actions: Any) -> StepResult:
        states, rewards, terminated, truncated, info = self.env.step(actions)
        if self.report_only:
            info["training_signal"] = self.scale * rewards, terminated, truncated
            return states, rewards, terminated, truncated, info
        return states, self.scale * rewards, terminated, truncated, info


def is_image_space(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and sum(size >= MIN_IMAGE_SIZE for size in space.shape) >= 2


def adapt_images(env: gym.Env) -> gym.Env:
    """Convert gray or RGB images to stacks (4, 84, 84). Channel-first states pass through."""
    space: Any = env.observation_space
    if space.dtype != np.uint8 or len(space.shape) > 3:
        raise UsageError(f"image observations must be uint8 with 2 or 3 dimensions, not {space}")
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
    if isinstance(space, gym.spaces.Box) and len(space.shape) == 1 and space.dtype == np.float32:
        return env
    if not space.is_np_flattenable:
        raise UsageError(f"observations must have a fixed size, and this task has {space}")
    flat_space: Any = gym.spaces.flatten_space(space)
    with np.errstate(over="ignore"):
        vector_space = gym.spaces.Box(flat_space.low.astype(np.float32), flat_space.high.astype(np.float32))
    return gym.wrappers.TransformObservation(
        env, lambda observation: np.asarray(gym.spaces.flatten(space, observation), np.float32), vector_space
    )


def make_vector_trunk(space: gym.spaces.Box, width: int, layer_norm: bool) -> nn.Sequential:
    """Scale narrowly bounded inputs, except one-hot ones, to the range -2 to 2, and apply two dense layers."""
    low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (space.low, space.high))
    is_binary = (low == 0) & (high == 1)
    is_bytes = (low == 0) & (high == 255)
    is_scaled = ((high - low < MAX_SCALED_RANGE) & (high > low) & ~is_binary) | is_bytes
    mean, gain = torch.where(is_scaled, (low + high) / 2, 0), torch.where(is_scaled, 4 / (high - low), 1)
    return nn.Sequential(Affine(mean.float(), gain.float()), *make_dense_layers(len(low), width, layer_norm))


@dataclass(frozen=True)
class GymTask(Settings):
    task = "Gymnasium"
    selector = "env_id"
    presets = {"fast": {}, "textbook": TEXTBOOK}
    steps_envs_in_thread = False  # Python environments hold the GIL

    total_steps: int = 400_000
    gamma: float = 0.995
    n_steps: int = 5
    learning_rate: float = 2e-3
    huber_delta: float = 10.0
    num_envs: int = 128
    train_frequency: int = 128
    target_network_frequency: int = 640
    buffer_size: int = 200_000
    learning_starts: int = 1000
    end_e: float = 0.02
    eval_episodes: int = 20
    final_episodes: int = 100

    env_id: str = define_setting("CartPole-v1", "any Gymnasium task with discrete actions, as its id or module:id")
    max_episode_steps: int = define_setting(0, "the episode step limit; 0 keeps the task's own")
    reward_scale: float = define_setting(0.1, "factor on training rewards", 1e-6, 1000)
    hidden_size: int = define_setting(128, "the MLP's width; each stream has half of it", 2, 4096)
    layer_norm: bool = define_setting(True, "LayerNorm in the MLP")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env_id.rpartition(":")[2] not in gym.registry:
            import_env_module(self.env_id)

    @classmethod
    def from_dict(cls, values: SettingValues) -> Self:
        find_gym_spec(str(values.get("env_id", cls.env_id)))  # a file must not be able to cause an import
        return super().from_dict(values)

    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        return vars(self), find_gym_spec(self.env_id)

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        """Register the environment in this process too."""
        attributes, spec = state
        vars(self).update(attributes)
        if not spec.id.startswith("ALE/"):
            gym.registry.setdefault(spec.id, spec)

    def make_base_env(self) -> gym.Env:
        spec = find_gym_spec(self.env_id)
        try:
            env = gym.make(spec, max_episode_steps=self.max_episode_steps or None, disable_env_checker=True)
        except (gym.error.Error, ImportError) as error:
            raise UsageError(f"--env-id {self.env_id}: {error}") from None
        if not isinstance(env.action_space, gym.spaces.Discrete):
            advice = ". For CarRacing, omit --env-id" if spec.name == "CarRacing" else ""
            raise UsageError(f"DQN needs discrete actions, and {self.env_id} has {env.action_space}{advice}")
        return env

    def make_env(self, purpose: str) -> gym.Env:
        env = self.make_base_env()
        if purpose == "score" and "rgb_array" in env.metadata.get("render_modes", ()):
            with env:
                env = gym.make(env.spec or find_gym_spec(self.env_id), render_mode="rgb_array")
        has_images = is_image_space(env.observation_space)
        if not (env.spec and env.spec.max_episode_steps):
            env = gym.wrappers.TimeLimit(env, FALLBACK_STEP_LIMITS[has_images])
        action_space: Any = env.action_space
        if first_action := int(action_space.start):
            env = gym.wrappers.TransformAction(
                env, lambda action: first_action + int(action), gym.spaces.Discrete(action_space.n)
            )
        env = adapt_images(env) if has_images else adapt_vectors(env)
        return gym.wrappers.RecordEpisodeStatistics(env) if purpose == "train" else env

    def make_envs(self, purpose: str, count: int) -> gym.vector.VectorEnv:
        return ScaleReward(super().make_envs(purpose, count), self.reward_scale, report_only=purpose != "train")

    def get_observation_space(self) -> Any:
        with self.make_env("validate") as env:
            return env.observation_space

    def make_network(self, shape: tuple[int, ...], actions: int, **options: Any) -> nn.Module:
        if len(shape) > 1:
            return super().make_network(shape, actions, **{"trunk": make_centered_conv_trunk} | options)
        trunk = make_vector_trunk(self.get_observation_space(), self.hidden_size, self.layer_norm)
        return super().make_network(
            shape, actions, **{"trunk": lambda _: trunk, "hidden": self.hidden_size // 2} | options
        )

    def get_nonstandard_settings(self) -> SettingValues:
        return {"env_id": self.env_id} | (
            {"max_episode_steps": self.max_episode_steps} if self.max_episode_steps else {}
        )


def import_env_module(env_id: str) -> None:
    """Import the module of a "module:id", which registers the environment."""
    if module_name := env_id.rpartition(":")[0]:
        try:
            importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise UsageError(f"--env-id {env_id}: {error}") from None


def find_gym_spec(env_id: str) -> Any:
    """Look up `env_id` without importing its module."""
    module_name, _, name = env_id.rpartition(":")
    if name.startswith("ALE/"):
        import_env_module(f"ale_py:{name}")
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        advice = f" To import {module_name}, pass --env-id {env_id}." if module_name else ""
        raise UsageError(f"--env-id {env_id}: {error}{advice}") from None
