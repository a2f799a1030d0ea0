"""Atari environments with the preprocessing of Wang et al. (2016)."""

import re
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.user_code import require_extra
from dueling_toolkit.envs.wrappers import ResetResult, StepResult, get_reset_mask

EVALUATION_EPSILON = 0.001  # as in the paper. It also ends the infinite loops of a greedy policy


class GameOptions(NamedTuple):
    frame_size: int
    frame_stack: int
    all_actions: bool


def normalize_game_name(name: str) -> str:
    """Remove case and punctuation, after which the paper's names and ALE's agree."""
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("'s", ""))


def find_game(name: str) -> str:
    """Return ALE's spelling of a game's name: "ms. pac-man" gives "MsPacman"."""
    require_extra("ale_py", "atari", "Atari")
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    names = [env_id.removeprefix("ALE/").removesuffix("-v5") for env_id in gym.registry if env_id.startswith("ALE/")]
    games = {game.lower(): game for game in names}
    if (key := normalize_game_name(name.lower().removeprefix("ale/").removesuffix("-v5"))) not in games:
        raise UsageError(f"ALE has no game called {name!r}; its names are like Pong, Breakout and MsPacman")
    return games[key]


def make_game(game: str, options: GameOptions) -> gym.Env:
    """Return whole games of at most 30 minutes, with up to 30 initial no-ops and no sticky actions."""
    rules: dict[str, Any] = {"frameskip": 1, "repeat_action_probability": 0.0, "max_num_frames_per_episode": 108_000}
    rules["full_action_space"] = options.all_actions
    env = gym.make(f"ALE/{find_game(game)}-v5", obs_type="ram", render_mode="rgb_array", **rules)
    if env.get_wrapper_attr("get_action_meanings")()[0] != "NOOP":
        raise UsageError(f"{game} has no no-op action, which the paper's random starts need")
    # AtariPreprocessing reads the screen from ALE. It discards each frame's observation, and uses only this shape.
    env.observation_space = gym.spaces.Box(0, 255, env.get_wrapper_attr("ale").getScreenDims(), np.uint8)
    env = gym.wrappers.AtariPreprocessing(env, noop_max=30, screen_size=options.frame_size)
    return gym.wrappers.FrameStackObservation(env, options.frame_stack)


class EpsilonRandomAction(gym.ActionWrapper):
    def action(self, action: Any) -> Any:
        space: Any = self.action_space
        return self.np_random.integers(space.n) if self.np_random.random() < EVALUATION_EPSILON else action


class AtariVectorWrapper(gym.vector.VectorWrapper):
    """The games of `make_game` on ALE's own vector environment, with seeds of any size and EVALUATION_EPSILON."""

    def __init__(self, game: str, count: int, options: GameOptions, thread_count: int) -> None:
        from ale_py.vector_env import AtariVectorEnv

        envs = AtariVectorEnv(
            gym.spec(f"ALE/{game}-v5").kwargs["game"],
            count,
            num_threads=min(count, thread_count),
            img_height=options.frame_size,
            img_width=options.frame_size,
            stack_num=options.frame_stack,
            full_action_space=options.all_actions,
            use_fire_reset=False,  # the paper does not press FIRE after a reset
            reward_clipping=False,  # the log has unclipped returns
        )
        super().__init__(envs)
        self.episode_steps = np.zeros(count, int)  # -1 if the next step autoresets
        self.rng = np.random.default_rng()

    def pad_states(self, states: np.ndarray) -> np.ndarray:
        """Replace the black frames before a game's first one with copies of it, as FrameStackObservation does."""
        newest = states.shape[1] - 1
        for index in np.flatnonzero((self.episode_steps >= 0) & (self.episode_steps < newest)):
            first_frame = newest - self.episode_steps[index]
            states[index, :first_frame] = states[index, first_frame]
        return states

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> ResetResult:
        mask = get_reset_mask(options, self.num_envs)
        if seed is not None:
            self.rng = np.random.default_rng(seed)
            seed = self.rng.integers(2**31, size=mask.sum())  # ALE's seeds have 32 bits
        states, info = self.env.reset(seed=seed, options=options)
        self.episode_steps[mask] = 0
        return self.pad_states(states), info

    def step(self, actions: Any) -> StepResult:
        space: Any = self.single_action_space
        random_actions = self.rng.integers(space.n, size=self.num_envs)
        actions = np.where(self.rng.random(self.num_envs) < EVALUATION_EPSILON, random_actions, actions)
        states, rewards, terminated, truncated, info = self.env.step(actions)
        self.episode_steps += 1
        states = self.pad_states(states)
        self.episode_steps[terminated | truncated] = -1
        return states, rewards, terminated, truncated, info


class EpisodicLife(gym.vector.VectorWrapper):
    """For training: clip rewards, and terminate at each lost life while the game continues.

    ALE can do both, but then it does not report a whole game's return.
    """

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> ResetResult:
        if "reset_mask" not in (options or {}):
            self.returns = np.zeros(self.num_envs)
            self.game_over = np.zeros(self.num_envs, bool)
            self.states, self.info = self.env.reset(seed=seed)
        elif (mask := self.game_over & get_reset_mask(options, self.num_envs)).any():
            self.states, self.info = self.env.reset(options={"reset_mask": mask})
        return self.states, self.info

    def step(self, actions: Any) -> StepResult:
        lives = self.info["lives"]
        self.states, rewards, terminated, truncated, self.info = self.env.step(actions)
        self.game_over = terminated | truncated
        returns = self.returns + rewards
        self.returns = np.where(self.game_over, 0, returns)
        info = self.info | {"episode": {"r": returns}, "_episode": self.game_over}
        return self.states, np.clip(rewards, -1, 1), terminated | (info["lives"] < lives), truncated, info
