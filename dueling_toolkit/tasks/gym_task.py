"""Any Gymnasium task with discrete actions (--env-id)."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from dueling_toolkit.agents.networks import Affine, Standardize, make_centered_conv_trunk, make_dense_layers
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.common.console import print_warning
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.envs import adapters
from dueling_toolkit.envs.seeds import get_training_seed, seed_global_rngs
from dueling_toolkit.tasks import user_envs
from dueling_toolkit.tasks.atari import Atari
from dueling_toolkit.tasks.fields import define_setting
from dueling_toolkit.tasks.precedence import ENVIRONMENT_SETTINGS
from dueling_toolkit.tasks.settings import EpisodeResult, Settings
from dueling_toolkit.tasks.user_envs import WRAPPERS, find_gym_spec, get_name

IMAGE_FALLBACK_STEPS = 27_000
MAX_SCALED_RANGE = 2.5  # wider bounds, such as those of velocities, are usually far beyond the typical values
STATISTICS_STEPS = (200, 2000)  # the range of the random steps that measure the observations: 1% of the run
# The fast preset's differences for these kinds of observation. The class's defaults are for vectors.
DISCRETE_VALUES: SettingValues = {"n_steps": 3, "epsilon_drop": 5e-6, "priority": 0.0, "random_steps": 0}
IMAGE_SETTINGS = ["total_steps", "gamma", "n_steps", "learning_rate", "anneal_fraction", "huber_delta", "max_grad_norm"]
IMAGE_SETTINGS += ["batch_size", "train_frequency", "target_network_frequency", "epsilon_drop", "end_e", "num_envs"]
IMAGE_SETTINGS += ["optimizer", "learning_starts", "random_steps", "buffer_size"]
IMAGE_VALUES: SettingValues = {name: getattr(Atari, name) for name in IMAGE_SETTINGS} | {"reward_scale": 1.0}
TEXTBOOK: SettingValues = {  # one-step DQN with uniform replay
    "n_steps": 1,
    "random_steps": 0,
    "priority": 0.0,
    "layer_norm": False,
    "optimizer": "adam",
    "anneal_fraction": 0.0,
    "batch_size": 128,
    "train_frequency": 64,
}


def make_bounds_scaling(space: Any) -> Affine:
    """Scale narrowly bounded inputs, except one-hot ones, to the range -2 to 2."""
    low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (space.low, space.high))
    is_binary = (low == 0) & (high == 1)
    is_bytes = (low == 0) & (high == 255)
    is_scaled = ((high - low < MAX_SCALED_RANGE) & (high > low) & ~is_binary) | is_bytes
    mean, gain = torch.where(is_scaled, (low + high) / 2, 0), torch.where(is_scaled, 4 / (high - low), 1)
    return Affine(mean.float(), gain.float())


@dataclass(frozen=True)
class GymTask(Settings):
    task = "Gymnasium"
    selector = "env_id"
    presets = {"fast": {}, "textbook": TEXTBOOK}
    steps_envs_in_thread = False  # Python environments hold the GIL

    total_steps: int = 400_000
    gamma: float = 0.99
    n_steps: int = 5
    optimizer: str = "muon"
    learning_rate: float = 1e-3
    huber_delta: float = 10.0
    num_envs: int = 128
    train_frequency: int = 128
    target_network_frequency: int = 640
    buffer_size: int = 200_000
    learning_starts: int = 1000
    random_steps: int = 25_000
    end_e: float = 0.02
    eval_episodes: int = 20
    final_episodes: int = 100

    env_id: str = define_setting("CartPole-v1", "any Gymnasium task with discrete actions: Id, module:Id or FILE.py:Id")
    env_kwargs: Any = define_setting(
        (), "arguments of gym.make", validator=user_envs.normalize_env_kwargs, metavar="KEY=VALUE"
    )
    env_wrapper: Any = define_setting(
        (), "wrappers, innermost first", validator=user_envs.normalize_wrappers, metavar="FILE.py:CLASS"
    )
    max_episode_steps: int = define_setting(0, "the episode step limit; 0 keeps the task's own")
    fallback_steps: int = define_setting(10_000, "the step limit of a task that has vector states and no limit", 1)
    reward_scale: float = define_setting(0.1, "factor on training rewards", 1e-9, 1e9)
    hidden_size: int = define_setting(128, "the MLP's width; each stream has half of it", 2, 4096)
    layer_norm: bool = define_setting(True, "LayerNorm in the MLP")
    standardise: bool = define_setting(True, "scale vectors by measured statistics, instead of by their bounds")

    def __post_init__(self) -> None:
        super().__post_init__()
        if get_name(self.env_id) not in gym.registry:
            user_envs.import_env(self.env_id)
        for reference in self.env_wrapper:
            if get_name(reference) not in WRAPPERS:
                user_envs.import_wrapper(reference)

    @classmethod
    def from_dict(cls, values: SettingValues) -> Self:
        """Reject what the user has not named, since a file must not be able to cause an import."""
        env_id = str(values.get("env_id", cls.env_id))
        references = user_envs.normalize_wrappers(values.get("env_wrapper", ()))
        if any(get_name(reference) not in WRAPPERS for reference in references):
            raise UsageError(f"its task has wrappers; pass --env-id {env_id} --env-wrapper {' '.join(references)}")
        find_gym_spec(env_id)
        return super().from_dict(values)

    @classmethod
    def get_preset_values(cls, preset: str, overrides: SettingValues) -> SettingValues:
        values = super().get_preset_values(preset, overrides)
        if preset != "fast":
            return values
        task = cls(**{name: value for name, value in overrides.items() if name in ENVIRONMENT_SETTINGS})
        with contextlib.suppress(Exception), task.make_base_env() as env:  # check_environment reports a failure
            if adapters.is_image_space(env.observation_space):
                return IMAGE_VALUES | values
            if adapters.is_discrete_space(env.observation_space):
                return DISCRETE_VALUES | values
        return values

    def __getstate__(self) -> tuple[Any, ...]:
        spec = find_gym_spec(self.env_id)
        if isinstance(spec.entry_point, str):  # a worker may be unable to import the user's file by name
            spec = dataclasses.replace(spec, entry_point=gym.envs.registration.load_env_creator(spec.entry_point))
        return vars(self), spec, {name: WRAPPERS[name] for name in map(get_name, self.env_wrapper)}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Register the environment and its wrappers in this process too."""
        attributes, spec, wrappers = state
        vars(self).update(attributes)
        WRAPPERS.update(wrappers)
        if not spec.id.startswith("ALE/"):
            gym.registry.setdefault(spec.id, spec)

    def with_environment(self, options: SettingValues) -> Self:
        requested = dataclasses.replace(self, **options)
        names = [list(map(get_name, (task.env_id, *task.env_wrapper))) for task in (self, requested)]
        if names[0] != names[1]:
            raise UsageError(f"it was trained on {' with '.join(names[0])}, not on {' with '.join(names[1])}")
        merged = dataclasses.replace(self, env_kwargs=(*self.env_kwargs, *requested.env_kwargs))  # the later value wins
        is_unchanged = user_envs.parse_env_kwargs(merged.env_kwargs) == user_envs.parse_env_kwargs(self.env_kwargs)
        return self if is_unchanged else merged

    def make_base_env(self, **options: Any) -> gym.Env:
        """Return the user's environment inside the user's wrappers."""
        options = {"disable_env_checker": True, **options, **user_envs.parse_env_kwargs(self.env_kwargs)}
        if self.max_episode_steps:
            options["max_episode_steps"] = self.max_episode_steps
        try:
            env = gym.make(find_gym_spec(self.env_id), **options)
        except (gym.error.Error, ImportError, TypeError) as error:
            raise UsageError(f"--env-id {self.env_id}: {error}") from None
        for reference in self.env_wrapper:
            env = WRAPPERS[get_name(reference)](env)
        if not isinstance(env.action_space, gym.spaces.Discrete):
            advice = "choose some with --env-kwargs or an --env-wrapper"
            raise UsageError(f"DQN needs discrete actions, and {self.env_id} has {env.action_space}; {advice}")
        return env

    def make_env(self, purpose: str) -> gym.Env:
        env = None
        if purpose == "score":  # the task may have no such mode, or no such parameter
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                env = self.make_base_env(render_mode="rgb_array")
        return self.adapt_env(env or self.make_base_env(), purpose)

    def adapt_env(self, env: gym.Env, purpose: str) -> gym.Env:
        has_images = adapters.is_image_space(env.observation_space)
        has_limit = any(isinstance(wrapper, gym.wrappers.TimeLimit) for wrapper in adapters.list_wrappers(env))
        env = adapters.StepAdapter(env, keeps_info=purpose == "score")
        if not has_limit:
            env = adapters.FallbackTimeLimit(env, IMAGE_FALLBACK_STEPS if has_images else self.fallback_steps)
        env = adapters.adapt_images(env) if has_images else adapters.adapt_vectors(env)
        return gym.wrappers.RecordEpisodeStatistics(env) if purpose == "train" else env

    def make_envs(self, purpose: str, count: int) -> gym.vector.VectorEnv:
        return adapters.ScaleReward(super().make_envs(purpose, count), self.reward_scale, purpose != "train")

    def check_environment(self) -> None:
        with warnings.catch_warnings(record=True, action="always") as checker_warnings, seed_global_rngs(self.seed):
            try:
                with self.adapt_env(self.make_base_env(disable_env_checker=False), "score") as env:
                    _, info = env.reset(seed=get_training_seed(self.seed, 0))
                    env.step(0)
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(user_envs.format_env_error(self.env_id, error, checker_warnings)) from error
        for wrapper in adapters.list_wrappers(env):
            if isinstance(wrapper, adapters.RUNNING_NORMALIZERS) and wrapper.update_running_mean:
                raise UsageError(
                    f"{self.env_id} applies {type(wrapper).__name__}, whose statistics differ in each copy of the "
                    "environment; remove it. This trainer standardises observations itself, and has --reward-scale"
                )
        if "action_mask" in info:
            print_warning('info["action_mask"] is not used; the agent has to learn which actions have no effect')

    def sample_observations(self) -> torch.Tensor:
        """Return the states of random play in training episodes."""
        seed, rng = get_training_seed(self.seed, 0), np.random.default_rng(self.seed)
        with seed_global_rngs(seed), self.make_env("train") as env:
            states, action_space = [env.reset(seed=seed)[0]], cast(gym.spaces.Discrete, env.action_space)
            for action in rng.integers(action_space.n, size=np.clip(self.total_steps // 100, *STATISTICS_STEPS)):
                state, _, terminated, truncated, _ = env.step(action)
                states += [state, env.reset()[0]] if terminated or truncated else [state]
        adapters.check_observations(np.array(states))
        return torch.from_numpy(np.array(states))

    def make_network(self, shape: tuple[int, ...], actions: int, **options: Any) -> nn.Module:
        if len(shape) > 1:
            return super().make_network(shape, actions, **{"trunk": make_centered_conv_trunk} | options)
        if self.standardise:
            scaling: nn.Module = Standardize(self.sample_observations())
        else:
            with self.make_env("validate") as env:
                scaling = make_bounds_scaling(env.observation_space)
        trunk = nn.Sequential(scaling, *make_dense_layers(shape[0], self.hidden_size, self.layer_norm))
        return super().make_network(
            shape, actions, **{"trunk": lambda _: trunk, "hidden": self.hidden_size // 2} | options
        )

    def get_nonstandard_settings(self) -> SettingValues:
        texts = {"env_kwargs": " ".join(self.env_kwargs), "env_wrapper": " ".join(self.env_wrapper)}
        values = {"env_id": self.env_id, **texts, "max_episode_steps": self.max_episode_steps}
        return {name: value for name, value in values.items() if value}

    def get_episode_outcome(self, env: gym.Env, info: dict[str, Any]) -> dict[str, Any]:
        return {"fallback_limit": info["fallback_limit"]} if "fallback_limit" in info else {}

    def summarize_episodes(self, results: Sequence[EpisodeResult]) -> dict[str, Any]:
        count = sum("fallback_limit" in result for result in results)
        return {"ended_by_fallback_limit": count} if count else {}

    def format_episodes(self, results: Sequence[EpisodeResult]) -> list[str]:
        limits = [result["fallback_limit"] for result in results if "fallback_limit" in result]
        return [
            f"{len(limits)} of {len(results)} episodes were ended by this trainer's limit of {limit:,} steps, "
            "since the task has none; --max-episode-steps sets another"
            for limit in limits[:1]
        ]
