"""The Atari task, with the agents of Wang et al. (2016)."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from dueling_toolkit.agents.networks import get_streams, make_dense_layers
from dueling_toolkit.checkpoints.records import SettingValues
from dueling_toolkit.common.system import DEFAULT_CORE_COUNT
from dueling_toolkit.envs.atari import (
    AtariVectorWrapper,
    EpisodicLife,
    EpsilonRandomAction,
    GameOptions,
    find_game,
    make_game,
)
from dueling_toolkit.envs.seeds import FIRST_TRAINING_SEED
from dueling_toolkit.envs.wrappers import NextStepAutoreset
from dueling_toolkit.tasks.atari_networks import AxialConvolutions, Foreground, SharedBias, make_paper_convolutions
from dueling_toolkit.tasks.fields import define_setting, get_field_specs, validate_setting
from dueling_toolkit.tasks.precedence import EffectiveValue
from dueling_toolkit.tasks.settings import IdleAction, Settings

AGENTS: dict[str, SettingValues] = {  # the plain network's one stream is twice `stream_width`
    "single": {"dueling": False, "stream_width": 256, "max_grad_norm": 0.0, "rescale_gradient": False},
    "single-clip": {"dueling": False, "stream_width": 512, "max_grad_norm": 10.0, "rescale_gradient": False},
    "duel-clip": {"dueling": True, "stream_width": 512, "max_grad_norm": 10.0, "rescale_gradient": True},
}
PAPER_BASELINE = {"learning_rate": 2.5e-4, "shared_bias": True}  # the paper's `single` is the tuned Double DQN
PAPER_PRESET: SettingValues = {
    "total_steps": 50_000_000,
    "gamma": 0.99,
    "n_steps": 1,
    "learning_rate": 6.25e-5,
    "anneal_fraction": 0.0,
    "batch_size": 32,
    "train_frequency": 4,
    "target_network_frequency": 30_000,
    "buffer_size": 1_000_000,
    "learning_starts": 50_000,
    "end_e": 0.01,
    "epsilon_drop": 0.99e-6,
    "weight_average": 0.0,
    "num_envs": 1,
    "log_every": 50_000,
    "eval_freq": 1_000_000,
    "eval_episodes": 10,
    "final_episodes": 100,
    "threads": DEFAULT_CORE_COUNT,
    "optimizer": "rmsprop",
    "frame_size": 84,
    "frame_stack": 4,
    "small_network": False,
    "frame_differences": False,
    "dark_gain": 1.0,
    "foreground": False,
    "hide_score": False,
    "layer_norm": False,
    "priority": 0.0,
}
SCOREBOARD_ROWS = {"Pong": 9}  # at the top of a frame. In other games those rows can be part of the playfield


@functools.cache
def compute_background(game: str, options: GameOptions) -> Tensor:
    """Return a frame from 0 to 1: each pixel's median over the first 200 steps of random play."""
    rng = np.random.default_rng(0)
    env: Any = make_game(game, options)
    with env:
        frames, is_over = [env.reset(seed=FIRST_TRAINING_SEED - 1)[0][-1]], False
        while len(frames) < 200 and not is_over:
            state, _, is_over, *_ = env.step(int(rng.integers(env.action_space.n)))
            frames.append(state[-1])
    return torch.from_numpy(np.median(frames, 0) / 255).float()


