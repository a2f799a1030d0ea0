"""The discounted return that followed each state, from rewards alone."""

import numpy as np

MAX_TAIL_WEIGHT = 0.2


def compute_observed_returns(rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> np.ndarray:
    """Return each step's discounted return, or NaN where the rewards do not determine it yet.

    Q includes the rewards after a truncation. The mean of the last 1 / (1 - gamma) rewards replaces them, since a
    bootstrap would copy Q's error into the return. The return is NaN where that tail's weight exceeds MAX_TAIL_WEIGHT,
    from the first reward that is not finite, and in a sequence of terminations, whose states training never reaches.
    """
    returns = np.full(len(rewards), np.nan)
    known_count = int(np.isfinite(rewards).cumprod().sum())
    episode_start = np.flatnonzero(terminated[:known_count]).max(initial=-1) + 1
    value, tail_weight = 0.0, 1.0
    if episode_start < known_count and gamma < 1:
        horizon = 1 / (1 - gamma)
        value = horizon * float(rewards[episode_start:known_count][-round(horizon) :].mean())
    for index in reversed(range(known_count)):
        discount = 0.0 if terminated[index] else gamma
        value = rewards[index] + discount * value
        tail_weight *= discount
        if tail_weight <= MAX_TAIL_WEIGHT:
            returns[index] = value
    returns[1:][np.logical_and(terminated[:-1], terminated[1:])] = np.nan  # as while a car drives the wrong way
    return returns
