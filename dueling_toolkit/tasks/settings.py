"""The settings that all tasks share, their precedence, and the methods that a task implements."""

import dataclasses
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium as gym
import numpy as np
from torch import nn

from dueling_toolkit.agents.networks import make_dueling_network
from dueling_toolkit.checkpoints.reader import read_checkpoint
from dueling_toolkit.checkpoints.records import Checkpoint, InactiveSetting, SettingValues
from dueling_toolkit.common.errors import UsageError, format_flag, prefix_errors
from dueling_toolkit.common.processes import MAX_WORKERS
from dueling_toolkit.common.system import CORE_COUNT, DEFAULT_CORE_COUNT, has_native_bf16, select_device
from dueling_toolkit.envs.seeds import MAX_ENVS, MAX_SCORING_SEED
from dueling_toolkit.tasks.fields import MAX_INTEGER, define_setting, get_field_specs, validate_setting

HARDWARE_SETTINGS = ("workers", "threads", "device")
MACHINE_SETTINGS = (*HARDWARE_SETTINGS, "tensorboard")  # they do not define what a run learns
FINE_TUNING_LEARNING_RATE = 2e-4
# Each setting's alternative and the value that disables it. An explicit setting disables a default alternative.
ALTERNATIVES = {"total_steps": "total_episodes", "epsilon_decay": "epsilon_drop"}
ALTERNATIVES |= {second: first for first, second in ALTERNATIVES.items()}
DISABLED_VALUES = {"total_steps": MAX_INTEGER, "total_episodes": 0, "epsilon_decay": 1.0, "epsilon_drop": 0.0}
# The setting that each parameter of Agent receives.
AGENT_PARAMETERS = {
    "double_q": "double_q",
    "gamma": "gamma",
    "epsilon": "start_e",
    "epsilon_decay": "epsilon_decay",
    "epsilon_min": "end_e",
    "capacity": "buffer_size",
    "lr": "learning_rate",
    "n_steps": "n_steps",
    "epsilon_drop": "epsilon_drop",
    "huber_delta": "huber_delta",
    "max_grad_norm": "max_grad_norm",
}

type EpisodeResult = dict[str, Any]  # "seed", "score" and the keys of Settings.get_episode_outcome


class EffectiveValue(NamedTuple):
    """The value that runs instead of a setting's own, and why."""

    effective: Any
    reason: str