@dataclass(frozen=True)
class Atari(Settings):
    task = "Atari"
    selector = "game"
    scoring_episodes = 30
    presets = {"fast": {}, "paper": PAPER_PRESET}

    total_steps: int = 320_000
    gamma: float = 0.98
    n_steps: int = 8
    anneal_fraction: float = 0.6
    huber_delta: float = 1.0
    max_grad_norm: float = 10.0
    rescale_gradient: bool = True
    batch_size: int = 96
    target_network_frequency: int = 320
    buffer_size: int = 25_000
    learning_starts: int = 3000
    end_e: float = 0.003
    epsilon_drop: float = 1e-4
    eval_freq: int = 320_000
    eval_episodes: int = 2
    final_episodes: int = 30

    game: str = define_setting("Pong", "an Atari game, by its name in ALE or in the paper")
    all_actions: bool = define_setting(False, "all 18 joystick actions, instead of the game's minimal set")
    frame_size: int = define_setting(42, "the width and height of a frame", 36, 210)
    frame_stack: int = define_setting(2, "frames per state", 1, 8)
    small_network: bool = define_setting(True, "one-dimensional convolutions, and an eighth of --stream-width")
    agent: str = define_setting("", "shorthand for one of the paper's agents", choices=("", *AGENTS))
    stream_width: int = define_setting(512, "hidden units in each of the dueling network's streams", 1, 4096)
    shared_bias: bool = define_setting(False, "with --no-dueling, all actions share one output bias")
    optimizer: str = define_setting(
        "muon", "Adam, Muon, or DQN's centered RMSProp", choices=("adam", "muon", "rmsprop")
    )
    foreground: bool = define_setting(True, "subtract the game's static background from the network's input")
    frame_differences: bool = define_setting(True, "with --foreground, subtract each older frame from the next one")
    dark_gain: float = define_setting(0.0, "with --foreground, the factor on pixels darker than the background", 0, 1)
    hide_score: bool = define_setting(True, "with --foreground, mask Pong's scoreboard")
    layer_norm: bool = define_setting(True, "LayerNorm after each dense layer, which prevents dead advantage units")

    def __post_init__(self) -> None:
        """Expand `agent` and then clear it, so that it cannot contradict the other settings."""
        super().__post_init__()
        vars(self).update(AGENTS.get(self.agent, {}), agent="", game=find_game(self.game))

    @classmethod
    def expand_aliases(cls, overrides: SettingValues, preset: str | None) -> SettingValues:
        overrides = dict(overrides)
        agent = validate_setting("agent", overrides.pop("agent", ""), get_field_specs(cls)["agent"])
        baseline = PAPER_BASELINE if (preset, agent) == ("paper", "single") else {}
        return AGENTS.get(agent, {}) | baseline | overrides

    @property
    def agent_name(self) -> str:
        return ("duel" if self.dueling else "single") + ("-clip" if self.max_grad_norm else "")

    @property
    def game_options(self) -> GameOptions:
        return GameOptions(self.frame_size, self.frame_stack, self.all_actions)

    def to_dict(self) -> SettingValues:
        return super().to_dict() | {"agent": self.agent_name}

    @classmethod
    def from_dict(cls, values: SettingValues) -> Self:
        """A saved `agent` is only a label for the other settings."""
        return super().from_dict(values | {"agent": ""} if "dueling" in values else values)

    def find_inactive_settings(self) -> dict[str, EffectiveValue]:
        effective_values = super().find_inactive_settings()
        if self.dueling:
            effective_values["shared_bias"] = EffectiveValue(False, "it needs --no-dueling")
        if self.frame_stack == 1:
            effective_values["frame_differences"] = EffectiveValue(False, "it needs --frame-stack 2 or more")
        if not self.foreground:
            effective_values["frame_differences"] = EffectiveValue(False, "it needs --foreground")
            effective_values["dark_gain"] = EffectiveValue(1.0, "it needs --foreground")
        if not (self.foreground and self.game in SCOREBOARD_ROWS):
            effective_values["hide_score"] = EffectiveValue(False, "it needs --foreground and --game Pong")
        return effective_values

    def get_action_names(self, count: int) -> list[str]:
        with make_game(self.game, self.game_options) as env:
            names = env.get_wrapper_attr("get_action_meanings")()
        return [name.lower() for name in names]

    def get_idle_action(self) -> IdleAction:
        return IdleAction(description="never moving", max_score=0)

    def make_env(self, purpose: str) -> gym.Env:
        env = EpsilonRandomAction(make_game(self.game, self.game_options))
        env.metadata = env.metadata | {"render_fps": 15}
        return env

    def make_envs(self, purpose: str, count: int) -> gym.vector.VectorEnv:
        envs = AtariVectorWrapper(self.game, count, self.game_options, self.workers + (purpose != "train") or 1)
        return NextStepAutoreset(EpisodicLife(envs)) if purpose == "train" else envs

    def make_trunk(self, shape: Sequence[int]) -> nn.Module:
        """Return the paper's convolutions, or axial ones and a dense layer."""
        masked_rows = math.ceil(SCOREBOARD_ROWS.get(self.game, 0) * self.frame_size / 84) if self.hide_score else 0
        layers = nn.Sequential()
        if self.foreground:
            background = compute_background(self.game, self.game_options)
            layers.append(Foreground(background, masked_rows, self.dark_gain, self.frame_differences))
        if not self.small_network:
            return layers.extend(make_paper_convolutions(shape[0]))
        feature_count = layers.append(AxialConvolutions(shape))(torch.zeros(1, *shape)).numel()
        return layers.extend(make_dense_layers(feature_count, 128, self.layer_norm)[:3])  # Linear, LayerNorm and ReLU

    def make_network(self, shape: tuple[int, ...], actions: int, **options: Any) -> nn.Module:
        width = math.ceil(self.stream_width / 8) if self.small_network else self.stream_width
        network: Any = super().make_network(shape, actions, trunk=self.make_trunk, hidden=width, **options)
        streams: list[Any] = get_streams(network)
        for stream in streams if self.layer_norm else ():
            stream[0] = nn.Sequential(stream[0], nn.LayerNorm(stream[0].out_features))
        if self.shared_bias and not self.dueling:
            network.q_stream[2] = SharedBias(2 * width, actions)
        return network

    def get_agent_kwargs(self) -> dict[str, Any]:
        # DQN adds 0.01 under the root, for a gradient summed over 32 samples. PyTorch adds eps after it, for the mean.
        rmsprop = functools.partial(torch.optim.RMSprop, alpha=0.95, eps=0.1 / 32, centered=True)
        return {"optimizer": rmsprop} if self.optimizer == "rmsprop" else {}
