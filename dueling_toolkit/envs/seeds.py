"""Disjoint ranges of environment seeds, which keep scoring, validation and training episodes separate."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

MAX_SCORING_SEED = 2**30
FIRST_VALIDATION_SEED = 2**31
FIRST_TRAINING_SEED = 2**32
MAX_ENVS = 1024


def get_training_seed(run_seed: int, step: int) -> int:
    """Return the first of MAX_ENVS consecutive environment seeds that are unique to (`run_seed`, `step`)."""
    return FIRST_TRAINING_SEED + (run_seed * 2**32 + step) * MAX_ENVS


def fold_seed(seed: int) -> int:
    """Return `seed` in 32 bits. A training seed is hashed into a range above the scoring and validation seeds."""
    if seed < FIRST_TRAINING_SEED:
        return seed
    return FIRST_TRAINING_SEED - 1 - int(np.random.SeedSequence(seed).generate_state(1)[0]) % 2**30


@contextlib.contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Make an environment that uses Python's or NumPy's global generator repeatable, and then restore both."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(fold_seed(seed))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
