"""The settings that all tasks share, and the methods that a task implements."""

import dataclasses
import json
import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium as gym
import numpy as np
from torch import nn

from dueling_toolkit.agents.networks import make_dueling_network
from dueling_toolkit.checkpoints.records import Checkpoint, SettingValues
from dueling_toolkit.common.errors import UsageError, format_flag
from dueling_toolkit.common.processes import MAX_WORKERS
from dueling_toolkit.common.system import CORE_COUNT, DEFAULT_CORE_COUNT, has_native_bf16, select_device
from dueling_toolkit.envs.seeds import MAX_ENVS, MAX_SCORING_SEED
from dueling_toolkit.tasks.fields import (
    MAX_INTEGER,
    DefaultFloat,
    DefaultInt,
    define_setting,
    get_field_specs,
    mark_default,
    validate_setting,
)
from dueling_toolkit.tasks.precedence import EffectiveValue, check_names, resolve_settings

# The setting that each parameter of Agent receives.
AGENT_PARAMETERS = {
    "double_q": "double_q",
    "gamma": "gamma",
    "epsilon": "start_e",
    "epsilon_decay": "epsilon_decay",
    "epsilon_min": "end_e",
    "capacity": "buffer_size",
    "lr": "learning_rate",
    "epsilon_drop": "epsilon_drop",
    "huber_delta": "huber_delta",
    "max_grad_norm": "max_grad_norm",
}

type EpisodeResult = dict[str, Any]  # "seed", "score" and the keys of Settings.get_episode_outcome


class IdleAction(NamedTuple):
    """A policy that never changes its action, which any trained one should beat."""

    action: int = 0
    description: str = "always taking action 0"
    max_score: float = math.inf  # a policy that scores more is not compared with it


