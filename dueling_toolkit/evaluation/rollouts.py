"""Greedy episodes on the validation seeds, in batches, and the value bias that they reveal."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from dueling_carracing import predict_q_values, to_batch
from dueling_toolkit.common.errors import check_rewards
from dueling_toolkit.common.signals import check_interrupt
from dueling_toolkit.envs.seeds import FIRST_VALIDATION_SEED, seed_global_rngs
from dueling_toolkit.tasks.settings import Settings

MAX_BATCH_SIZE = 128
MAX_BOOTSTRAP_WEIGHT = 0.2


@dataclasses.dataclass
class Episode:
    rewards: np.ndarray
    values: np.ndarray  # max Q of each state, including the final one
    terminated: bool
    shaped_episode: "Episode | None" = None  # with training's rewards and ending, if the environment reports them


def split_episodes(signals: Sequence[tuple[Any, ...]], values: np.ndarray) -> Iterator[Episode]:
    """Cut each environment's (reward, terminated, truncated) sequence at its first ending."""
    rewards, terminated, truncated = (np.stack(column, 1) for column in zip(*signals, strict=True))
    ended = terminated | truncated
    ended[:, -1] = True
    for env_index, last in enumerate(ended.argmax(1)):
        episode_rewards = rewards[env_index, : last + 1].astype(float)
        yield Episode(episode_rewards, values[env_index, : last + 2], bool(terminated[env_index, last]))


def run_batch(envs: gym.vector.VectorEnv, network: nn.Module, seed: int) -> list[Episode]:
    """Run one greedy episode in each environment."""
    states, _ = envs.reset(seed=seed)
    shape = states.shape[1:]
    q = predict_q_values(network, to_batch(states, shape)).numpy()
    values, signals, training_signals = [q.max(1)], [], []
    is_running = np.ones(envs.num_envs, bool)
    while is_running.any():
        check_interrupt()
        states, rewards, terminated, truncated, info = envs.step(q.argmax(1))
        q = predict_q_values(network, to_batch(states, shape)).numpy()
        values.append(q.max(1))
        check_rewards(rewards)
        signals.append((rewards.copy(), terminated.copy(), truncated.copy()))
        if "training_signal" in info:
            training_signals.append(info["training_signal"])
        is_running &= ~(terminated | truncated)
    episodes = list(split_episodes(signals, np.stack(values, 1)))
    if training_signals:
        for episode, shaped in zip(episodes, split_episodes(training_signals, np.stack(values, 1)), strict=True):
            episode.shaped_episode = shaped
    return episodes


def run_greedy_episodes(settings: Settings, network: nn.Module, count: int, purpose: str = "validate") -> list[Episode]:
    """Run one episode on each of the first `count` validation seeds."""
    episodes = []
    for first in range(0, count, MAX_BATCH_SIZE):
        seed, env_count = FIRST_VALIDATION_SEED + first, min(count - first, MAX_BATCH_SIZE)
        with seed_global_rngs(seed), contextlib.closing(settings.make_envs(purpose, env_count)) as envs:
            episodes += run_batch(envs, network, seed)
    return episodes


def get_scores(episodes: Sequence[Episode]) -> np.ndarray:
    return np.array([episode.rewards.sum() for episode in episodes])


def compute_discounted_returns(episode: Episode, gamma: float) -> np.ndarray:
    """Return the return from each state. After truncation, the final state's Q replaces the missing rewards."""
    returns = [0.0 if episode.terminated else float(episode.values[-1])]
    for reward in reversed(episode.rewards.tolist()):
        returns.append(reward + gamma * returns[-1])
    return np.array(returns[:0:-1])


def compute_value_bias(episodes: Sequence[Episode], gamma: float) -> dict[str, float]:
    """Return the mean of max Q and of the discounted return, over the first states of each episode.

    The states stop where a truncated episode's bootstrap value would weigh over MAX_BOOTSTRAP_WEIGHT. The count is the
    same for all episodes: if late states counted only before termination, an exact Q would appear biased.
    """
    state_count = max(len(episode.rewards) for episode in episodes)
    for episode in episodes:
        if not episode.terminated:
            bootstrap_weights = gamma ** np.arange(len(episode.rewards), 0, -1)
            state_count = min(state_count, max(int((bootstrap_weights <= MAX_BOOTSTRAP_WEIGHT).sum()), 1))
    predicted = np.concatenate([episode.values[:-1][:state_count] for episode in episodes])
    actual = np.concatenate([compute_discounted_returns(episode, gamma)[:state_count] for episode in episodes])
    return {"predicted_q": float(predicted.mean()), "actual_return": float(actual.mean())}


def get_return_range(rewards: np.ndarray, gamma: float) -> tuple[float, float]:
    """Return the bounds of any discounted sum of such rewards."""
    horizon = 1 / max(1 - gamma, 1e-9)
    return horizon * float(rewards.min(initial=0)), horizon * float(rewards.max(initial=0))


def measure_value_bias(
    settings: Settings, network: nn.Module, validation: Sequence[Episode], return_range: tuple[float, float]
) -> dict[str, float]:
    """Use the validation episodes if they report training's rewards, or else a quarter as many training episodes.

    A final Q that no sequence of the rewards seen could give has diverged, and the episode's last reward replaces it.
    """
    episodes = [episode.shaped_episode for episode in validation if episode.shaped_episode]
    episodes = episodes or run_greedy_episodes(settings, network, math.ceil(len(validation) / 4), "train")
    bounds = [
        *return_range,
        *get_return_range(np.concatenate([episode.rewards for episode in episodes]), settings.gamma),
    ]
    for episode in episodes:
        if not min(bounds) <= episode.values[-1] <= max(bounds):
            final_value = episode.rewards[-1] * min(1 / max(1 - settings.gamma, 1e-9), len(episode.rewards))
            episode.values = np.append(episode.values[:-1], final_value)
    return compute_value_bias(episodes, settings.gamma)