@dataclasses.dataclass(frozen=True)
class Settings:
    """A subclass names its `task`, and implements `make_env` and usually `make_network`."""

    task: ClassVar[str]
    presets: ClassVar[dict[str, SettingValues]] = {"fast": {}}  # each preset's differences from the defaults
    scoring_episodes: ClassVar[int] = 100
    summary_columns: ClassVar[tuple[str, ...]] = ()  # the keys of summarize_episodes that a table shows
    steps_envs_in_thread: ClassVar[bool] = True  # a gain only if stepping releases the GIL for most of its time
    explicit_names: ClassVar[frozenset[str]] = frozenset()  # per instance: the settings that the user passed

    seed: int = define_setting(
        0, "the run's seed; with --evaluate or --watch, the first episode's", 0, MAX_SCORING_SEED
    )
    total_steps: int = define_setting(500_000, "environment steps to train for", 1, aliases=("--total-timesteps",))
    total_episodes: int = define_setting(0, "episodes to train for; 0 is no limit")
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
    start_e: float = define_setting(1.0, "initial epsilon, the probability of a random action", 0, 1)
    end_e: float = define_setting(0.01, "minimum epsilon", 0, 1)
    epsilon_decay: float = define_setting(1.0, "exponential epsilon decay: the factor per step", 0, 1)
    epsilon_drop: float = define_setting(5e-5, "linear epsilon decay: the decrement per step", 0, 1)
    weight_average: float = define_setting(0.99, "EMA decay per update of the saved policy's weights", 0, 0.9999)
    num_envs: int = define_setting(32, "environments stepped as one batch", 1, MAX_ENVS)
    log_every: int = define_setting(10_000, "steps between rows of metrics.csv", 1)
    eval_freq: int = define_setting(0, "steps between validations, which select best.pt; 0 validates ten times per run")
    eval_episodes: int = define_setting(40, "episodes per validation", 1, 10_000)
    final_episodes: int = define_setting(20, "scoring episodes at the end of the run", 1, 10_000)
    workers: int = define_setting(
        DEFAULT_CORE_COUNT - 1, "extra scoring processes; 0 also disables the environments' thread", 0, MAX_WORKERS
    )
    threads: int = define_setting(min(CORE_COUNT // 2, 4) or 1, "the learner's CPU threads", 1, 256)
    device: str = define_setting("auto", "the learner's device", choices=("auto", "cpu", "cuda", "mps"))
    bf16: bool = define_setting(False, "train in bfloat16, which needs hardware support")
    tensorboard: bool = define_setting(False, "also write TensorBoard logs to the run directory")

    def __new__(cls, *arguments: Any, **values: Any) -> Self:
        settings = super().__new__(cls)
        if len(values) < len(dataclasses.fields(cls)):  # dataclasses.replace passes every field
            object.__setattr__(settings, "explicit_names", frozenset(values))
        return settings

    def __post_init__(self) -> None:
        for name, spec in get_field_specs(type(self)).items():
            if vars(type(self)).get(name, spec.default) != spec.default:
                raise UsageError(f"a new default for {name} needs a type annotation and @dataclass(frozen=True)")
            object.__setattr__(self, name, validate_setting(name, getattr(self, name), spec))
        for name, alternative in ALTERNATIVES.items():
            is_requested = name in self.explicit_names and getattr(self, name) != DISABLED_VALUES[name]
            if is_requested and alternative not in self.explicit_names:
                object.__setattr__(self, alternative, DISABLED_VALUES[alternative])
        self.resolve_inactive(self.find_inactive_settings())

    @classmethod
    def create(cls, preset: str | None = None, **overrides: Any) -> Self:
        return cls.resolve(overrides, preset)

    @classmethod
    def resolve(
        cls,
        overrides: SettingValues,
        preset: str | None = None,
        saved: SettingValues | None = None,
        grid_names: Collection[str] = (),
    ) -> Self:
        """Combine all sources of settings. From lowest precedence to highest:

        1. the class's defaults;
        2. `saved` (from --config or --resume), or else `preset`, or else the settings of `init_from`.
           An inherited preset does not replace a default that a subclass redefines;
        3. for `init_from`, the minimum epsilon and a reduced learning rate;
        4. `overrides`, the explicit settings.

        The overrides in `grid_names` cannot change the preset, so a study's variants differ only in those.
        """
        if preset and preset not in cls.presets:
            raise UsageError(f"--preset must be one of {', '.join(cls.presets)}, not {preset!r}")
        overrides = cls.expand_aliases(overrides, preset)
        shared_overrides = {name: value for name, value in overrides.items() if name not in grid_names}
        values = cls.get_preset_values(preset or "fast", shared_overrides) if saved is None else saved
        if path := overrides.get("init_from"):
            checkpoint = read_checkpoint(path)
            with prefix_errors(path):
                source = cls.from_checkpoint(checkpoint)
            if saved is None and not preset:
                values = source.get_values(excluded_names=("seed", *MACHINE_SETTINGS))
            base = cls.from_values(values)
            learning_rate = min(base.learning_rate, FINE_TUNING_LEARNING_RATE)
            values = values | {"start_e": overrides.get("end_e", base.end_e), "learning_rate": learning_rate}
        return cls.from_values(values | overrides, explicit_names=overrides.keys())

    @classmethod
    def from_values(cls, values: SettingValues, explicit_names: Collection[str] = ()) -> Self:
        if unknown := values.keys() - get_field_specs(cls).keys():
            raise UsageError(f"{cls.__name__} has no setting {', '.join(sorted(map(repr, unknown)))}")
        settings = object.__new__(cls)
        object.__setattr__(settings, "explicit_names", frozenset(explicit_names))
        cls.__init__(settings, **values)
        return settings

    @classmethod
    def from_dict(cls, values: SettingValues) -> Self:
        """Invert `to_dict`."""
        return cls.from_values(values)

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
        return cls.omit_redefined(cls.presets[preset])

    @classmethod
    def omit_redefined(cls, values: SettingValues) -> SettingValues:
        """Drop the settings whose default a subclass has redefined since `presets` was defined."""
        subclasses = itertools.takewhile(lambda base: "presets" not in vars(base), cls.__mro__)
        redefined_names = {name for subclass in subclasses for name in vars(subclass)}
        return {name: value for name, value in values.items() if name not in redefined_names}

    @classmethod
    def expand_aliases(cls, overrides: SettingValues, preset: str | None) -> SettingValues:
        """Replace any setting that stands for several others."""
        return overrides

    @classmethod
    def check_edited_config(cls, values: SettingValues, overrides: SettingValues) -> None:
        """Raise UsageError if the values of a config.json contradict each other."""

    def get_values(self, excluded_names: Collection[str] = ()) -> SettingValues:
        return {name: getattr(self, name) for name in get_field_specs(type(self)) if name not in excluded_names}

    def with_values(self, **values: Any) -> Self:
        """Like dataclasses.replace, but keep the record of which settings are explicit."""
        return self.from_values(self.get_values() | values, self.explicit_names)

    def to_dict(self) -> SettingValues:
        """Return plain values, which both JSON and `weights_only` loading accept."""
        return json.loads(json.dumps(self.get_values(), default=lambda array: array.tolist()))

    def find_inactive_settings(self) -> dict[str, EffectiveValue]:
        """Return the settings that other settings make inactive."""
        effective_values = {}
        if not self.dueling:
            effective_values["advantage"] = EffectiveValue("mean", "--no-dueling has no advantage stream")
            effective_values["rescale_gradient"] = EffectiveValue(False, "--no-dueling has only one stream")
        if self.target_network_frequency < self.num_envs:
            reason = f"the target network syncs at most once per --num-envs ({self.num_envs}) steps"
            effective_values["target_network_frequency"] = EffectiveValue(self.num_envs, reason)
        return effective_values

    def resolve_inactive(self, effective_values: Mapping[str, EffectiveValue]) -> dict[str, InactiveSetting]:
        """Return the values that change a default, and raise UsageError for one that changes an explicit setting."""
        inactive = {}
        for name, (effective, reason) in effective_values.items():
            requested = getattr(self, name, effective)
            if requested == effective:
                continue
            if name in self.explicit_names:
                flag = format_flag(name if requested is not False else f"no_{name}")
                request = flag if isinstance(requested, bool) else f"{flag} {requested}"
                raise UsageError(f"{request} would have no effect: {reason}")
            inactive[name] = InactiveSetting(requested=requested, effective=effective, reason=reason)
        return inactive

    def uses_bf16(self) -> bool:
        return self.bf16 and has_native_bf16(select_device(self.device))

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

    @property
    def controls(self) -> np.ndarray:
        """The base environment's action for each of the policy's, or an empty array if they are the same."""
        return np.empty(0)

    def get_agent_kwargs(self) -> dict[str, Any]:
        return {}

    def get_action_names(self, count: int) -> list[str]:
        return [f"action {index}" for index in range(count)]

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