@dataclasses.dataclass(frozen=True)
class Settings:
    """A subclass names its `task`, and implements `make_env` and usually `make_network`."""

    task: ClassVar[str]
    presets: ClassVar[dict[str, SettingValues]] = {"fast": {}}  # each preset's differences from the defaults
    scoring_episodes: ClassVar[int] = 100
    summary_columns: ClassVar[tuple[str, ...]] = ()  # the keys of summarize_episodes that a table shows
    steps_envs_in_thread: ClassVar[bool] = True  # a gain only if stepping releases the GIL for most of its time
    selector: ClassVar[str] = ""  # the setting whose flag selects this task

    seed: int = define_setting(
        0, "the run's seed; with --evaluate or --watch, the first episode's", 0, MAX_SCORING_SEED
    )
    total_steps: int = define_setting(
        500_000, "steps to train for", 1, aliases=("--total-timesteps",), alternative=("total_episodes", MAX_INTEGER)
    )
    total_episodes: int = define_setting(0, "episodes to train for; 0 is no limit", alternative=("total_steps", 0))
    init_from: str = define_setting("", "fine-tune this checkpoint, starting from its weights and settings")
    double_q: bool = define_setting(True, "Double DQN: the online network selects the next action")
    dueling: bool = define_setting(True, "value and advantage streams, instead of one stream twice as wide")
    advantage: str = define_setting("mean", "what is subtracted from the advantages", choices=("mean", "max", "none"))
    gamma: float = define_setting(0.97, "discount per step", 0, 1)
    n_steps: int = define_setting(3, "rewards summed before the target bootstraps", 1, 100)
    optimizer: str = define_setting(
        "adam", "Adam, or Muon for hidden weights and Adam for the rest", choices=("adam", "muon")
    )
    learning_rate: float = define_setting(5e-4, "the optimizer's learning rate", 1e-9, 1)
    anneal_fraction: float = define_setting(
        0.5, "final fraction of the run, which anneals the learning rate to 0", 0, 1
    )
    huber_delta: float = define_setting(3.0, "TD error beyond which the loss is linear instead of quadratic", 1e-6)
    max_grad_norm: float = define_setting(0.0, "clip the gradient to this norm (the paper uses 10); 0 disables it")
    rescale_gradient: bool = define_setting(False, "scale the streams' gradient into the trunk by 1/sqrt(2)")
    batch_size: int = define_setting(256, "transitions per update", 1, 16_384)
    train_frequency: int = define_setting(32, "steps per update", 1)
    target_network_frequency: int = define_setting(1600, "steps per target network sync", 1)
    buffer_size: int = define_setting(400_000, "transitions in the replay memory", 1)
    priority: float = define_setting(0.6, "prioritised replay's exponent alpha; 0 is uniform replay", 0, 1)
    learning_starts: int = define_setting(2000, "transitions collected before the first update", 1)
    random_steps: int = define_setting(
        0, "first steps with held random actions; they end early when two rewards differ, or at 1/16 of a run"
    )
    start_e: float = define_setting(1.0, "initial epsilon, the probability of a random action", 0, 1)
    end_e: float = define_setting(0.01, "minimum epsilon", 0, 1)
    epsilon_decay: float = define_setting(1.0, "epsilon's factor per step", 0, 1, alternative=("epsilon_drop", 1.0))
    epsilon_drop: float = define_setting(5e-5, "epsilon's decrement per step", 0, 1, alternative=("epsilon_decay", 0.0))
    weight_average: float = define_setting(0.99, "EMA decay per update of the saved policy's weights", 0, 0.9999)
    num_envs: int = define_setting(32, "environments stepped as one batch", 1, MAX_ENVS)
    log_every: int = define_setting(10_000, "steps between rows of metrics.csv", 1)
    eval_freq: int = define_setting(
        0, "steps between validations, which select best.pt; 0 is ten per run, and up to three early ones"
    )
    eval_episodes: int = define_setting(40, "episodes per validation", 1, 10_000)
    final_episodes: int = define_setting(20, "scoring episodes at the end of the run", 1, 10_000)
    workers: int = define_setting(
        DEFAULT_CORE_COUNT - 1, "extra scoring processes; 0 also disables the environments' thread", 0, MAX_WORKERS
    )
    threads: int = define_setting(min(CORE_COUNT // 2, 4) or 1, "the learner's CPU threads", 1, 256)
    device: str = define_setting("auto", "the learner's device", choices=("auto", "cpu", "cuda", "mps"))
    bf16: bool = define_setting(False, "train in bfloat16, which needs hardware support")
    tensorboard: bool = define_setting(False, "also write TensorBoard logs to the run directory")

    def __init_subclass__(cls) -> None:
        for name, spec in get_field_specs(Settings).items():
            if spec.alternative and name in vars(cls):
                setattr(cls, name, mark_default(vars(cls)[name]))

    def __post_init__(self) -> None:
        specs, values = get_field_specs(type(self)), vars(self)
        default_names = {name for name in specs if isinstance(values[name], DefaultInt | DefaultFloat)}
        for name, spec in specs.items():
            if vars(type(self)).get(name, spec.default) != spec.default:
                raise UsageError(f"a new default for {name} needs a type annotation and @dataclass(frozen=True)")
            value = validate_setting(name, values[name], spec)
            values[name] = mark_default(value) if name in default_names else value
        for name in default_names:
            other, disabled_value = specs[name].alternative or (name, None)
            if other not in default_names and values[other] != specs[other].alternative[1]:
                values[name] = disabled_value

    @classmethod
    def create(cls, preset: str | None = None, **overrides: Any) -> Self:
        return resolve_settings(cls, overrides, preset)

    @classmethod
    def from_dict(cls, values: SettingValues) -> Self:
        """Invert `to_dict`."""
        check_names(cls, values)
        return cls(**values)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        cls.check_task(checkpoint["task"])
        return cls.from_dict(checkpoint["settings"])

    @classmethod
    def check_task(cls, task: str) -> None:
        if task != cls.task:
            raise UsageError(f"the file is for the task {task!r}, and {cls.__name__} is for {cls.task!r}")

    @classmethod
    def get_preset_values(cls, preset: str, overrides: SettingValues) -> SettingValues:
        return cls.presets[preset]

    @classmethod
    def expand_aliases(cls, overrides: SettingValues, preset: str | None) -> SettingValues:
        """Replace any setting that expands to several others."""
        return overrides

    @classmethod
    def check_edited_config(cls, values: SettingValues, overrides: SettingValues) -> None:
        """Raise UsageError if the values of a config.json contradict each other."""

    def get_values(self, excluded_names: Collection[str] = ()) -> SettingValues:
        return {name: getattr(self, name) for name in get_field_specs(type(self)) if name not in excluded_names}

    def to_dict(self) -> SettingValues:
        """Return plain values, which both JSON and `weights_only` loading accept."""
        return json.loads(json.dumps(self.get_values(), default=lambda array: array.tolist()))

    def find_inactive_settings(self) -> dict[str, EffectiveValue]:
        """Return the settings that other settings or the hardware make inactive."""
        effective_values = {}
        if not self.dueling:
            effective_values["advantage"] = EffectiveValue("mean", "--no-dueling has no advantage stream")
            effective_values["rescale_gradient"] = EffectiveValue(False, "--no-dueling has only one stream")
        if self.init_from:
            effective_values["random_steps"] = EffectiveValue(0, "--init-from starts from a trained policy")
        if self.bf16 and not self.uses_bf16():
            effective_values["bf16"] = EffectiveValue(False, "this device has no native bfloat16")
        return effective_values

    def uses_bf16(self) -> bool:
        return self.bf16 and has_native_bf16(select_device(self.device))

    def with_environment(self, options: SettingValues) -> Self:
        """Apply the ENVIRONMENT_SETTINGS of a command that opens a checkpoint, or raise UsageError."""
        if unknown := options.keys() - ({"env_kwargs"} & get_field_specs(type(self)).keys()):
            raise UsageError(f"it is for the task {self.task}, which cannot take {format_flag(min(unknown))}")
        return dataclasses.replace(self, **options)

    def check_environment(self) -> None:
        """Before a run, raise UsageError if the task cannot be trained."""

    def make_env(self, purpose: str) -> gym.Env:
        """Return an environment to "train", "validate" or "score" in. Training reads info["episode"]["r"]."""
        raise NotImplementedError

    def make_envs(self, purpose: str, count: int) -> gym.vector.VectorEnv:
        """Return a batch of environments, whose states are the network's input."""
        return gym.vector.SyncVectorEnv([lambda: self.make_env(purpose)] * count)

    def make_network(self, shape: tuple[int, ...], actions: int, **options: Any) -> nn.Module:
        """Return a network from states (B, *shape) to Q-values (B, actions). `options` go to DuelingDQN."""
        options |= {"dueling": self.dueling, "advantage": self.advantage}
        return make_dueling_network(shape, actions, self.rescale_gradient, self.uses_bf16(), **options)

    def preprocess(self, states: np.ndarray) -> np.ndarray:
        """Convert a batch of `make_env`'s states to the network's input."""
        return states

    def get_agent_kwargs(self) -> dict[str, Any]:
        return {}

    def get_action_names(self, count: int) -> list[str]:
        return [f"action {index}" for index in range(count)]

    def get_idle_action(self) -> IdleAction | None:
        return IdleAction()

    def get_nonstandard_settings(self) -> SettingValues:
        """Return whatever makes this policy's score incomparable with the task's standard one."""
        return {}

    def get_episode_outcome(self, env: gym.Env, info: dict[str, Any]) -> dict[str, Any]:
        """Return what a report records about a finished episode, beside its score."""
        return {}

    def summarize_episodes(self, results: Sequence[EpisodeResult]) -> dict[str, Any]:
        return {}

    def format_episodes(self, results: Sequence[EpisodeResult]) -> list[str]:
        """Return lines to print below the score."""
        return []
