"""Prioritised experience replay (Schaul et al. 2016), for Memory.priorities."""

import numpy as np
from torch import Tensor

from dueling_carracing import check_finite


class Priorities:
    """Sample each transition in proportion to |its latest TD error| ** alpha."""

    BETA = 0.4  # the importance-sampling exponent; 1 would remove all the sampling bias
    CANDIDATES_PER_SAMPLE = 16

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha = alpha
        self.values = np.zeros(capacity)
        self.initial_value = 1.0  # for a transition whose TD error is not known yet
        self.was_updated = False

    def add(self, indices: np.ndarray) -> None:
        self.values[indices] = self.initial_value

    def sample(self, rng: np.random.Generator, size: int, batch_size: int) -> np.ndarray:
        """Sample by priority from a uniform subset of the `size` transitions, which needs no sum tree."""
        candidates = rng.integers(size, size=self.CANDIDATES_PER_SAMPLE * batch_size)
        cumulative = self.values.take(candidates).cumsum()
        self.sampled_indices = candidates[cumulative.searchsorted(rng.random(batch_size) * cumulative[-1], "right")]
        return self.sampled_indices

    def update(self, td_errors: Tensor) -> Tensor:
        """Store the latest batch's priorities, and return its importance-sampling weights, whose mean is 1."""
        weights = self.values[self.sampled_indices] ** -self.BETA
        magnitudes = check_finite(td_errors.abs().cpu(), "the batch of TD errors").numpy()
        self.values[self.sampled_indices] = (magnitudes + 1e-3) ** self.alpha
        self.initial_value = self.values[self.sampled_indices].max()
        self.was_updated = True
        return td_errors.new_tensor(weights / weights.mean())
