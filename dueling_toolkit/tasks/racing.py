"""The CarRacing task: its actions, observations, networks, reward shaping and augmentation."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
from torch import nn

import dueling_carracing
from dueling_toolkit.agents.networks import make_centered_conv_trunk
from dueling_toolkit.checkpoints.records import Checkpoint, SettingValues
from dueling_toolkit.common.errors import UsageError, format_flag
from dueling_toolkit.envs import actions as action_tables
from dueling_toolkit.envs.actions import MAX_FRAME_SKIP, is_same_table, resolve_action_table
from dueling_toolkit.envs.downsampling import downsample_frames
from dueling_toolkit.envs.shaping import RewardShaping, ShapingSettings
from dueling_toolkit.envs.wrappers import DownsampleObservation, MirrorEpisodes, NextStepAutoreset
from dueling_toolkit.tasks.fields import MAX_INTEGER, define_setting
from dueling_toolkit.tasks.precedence import EffectiveValue
from dueling_toolkit.tasks.racing_networks import make_mlp_trunk
from dueling_toolkit.tasks.racing_presets import FINE_ACTIONS_VALUES, FULL_FRAME_VALUES, PRESETS
from dueling_toolkit.tasks.settings import EpisodeResult, IdleAction, Settings
from dueling_toolkit.tasks.user_envs import normalize_env_kwargs, parse_env_kwargs

FRAMES_PER_TRAINING_TRACK = 8000  # with training_tracks=0. Generating a track costs as much as several laps
VALUES_WITHOUT_SIMULATOR = {"direct_glance": False, "random_starts": 0.0, "start_spread": 1.0, "training_tracks": 0}
ENV_OPTIONS = {"domain_randomize", "lap_complete_percent"}
LAP_FINISHED = "lap finished"
ENDINGS = {True: LAP_FINISHED, False: "left the playfield", None: "out of time"}  # by info["lap_finished"]


@dataclass(frozen=True)
class Racing(Settings):
    task = "CarRacing"
    presets = PRESETS
    summary_columns = ("laps_finished",)

    total_steps: int = 1_000_000
    gamma: float = 0.96
    n_steps: int = 2
    optimizer: str = "muon"
    learning_rate: float = 2e-3
    anneal_fraction: float = 0.9
    huber_delta: float = 10.0
    batch_size: int = 512
    train_frequency: int = 384
    target_network_frequency: int = 768
    buffer_size: int = 200_000
    num_envs: int = 384
    log_every: int = 20_000
    eval_episodes: int = 64

    actions: Any = define_setting(
        "stock",
        f"the action table: {' or '.join(dueling_carracing.ACTIONS)}. "
        f"In the fast preset, fine also raises {', '.join(map(format_flag, FINE_ACTIONS_VALUES))}",
        validator=action_tables.normalize_actions,
    )
    frame_skip: int = define_setting(4, "frames per step", 1, MAX_FRAME_SKIP)
    renderer: str = define_setting(
        "quick", "train and validate in the batched simulator or in Gymnasium's", choices=("quick", "stock")
    )
    env_kwargs: Any = define_setting(
        (),
        "CarRacing's own options, such as domain_randomize=True",
        validator=normalize_env_kwargs,
        metavar="KEY=VALUE",
    )
    glance: bool = define_setting(True, "an MLP on a downsampled observation, instead of the course's convolutions")
    glances: int = define_setting(1, "newest frames in the downsampled observation", 1, 4)
    direct_glance: bool = define_setting(True, "render the downsampled observation directly, without full frames")
    pool_input: bool = define_setting(True, "average-pool the downsampled observation to 210 inputs")
    hidden_size: int = define_setting(128, "the MLP's width; each stream has half of it", 2, 4096)
    standardise: bool = define_setting(True, "subtract the observation of a straight road from the MLP's input")
    layer_norm: bool = define_setting(True, "LayerNorm in the MLP")
    center_input: bool = define_setting(False, "with --no-glance, train the first convolution on centered pixels")
    mirror: bool = define_setting(True, "mirror half of the training episodes")
    brightness_jitter: int = define_setting(3, "largest shift of a training episode's dashboard, in gray levels", 0, 50)
    training_tracks: int = define_setting(128, "tracks to train on; 0 keeps generating new ones", 0, 1024)
    random_starts: float = define_setting(0.4, "fraction of training episodes with a random start pose", 0, 1)
    start_spread: float = define_setting(1.4, "factor on the offset and heading error of a random start", 0, 2)
    gas_bias: float = define_setting(3.0, "exploration weight of straight gas, relative to other actions", 1e-9)
    reward_scale: float = define_setting(0.1, "factor on training rewards", 1e-6, 1000)
    smooth_progress: bool = define_setting(True, "in training, reward distance along the track instead of new tiles")
    grass_penalty: float = define_setting(0.0, "training penalty per wheel on grass, per four frames")
    edge_penalty: float = define_setting(1.0, "training penalty per unit past the road's edge, per four frames")
    slide_penalty: float = define_setting(2.0, "training penalty per unit of lateral speed above 5, per four frames")
    stall_penalty: float = define_setting(2.0, "training penalty at a speed under 2, per four frames")
    miss_penalty: float = define_setting(60.0, "training penalty per sequence of missed tiles")
    stall_steps: int = define_setting(20, "no-progress timeout of a training episode, in steps; 0 disables it")
    spin_ends: bool = define_setting(True, "terminate a training episode when the car faces backwards")
    endless: bool = define_setting(True, "in training, truncate instead of terminating at the end of a lap")

    @property
    def controls(self) -> np.ndarray:
        """(action_count, 3): each action as Gymnasium's (steer, gas, brake)."""
        return resolve_action_table(self.actions)

    def to_dict(self) -> SettingValues:
        return super().to_dict() | {"controls": self.controls.tolist()}

    @classmethod
    def from_dict(cls, values: SettingValues) -> Self:
        """Prefer the saved table to its name, which another copy of the script can use for another table."""
        values = dict(values)
        controls = values.pop("controls", None)
        named_table = dueling_carracing.ACTIONS.get(str(values.get("actions")), [])
        if controls is not None and not is_same_table(resolve_action_table(controls), named_table):
            values["actions"] = controls
        return super().from_dict(values)

    def __reduce__(self) -> Any:
        return restore_racing, (type(self), self.to_dict())  # carries a named table's rows too

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        if "imported_from" in checkpoint:
            return cls(**PRESETS["course"] | checkpoint["settings"])
        return super().from_checkpoint(checkpoint)

    @classmethod
    def get_preset_values(cls, preset: str, overrides: SettingValues) -> SettingValues:
        values = super().get_preset_values(preset, overrides)
        if preset == "fast" and str(overrides.get("actions")) == "fine":
            return FINE_ACTIONS_VALUES | values
        return values

    @classmethod
    def check_edited_config(cls, values: SettingValues, overrides: SettingValues) -> None:
        if "actions" in overrides or not {"actions", "controls"} <= values.keys():
            return
        actions, controls, tables = values["actions"], values["controls"], dueling_carracing.ACTIONS
        matching_names = [name for name, rows in tables.items() if is_same_table(rows, controls)]
        if isinstance(actions, str):
            is_conflict = bool(matching_names) and actions in tables.keys() - matching_names
        else:
            is_conflict = actions != controls
        if is_conflict:
            raise UsageError('"actions" and "controls" describe different tables; delete one of the two keys')

    def find_inactive_settings(self) -> dict[str, EffectiveValue]:
        effective_values = super().find_inactive_settings()
        if not action_tables.find_mirrored_actions(self.controls):
            effective_values["mirror"] = EffectiveValue(False, "the action table is not symmetric")
        if not action_tables.find_straight_gas(self.controls).any():
            effective_values["gas_bias"] = EffectiveValue(1.0, "no action is straight gas")
        if self.renderer == "stock":
            reason = "it needs --renderer quick"
            effective_values |= {
                name: EffectiveValue(value, reason) for name, value in VALUES_WITHOUT_SIMULATOR.items()
            }
        if self.glance:
            effective_values["center_input"] = EffectiveValue(False, "it needs --no-glance")
        else:
            effective_values |= {
                name: EffectiveValue(value, "it needs --glance") for name, value in FULL_FRAME_VALUES.items()
            }
        return effective_values

    def get_env_options(self) -> dict[str, Any]:
        options = parse_env_kwargs(self.env_kwargs)
        if unknown := options.keys() - ENV_OPTIONS:
            raise UsageError(f"CarRacing's --env-kwargs are {' and '.join(sorted(ENV_OPTIONS))}, not {min(unknown)}")
        return options

    def make_env(self, purpose: str) -> gym.Env:
        from dueling_toolkit.envs.box2d import Box2DTelemetry  # deferred, so that other tasks import no Box2D
        from dueling_toolkit.envs.single import make_env

        env = make_env("stock", self.actions, self.frame_skip, **self.get_env_options())
        return env if purpose == "score" else Box2DTelemetry(env)

    def check_environment(self) -> None:
        if self.env_kwargs and self.renderer != "stock":
            raise UsageError("training with --env-kwargs needs --renderer stock, which is Gymnasium's own environment")

    def make_envs(self, purpose: str, count: int) -> gym.vector.VectorEnv:
        from dueling_toolkit.envs.simulator import QuickCarRacing

        is_training = purpose == "train"
        is_direct = self.glance and self.direct_glance and self.renderer == "quick"
        jitter = self.brightness_jitter if is_training else 0
        if self.renderer == "stock":
            envs = super().make_envs(purpose, count)
        else:
            envs = QuickCarRacing(
                count,
                self.actions,
                self.frame_skip,
                random_starts=self.random_starts if is_training else 0.0,
                track_frames=FRAMES_PER_TRAINING_TRACK if is_training else MAX_INTEGER,
                track_count=self.training_tracks if is_training else 0,
                glances=self.glances if is_direct else 0,
                brightness_jitter=jitter,
                start_spread=self.start_spread,
            )
        shaping = ShapingSettings(*(getattr(self, name) for name in ShapingSettings._fields))
        envs = RewardShaping(envs, shaping if is_training else shaping._replace(stall_steps=0), not is_training)
        if self.glance and not is_direct:
            envs = DownsampleObservation(envs, self.glances, jitter)
        if not is_training:
            return envs
        if self.glance and self.mirror and (permutation := action_tables.find_mirrored_actions(self.controls)):
            envs = MirrorEpisodes(envs, permutation)
        return NextStepAutoreset(envs)

    def make_network(self, shape: tuple[int, ...], actions: int, **options: Any) -> nn.Module:
        if self.glance:
            trunk = functools.partial(
                make_mlp_trunk,
                width=self.hidden_size,
                layer_norm=self.layer_norm,
                standardise=self.standardise,
                pool=self.pool_input,
            )
            options = {"trunk": trunk, "hidden": self.hidden_size // 2} | options
        elif self.center_input:
            options = {"trunk": make_centered_conv_trunk} | options
        return super().make_network(shape, actions, **options)

    def preprocess(self, states: np.ndarray) -> np.ndarray:
        return downsample_frames(states[:, -self.glances :]) if self.glance else states

    def get_agent_kwargs(self) -> dict[str, Any]:
        return {"action_weights": np.where(action_tables.find_straight_gas(self.controls), self.gas_bias, 1)}

    def get_action_names(self, count: int) -> list[str]:
        return [action_tables.format_action(*row) for row in self.controls]

    def get_idle_action(self) -> IdleAction | None:
        actions = np.flatnonzero(self.controls[:, 1] == 0).tolist()
        return IdleAction(actions[0], "a car that never moves", max_score=-88) if actions else None

    def get_nonstandard_settings(self) -> SettingValues:
        nonstandard: SettingValues = {}
        if not is_same_table(self.controls, action_tables.GYMNASIUM_ACTIONS):
            nonstandard["actions"] = (
                f"{self.actions if isinstance(self.actions, str) else 'own'} ({len(self.controls)})"
            )
        if self.frame_skip != 4:
            nonstandard["frame_skip"] = self.frame_skip
        if self.env_kwargs:
            nonstandard["env_kwargs"] = " ".join(self.env_kwargs)
        return nonstandard

    def get_episode_outcome(self, env: gym.Env, info: dict[str, Any]) -> dict[str, Any]:
        base_env: Any = env.unwrapped
        coverage = base_env.tile_visited_count / len(base_env.track)
        return {"ending": ENDINGS[info.get("lap_finished")], "coverage": coverage}

    def summarize_episodes(self, results: Sequence[EpisodeResult]) -> dict[str, Any]:
        return {
            "laps_finished": sum(result["ending"] == LAP_FINISHED for result in results),
            "coverage": float(np.mean([result["coverage"] for result in results])),
        }

    def format_episodes(self, results: Sequence[EpisodeResult]) -> list[str]:
        summary = self.summarize_episodes(results)
        lines = [f"laps finished {summary['laps_finished']} of {len(results)}, tile coverage {summary['coverage']:.2%}"]
        unfinished = [result for result in results if result["ending"] != LAP_FINISHED]
        for result in sorted(unfinished, key=lambda result: result["score"])[:5]:
            lines.append("  track {seed}: {ending}, score {score:.1f}, coverage {coverage:.1%}".format(**result))
        if len(unfinished) > 5:
            ending_counts = sorted(Counter(result["ending"] for result in unfinished).items())
            counts = ", ".join(f"{count} {ending}" for ending, count in ending_counts)
            lines.append(f"  those are the worst 5 of {len(unfinished)}: {counts}")
        return lines


def restore_racing(settings_class: type[Racing], values: SettingValues) -> Racing:
    """A module-level function pickles by reference. cloudpickle would copy the code of a classmethod."""
    return settings_class.from_dict(values)
