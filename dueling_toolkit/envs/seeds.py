"""Disjoint ranges of environment seeds, which keep scoring, validation and training episodes separate."""

MAX_SCORING_SEED = 2**30
FIRST_VALIDATION_SEED = 2**31
FIRST_TRAINING_SEED = 2**32
MAX_ENVS = 1024


def get_training_seed(run_seed: int, step: int) -> int:
    """Return the first of MAX_ENVS consecutive environment seeds that are unique to (`run_seed`, `step`)."""
    return FIRST_TRAINING_SEED + (run_seed * 2**32 + step) * MAX_ENVS
