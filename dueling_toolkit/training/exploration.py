"""The random steps that can start a run, whose actions are held so that they reach distant states."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from dueling_carracing import Agent

MAX_RANDOM_FRACTION = 1 / 16  # of a run
MAX_MEAN_HOLD_STEPS = 50


def iterate_random_steps(agent: Agent, envs: gym.vector.VectorEnv, seed: int) -> Iterator[dict[str, Any]]:
    """Add one batch of transitions to the memory per iteration, and yield its info. Stop once two rewards differ.

    Independent random actions cancel out, as in MountainCar (Dabney et al. 2020). Each environment therefore holds
    its action for a geometric time, with a mean from MAX_MEAN_HOLD_STEPS in the first one down to 1 in the last.
    """
    rng, env_count = np.random.default_rng(seed), envs.num_envs
    change_probabilities = 1 / np.geomspace(MAX_MEAN_HOLD_STEPS, 1, env_count)
    actions = rng.integers(agent.action_n, size=env_count)
    states, _ = envs.reset(seed=seed)
    distinct_rewards: set[float] = set()
    while len(distinct_rewards) < 2:
        is_changed = rng.random(env_count) < change_probabilities
        actions = np.where(is_changed, rng.integers(agent.action_n, size=env_count), actions)
        next_states, rewards, terminated, truncated, info = envs.step(actions)
        agent.buffer.add(states, actions, rewards, next_states, terminated, truncated)
        distinct_rewards.update(rewards.tolist())
        yield info
        states = next_states
        if (ended := terminated | truncated).any():
            states, _ = envs.reset(options={"reset_mask": ended})
